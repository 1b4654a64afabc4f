"""Backfill event fields from related records, regardless of their arrival order.

It runs after a batch commits, so the later of two concurrent writers sees both batches.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

from psycopg.rows import dict_row

from aida_history.database.connections import (
    Connection,
    encode_json,
    force_index_plans,
    format_array,
)
from aida_history.records import UNKNOWN_TIME, UNNAMED_DRUG, Drug, Record
from aida_preprocess.schema.events import Kind

CHIEF_COMPLAINT_CODE = "8661-1"

_KINDS = frozenset({Kind.VISIT, Kind.DIAGNOSIS, Kind.ALLERGY})
_Row = dict[str, Any]
_DERIVED_COLUMNS = ("occurred_at", "known_at", "encounter_id", "rank", "provisional", "text")

# The predicate of a partial index on `event`.
_IS_INCOMPLETE = f"""(undated OR diagnosis_links IS NOT NULL OR source_values IS NOT NULL
    OR (kind = 'note' AND code = '{CHIEF_COMPLAINT_CODE}'))"""

_INCOMPLETE_SUBJECTS = f"""
SELECT id FROM unnest(%s::bigint[]) AS id
WHERE (SELECT true FROM event WHERE subject_id = id AND {_IS_INCOMPLETE} LIMIT 1)
"""

_EVENTS = f"""
SELECT event.* FROM unnest(%s::bigint[]) AS id, LATERAL (
    SELECT ctid::text AS location, subject_id, replace(record::text, '-', '') AS record, kind, code,
           other_ids, undated, valid_until IS NULL AS is_current, diagnosis_links, source_values,
           {", ".join(_DERIVED_COLUMNS)}
    FROM event WHERE subject_id = id AND (kind IN ('visit', 'diagnosis') OR {_IS_INCOMPLETE})
    OFFSET 0
) AS event
ORDER BY subject_id, occurred_at, record
"""

_UPDATE = f"""
UPDATE event SET source_values = %(source_values)s::json,
    {", ".join(f"{column} = %({column})s" for column in _DERIVED_COLUMNS)}
WHERE subject_id = %(subject_id)s AND ctid = %(location)s::tid AND record = %(record)s::uuid
"""


def can_backfill_events(record: Record) -> bool:
    """Return whether `record` has an event that `backfill_events` reads or changes."""
    for event in record.events:
        if (
            event.kind in _KINDS
            or event.known_at == UNKNOWN_TIME
            or event.code == CHIEF_COMPLAINT_CODE
        ):
            return True
    return False


def backfill_events(connection: Connection, subject_ids: Collection[int]) -> None:
    """Derive the fields that visits and their events supply to each other, for `subject_ids`.

    The original values stay in `source_values`, so a correction undoes what was derived.
    """
    if not subject_ids:
        return
    with connection.transaction():
        force_index_plans(connection)
        rows = connection.execute(_INCOMPLETE_SUBJECTS, [format_array(subject_ids)]).fetchall()
        if not rows:
            return
        ids = [format_array(subject_id for (subject_id,) in rows)]
        connection.execute(
            "SELECT FROM identifier WHERE id = ANY(%s::bigint[]) ORDER BY id FOR NO KEY UPDATE", ids
        )
        with connection.cursor(row_factory=dict_row) as cursor:
            by_subject = groupby(cursor.execute(_EVENTS, ids), itemgetter("subject_id"))
            changes = [row for _, events in by_subject for row in _compute_changes(list(events))]
            cursor.executemany(_UPDATE, changes)


def _compute_changes(stored_rows: list[_Row]) -> Iterator[_Row]:
    originals = list(map(_restore_source_values, stored_rows))
    rows = [dict(row) for row in originals]
    visits = [r for r in rows if r["kind"] == Kind.VISIT and r["is_current"] and not r["undated"]]
    _link_diagnoses(rows, visits)
    _derive_times_from_visits(rows, visits)
    _copy_chief_complaints(rows)
    for stored, original, row in zip(stored_rows, originals, rows, strict=True):
        if any(row[column] != stored[column] for column in _DERIVED_COLUMNS):
            replaced = {c: original[c] for c in _DERIVED_COLUMNS if row[c] != original[c]}
            yield row | {"source_values": encode_json(replaced or None)}


def _restore_source_values(row: _Row) -> _Row:
    return row | {
        column: datetime.fromisoformat(value) if column.endswith("_at") else value
        for column, value in (row["source_values"] or {}).items()
    }


def _get_names(visit: _Row) -> list[str]:
    return list(filter(None, [visit["encounter_id"], *(visit["other_ids"] or ())]))


def _link_diagnoses(rows: list[_Row], visits: list[_Row]) -> None:
    """Assign a diagnosis with no visit to the earliest visit that lists it, and copy its rank."""
    diagnoses = defaultdict(list)
    for row in rows:
        if row["kind"] == Kind.DIAGNOSIS:
            diagnoses[row["record"]].append(row)
    for visit in visits:
        for key, (rank, provisional) in combine_links(visit["diagnosis_links"]).items():
            for row in diagnoses.get(key, ()):
                row["encounter_id"] = row["encounter_id"] or visit["encounter_id"]
                if row["encounter_id"] in _get_names(visit):
                    row["rank"] = rank or row["rank"]
                    row["provisional"] |= provisional


def combine_links(links: list[list[Any]] | None) -> dict[str, tuple[int | None, bool]]:
    """Map each record in a visit's `diagnosis_links` to its effective rank and provisional flag.

    Among several links to one record, a final link takes precedence, then the lowest rank.
    """
    ordered = sorted(links or (), key=lambda link: (link[2], link[1] is None, link[1] or 0))
    return {key: (rank, provisional) for key, rank, provisional in reversed(ordered)}


def _derive_times_from_visits(rows: list[_Row], visits: list[_Row]) -> None:
    """Date each undated event: it occurs at its onset or visit start, and is known at visit end."""
    by_name = {name: visit for visit in reversed(visits) for name in _get_names(visit)}
    for row in rows:
        if row["undated"] and (visit := by_name.get(row["encounter_id"])):
            if row["occurred_at"] == UNKNOWN_TIME:
                row["occurred_at"] = visit["occurred_at"]
            row["known_at"] = max(visit["known_at"], row["occurred_at"])


def _copy_chief_complaints(rows: list[_Row]) -> None:
    """Fill an empty visit text with the chief complaints noted while that visit was the latest."""
    visits = defaultdict(list)
    for row in rows:
        if row["kind"] == Kind.VISIT and row["is_current"]:
            for name in _get_names(row):
                visits[name].append(row)
    texts: dict[tuple[str, datetime], dict[str, None]] = defaultdict(dict)
    for row in rows:
        is_complaint = row["kind"] == Kind.NOTE and row["code"] == CHIEF_COMPLAINT_CODE
        if is_complaint and row["is_current"] and row["text"] and row["encounter_id"] in visits:
            same_name_visits = visits[row["encounter_id"]]
            started_visits = [
                visit for visit in same_name_visits if visit["occurred_at"] <= row["occurred_at"]
            ]
            visit = started_visits[-1] if started_visits else same_name_visits[0]
            texts[visit["encounter_id"], visit["occurred_at"]][row["text"]] = None
    for row in rows:
        if row["kind"] == Kind.VISIT and not row["text"]:
            row["text"] = (
                ". ".join(texts.get((row["encounter_id"], row["occurred_at"]), ())) or None
            )


def upsert_drugs(connection: Connection, drugs: Sequence[Drug]) -> int:
    """Upsert `drugs`, and return the number of rows inserted or changed."""
    if not drugs:
        return 0
    # A consistent lock order prevents deadlocks between writers.
    newest = sorted({drug.reference: drug[:4] for drug in drugs}.values())
    return connection.execute(
        """
        INSERT INTO drug SELECT * FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[])
        ON CONFLICT (reference) DO UPDATE
        SET system = excluded.system, code = excluded.code, title = excluded.title
        WHERE drug IS DISTINCT FROM excluded
        """,
        [list(column) for column in zip(*newest, strict=True)],
    ).rowcount


def resolve_drug_references(
    connection: Connection, records: Sequence[Record], drugs: Sequence[Drug]
) -> None:
    """Copy the code and title of stored drugs to the orders that reference them."""
    unresolved = {
        event.code for record in records for event in record.events if event.system == UNNAMED_DRUG
    }
    if references := [*unresolved, *(drug.reference for drug in drugs)]:
        connection.execute(
            """
            UPDATE event SET system = drug.system, code = drug.code, title = drug.title FROM drug
            WHERE event.system = 'fhir:Medication' AND event.code = reference
              AND event.code = ANY(%(references)s) AND reference = ANY(%(references)s)
            """,
            {"references": references},
            prepare=False,
        )
