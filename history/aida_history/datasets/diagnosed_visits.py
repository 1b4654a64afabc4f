"""Training examples from past visits and their final diagnoses."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from operator import attrgetter

from aida_core.errors import PatientConflictError
from aida_history.database.connections import Connection, fetch_scalar
from aida_history.patients.lookup import Patient, find_patient
from aida_history.patients.timeline import read_timeline
from aida_history.patients.visit_diagnoses import (
    EventRow,
    Visit,
    read_patient_visits,
    select_reference_diagnoses,
)
from aida_history.records import UNKNOWN_TIME, Identifier
from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.schema.code_systems import resolve_code_system
from aida_preprocess.schema.codes import ICD10, Code, normalize_diagnosis_code
from aida_preprocess.schema.demographics import compute_age

DEMO_SOURCE = "aida-demo"

_PATIENTS_PER_QUERY = 500

_PATIENTS_WITH_VISITS = """
SELECT id, issuer, value, ids,
       (SELECT min(concat(issuer, '|', value) COLLATE "C") FROM identifier WHERE id = ANY(ids))
FROM identifier, linked(id) AS ids
WHERE id IN (SELECT subject_id FROM event WHERE kind = 'visit' AND (source = %s) = %s)
ORDER BY issuer COLLATE "C", value COLLATE "C"
"""

# A code stored under both ICD-10 and a modification of it is one class, under the modification.
_CLASS_SYSTEMS = """
SELECT system, code, max(system) OVER (PARTITION BY code, CASE
    WHEN starts_with(system, %(icd)s) OR system ~* '^icd\\W?10' THEN %(icd)s ELSE system END)
FROM (
    SELECT DISTINCT coalesce(system, '') AS system, code FROM event
    WHERE kind = 'diagnosis' AND NOT provisional AND valid_until IS NULL
      AND (source = %(source)s) = %(demo)s
) AS used
"""

_RENAMED = """
SELECT min(name) FROM (SELECT DISTINCT linked(subject_id) AS ids FROM link) AS patient, LATERAL (
    SELECT id, concat(issuer, '|', value) COLLATE "C" AS name FROM identifier WHERE id = ANY(ids)
) AS names
GROUP BY ids HAVING min(name) <> min(name) FILTER (WHERE id <= %s)
    OR EXISTS (SELECT FROM link WHERE subject_id = ANY(ids) AND retired_id IS NOT NULL)
"""

_VISIT_TEXTS = """
SELECT ARRAY[text, anamnesis, examination, specialty, title] FROM event
WHERE subject_id = %s AND known_at = %s AND record = %s::uuid AND revision = %s
  AND kind = 'visit' AND encounter_id = %s
ORDER BY text IS NULL LIMIT 1
"""


def read_identifier_watermark(connection: Connection) -> int:
    """Return the highest identifier id, as a watermark for `find_renamed_patients`."""
    return int(fetch_scalar(connection, "SELECT coalesce(max(id), 0) FROM identifier"))


def find_renamed_patients(connection: Connection, watermark: int) -> set[str]:
    """Return the patients that a merge or alias may have renamed since `watermark`."""
    return {name for (name,) in connection.execute(_RENAMED, [watermark])}


def describe_patient(connection: Connection, identifier: Identifier) -> tuple[str, int]:
    """Return a known patient's name in examples, and the id of their first stored identifier."""
    query = """
        SELECT min(concat(issuer, '|', value) COLLATE "C"), min(id) FROM identifier
        WHERE id IN (SELECT unnest(linked(id)) FROM identifier WHERE issuer = %s AND value = %s)
    """
    [(name, first_id)] = connection.execute(query, identifier)
    return name, first_id


def read_stored_examples(
    connection: Connection, window_days: int, *, demo: bool
) -> Iterator[Example]:
    """Yield one example per reference code of a visit: of demo data if `demo`, else site data."""
    parameters = {"icd": ICD10, "source": DEMO_SOURCE, "demo": demo}
    systems = {row[:2]: row[2] for row in connection.execute(_CLASS_SYSTEMS, parameters)}
    for patient, patient_name, visit in _read_visits(connection, demo=demo):
        if not (diagnoses := [row for row in visit.diagnoses if row.known_at < UNKNOWN_TIME]):
            continue
        titles: dict[Code, str] = {}
        for row in sorted(select_reference_diagnoses(diagnoses), key=attrgetter("code", "title")):
            # Older rows may hold the system's name in place of its URI.
            system = resolve_code_system(systems.get((row.system, row.code), row.system))
            code = normalize_diagnosis_code(row.code, system)
            titles[code] = titles.get(code) or row.title
        diagnosed_at = min(row.known_at for row in diagnoses)
        read = partial(_read_visit, connection, patient, visit.event, diagnosed_at, window_days)
        for code, title in titles.items():
            yield Example(patient_name, code, read, title, diagnosed_at, reference_codes=(*titles,))


def _read_visits(connection: Connection, *, demo: bool) -> Iterator[tuple[Patient, str, Visit]]:
    """Yield each diagnosed visit with its patient and that patient's name in examples."""
    with connection.transaction(), connection.cursor("diagnosed_visits") as cursor:
        cursor.execute(_PATIENTS_WITH_VISITS, [DEMO_SOURCE, demo])
        while rows := cursor.fetchmany(_PATIENTS_PER_QUERY):
            patient_visits = read_patient_visits(connection, {tuple(row[3]) for row in rows})
            for subject_id, issuer, value, subject_ids, patient_name in rows:
                visits = [
                    visit
                    for visit in patient_visits[tuple(subject_ids)].visits
                    if visit.diagnoses and visit.event.subject_id == subject_id
                    if (visit.event.source == DEMO_SOURCE) == demo
                ]
                try:
                    patient = visits and find_patient(connection, Identifier(issuer, value))
                except PatientConflictError:
                    continue  # Predict refuses this patient too.
                if patient:
                    visits.sort(key=lambda v: (min(row.known_at for row in v.diagnoses), v.names))
                    yield from ((patient, patient_name, visit) for visit in visits)


def _read_visit(
    connection: Connection,
    patient: Patient,
    visit: EventRow,
    diagnosed_at: datetime,
    window_days: int,
) -> Case:
    """Return the case as Predict would have read it just before the first final diagnosis."""
    # A diagnosis that is dated by its onset was still made at the visit.
    as_of = max(diagnosed_at, visit.occurred_at)
    visit_key = [visit.subject_id, visit.known_at, visit.key, visit.revision, visit.encounter_id]
    with connection.transaction():
        # Planning these queries over 16 partitions takes five times as long as running them.
        connection.execute("SET LOCAL plan_cache_mode = force_generic_plan")
        texts = fetch_scalar(connection, _VISIT_TEXTS, visit_key)
        timeline = read_timeline(
            connection,
            patient.subject_ids,
            as_of,
            encounter_id=visit.encounter_id,
            window_days=window_days,
        )
    complaints, anamnesis, examination, specialty, visit_type = (text or "" for text in texts)
    case = Case(
        complaints=complaints,
        anamnesis=anamnesis,
        examination=examination,
        specialty=specialty,
        visit_type=visit_type,
        age=compute_age(patient.birth_date, as_of.date()) if patient.birth_date else None,
        sex=patient.sex,
        as_of=as_of,
    )
    return read_case(case.to_json(timeline.events))
