"""The events in each type of FHIR resource."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aida_core.validation import clean_text
from aida_history.formats.diagnoses import expand_diagnosis
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.fhir.references import Context
from aida_history.formats.fhir.results import is_about_subject, read_observation, read_report
from aida_history.formats.fhir.values import (
    decode_attachments,
    get_concept_or_narrative,
    read_concept,
    read_times,
    split_optional_text,
)
from aida_history.formats.markup import convert_html_to_text
from aida_history.formats.values import Fields
from aida_history.records import UNNAMED_DRUG
from aida_preprocess.schema.code_systems import ICD10
from aida_preprocess.schema.events import Kind
from aida_preprocess.schema.missing_values import is_missing, is_none_known

_NO_PERIOD = fhir.Period()
_LIST_KINDS = {Kind.DIAGNOSIS, Kind.ALLERGY, Kind.MEDICATION, Kind.PROCEDURE}
_NULL_SYSTEMS = ("/data-absent-reason", "/v3-NullFlavor")


def _check_focus(observation: fhir.Observation, context: Context) -> str | None:
    return None if is_about_subject(observation, context) else "whose focus is not the patient"


def _check_intent(use: fhir.MedicationUse, _: Context) -> str | None:
    if use.do_not_perform:
        return "that forbids its drug"
    # US Core sends a drug that the patient reports taking as a plan.
    is_reported = use.reported_boolean or use.reported_reference
    if use.intent in ("proposal", "option") or (use.intent == "plan" and not is_reported):
        return "that is only proposed or planned"
    return None


def is_placeholder(resource: fhir.Clinical, event: Fields) -> bool:
    """Test whether `event`, read from `resource`, only says "none known" or "unknown"."""
    if event["kind"] not in _LIST_KINDS:
        return False
    if (event["system"] or "").endswith(_NULL_SYSTEMS) and is_missing(event["title"] or ""):
        return True
    codings = resource.code.coding if resource.code and len(resource.code.coding) > 1 else ()
    return is_none_known(event["system"], event["code"], event["title"]) or any(
        is_none_known(coding.system, str(coding.code), None) for coding in codings if coding.code
    )


def _read_encounter(visit: fhir.Encounter, context: Context) -> Iterator[Fields]:
    period = visit.period or _NO_PERIOD
    shared = read_times(context, [(period.start, "period.start")], [(period.end, "period.end")])
    numbers = [fhir.parse_name(number.value, "identifier.value") for number in visit.identifier]
    shared["encounter_id"] = fhir.parse_name(visit.id, "id") or next(iter(numbers), None)
    # Uncoded text is the patient's complaint. A coded reason is often the diagnosis itself.
    complaints = [
        clean_text(reason.title)
        for reason in visit.reason_code
        if reason.title and not reason.coding
    ]
    yield {
        **shared,
        "kind": Kind.VISIT,
        "title": visit.type[0].title if visit.type else None,
        "specialty": visit.service_type and visit.service_type.title,
        "text": ". ".join(complaints) or None,
        "other_ids": list(filter(None, numbers)) or None,
    }
    for reason in visit.reason_code:
        if reason.coding:
            for diagnosis in _read_diagnoses(reason):
                yield shared | diagnosis | {"kind": Kind.REASON, "provisional": False}


def _read_onset_times(condition: fhir.Condition, context: Context) -> Fields:
    """Read the times. With only an onset, the store estimates `known_at`."""
    onset = (
        (condition.onset_date_time, "onsetDateTime"),
        ((condition.onset_period or _NO_PERIOD).start, "onsetPeriod.start"),
    )
    known = (
        (condition.recorded_date, "recordedDate"),
        (context.times and context.times[1], "its document's date"),
    )
    return read_times(context, onset, known)


def _read_diagnoses(concept: fhir.Concept | None) -> list[Fields]:
    """Read `concept`, with ICD-10-GM's certainty marker from the code or a coding extension."""
    diagnoses = expand_diagnosis(read_concept(concept, ICD10))
    for diagnosis in diagnoses:
        if diagnosis["code"] and not diagnosis["system"]:
            diagnosis["system"] = ""  # As in the digests that databases hold.
    for coding in concept.coding if concept else ():
        for extension in coding.extension:
            marker = extension.value_coding and extension.value_coding.code
            is_certainty = (extension.url or "").endswith("icd-10-gm-diagnosesicherheit")
            if is_certainty and marker == "A":
                return []
            if is_certainty and marker in ("V", "Z"):
                return [entry | {"provisional": True} for entry in diagnoses]
    return diagnoses


def read_condition(condition: fhir.Condition, context: Context) -> Iterator[Fields]:
    times = _read_onset_times(condition, context)
    for diagnosis in _read_diagnoses(get_concept_or_narrative(condition.code, condition)):
        yield {"kind": Kind.DIAGNOSIS, **times, **diagnosis}


def _read_allergy(allergy: fhir.Condition, context: Context) -> Iterator[Fields]:
    concept = read_concept(get_concept_or_narrative(allergy.code, allergy))
    yield {"kind": Kind.ALLERGY, **_read_onset_times(allergy, context), **concept}


def _read_document(document: fhir.DocumentReference, context: Context) -> Iterator[Fields]:
    setting = document.context or fhir.DocumentContext()
    period = setting.period or _NO_PERIOD
    attachments = [content.attachment for content in document.content]
    text = decode_attachments(attachments)
    created = next(filter(None, (attachment.creation for attachment in attachments)), None)
    if text and period.start:  # Databases hold such notes' digests, made without this time.
        created = None
    shared = read_times(
        context,
        [(period.start, "context.period.start")],
        [
            (document.date, "date"),
            (period.end, "context.period.end"),
            (created, "attachment.creation"),
        ],
    )
    shared["kind"] = Kind.NOTE
    shared["title"] = document.type and document.type.title
    shared["encounter_id"] = next(map(context.resolve_encounter, setting.encounter), None)
    yield from (shared | {"text": chunk} for chunk in split_optional_text(text))


def _read_composition(composition: fhir.Composition, context: Context) -> Iterator[Fields]:
    def render_sections(sections: Sequence[fhir.Section]) -> Iterator[str]:
        for section in sections:
            if section.text and section.text.div:
                yield ": ".join(
                    filter(None, [section.title, convert_html_to_text(section.text.div)])
                )
            yield from render_sections(section.section)

    shared = read_times(context, [(composition.date, "date")])
    for text in split_optional_text("\n".join(render_sections(composition.section))):
        yield shared | {"kind": Kind.NOTE, "title": composition.title, "text": text}


def _read_medication(use: fhir.MedicationUse, context: Context) -> Iterator[Fields]:
    start = (
        (use.authored_on, "authoredOn"),
        (use.effective_date_time, "effectiveDateTime"),
        ((use.effective_period or _NO_PERIOD).start, "effectivePeriod.start"),
        (use.when_handed_over, "whenHandedOver"),
    )
    shared = read_times(context, start, [(use.date_asserted, "dateAsserted")])
    shared["kind"] = Kind.MEDICATION
    concept, reference = use.medication_codeable_concept, use.medication_reference
    if reference and not concept:
        if resource := context.resolve(reference):
            concept = fhir.parse_element(fhir.Clinical, resource).code
        if not concept and reference.display:
            concept = fhir.Concept(text=reference.display)
        if not concept and (
            name := context.get_referenced_name(reference, "Medication", "medicationReference")
        ):
            yield shared | {"system": UNNAMED_DRUG, "code": "|".join(name[1:]), "title": "unnamed"}
            return
    yield shared | read_concept(get_concept_or_narrative(concept, use))


def _read_immunization(immunization: fhir.Immunization, context: Context) -> Iterator[Fields]:
    times = read_times(
        context,
        [(immunization.occurrence_date_time, "occurrenceDateTime")],
        [(immunization.recorded, "recorded")],
    )
    yield {"kind": Kind.MEDICATION, **times, **read_concept(immunization.vaccine_code)}


def _read_procedure(procedure: fhir.Procedure, context: Context) -> Iterator[Fields]:
    period = procedure.performed_period or _NO_PERIOD
    start = (
        (procedure.performed_date_time, "performedDateTime"),
        (period.start, "performedPeriod.start"),
    )
    times = read_times(context, start, [(period.end, "performedPeriod.end")])
    concept = read_concept(get_concept_or_narrative(procedure.code, procedure))
    yield {"kind": Kind.PROCEDURE, **times, **concept}


class Reader(NamedTuple):
    """How one type of resource is converted."""

    struct_type: type[fhir.Clinical]
    read_events: Callable[[Any, Context], Iterator[Fields]]
    # Returns why the resource is no fact about its subject, if one of its modifiers says so.
    check_modifiers: Callable[[Any, Context], str | None] | None = None
    known_time_field: str | None = None  # If it is absent, the store estimates the known time.


_MEDICATION_READER = Reader(fhir.MedicationUse, _read_medication, _check_intent)
READERS = {
    "AllergyIntolerance": Reader(fhir.Condition, _read_allergy, None, "recorded_date"),
    "Composition": Reader(fhir.Composition, _read_composition),
    "Condition": Reader(fhir.Condition, read_condition, None, "recorded_date"),
    "DiagnosticReport": Reader(fhir.DiagnosticReport, read_report, None, "issued"),
    "DocumentReference": Reader(fhir.DocumentReference, _read_document),
    "Encounter": Reader(fhir.Encounter, _read_encounter),
    "Immunization": Reader(fhir.Immunization, _read_immunization),
    "MedicationAdministration": _MEDICATION_READER,
    "MedicationDispense": _MEDICATION_READER,
    "MedicationRequest": _MEDICATION_READER,
    "MedicationStatement": _MEDICATION_READER,
    "Observation": Reader(fhir.Observation, read_observation, _check_focus, "issued"),
    "Procedure": Reader(fhir.Procedure, _read_procedure),
}
