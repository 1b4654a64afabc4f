"""CDS Hooks queries: token replay protection, visit name lookup, and card feedback."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple
from uuid import UUID

import orjson

from aida_history.database.connections import Connection, fetch_scalar
from aida_history.patients.erasure import acquire_shared_erasure_lock

# A row is kept for an hour after its token expires, to tolerate clock skew on a gateway.
_CONSUME_TOKEN = """
WITH forgotten AS (
    DELETE FROM cds_token WHERE digest = ANY(ARRAY(
        SELECT digest FROM cds_token WHERE expires_at < now() - interval '1 hour'
        ORDER BY expires_at LIMIT 16 FOR UPDATE SKIP LOCKED
    ))
)
INSERT INTO cds_token VALUES (%s, %s) ON CONFLICT DO NOTHING
"""


_VISIT_NAME = """
SELECT name FROM unnest(%(names)s::text[]) WITH ORDINALITY AS asked (name, place)
WHERE EXISTS (
    SELECT FROM event WHERE subject_id = ANY(%(subjects)s) AND known_at >= %(since)s
    AND (encounter_id = name OR name = ANY(other_ids))
)
ORDER BY place LIMIT 1
"""


class Feedback(NamedTuple):
    prediction_id: UUID
    acted_at: datetime
    outcome: str
    reason: str | None


def consume_token(connection: Connection, issuer: str, jti: str, expires_at: float) -> bool:
    """Record the token `jti` as used. Return False if any gateway has already accepted it."""
    digest = sha256(orjson.dumps([issuer, jti])).digest()
    return (
        connection.execute(
            _CONSUME_TOKEN, [digest, datetime.fromtimestamp(expires_at, UTC)]
        ).rowcount
        == 1
    )


def find_visit_name_in_use(
    connection: Connection, subject_ids: list[int], names: list[str], since: datetime
) -> str | None:
    """Return the first of `names` that an event of `subject_ids` has referenced after `since`."""
    parameters = {"names": names, "subjects": subject_ids, "since": since}
    name: str | None = fetch_scalar(connection, _VISIT_NAME, parameters)
    return name


def record_feedback(
    connection: Connection, feedback: Iterable[Feedback], caller: str
) -> Counter[str]:
    """Store `feedback` and mark its cards as shown. Cards of other callers count as unknown."""
    counts = Counter(recorded=0, repeated=0, unknown=0)
    mark_shown = """
        UPDATE prediction SET shown = true
        WHERE id = %s AND caller = %s AND (code IS NOT NULL OR shortlist IS NOT NULL)
    """
    insert_feedback = "INSERT INTO cds_feedback VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING"
    with connection.transaction():
        acquire_shared_erasure_lock(connection)
        # A consistent lock order prevents deadlocks between writers.
        for entry in sorted(feedback, key=lambda entry: entry.prediction_id):
            if connection.execute(mark_shown, [entry.prediction_id, caller]).rowcount:
                counts[
                    "recorded"
                    if connection.execute(insert_feedback, entry).rowcount
                    else "repeated"
                ] += 1
            else:
                counts["unknown"] += 1
    return counts
