"""The events in FHIR's Observation and DiagnosticReport."""

from collections.abc import Iterator

from aida_core.validation import clean_text
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.fhir.references import Context
from aida_history.formats.fhir.values import (
    decode_attachments,
    read_concept,
    read_times,
    split_optional_text,
)
from aida_history.formats.markup import strip_html
from aida_history.formats.values import Fields, read_range, read_result
from aida_history.formats.vocabulary import (
    CHIEF_COMPLAINT_CODES,
    DIAGNOSIS_CODES,
    NOTE_CODES,
    NOTE_TITLE,
    SUSCEPTIBILITY_RESULTS,
)
from aida_preprocess.labs.units import normalize_to_ucum
from aida_preprocess.schema.code_systems import ICD9, ICD10, LOINC, resolve_code_system
from aida_preprocess.schema.events import Kind, read_flag

_NO_PERIOD = fhir.Period()
_KIND_BY_IS_VITAL = {True: Kind.VITAL, False: Kind.LAB}


def is_about_subject(observation: fhir.Observation, context: Context) -> bool:
    """Test that no `focus` moves `observation` to a fetus, a relative, a donor or a device."""
    if not observation.focus:
        return True
    subject = observation.subject and context.resolve_patient(observation.subject)
    return all(
        focus.reference and subject and context.resolve_patient(focus, "focus") == subject
        for focus in observation.focus
    )


def _read_result_times(result: fhir.Result, context: Context, *, is_vital: bool = False) -> Fields:
    period = result.effective_period or _NO_PERIOD
    effective = result.effective_date_time or result.effective_instant
    issued = result.issued or (context.times and context.times[1])
    # A vital sign is known when it is measured; a lab only when its result is issued.
    if (effective or period.start) and is_vital:
        issued = None
    elif not (effective or period.start or result.issued or period.end):
        return read_times(context, ())
    return read_times(
        context,
        ((effective, "effectiveDateTime"), (period.start, "effectivePeriod.start")),
        ((issued, "issued"), (period.end, "effectivePeriod.end")),
    )


def read_observation(observation: fhir.Observation, context: Context) -> Iterator[Fields]:
    is_vital = False
    for category in observation.category:
        for coding in category.coding:
            is_vital |= str(coding.code).strip() == "vital-signs"
    shared = _read_result_times(observation, context, is_vital=is_vital)
    shared["kind"] = _KIND_BY_IS_VITAL[is_vital]
    is_panel = observation.component or observation.has_member
    for part in (observation, *observation.component):
        result = read_value(part)
        if result.get("text") and (_is_diagnosis_statement(part) or _is_chief_complaint(part)):
            yield {**shared, **_read_note_concept(part), **result, "kind": Kind.NOTE}
        # An Observation with no readable value is still a test that was done.
        elif (
            result
            or part.data_absent_reason
            or (not is_panel if part is observation else part.interpretation)
        ):
            fields = {**shared, **read_concept(part.code), **result}
            if part.interpretation:
                fields |= _read_interpretation(part, has_value=bool(result))
            if part.reference_range:
                fields |= _read_reference_range(part)
            yield fields


def _is_chief_complaint(part: fhir.Observation) -> bool:
    return bool(part.code and part.code.codes & CHIEF_COMPLAINT_CODES)


def _read_note_concept(part: fhir.Observation) -> Fields:
    """Read the code. The store uses a note coded 8661-1 as its visit's complaints."""
    concept = read_concept(part.code)
    if not _is_chief_complaint(part):
        return concept
    if _is_diagnosis_statement(part):
        return concept | {"system": None, "code": None}
    return concept | {"system": LOINC, "code": "8661-1"}


def _is_diagnosis_statement(part: fhir.Observation) -> bool:
    """Return whether `part` states a diagnosis, which must be hidden from its own visit."""
    codings = part.value_codeable_concept.coding if part.value_codeable_concept else ()
    systems = (resolve_code_system(coding.system or "") or "" for coding in codings)
    is_icd = any("/sid/icd-" in system or system.startswith((ICD10, ICD9)) for system in systems)
    return is_icd or bool(part.code and part.code.codes & DIAGNOSIS_CODES)


def read_value(part: fhir.Observation) -> Fields:
    if (quantity := part.value_quantity) and quantity.value is not None:
        unit = fhir.parse_name((quantity.code or "").strip() or quantity.unit, "valueQuantity.unit")
        return {"value": quantity.value, "comparator": quantity.comparator, "unit": unit}
    if part.value_integer is not None:
        return {"value": float(part.value_integer)}
    if part.value_string:
        return read_result(clean_text(part.value_string), "valueString")
    if concept := part.value_codeable_concept:
        return {"text": strip_html(concept.title or "") or min(concept.codes, default=None)}
    if part.value_boolean is not None:
        return {"text": "yes" if part.value_boolean else "no"}
    if span := part.value_range:
        return {"text": f"{_format_quantity(span.low)} to {_format_quantity(span.high)}"}
    if ratio := part.value_ratio:
        return {"text": ":".join(map(_format_quantity, (ratio.numerator, ratio.denominator)))}
    return {"text": part.value_date_time} if part.value_date_time else {}


def _format_quantity(quantity: fhir.Quantity | None) -> str:
    if quantity is None or quantity.value is None:
        return "?"
    return f"{quantity.comparator or ''}{quantity.value:g} {quantity.unit or ''}".strip()


def _read_interpretation(part: fhir.Observation, *, has_value: bool) -> Fields:
    """Return the flag. Without a value, an interpretation that is no flag is the result."""
    codes = [code for concept in part.interpretation for code in sorted(concept.codes)]
    flag = next(filter(None, map(read_flag, codes)), None)
    if flag or has_value:
        return {"flag": flag}
    texts = (
        *(SUSCEPTIBILITY_RESULTS.get(code.upper()) for code in codes),
        *(concept.title for concept in part.interpretation),
        *codes,
    )
    return {"text": next(filter(None, texts), None)}


def _read_reference_range(part: fhir.Observation) -> Fields:
    """Return the bounds of the normal range, if there is exactly one, in the value's unit."""
    ranges = [entry for entry in part.reference_range if _is_normal_range(entry)]
    if len(ranges) != 1:
        return {}
    value_units, bounds = _get_units(part.value_quantity), ranges[0]
    if not (bounds.low or bounds.high):
        text = strip_html(bounds.text or "")
        parsed = (read_range(text, unit) for unit in (*value_units, ""))
        return next(filter(None, parsed), {})
    return {
        name: bound.value
        for name, bound in (("low", bounds.low), ("high", bounds.high))
        if bound and (not (units := _get_units(bound)) or units & value_units)
    }


def _is_normal_range(reference_range: fhir.Range) -> bool:
    """Therapeutic, critical and other typed ranges say nothing about what is normal."""
    if not (meaning := reference_range.type):
        return True
    return "normal" in meaning.codes or (meaning.title or "").lower().startswith(("normal", "ref"))


def _get_units(quantity: fhir.Quantity | None) -> set[str]:
    units = (quantity.code, quantity.unit) if quantity else ()
    return {normalize_to_ucum(unit.strip()) for unit in units if unit and unit.strip()}


def list_contained_results(
    report: fhir.DiagnosticReport, context: Context
) -> Iterator[tuple[fhir.Observation, Context]]:
    """Yield each valid Observation that `report` contains, with a context that has its times."""
    start = report.effective_date_time or (report.effective_period or _NO_PERIOD).start
    result_context = context._replace(times=(start, report.issued))
    references = {reference.reference or "": reference for reference in report.result}
    for text, reference in references.items():
        if text.startswith("#") and (resource := context.resolve(reference)):
            result = fhir.parse_element(fhir.Observation, resource)
            if result.status not in ("entered-in-error", "cancelled", "registered"):
                yield result, result_context


def read_report(report: fhir.DiagnosticReport, context: Context) -> Iterator[Fields]:
    """Yield the report and its contained results, which are corrected and retracted with it."""
    for result, result_context in list_contained_results(report, context):
        if is_about_subject(result, context):
            yield from read_observation(result, result_context)
    titles = ". ".join(concept.title for concept in report.conclusion_code if concept.title)
    conclusion = strip_html(report.conclusion or titles) or None
    protocol = decode_attachments(report.presented_form)
    if not (conclusion or protocol) and report.result:
        return
    # US Core sends clinical notes as reports too, and a visit's own note names its diagnosis.
    is_note = any(
        concept.codes & NOTE_CODES or NOTE_TITLE.search(concept.title or "")
        for concept in (*report.category, report.code)
        if concept
    )
    shared = _read_result_times(report, context) | read_concept(report.code)
    for text in split_optional_text(protocol):
        if is_note:
            yield shared | {"kind": Kind.NOTE, "text": text or conclusion}
        else:
            yield shared | {"kind": Kind.REPORT, "text": conclusion, "examination": text}
