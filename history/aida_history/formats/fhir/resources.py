"""Convert one FHIR R4 resource to a record with its patient, version and status."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any

import msgspec

from aida_core.errors import InvalidInputError
from aida_core.validation import clean_text
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.fhir.diagnosis_links import rank_diagnoses
from aida_history.formats.fhir.events import (
    READERS,
    is_placeholder,
    read_condition,
)
from aida_history.formats.fhir.former_keys import read_former_events
from aida_history.formats.fhir.references import Context
from aida_history.formats.fhir.values import read_concept
from aida_history.formats.times import read_time
from aida_history.formats.values import Fields, parse_version_number
from aida_history.records import (
    NO_SUBJECT,
    UNKNOWN_TIME,
    Converted,
    DiagnosisLink,
    Drug,
    Identifier,
    Merge,
    Person,
    Record,
    RecordStatus,
    Rejected,
    SequenceRole,
    Site,
    Skipped,
    Version,
)
from aida_preprocess.schema.demographics import check_birth_date, read_sex
from aida_preprocess.schema.events import Event, Kind

Json = dict[str, Any]

_RECORD_STATUSES: dict[str | None, RecordStatus] = {
    **dict.fromkeys(
        ["entered-in-error", "refuted", "cancelled", "not-done", "not-taken", "declined"],
        RecordStatus.RETRACTED,
    ),
    "superseded": RecordStatus.RETRACTED,
    **dict.fromkeys(["amended", "corrected", "appended"], RecordStatus.CORRECTED),
    **dict.fromkeys(
        ["registered", "partial", "preliminary", "unconfirmed", "provisional", "differential"],
        RecordStatus.PRELIMINARY,
    ),
    **dict.fromkeys(
        ["planned", "draft", "preparation", "arrived", "triaged", "in-progress"],
        RecordStatus.PRELIMINARY,
    ),
}
_SEQUENCE_ROLE = SequenceRole.AFTER_TIME  # FHIR gives `versionId` no order, so it only breaks ties.
# Reading an enum's member costs as much as a function call, and every resource needs these.
_PRELIMINARY, _FINAL, _RETRACTED = (
    RecordStatus.PRELIMINARY,
    RecordStatus.FINAL,
    RecordStatus.RETRACTED,
)
_UNVERSIONED = {record_status: Version(None, None, record_status) for record_status in RecordStatus}
_STATED_STATUSES = frozenset(_RECORD_STATUSES)
_TYPE = re.compile(r"([A-Z][a-z]+)+")
_PENDING_STATUSES = {"planned", "draft", "preparation", "registered", "intended"}
OPEN_ENCOUNTER_STATUSES = ("arrived", "triaged", "in-progress", "onleave")
_IN_PROGRESS: dict[str | None, bool] = {
    **dict.fromkeys(OPEN_ENCOUNTER_STATUSES, True),
    "finished": False,
}
_LINE_TYPES = tuple(
    msgspec.defstruct(
        resource_type,
        [("contained", None, None), ("relates_to", None, None)],  # These fail to decode.
        bases=(reader.struct_type,),
        tag_field="resourceType",
        tag=resource_type,
    )
    for resource_type, reader in READERS.items()
)
_LINE_DECODER = msgspec.json.Decoder(reduce(or_, _LINE_TYPES), strict=False)


def convert(resource: Json, context: Context) -> Converted:
    resource_type = str(resource.get("resourceType") or "")[:40]
    try:
        if reader := READERS.get(resource_type):
            return _convert_clinical(
                resource_type, fhir.parse_element(reader.struct_type, resource), context
            )
        if resource_type == "Patient":
            return _convert_patient(fhir.parse_element(fhir.Patient, resource), context)
        if resource_type == "Medication" and resource.get("id") and resource.get("code"):
            drug = fhir.parse_element(fhir.Clinical, resource)
            name = context.get_record_name(resource_type, drug.id)
            return Drug("|".join(name[1:]), **read_concept(drug.code))
    except InvalidInputError as error:
        return _build_rejection(str(error), resource, context)
    # Otherwise a misspelt Observation would be skipped as an unsupported type.
    if not _TYPE.fullmatch(resource_type):
        return Rejected("resourceType: must be the name of a FHIR resource, such as Observation")
    return Skipped(f"{resource_type} resources are not read")


def convert_line(line: bytes, site: Site) -> Converted | None:
    """Convert a line of a bulk export without building a dictionary first, which is faster.

    Return None unless it is one valid, self-contained clinical resource.
    """
    if b'"resourceType"' not in line:
        return None
    try:
        resource = _LINE_DECODER.decode(line.decode())  # The decoder validates only what it reads.
        return _convert_clinical(type(resource).__name__, resource, Context(site))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, InvalidInputError):
        return None


def is_retracted(resource: fhir.Clinical) -> bool:
    return RecordStatus.RETRACTED in map(_RECORD_STATUSES.get, _list_statuses(resource))


def list_replaced_documents(
    document: fhir.DocumentReference, context: Context
) -> list[tuple[str, ...]]:
    """Return the record names of the other documents that `document` replaces."""
    names = {
        context.get_referenced_name(relation.target, "DocumentReference", "relatesTo.target")
        for relation in document.relates_to
        if relation.code == "replaces" and relation.target
    }
    return sorted(names - {(), context.get_record_name("DocumentReference", document.id)})


def retract_replaced_documents(resource: Json, record: Record, context: Context) -> list[Record]:
    """Retract the documents that a DocumentReference, converted to `record`, replaces."""
    if not record.events:
        return []
    version = Version(None, record.version.updated_at, RecordStatus.RETRACTED)
    return [
        Record(name, record.subject, version, sequence_role=_SEQUENCE_ROLE)
        for name in list_replaced_documents(
            fhir.parse_element(fhir.DocumentReference, resource), context
        )
    ]


def _build_rejection(reason: str, resource: Json, context: Context) -> Rejected:
    """Include the patient, if the elements that identify them are valid."""

    def select_elements(*names: str) -> Json:
        return {name: resource[name] for name in names if name in resource}

    with suppress(InvalidInputError):
        if resource.get("resourceType") == "Patient":
            patient = fhir.parse_element(fhir.Patient, select_elements("id", "identifier"))
            return Rejected.from_identifiers(reason, _convert_patient(patient, context).identifiers)
        clinical = fhir.parse_element(fhir.Clinical, select_elements("subject", "patient"))
        if reference := clinical.subject or clinical.patient:
            return Rejected(reason, context.resolve_patient(reference))
    return Rejected(reason)


def _convert_patient(patient: fhir.Patient, context: Context) -> Record:
    if (subject := context.get_subject(patient)) is None:
        raise InvalidInputError("id: a Patient needs an id or an identifier")
    version = _read_version(patient, [patient.status], context.site)
    record = Record(("Patient", *subject), subject, version, sequence_role=_SEQUENCE_ROLE)
    if version.standing is RecordStatus.RETRACTED:
        return record
    aliases: list[Identifier] = []
    verified = {subject}
    for identifier in patient.identifier:
        if alias := context.read_identifier(identifier):
            aliases.append(alias)
            if context.is_record_number(identifier):
                verified.add(alias)
    record.unverified_aliases = tuple(alias for alias in aliases if alias not in verified)
    record.person = Person(
        read_sex(patient.gender, "gender"),
        check_birth_date(patient.birth_date, "birthDate") if patient.birth_date else None,
        tuple(aliases),
    )
    record.merges = tuple(
        Merge(subject, other) if link.type == "replaced-by" else Merge(other, subject)
        for link in patient.link
        if link.type in ("replaced-by", "replaces")
        and (other := context.resolve_patient(link.other, "link.other"))
        and other != subject
    )
    return record


def _convert_clinical(resource_type: str, resource: Any, context: Context) -> Converted:
    """Convert `resource`, an instance of `READERS[resource_type].struct_type`."""
    _, read_events, check_modifiers, known_time_field = READERS[resource_type]
    reference = resource.subject or resource.patient
    subject = context.resolve_patient(reference) if reference else None
    statuses = _list_statuses(resource)
    name = context.get_record_name(resource_type, resource.id)
    version = _read_version(resource, statuses, context.site)
    record = Record(name, subject or NO_SUBJECT, version)
    record.sequence_role = _SEQUENCE_ROLE
    if version.standing is _RETRACTED and (subject or name):
        if "superseded" in statuses:  # Counted, since some exports mark most notes so.
            record.skip_reason = f"{resource_type} with the status superseded"
        return record
    if subject is None:
        return Skipped(f"{resource_type} of no identified patient")
    if not _PENDING_STATUSES.isdisjoint(statuses):
        return Skipped(f"{resource_type} that has not happened yet")
    if check_modifiers and (reason := check_modifiers(resource, context)):
        return _skip_record(record, f"{resource_type} {reason}")
    if not (events := list(read_events(resource, context))):
        is_excluded = resource_type == "Condition"
        reason = "that is marked as excluded" if is_excluded else "with no content of its own"
        return _skip_record(record, f"{resource_type} {reason}")
    if is_placeholder(resource, events[0]):
        return _skip_record(record, f"{resource_type} that states that none is known")

    visit = resource.encounter or getattr(resource, "visit", None)
    encounter_id = context.resolve_encounter(visit) if visit else None
    record.events = _build_events(events, encounter_id, version.standing)
    if known_time_field and not getattr(resource, known_time_field):
        is_dated_by_holder = context.times and context.times[1]
        record.estimate_known_at = not is_dated_by_holder and events[0]["known_at"] != UNKNOWN_TIME
    if resource_type == "Encounter":
        record.visit_in_progress = _IN_PROGRESS.get(resource.status)
        if resource.diagnosis:
            record.diagnosis_links = tuple(_link_diagnoses(resource, record, context))
    if not name and isinstance(resource, fhir.Result):
        former_events = read_former_events(resource, events, context)
        former = Record((), subject, version)
        former.events = _build_events(former_events, encounter_id, version.standing)
        record.former = former if former.key != record.key else None
    return record


def _skip_record(record: Record, reason: str) -> Converted:
    """Skip a resource. One that has an id also supersedes its earlier versions."""
    record.skip_reason = reason
    return record if record.name else Skipped(reason)


def _link_diagnoses(
    encounter: fhir.Encounter, record: Record, context: Context
) -> Iterator[DiagnosisLink]:
    """Yield a link to each separate Condition, and add contained ones to the events of `record`."""
    visit = record.events[0]
    for reference, rank, provisional in rank_diagnoses(encounter.diagnosis):
        if name := context.get_referenced_name(reference, "Condition", "diagnosis.condition"):
            yield DiagnosisLink(Record(name, NO_SUBJECT).key, rank, provisional)
            continue
        resource = context.resolve(reference)
        if not resource or resource.get("resourceType") != "Condition":
            continue
        if not (reference.reference or "").startswith("#"):
            if isinstance(unnamed := convert(resource, context), Record):
                yield DiagnosisLink(unnamed.key, rank, provisional)
            continue
        for event in _read_contained_condition(resource, record.subject, visit, context):
            event.rank = rank
            event.provisional |= provisional
            record.events.append(event)


def _read_contained_condition(
    resource: Json, subject: Identifier, visit: Event, context: Context
) -> list[Event]:
    condition = fhir.parse_element(fhir.Condition, resource)
    record_status = _read_version(condition, _list_statuses(condition), context.site).standing
    if record_status is RecordStatus.RETRACTED or (
        condition.subject and context.resolve_patient(condition.subject) not in (subject, None)
    ):
        return []
    diagnoses = [
        fields
        for fields in read_condition(condition, context)
        if not is_placeholder(condition, fields)
    ]
    events = _build_events(diagnoses, visit.encounter_id, record_status)
    for event in events:
        if not condition.recorded_date:
            event.occurred_at = min(event.occurred_at, visit.occurred_at)
            event.known_at = visit.known_at
    return events


def _build_events(
    events: Iterable[Fields], encounter_id: str | None, record_status: RecordStatus
) -> list[Event]:
    result = []
    for fields in events:
        fields.setdefault("encounter_id", encounter_id)
        event = Event(**fields)
        if event.title:
            event.title = clean_text(event.title)
        if event.text:
            event.text = clean_text(event.text)
        if event.specialty:
            event.specialty = clean_text(event.specialty)
        if record_status is _PRELIMINARY and event.kind is Kind.DIAGNOSIS:
            event.provisional = True
        result.append(event)
    return result


def _list_statuses(resource: fhir.Clinical) -> tuple[str | None, ...]:
    if verification := resource.verification_status:
        return resource.status, resource.doc_status, *verification.codes
    return resource.status, resource.doc_status


def _read_version(resource: fhir.Resource, statuses: Sequence[str | None], site: Site) -> Version:
    record_status = _FINAL
    if not _STATED_STATUSES.isdisjoint(statuses):
        record_status = max(
            _RECORD_STATUSES[status] for status in statuses if status in _RECORD_STATUSES
        )
    if not (meta := resource.meta):
        return _UNVERSIONED[record_status]
    updated = meta.last_updated and read_time(meta.last_updated, site.zone, "meta.lastUpdated")
    return Version(
        parse_version_number(str(meta.version_id).strip()),
        updated.first if updated else None,
        record_status,
    )
