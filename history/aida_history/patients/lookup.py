"""Patient lookup by identifier."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

from aida_core.errors import PatientConflictError
from aida_history.database.connections import Connection, fetch_scalar
from aida_history.records import Identifier
from aida_preprocess.schema.cases import Sex
from aida_preprocess.schema.demographics import is_same_birth_date

PATIENT_QUERY = """
SELECT id, ids, EXISTS (SELECT FROM set_aside WHERE disputed_ids && ids), (
    SELECT json_agg(json_build_array(record, subject_id, sex, birth_date))
    FROM demographics WHERE subject_id = ANY(ids)
)
FROM identifier, linked(id) AS ids
WHERE issuer = %(issuer)s AND value = %(value)s
  AND (cardinality(ids) > 1 OR EXISTS (SELECT FROM record WHERE subject_id = id))
"""


@dataclass(frozen=True, slots=True)
class Patient:
    subject_id: int  # The row id of the requested identifier.
    subject_ids: list[int]  # The sorted row ids of all this patient's identifiers.
    sex: Sex | None
    birth_date: str | None


class _Demographics(NamedTuple):
    """The demographics that one source record states."""

    record: str
    subject_id: int
    sex: Sex | None
    birth_date: str | None


def find_patient(connection: Connection, identifier: Identifier) -> Patient | None:
    """Return the patient, or None if no source has sent a record for `identifier`."""
    parameters = {"issuer": identifier.issuer, "value": identifier.value}
    row = connection.execute(PATIENT_QUERY, parameters).fetchone()
    return build_patient(connection, row) if row else None


def build_patient(connection: Connection, row: tuple[Any, ...]) -> Patient:
    """Build a patient from a row of `PATIENT_QUERY`. Raise if its records may be two people's."""
    subject_id, subject_ids, disputed, demographics_rows = row
    if disputed:
        raise PatientConflictError(
            "patient: a feed gave this identifier to someone else, so the history may mix two"
            " people; see `aida feed set-aside`"
        )
    demographics, has_number_conflict = (
        [_Demographics(*values) for values in demographics_rows or ()],
        False,
    )
    if len(demographics) > 1:
        demographics, has_number_conflict = _exclude_retired_records(
            connection, subject_ids, demographics
        )
    birth_date = max((person.birth_date or "" for person in demographics), key=len, default="")
    sexes = {person.sex for person in demographics} - {None}
    has_birth_date_conflict = not all(
        is_same_birth_date(birth_date, person.birth_date or "") for person in demographics
    )
    if has_number_conflict or has_birth_date_conflict or len(sexes) > 1:
        raise PatientConflictError(
            "patient: records that share this identifier disagree on sex, birth date or record"
            " number, so they may be two people; correct them at their source"
        )
    return Patient(subject_id, subject_ids, next(iter(sexes), None), birth_date or None)


def _exclude_retired_records(
    connection: Connection, subject_ids: list[int], demographics: list[_Demographics]
) -> tuple[list[_Demographics], bool]:
    """Return the records that no merge retired, and whether their record numbers conflict.

    Duplicates often result from a wrong birth date, so retired records are not compared.
    """
    links = connection.execute(
        """
        SELECT record::text, subject_id, other_id, retired_id, issuer
        FROM link JOIN identifier ON id = other_id WHERE subject_id = ANY(%s)
        """,
        [subject_ids],
    )
    alias_ids: dict[str, dict[str, set[int]]] = {person.record: {} for person in demographics}
    retired, merged = set(), set()
    for record, subject, other, retired_id, issuer in links:
        if retired_id:
            retired.add(retired_id)
            merged |= {subject, other}
        else:
            alias_ids.setdefault(record, {}).setdefault(issuer, set()).add(other)
    if not retired:
        return demographics, any(
            one[issuer].isdisjoint(other[issuer])
            for one, other in combinations(alias_ids.values(), 2)
            for issuer in one.keys() & other.keys()
        )

    def is_surviving(person: _Demographics) -> bool:
        person_ids = {person.subject_id}.union(*alias_ids[person.record].values())
        return person_ids.isdisjoint(retired) or not person_ids.isdisjoint(merged - retired)

    return list(filter(is_surviving, demographics)) or demographics, False


def find_issuers(connection: Connection, value: str) -> list[str]:
    """Return every issuer that has an identifier with `value`."""
    rows = connection.execute("SELECT issuer FROM identifier WHERE value = %s ORDER BY 1", [value])
    return [issuer for (issuer,) in rows]


def read_identifiers(connection: Connection, subject_ids: list[int]) -> list[Identifier]:
    query = "SELECT issuer, value FROM identifier WHERE id = ANY(%s) ORDER BY 1, 2"
    return [Identifier(*row) for row in connection.execute(query, [subject_ids])]


def find_subject_ids(
    connection: Connection, identifiers: Collection[Identifier]
) -> dict[Identifier, int]:
    """Map each stored one of `identifiers` to its row id."""
    rows = connection.execute(
        """
        SELECT issuer, value, id
        FROM unnest(%b::text[], %b::text[]) AS requested (issuer, value), LATERAL (
            SELECT id FROM identifier WHERE value = requested.value AND issuer = requested.issuer
            OFFSET 0
        ) AS identifier
        """,
        _to_columns(identifiers),
    )
    return {Identifier(issuer, value): row for issuer, value, row in rows}


def register_identifiers(
    connection: Connection, identifiers: Collection[Identifier]
) -> dict[Identifier, int]:
    """Map `identifiers` to row ids, inserting new ones. A row alone makes no patient findable."""
    rows = find_subject_ids(connection, identifiers)
    # A consistent insert order prevents deadlocks between writers.
    if missing := sorted(identifier for identifier in identifiers if identifier not in rows):
        connection.execute(
            """
            INSERT INTO identifier (issuer, value) SELECT * FROM unnest(%s::text[], %s::text[])
            ON CONFLICT DO NOTHING
            """,
            _to_columns(missing),
        )
        rows |= find_subject_ids(connection, missing)
    return rows


def _to_columns(identifiers: Collection[Identifier]) -> list[list[str]]:
    return [
        [identifier.issuer for identifier in identifiers],
        [identifier.value for identifier in identifiers],
    ]


def has_other_sources(connection: Connection, source: str) -> bool:
    """Whether anything is stored that did not come from `source`."""
    query = """
        SELECT EXISTS (SELECT FROM demographics WHERE source <> %(source)s)
            OR EXISTS (SELECT FROM event WHERE source <> %(source)s)
    """
    return bool(fetch_scalar(connection, query, {"source": source}))
