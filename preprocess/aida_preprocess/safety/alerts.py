"""Emergency alerts: evaluate the alert rules over a case's asserted findings."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from aida_preprocess.safety.findings import find_concepts, find_met_thresholds, read_measurement
from aida_preprocess.safety.plausibility import normalize_icd10
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.schema import contains_code
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Kind

_TEXT_FIELDS = ("complaints", "anamnesis", "examination")


@dataclass(frozen=True, slots=True)
class Alert:
    rule: str
    message: str
    field: str  # A text field of the case, or `labs` for this visit's results and reports.
    start: int  # Code-point offsets in the field or the report's text; 0 and 0 for a result.
    end: int
    text: str  # The matched span, or the result. It is patient data.
    codes: tuple[str, ...] = ()

    def allows(self, system: str, code: str) -> bool:
        """Return whether the diagnosis `code` is this emergency."""
        icd10_code = normalize_icd10(system, code)
        return icd10_code is not None and contains_code(list(self.codes), icd10_code)


class _Location(NamedTuple):
    field: str
    start: int
    end: int
    source: str  # The whole text that `start` and `end` index.


def match_rules(concepts: Collection[str], age: int | None, rules: SafetyRules) -> dict[str, str]:
    """Map each alert rule that holds to the first concept of its first satisfied condition.

    `concepts` are the names of the asserted concepts and met thresholds. A rule with a `max_age`
    needs a known `age`.
    """
    satisfied = sorted(
        (rank, name, concept)
        for concept in concepts
        for rank, name, condition in rules.conditions_by_concept.get(concept, ())
        if all(required in concepts for required in condition.required)
        and not any(forbidden in concepts for forbidden in condition.forbidden)
    )
    matched: dict[str, str] = {}
    for _, name, concept in satisfied:
        rule = rules.definition.alerts[name]
        if rule.max_age is None if age is None else not rule.excludes_age(age):
            matched.setdefault(name, concept)
    return matched


def find_alerts(case: Case, rules: SafetyRules) -> list[Alert]:
    """Return at most one alert for each rule, from the texts and present events of `case`."""
    locations: dict[str, _Location] = {}
    for concept, location in _locate_concepts(case, rules):
        locations.setdefault(concept, location)
    alerts = []
    for name, concept in match_rules(locations, case.age, rules).items():
        rule = rules.definition.alerts[name]
        field, start, end, source = locations[concept]
        text = source[start:end] or source
        alerts.append(Alert(name, rule.message, field, start, end, text, tuple(rule.codes)))
    return alerts


def _locate_concepts(case: Case, rules: SafetyRules) -> Iterator[tuple[str, _Location]]:
    texts = [(field, getattr(case, field)) for field in _TEXT_FIELDS]
    for event in case.list_present_events():
        if measurement := read_measurement(event, rules):
            value = event.text if event.value is None else f"{event.value:g}"
            result = " ".join(filter(None, (event.title or event.code, value, event.unit)))
            for name in find_met_thresholds(*measurement, case.age, rules):
                yield name, _Location("labs", 0, 0, result)
        elif event.kind is not Kind.LAB:
            texts += [("labs", text) for text in (event.text, event.anamnesis, event.examination)]
    for field, text in texts:
        if text:
            tokens = rules.tokenizer.tokenize(text)
            concepts = find_concepts(tokens, case.age, rules)
            for name in concepts.keys() & rules.condition_concepts:
                yield name, _Location(field, *tokens.get_offsets(concepts[name][0]), text)
