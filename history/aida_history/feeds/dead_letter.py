"""Dead letters: feed messages with a rejected part, stored in Postgres for replay."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from aida_core.errors import NotFoundError
from aida_history.database.connections import Connection
from aida_history.ingest.loader import Fault
from aida_history.patients.erasure import (
    acquire_shared_erasure_lock,
    find_erased_identifiers,
    is_message_erased,
)
from aida_history.patients.lookup import register_identifiers
from aida_history.records import NO_SUBJECT, Identifier


class Message(NamedTuple):
    topic: str
    position: str
    payload: bytes


def store_dead_letter(
    connection: Connection,
    feed: str,
    source_config: dict[str, Any],
    message: Message,
    faults: Sequence[Fault],
    subjects: set[Identifier],
) -> None:
    """Upsert `message`, unless it names an erased patient. `subjects` are its records' subjects."""
    digest = sha256(message.payload).digest()
    subjects = (subjects | {fault.subject for fault in faults if fault.subject}) - {NO_SUBJECT}
    first, other_count = faults[0].rejection, len(faults) - 1
    reason = ": ".join(filter(None, [first.part, first.reason]))
    with connection.transaction():
        acquire_shared_erasure_lock(connection)
        if find_erased_identifiers(connection, subjects) or is_message_erased(connection, digest):
            # A replay may be the first conversion that identifies the patient.
            query = "DELETE FROM set_aside WHERE feed = %s AND digest = %s"
            connection.execute(query, [feed, digest])
            return
        ids = register_identifiers(connection, subjects)
        connection.execute(
            """
            INSERT INTO set_aside (feed, topic, position, payload, digest, reason, reading,
                                   subject_ids, unattributed, disputed_ids)
            VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, %s)
            ON CONFLICT (feed, digest) DO UPDATE
            SET reason = excluded.reason, reading = excluded.reading,
                subject_ids = excluded.subject_ids, unattributed = excluded.unattributed,
                disputed_ids = excluded.disputed_ids
            """,
            [
                feed,
                *message,
                digest,
                reason + (f" (and {other_count} more)" if other_count else ""),
                Jsonb(source_config),
                list(ids.values()),
                any(fault.subject is None for fault in faults),
                [ids[fault.subject] for fault in faults if fault.disputed and fault.subject],
            ],
        )


def list_dead_letters(connection: Connection, feed: str | None = None) -> list[dict[str, Any]]:
    """List dead letters, oldest first, without their payloads."""
    query = """
        SELECT id, received_at, feed, position, reason FROM set_aside
        WHERE feed = coalesce(%s, feed) ORDER BY id
    """
    with connection.cursor(row_factory=dict_row) as cursor:
        return cursor.execute(query, [feed]).fetchall()


def fetch_dead_letter(
    connection: Connection, dead_letter_id: int
) -> tuple[str, dict[str, Any], Message]:
    """Return a dead letter's feed name, source configuration and message."""
    query = "SELECT feed, reading, topic, position, payload FROM set_aside WHERE id = %s"
    if row := connection.execute(query, [dead_letter_id]).fetchone():
        return row[0], row[1], Message(*row[2:])
    raise NotFoundError(f"no message {dead_letter_id} is set aside")


def discard_dead_letters(connection: Connection, dead_letter_ids: Sequence[int]) -> int:
    """Delete all of `dead_letter_ids` or none: one unknown ID suggests other typing errors."""
    with connection.transaction():
        query = "DELETE FROM set_aside WHERE id = ANY(%s) RETURNING id"
        deleted_ids = {
            dead_letter_id
            for (dead_letter_id,) in connection.execute(query, [list(dead_letter_ids)])
        }
        if unknown := set(dead_letter_ids) - deleted_ids:
            raise NotFoundError(f"no message {min(unknown)} is set aside; nothing was discarded")
    return len(deleted_ids)
