"""The bounded cache of text embeddings, and the queue of patients whose cache needs warming."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import NamedTuple

from aida_history.database.connections import Connection, fetch_scalar

ACTIVE_PATIENT_WINDOW = timedelta(days=14)
"""A patient with an event this recent is likely to be the subject of a request."""

MAX_PER_PATIENT = 1024


class Embedding(NamedTuple):
    origin: str  # `record:revision`, from the as-of query.
    text_key: bytes
    vector: bytes


def read_embeddings(connection: Connection, subject_ids: list[int], encoder: str) -> bytes:
    """Return the concatenation of each cached text's key and vector."""
    [(joined,)] = connection.execute(
        """
        SELECT coalesce(string_agg(text_key || vector, ''), '') FROM (
            SELECT text_key, vector FROM embedding WHERE subject_id = ANY(%s) AND encoder = %s
            ORDER BY id DESC LIMIT %s
        ) AS newest
        """,
        [subject_ids, encoder, MAX_PER_PATIENT],
        binary=True,
    )
    return bytes(joined)


def store_embeddings(
    connection: Connection, encoder: str, embeddings: Sequence[Embedding], capacity: int
) -> None:
    """Cache `embeddings`, except those whose record has changed, and evict beyond `capacity`."""
    connection.execute(
        """
        INSERT INTO embedding (subject_id, record, revision, encoder, text_key, vector)
        SELECT subject_id, key, revision, %s, text_key, vector
        FROM unnest(%b::text[], %b::bytea[], %b::bytea[]) AS fresh (origin, text_key, vector)
        JOIN record ON key = split_part(origin, ':', 1)::uuid
                   AND revision = split_part(origin, ':', 2)::integer AND valid_until IS NULL
        FOR KEY SHARE OF record SKIP LOCKED
        ON CONFLICT DO NOTHING
        """,
        [encoder, *map(list, zip(*embeddings, strict=True))],
        prepare=False,
    )
    connection.execute(
        "DELETE FROM embedding WHERE id <= (SELECT max(id) FROM embedding) - %s",
        [capacity],
        prepare=False,
    )


def mark_active(connection: Connection, subject_ids: Collection[int]) -> None:
    if not subject_ids:
        return
    connection.execute(
        """
        INSERT INTO active_patient (subject_id) SELECT unnest(%s::bigint[])
        ON CONFLICT (subject_id) DO UPDATE SET touched_at = now(), warmed_for = ''
        """,
        [sorted(subject_ids)],
    )


def claim_active_patient(connection: Connection, encoder: str) -> list[int] | None:
    """Claim one active patient not yet warmed for `encoder`, and return its subject ids."""
    subject_ids: list[int] | None = fetch_scalar(
        connection,
        """
        UPDATE active_patient SET warmed_for = %(encoder)s WHERE subject_id = (
            SELECT subject_id FROM active_patient
            WHERE (warmed_for < %(encoder)s OR warmed_for > %(encoder)s)
              AND touched_at > now() - %(active)s
            LIMIT 1 FOR UPDATE SKIP LOCKED
        ) RETURNING linked(subject_id)
        """,
        {"encoder": encoder, "active": ACTIVE_PATIENT_WINDOW},
    )
    return subject_ids


def delete_inactive_queue_entries(connection: Connection) -> None:
    connection.execute(
        "DELETE FROM active_patient WHERE touched_at < now() - %s", [ACTIVE_PATIENT_WINDOW]
    )
