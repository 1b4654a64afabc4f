"""Complete patient records, the training data of next-visit forecasts."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial

from aida_core.errors import PatientConflictError
from aida_history.database.connections import Connection
from aida_history.datasets.diagnosed_visits import DEMO_SOURCE
from aida_history.patients.lookup import Patient, find_patient
from aida_history.patients.timeline import read_timeline
from aida_history.records import Identifier
from aida_preprocess.next_visit.concepts import CONCEPT_TYPES_BY_KIND
from aida_preprocess.next_visit.trajectories import PatientRecord
from aida_preprocess.next_visit.visits import WINDOW_DAYS
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.schema.demographics import compute_age

# A record ends at its own last event, not today: de-identified dates may lie in the future.
_PATIENTS = """
WITH patient AS (
    SELECT DISTINCT linked(subject_id) AS ids FROM (
        SELECT DISTINCT subject_id FROM event WHERE kind = 'visit' AND NOT undated
        AND valid_until IS NULL AND (source = %s) = %s
    ) AS visited
)
SELECT issuer, value, (
    SELECT max(greatest(known_at, valid_from)) FROM event
    WHERE subject_id = ANY(ids) AND NOT undated AND valid_until IS NULL
)
FROM patient, LATERAL (
    SELECT issuer, value FROM identifier WHERE id = ANY(ids)
    ORDER BY concat(issuer, '|', value) COLLATE "C" LIMIT 1
) AS first
ORDER BY issuer COLLATE "C", value COLLATE "C"
"""


def read_stored_records(connection: Connection, *, demo: bool) -> Iterator[PatientRecord]:
    """Yield a record for each patient with a visit: of demo data if `demo`, else site data."""
    for issuer, value, newest in connection.execute(_PATIENTS, [DEMO_SOURCE, demo]).fetchall():
        try:
            patient = find_patient(connection, Identifier(issuer, value))
        except PatientConflictError:
            continue  # A forecast refuses this patient too.
        if patient:
            read = partial(_read_case_as_of, connection, patient)
            complete_at = newest + timedelta(seconds=1)
            yield PatientRecord(f"{issuer}|{value}", patient.birth_date, complete_at, read)


def _read_case_as_of(connection: Connection, patient: Patient, as_of: datetime) -> Case:
    timeline = read_timeline(
        connection, patient.subject_ids, as_of, window_days=WINDOW_DAYS, kinds=CONCEPT_TYPES_BY_KIND
    )
    age = compute_age(patient.birth_date, as_of.date()) if patient.birth_date else None
    return read_case(Case(age=age, sex=patient.sex, as_of=as_of).to_json(timeline.events))
