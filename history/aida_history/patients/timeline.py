"""The as-of query: what was known about a patient at a given time, for Predict and training."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from psycopg.rows import dict_row

from aida_history.database.connections import Connection, format_array
from aida_history.database.statements import Statement
from aida_history.records import UNKNOWN_TIME

WINDOW_DAYS = 730
MAX_EVENTS = 10_000
MAX_TEXT_BYTES = 2_000_000
"""Bounds the cost of one call. It is far more than any release reads."""

MAX_OPEN_STAY = timedelta(days=30)
"""How long a visit is in progress if its source says that it is, and never closes it."""

MAX_OPEN_VISIT = timedelta(days=1)
"""How long a visit is in progress if its source gives neither a status nor an end."""

_AS_OF = Statement("""
WITH stored AS (
    SELECT event.* FROM unnest(%(subjects)s::bigint[]) AS subject, LATERAL (
        SELECT * FROM event WHERE subject_id = subject AND known_at BETWEEN %(since)s AND %(as_of)s
        AND (valid_from IS NULL OR valid_from < %(as_of)s)
        AND (valid_until IS NULL OR valid_until >= %(as_of)s) OFFSET 0
    ) AS event
), visits AS MATERIALIZED (
    SELECT visit.* FROM unnest(%(subjects)s::bigint[]) AS subject, LATERAL (
        SELECT subject_id, record, revision, occurred_at,
               array_prepend(encounter_id, other_ids) AS names,
               %(infers)s AND %(as_of)s BETWEEN occurred_at AND CASE
                   WHEN in_progress THEN greatest(known_at, occurred_at + %(max_stay)s::interval)
                   WHEN in_progress IS NULL AND known_at = occurred_at
                       THEN occurred_at + %(max_visit)s::interval
                   ELSE known_at END AS is_inferred
        FROM event WHERE subject_id = subject AND kind = 'visit' AND known_at >= %(since)s
        AND valid_until IS NULL AND NOT undated OFFSET 0
    ) AS visit
), own AS (
    SELECT * FROM visits WHERE is_inferred OR %(encounter)s = ANY(names)
    ORDER BY occurred_at > %(as_of)s + interval '1 day',
             abs(extract(epoch FROM occurred_at - %(as_of)s)), subject_id
    LIMIT 1
), bounds AS MATERIALIZED (
    SELECT (SELECT occurred_at FROM own) AS visit_began,
           coalesce((SELECT names FROM own), ARRAY[%(encounter)s])
               || ARRAY(SELECT unnest(names) FROM visits WHERE is_inferred) AS own_names,
           -- Another of the patient's hospitals may use the same name for an unrelated visit.
           ARRAY(SELECT visits.subject_id FROM visits, own
                 WHERE visits.names && own.names AND visits.subject_id <> own.subject_id
                   AND abs(extract(epoch FROM visits.occurred_at - own.occurred_at)) > 86400
           ) AS namesakes,
           -- An HL7 sender may reuse the name of an earlier visit, whose events are history.
           coalesce((SELECT own.occurred_at - interval '1 day' FROM visits, own
                     WHERE visits.names && own.names AND visits.subject_id = own.subject_id
                       AND visits.record = own.record AND visits.revision <> own.revision
                       AND visits.occurred_at < own.occurred_at LIMIT 1
           ), '-infinity') AS tied_since
), placed AS (
    SELECT stored.*, tied, visit_began, tied AND occurred_at >= coalesce(
        visit_began - interval '1 day', %(as_of)s - interval '30 days'
    ) AS present
    FROM stored, bounds, LATERAL (
        SELECT coalesce(encounter_id = ANY(own_names), false) AND subject_id <> ALL(namesakes)
               AND known_at >= tied_since
    ) AS own_visit (tied)
), known AS (
    SELECT * FROM placed
    WHERE CASE
        -- Measurements precede a diagnosis. This visit's vitals may be timed exactly at as_of.
        WHEN kind IN ('lab', 'vital', 'report') THEN
            known_at < %(as_of)s OR (present AND kind = 'vital' AND known_at = %(as_of)s)
        -- Other kinds can reveal it: hidden if tied to this visit or written since its start.
        ELSE NOT tied AND known_at < least(%(as_of)s, visit_began)
    END
    AND (%(kinds)s::text[] IS NULL OR kind = ANY(%(kinds)s))
    -- Events of a later visit stay hidden, regardless of their onset date.
    AND (tied OR NOT coalesce(encounter_id IN (
        SELECT name FROM visits, unnest(names) AS name
        GROUP BY name HAVING min(occurred_at) > %(as_of)s
    ), false))
), visible AS (
    SELECT kind, occurred_at, known_at, encounter_id, system, code, title, text, anamnesis,
           examination, specialty, value, comparator, unit, low, high, flag, original_code,
           other_ids, rank,
           nullif(provisional, false) AS provisional, nullif(present, false) AS present,
           CASE WHEN coalesce(text, anamnesis, examination) IS NOT NULL
               THEN record || ':' || revision END AS origin,
           row_number() OVER newest AS place,
           sum(octet_length(concat(title, text, anamnesis, examination))) OVER newest AS size
    FROM (
        SELECT * FROM known WHERE NOT restated
        UNION ALL (
            SELECT DISTINCT ON (occurred_at, kind, code, title, value, text) * FROM known
            WHERE restated
            ORDER BY occurred_at, kind, code, title, value, text, present DESC, known_at, record
        )
    ) AS once
    -- Content breaks ties, so the result is independent of load order.
    WINDOW newest AS (
        ORDER BY occurred_at DESC, kind COLLATE "C", code COLLATE "C", title COLLATE "C", value,
                 text COLLATE "C", record
        ROWS UNBOUNDED PRECEDING
    )
)
SELECT convert_to(json_strip_nulls(coalesce(json_agg(visible ORDER BY place) FILTER (
           WHERE place <= %(events)s AND size <= %(size)s), '[]'))::text, 'UTF8'),
       count(*), coalesce(max(place) > %(events)s OR max(size) > %(size)s, false), max(known_at)
FROM visible
""")


class Timeline(NamedTuple):
    events: bytes = b"[]"  # A JSON list, newest first.
    event_count: int = 0
    is_truncated: bool = False  # The oldest events exceed the limits and are omitted from `events`.
    newest: datetime | None = None


def read_timeline(
    connection: Connection,
    subject_ids: list[int],
    as_of: datetime,
    *,
    encounter_id: str | None = None,
    infer_encounter: bool = False,
    window_days: int = WINDOW_DAYS,
    kinds: Iterable[str] | None = None,
) -> Timeline:
    """Events that became known in the window before `as_of`, for the visit `encounter_id`.

    With `infer_encounter` and no `encounter_id`, that visit is a stored one that is in progress.
    """
    parameters = {
        "subjects": format_array(subject_ids),
        "as_of": as_of,
        "since": as_of - timedelta(days=window_days),
        "encounter": encounter_id,
        "infers": infer_encounter and not encounter_id,
        "max_stay": MAX_OPEN_STAY,
        "max_visit": MAX_OPEN_VISIT,
        "kinds": None if kinds is None else format_array(kinds),
        "events": MAX_EVENTS,
        "size": MAX_TEXT_BYTES,
    }
    [row] = _AS_OF.fetch_rows(connection, **parameters)
    return Timeline(*row)


def read_undated(connection: Connection, subject_ids: list[int]) -> list[dict[str, Any]]:
    """Return the events with no known time, which the as-of query never returns."""
    query = """
        SELECT kind, system, code, title, text, value, comparator, unit FROM event
        WHERE subject_id = ANY(%s) AND known_at = %s AND valid_until IS NULL
        ORDER BY kind, code, title, record LIMIT %s
    """
    with connection.cursor(row_factory=dict_row) as cursor:
        return cursor.execute(query, [subject_ids, UNKNOWN_TIME, MAX_EVENTS]).fetchall()
