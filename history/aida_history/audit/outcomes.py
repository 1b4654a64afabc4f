"""Join doctors' final diagnoses with the predictions for the same encounter.

The join happens at read time, so arrival order is irrelevant, and a correction, merge or erasure
takes effect immediately.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from itertools import product
from typing import NamedTuple
from uuid import UUID

import orjson
from psycopg.types.json import Jsonb

from aida_history.database.connections import Connection, fetch_scalar, format_array
from aida_history.patients.visit_diagnoses import (
    EventRow,
    PatientVisits,
    read_patient_visits,
    select_reference_diagnoses,
)
from aida_preprocess.schema.codes import Code, normalize_diagnosis_code

_CALLS_PER_QUERY = 2000

_CALLS = """
SELECT id, linked(subject_id), encounter_id, release, code, abstention, sex, created_at, age, shown,
       doctor_system, doctor_code, shortlist,
       (SELECT coalesce(jsonb_object_agg(release, code), '{}')::text
        FROM shadow_prediction WHERE prediction_id = prediction.id)
FROM prediction WHERE created_at >= %s AND NOT trial
ORDER BY created_at
"""

_OUTCOMES = """
SELECT id, codes::text, shown, prediction_id, subject_id, encounter_id FROM outcome
WHERE id IN (
    SELECT id FROM outcome WHERE prediction_id = ANY(%s::uuid[])
    UNION ALL
    SELECT id FROM outcome WHERE subject_id = ANY(%s::bigint[])
    UNION ALL
    SELECT id FROM outcome WHERE subject_id IS NULL AND encounter_id = ANY(%s::text[])
)
"""


class _Call(NamedTuple):
    """A row of `_CALLS`."""

    id: UUID
    subject_ids: list[int] | None
    encounter_id: str | None
    release: str
    code: str | None
    abstention: str | None
    sex: str | None
    created_at: datetime
    age: int | None
    shown: bool | None
    doctor_system: str | None
    doctor_code: str | None
    shortlist: list[str] | None
    shadows: str


class _Outcome(NamedTuple):
    id: int
    codes: str
    shown: bool | None


class LoggedCall(NamedTuple):
    """One logged call."""

    encounter: str  # The same for all calls about one encounter.
    patient: str
    release: str
    code: str | None
    abstention: str | None
    sex: str | None
    at: datetime
    age: int | None
    shown: bool | None
    stated: Code | None  # The doctor's diagnosis in the request itself.
    final: tuple[Code, ...]  # From RecordDiagnosis, or else the stored visit's reference codes.
    shadows: Mapping[str, str | None]  # Each shadow release's code.
    shortlist: tuple[str, ...] = ()


def read_logged_calls(connection: Connection, since: datetime) -> Iterator[LoggedCall]:
    """Yield the calls logged from `since`, oldest first. Values are interned to save memory."""
    intern = cache(lambda value: value)
    parse_code, parse_shadows = cache(normalize_diagnosis_code), cache(orjson.loads)
    parse_codes = cache(lambda text: tuple(Code(*pair) for pair in orjson.loads(text)))
    for call, name, diagnoses, outcomes in _read_calls(connection, since):
        if outcomes:
            final = parse_codes(outcomes[0].codes)
        else:
            rows = select_reference_diagnoses(diagnoses)
            final = intern(tuple(dict.fromkeys(Code(row.system, row.code) for row in rows)))
        patient = str(call.subject_ids[0]) if call.subject_ids else ""
        yield LoggedCall(
            f"{patient}|{name}" if name is not None else str(call.id),
            intern(patient or call.encounter_id or str(call.id)),
            intern(call.release),
            intern(call.code),
            intern(call.abstention),
            intern(call.sex),
            at=call.created_at,
            age=call.age,
            shown=next((row.shown for row in outcomes if row.shown is not None), call.shown),
            stated=parse_code(call.doctor_code, call.doctor_system) if call.doctor_code else None,
            final=final,
            shadows=parse_shadows(call.shadows),
            shortlist=tuple(map(intern, call.shortlist or ())),
        )


def _read_calls(
    connection: Connection, since: datetime
) -> Iterator[tuple[_Call, str | None, list[EventRow], list[_Outcome]]]:
    """Yield each call with its encounter's name, final diagnoses and outcomes, newest first."""
    visits: dict[tuple[int, ...], PatientVisits] = {}
    with connection.transaction(), connection.cursor("asked", binary=True) as cursor:
        cursor.execute(_CALLS, [since])
        while calls := list(map(_Call._make, cursor.fetchmany(_CALLS_PER_QUERY))):
            patients = {tuple(c.subject_ids) for c in calls if c.subject_ids and c.encounter_id}
            visits = {ids: visits[ids] for ids in patients if ids in visits}
            visits |= read_patient_visits(connection, patients - visits.keys())
            outcomes = _read_outcomes(connection, calls)
            for call in calls:
                names = [] if call.encounter_id is None else [call.encounter_id]
                diagnoses: list[EventRow] = []
                if call.subject_ids and call.encounter_id:
                    patient = visits[tuple(call.subject_ids)]
                    names, diagnoses = patient.find_encounter(call.encounter_id, call.created_at)
                subject_ids: Sequence[int | None] = call.subject_ids or (None,)
                keys = [call.id, *product(subject_ids, names)]
                matches = sorted(
                    {row for key in keys for row in outcomes.get(key, ())}, reverse=True
                )
                yield call, names[0] if names else None, diagnoses, matches


def _read_outcomes(connection: Connection, calls: Sequence[_Call]) -> dict[object, list[_Outcome]]:
    """Index the outcomes that may concern `calls` by prediction, and by subject and encounter."""
    parameters = [
        format_array(call.id.hex for call in calls),
        format_array({subject_id for call in calls for subject_id in call.subject_ids or ()}),
        list({call.encounter_id for call in calls if call.encounter_id and not call.subject_ids}),
    ]
    outcomes: dict[object, list[_Outcome]] = defaultdict(list)
    for row in connection.execute(_OUTCOMES, parameters, prepare=False):
        prediction_id, subject_id, encounter_id = row[3:]
        for key in (prediction_id, (subject_id, encounter_id)):
            outcomes[key].append(_Outcome(*row[:3]))
    return outcomes


def has_min_logged_calls(connection: Connection, min_count: int) -> bool:
    """Return whether the prediction log has at least `min_count` rows."""
    return bool(
        fetch_scalar(connection, "SELECT true FROM prediction OFFSET %s LIMIT 1", [min_count - 1])
    )


class Encounter(NamedTuple):
    subject_id: int | None
    encounter_id: str | None
    prediction_id: UUID | None = None  # Used if the call named no encounter.


def find_prediction_encounter(connection: Connection, prediction_id: UUID) -> Encounter | None:
    query = "SELECT subject_id, encounter_id, id FROM prediction WHERE id = %s"
    row = connection.execute(query, [prediction_id]).fetchone()
    return Encounter(*row) if row else None


def are_subjects_linked(connection: Connection, subject_id: int, other_id: int | None) -> bool:
    return bool(
        fetch_scalar(connection, "SELECT %s::bigint = ANY(linked(%s))", [other_id, subject_id])
    )


def is_patient_required(connection: Connection, encounter_id: str) -> bool:
    """Return whether `encounter_id` has logged calls, all of which identified a patient."""
    query = "SELECT bool_and(subject_id IS NOT NULL) FROM prediction WHERE encounter_id = %s"
    return bool(fetch_scalar(connection, query, [encounter_id]))


def has_outcomes(connection: Connection) -> bool:
    return bool(fetch_scalar(connection, "SELECT EXISTS (SELECT FROM outcome)"))


def record_outcome(
    connection: Connection,
    encounter: Encounter,
    codes: Sequence[Code],
    shown: bool | None,
    caller: str,
) -> None:
    connection.execute(
        "INSERT INTO outcome (subject_id, encounter_id, prediction_id, codes, shown, caller)"
        " VALUES (%s, %s, %s, %s, %s, %s)",
        [*encounter, Jsonb(codes), shown, caller],
    )
