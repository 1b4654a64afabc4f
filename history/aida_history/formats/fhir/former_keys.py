"""The events that release 0.2.0 read from a FHIR Observation or DiagnosticReport.

A resource without an id is stored under a hash of its events. The store finds such a row again by
its value and text, but those of a result may now be read differently. This module reproduces the
old hash, so that a reload replaces the row. Nothing here is stored, and its output must not change.
"""

import re
from collections.abc import Iterator

from aida_core.validation import clean_text
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.fhir.references import Context
from aida_history.formats.fhir.results import list_contained_results, read_value
from aida_history.formats.fhir.values import read_concept, read_times
from aida_history.formats.values import Fields
from aida_history.formats.vocabulary import DIAGNOSIS_CODES
from aida_preprocess.schema.code_systems import LOINC
from aida_preprocess.schema.events import Kind, read_flag

_RESULT = re.compile(r"(<=?|>=?|≤|≥)?\s*([+-]?(?:\d+(?:[.,]\d+)?|\.\d+))", re.ASCII)


def read_former_events(
    resource: fhir.Result, events: list[Fields], context: Context
) -> Iterator[Fields]:
    """Yield the former fields of `resource`, whose current ones are `events`."""
    if isinstance(resource, fhir.Observation):
        yield from _read_observation(resource, context)
    elif isinstance(resource, fhir.DiagnosticReport):
        for result, result_context in list_contained_results(resource, context):
            yield from _read_observation(result, result_context)
        yield from _read_report(resource, events, context)


def _read_concept(concept: fhir.Concept | None) -> Fields:
    codings = [coding for coding in (concept.coding if concept else ()) if coding.code]
    codings.sort(key=lambda coding: not (coding.system or "").startswith(LOINC))
    return read_concept(fhir.Concept(coding=codings[:1], text=concept.title if concept else None))


def _read_times(result: fhir.Result, context: Context, *, is_vital: bool = False) -> Fields:
    period = result.effective_period or fhir.Period()
    start = result.effective_date_time or result.effective_instant or period.start
    issued = None if is_vital and start else result.issued
    return read_times(context, [(start, "effective")], [(issued or period.end, "issued")])


def _read_report(
    report: fhir.DiagnosticReport, events: list[Fields], context: Context
) -> Iterator[Fields]:
    titles = ". ".join(concept.title for concept in report.conclusion_code if concept.title)
    for fields in events:
        if fields["kind"] in (Kind.REPORT, Kind.NOTE):
            concept = _read_concept(report.code)
            if fields["title"] == concept["title"]:  # Otherwise it is a contained result.
                is_conclusion = fields["kind"] is Kind.REPORT or not report.presented_form
                text = (report.conclusion or titles or None) if is_conclusion else fields["text"]
                yield fields | _read_times(report, context) | concept | {"text": text}


def _read_observation(observation: fhir.Observation, context: Context) -> Iterator[Fields]:
    is_vital = any("vital-signs" in category.codes for category in observation.category)
    shared = _read_times(observation, context, is_vital=is_vital)
    shared["kind"] = Kind.VITAL if is_vital else Kind.LAB
    is_panel = observation.component or observation.has_member
    for part in (observation, *observation.component):
        result = _read_value(part)
        if not (result or part.data_absent_reason or (part is observation and not is_panel)):
            continue
        fields = shared | _read_concept(part.code) | result
        codings = part.value_codeable_concept.coding if part.value_codeable_concept else ()
        is_icd = any("/sid/icd-" in (coding.system or "") for coding in codings)
        if result.get("text") and (is_icd or (part.code and part.code.codes & DIAGNOSIS_CODES)):
            yield fields | {"kind": Kind.NOTE}
        else:
            yield fields | _read_flag_and_range(part, result.get("unit"))


def _read_value(part: fhir.Observation) -> Fields:
    if part.value_string:
        text = clean_text(part.value_string)
        if len(text) >= 40 or not (match := _RESULT.fullmatch(text)):
            return {"text": text or None}
        comparator = {"≤": "<=", "≥": ">="}.get(match[1], match[1])
        return {"value": float(match[2].replace(",", ".")), "comparator": comparator}
    if (concept := part.value_codeable_concept) and concept.title:
        return {"text": concept.title}
    return read_value(part)


def _read_flag_and_range(part: fhir.Observation, unit: str | None) -> Fields:
    flags = (read_flag(code) for concept in part.interpretation for code in sorted(concept.codes))
    fields: Fields = {"flag": next(filter(None, flags), None)}
    normal = [
        entry for entry in part.reference_range if not entry.type or "normal" in entry.type.codes
    ]
    if len(ranges := normal or part.reference_range) == 1:
        for name, bound in (("low", ranges[0].low), ("high", ranges[0].high)):
            units = [text and text.strip() for text in (bound.code, bound.unit)] if bound else []
            if bound and (unit in units or not any(units)):
                fields[name] = bound.value
    return fields
