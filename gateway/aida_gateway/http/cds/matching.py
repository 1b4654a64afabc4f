"""Resolve an EHR's patient and encounter to their stored identifiers."""

from datetime import UTC, datetime, timedelta

from aida_core.errors import AlreadyExistsError, NotFoundError
from aida_history.audit.cds_hooks import find_visit_name_in_use
from aida_history.audit.patient_reads import log_patient_read
from aida_history.database.connections import Connection
from aida_history.patients.lookup import Patient, find_patient, read_identifiers
from aida_history.records import UNKNOWN_TIME, Identifier, Record
from aida_preprocess.schema.events import Event


def match_stored_patient(
    connection: Connection, record: Record, caller: str
) -> tuple[Identifier, Patient]:
    """Match `record` by FHIR id or record number; all matches must be the same patient."""
    assert record.person
    record_numbers = record.person.links
    # An identifier of unknown type may be a relative's too: it can contradict, but never match.
    candidates = [
        record.subject,
        *(alias for alias in record_numbers if alias not in record.unverified_aliases),
    ]
    matches = [(alias, match) for alias in candidates if (match := find_patient(connection, alias))]
    if not matches:
        raise NotFoundError(
            "patient: no record has this id or any of its record numbers; load their history"
            " first, and check AIDA_RECORD_NUMBER_SYSTEMS and the issuer in [[cds.fhir_servers]]"
        )
    identifier, patient = matches[0]
    stored = set(read_identifiers(connection, patient.subject_ids))
    common_issuers = {alias.issuer for alias in stored - {record.subject}} & {
        alias.issuer for alias in record_numbers
    }
    conflicting_issuers = common_issuers - {
        alias.issuer for alias in stored.intersection(record_numbers)
    }
    if conflicting_issuers or any(other.subject_ids != patient.subject_ids for _, other in matches):
        log_patient_read(
            connection, patient.subject_id, caller, f"refused: {AlreadyExistsError.status}"
        )
        raise AlreadyExistsError(
            "patient: the id and the identifiers belong to different patients in the history"
        )
    return identifier, patient


def resolve_encounter_id(connection: Connection, patient: Patient, visit: Event) -> str:
    """Return the encounter id under which `visit` is stored.

    An HL7 feed stores a visit by its number. Under any other id, the visit's diagnosis would leak
    into the history.
    """
    encounter_id = visit.encounter_id or ""
    if not visit.other_ids:
        return encounter_id
    started_at = visit.occurred_at
    started_at = (
        datetime.now(UTC) - timedelta(days=30) if started_at == UNKNOWN_TIME else started_at
    )
    names, since = [encounter_id, *visit.other_ids], started_at - timedelta(days=1)
    return find_visit_name_in_use(connection, patient.subject_ids, names, since) or encounter_id
