"""Extract asserted concepts and measurements from texts and events."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from aida_core.errors import InvalidInputError
from aida_preprocess.knowledge.measurements import convert_to_base_unit, is_plausible
from aida_preprocess.knowledge.names import build_name_key
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.schema import Status, VitalSign
from aida_preprocess.safety.scopes import find_scopes
from aida_preprocess.safety.tokens import Span, TokenizedText
from aida_preprocess.schema.events import Event

ADULT_AGE = 18

_NUMBER = re.compile(r"\d+(?:[.,]\d+)?")
# A sign that has resolved (a transient ischaemic attack) or is only suspected still alerts.
_ALERTING_STATUSES = (Status.RESOLVED, Status.UNCERTAIN)


def find_concepts(
    tokens: TokenizedText, age: int | None, rules: SafetyRules
) -> dict[str, list[Span]]:
    """Return the sorted spans of each concept and threshold that `tokens` may assert."""
    matches = rules.phrase_matcher.find_matches(tokens.atoms)
    suppressed = bytearray(len(tokens.roles) + 1)
    may_be_child = age is None or age < ADULT_AGE
    for scope in find_scopes(tokens.roles, matches, rules, may_be_child=may_be_child):
        if scope.is_certain and scope.status not in _ALERTING_STATUSES:
            suppressed[scope.start : scope.end] = b"\1" * (scope.end - scope.start)
    spans: dict[str, list[Span]] = {}
    negated_index = -1
    for start, end, labels in matches:
        if "cues.negating_prefixes" in labels:
            negated_index = end
        elif start != negated_index and not (suppressed[start] or suppressed[end - 1]):
            for label in labels:
                spans.setdefault(label, []).append((start, end))
    unit_indices = {start for start, _ in spans.get("cues.non_measurement_units", ())}
    for label in spans.keys() & rules.measurement_names.keys():
        name = rules.measurement_names[label]
        for span in spans[label]:
            index = tokens.roles.find("#", *span)
            if index < 0 or span[1] in unit_indices:
                continue
            for threshold_name in _evaluate_number(name, tokens.get_token(index), age, rules):
                spans.setdefault(threshold_name, []).append(span)
    for name in spans.keys() & rules.definition.thresholds.keys():
        spans[name].sort()
    rules.concept_matcher.add_combinations(spans, tokens.roles)
    return spans


def read_measurement(event: Event, rules: SafetyRules) -> tuple[str, float | None] | None:
    """Return the name and the converted value of the measurement in `event`, if it is one."""
    by_key = rules.measurements_by_key
    name = by_key.get(build_name_key(event.code or "")) or by_key.get(
        build_name_key(event.title or "")
    )
    if name is None:
        return None
    value = event.value
    if value is None and (number := _NUMBER.match((event.text or "").strip())):
        value = float(number[0].replace(",", "."))  # "70/40" is a blood pressure.
    if value is None:
        return None
    return name, _convert_value(rules.definition.measurements[name], value, event.unit or "")


def find_met_thresholds(
    measurement: str, value: float | None, age: int | None, rules: SafetyRules
) -> Iterator[str]:
    """Yield the thresholds that `value`, in the unit of `measurement`, meets at `age`."""
    if value is None:
        return
    for name, threshold in rules.definition.thresholds.items():
        if threshold.measurement == measurement and threshold.is_met(value, age):
            yield name


@lru_cache(4096)
def _evaluate_number(
    measurement: str, token: str, age: int | None, rules: SafetyRules
) -> tuple[str, ...]:
    """Return the thresholds that the first number in `token` meets."""
    number = float(_NUMBER.findall(token)[0].replace(",", "."))
    value = _convert_value(rules.definition.measurements[measurement], number, "")
    return tuple(find_met_thresholds(measurement, value, age, rules))


def _convert_value(vital: VitalSign, value: float, unit: str) -> float | None:
    """Convert from `unit`, or else from the first assumed unit that gives a plausible value."""
    for candidate in filter(None, (unit, *vital.assumed_units)):
        with suppress(InvalidInputError):
            converted = convert_to_base_unit(vital, value, candidate, "unit")
            if is_plausible(vital, converted):
                return converted
    return None
