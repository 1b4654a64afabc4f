"""RecordDiagnosis: store the doctor's final diagnosis of an encounter."""

from uuid import UUID

from aida_client.v1 import diagnosis_pb2 as pb
from aida_core.errors import InvalidInputError, NotFoundError
from aida_core.validation import check_name
from aida_gateway.inference.requests import read_diagnosis, read_identifier
from aida_history.audit.outcomes import (
    Encounter,
    are_subjects_linked,
    find_prediction_encounter,
    is_patient_required,
    record_outcome,
)
from aida_history.database.connections import Connection
from aida_history.patients.erasure import acquire_shared_erasure_lock, find_erased_identifiers
from aida_history.patients.lookup import find_subject_ids, register_identifiers
from aida_history.records import Site

MAX_OTHER_DIAGNOSES = 100


def record_diagnosis(
    connection: Connection, request: pb.RecordDiagnosisRequest, site: Site, caller: str
) -> None:
    if not (primary := read_diagnosis(request.diagnosis, "diagnosis")):
        raise InvalidInputError("diagnosis.code: must not be empty")
    if len(request.other_diagnoses) > MAX_OTHER_DIAGNOSES:
        raise InvalidInputError(f"other_diagnoses: more than {MAX_OTHER_DIAGNOSES}")
    others = (read_diagnosis(coding, "other_diagnoses") for coding in request.other_diagnoses)
    shown = request.shown_to_doctor if request.HasField("shown_to_doctor") else None
    with connection.transaction():
        acquire_shared_erasure_lock(connection)
        encounter = _resolve_encounter(connection, request, site)
        record_outcome(connection, encounter, [primary, *filter(None, others)], shown, caller)


def _resolve_encounter(
    connection: Connection, request: pb.RecordDiagnosisRequest, site: Site
) -> Encounter:
    name = check_name(request.encounter_id, "encounter_id") or None
    subject_id = None
    if request.HasField("patient"):
        identifier = read_identifier(request.patient, site)
        if request.first_visit and find_erased_identifiers(connection, [identifier]):
            raise NotFoundError(
                "patient: was erased, and nothing is kept until they are readmitted"
            )
        if not (
            rows := (register_identifiers if request.first_visit else find_subject_ids)(
                connection, [identifier]
            )
        ):
            raise NotFoundError("patient: no record has this identifier; set first_visit if new")
        subject_id = rows[identifier]
    if not request.prediction_id:
        if not name:
            raise InvalidInputError("encounter_id: is needed, or prediction_id")
        if not subject_id and is_patient_required(connection, name):  # It would count for no visit.
            raise InvalidInputError("patient: is needed, as this encounter was asked with one")
        return Encounter(subject_id, name)
    try:
        logged = find_prediction_encounter(connection, UUID(request.prediction_id))
    except ValueError:
        raise InvalidInputError("prediction_id: not one that a response gave") from None
    if logged is None:
        raise NotFoundError("prediction_id: is not in the log")
    is_same_patient = not subject_id or are_subjects_linked(
        connection, subject_id, logged.subject_id
    )
    if name not in (None, logged.encounter_id) or not is_same_patient:
        raise InvalidInputError("prediction_id: was made for another patient or encounter")
    return logged
