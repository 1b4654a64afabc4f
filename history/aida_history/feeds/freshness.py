"""The progress of each configured feed, and whether the history is stale."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from psycopg.rows import dict_row

from aida_history.database.connections import Connection, fetch_scalar
from aida_history.feeds.silence import HISTORY_WEEKS, SLOT, estimate_silence_timeout

ACCEPTED_SILENCE_DURATION = timedelta(days=1)

_SILENT_AT = """greatest(
    last_message_at + coalesce(quiet_after, greatest(learned_quiet_after, stale_after)),
    silence_accepted_until
)"""
_FEEDS = f"""
SELECT name, sum(lag)::bigint AS lag, min(current_at) AS current_at, last_message_at,
       sum(lost_offsets)::bigint AS lost_offsets, {_SILENT_AT} AS silent_at,
       least(min(current_at) + stale_after, {_SILENT_AT},
             min(current_at) FILTER (WHERE lost_offsets IS NOT NULL)) AS trusted_until
FROM feed JOIN feed_part ON feed = name GROUP BY name
"""
FRESHNESS_QUERY = f"""
SELECT min(current_at), coalesce(min(trusted_until) < least(%(as_of)s, now()), false)
FROM ({_FEEDS}) AS feeds
"""


class Feed(NamedTuple):
    name: str
    stale_after: timedelta
    quiet_after: timedelta | None = None  # Overrides the silence timeout that is learned.


class Progress(NamedTuple):
    lag: int | None  # Unconsumed messages, if known.
    current_for: timedelta | None  # Every message older than this is stored.


class Freshness(NamedTuple):
    current_at: datetime | None = None  # None without feeds.
    stale: bool = False


def register_feed(connection: Connection, feed: Feed, parts: Collection[str]) -> None:
    """Register `feed` and its `parts`. A restart does not advance `current_at`."""
    with connection.transaction():
        connection.execute(
            """
            INSERT INTO feed (name, stale_after, quiet_after) VALUES (%s, %s, %s)
            ON CONFLICT (name) DO UPDATE
            SET stale_after = excluded.stale_after, quiet_after = excluded.quiet_after
            """,
            feed,
        )
        connection.execute(
            """
            INSERT INTO feed_part (feed, part, current_at)
            SELECT %(feed)s, unnest(%(parts)s::text[]),
                   coalesce((SELECT min(current_at) FROM feed_part WHERE feed = %(feed)s), now())
            ON CONFLICT DO NOTHING
            """,
            {"feed": feed.name, "parts": sorted(parts)},
        )
        query = "DELETE FROM feed_part WHERE feed = %s AND part <> ALL(%s)"
        connection.execute(query, [feed.name, list(parts)])


def report_progress(
    connection: Connection, name: str, parts: Mapping[str, Progress], *, received: bool
) -> None:
    """Store the progress of `parts`, using only the database's clock."""
    with connection.cursor() as cursor:
        cursor.executemany(
            """
            UPDATE feed_part SET lag = %s, current_at = greatest(
                current_at, CASE WHEN lost_offsets IS NULL THEN now() - %s::interval END
            )
            WHERE feed = %s AND part = %s
            """,
            [(*progress, name, part) for part, progress in sorted(parts.items())],
        )
    if received:
        _record_activity(connection, name)


def _record_activity(connection: Connection, name: str) -> None:
    """Record that feed `name` received a message, and update its silence timeout once a slot."""
    with connection.transaction():
        is_new_slot = connection.execute(
            """
            WITH updated AS (
                UPDATE feed SET last_message_at = now(), silence_accepted_until = NULL
                WHERE name = %s RETURNING name
            )
            INSERT INTO feed_activity SELECT name, date_bin(%s, now(), 'epoch') FROM updated
            ON CONFLICT DO NOTHING
            """,
            [name, SLOT],
        ).rowcount
        if not is_new_slot:
            return
        query = "DELETE FROM feed_activity WHERE feed = %s AND slot < now() - %s"
        connection.execute(query, [name, timedelta(weeks=HISTORY_WEEKS, days=1)])
        query = "SELECT array_agg(slot ORDER BY slot) FROM feed_activity WHERE feed = %s"
        timeout = estimate_silence_timeout(fetch_scalar(connection, query, [name]))
        query = "UPDATE feed SET learned_quiet_after = %s WHERE name = %s"
        connection.execute(query, [timeout, name])


def read_offsets(connection: Connection, name: str) -> dict[str, int]:
    """Return the next Kafka offset of each partition that feed `name` has read."""
    query = "SELECT part, next_offset FROM feed_part WHERE feed = %s AND next_offset IS NOT NULL"
    return dict(connection.execute(query, [name]).fetchall())


def store_offsets(
    connection: Connection, name: str, offsets: Mapping[str, int], lost_counts: Mapping[str, int]
) -> None:
    """Store each partition's next offset, atomically with the count of offsets lost before it."""
    with connection.cursor() as cursor:
        cursor.executemany(
            """
            UPDATE feed_part SET next_offset = %(offset)s, lost_offsets = coalesce(
                lost_offsets + %(lost)s::bigint, %(lost)s::bigint, lost_offsets
            )
            WHERE feed = %(feed)s AND part = %(part)s AND next_offset IS DISTINCT FROM %(offset)s
            """,
            [
                {"feed": name, "part": part, "offset": offset, "lost": lost_counts.get(part)}
                for part, offset in sorted(offsets.items())
            ],
        )


def accept_gap(connection: Connection, name: str) -> dict[str, Any] | None:
    """Accept the lost offsets and the present silence of feed `name`. None if it is unknown."""
    with connection.transaction():
        connection.execute("SELECT FROM feed_part WHERE feed = %s ORDER BY part FOR UPDATE", [name])
        query = f"SELECT lost_offsets, silent_at < now() FROM ({_FEEDS}) AS feeds WHERE name = %s"
        if not (row := connection.execute(query, [name]).fetchone()):
            return None
        lost_count, is_silent = row
        connection.execute("UPDATE feed_part SET lost_offsets = NULL WHERE feed = %s", [name])
        if is_silent:
            query = "UPDATE feed SET silence_accepted_until = now() + %s WHERE name = %s"
            connection.execute(query, [ACCEPTED_SILENCE_DURATION, name])
    return {"lost_offsets": lost_count, "silence": is_silent}


def remove_feed(connection: Connection, name: str) -> bool:
    return connection.execute("DELETE FROM feed WHERE name = %s", [name]).rowcount > 0


def read_freshness(connection: Connection, as_of: datetime) -> Freshness:
    """Return the freshness at `as_of`. A time before a feed stalled is not stale."""
    [row] = connection.execute(FRESHNESS_QUERY, {"as_of": as_of})
    return Freshness(*row)


def list_feed_statuses(connection: Connection) -> list[dict[str, Any]]:
    query = f"""
        SELECT name, trusted_until < now() AS stalled, lag, current_at, last_message_at,
               (SELECT count(*) FROM set_aside WHERE feed = name) AS set_aside,
               lost_offsets, silent_at
        FROM ({_FEEDS}) AS feeds ORDER BY name
    """
    with connection.cursor(row_factory=dict_row) as cursor:
        return cursor.execute(query).fetchall()
