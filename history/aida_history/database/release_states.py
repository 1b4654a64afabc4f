"""Registered releases, their traffic states, and the audit log of state changes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Literal, NamedTuple

import psycopg

from aida_history.database.connections import Connection, fetch_scalar

State = Literal["live", "canary", "shadow", "previous", "ready", "retired"]

STATES_QUERY = "SELECT kind, version, state, share FROM release ORDER BY 1, 2"

_ROLLOUT_LOCK = 0xA1DA_F
_SELECT_RELEASES = "SELECT kind, version, state, share, succeeds, manifest FROM release"


class ReleaseRow(NamedTuple):
    kind: str
    version: int
    state: State
    share: float | None
    succeeds: int | None
    manifest: str


class ServingState(NamedTuple):
    kind: str
    version: int
    state: State
    share: float | None


class ReleaseEvent(NamedTuple):
    at: datetime
    release: str
    action: str
    actor: str
    detail: str


def add_release(connection: Connection, kind: str, version: int, manifest: str) -> bool:
    """Register a release as `ready`. Return False if it was already registered."""
    cursor = connection.execute(
        "INSERT INTO release (kind, version, state, manifest) VALUES (%s, %s, 'ready', %s)"
        " ON CONFLICT DO NOTHING",
        [kind, version, manifest],
    )
    return cursor.rowcount > 0


def list_release_rows(connection: Connection) -> list[ReleaseRow]:
    return [ReleaseRow(*row) for row in connection.execute(_SELECT_RELEASES + " ORDER BY 1, 2")]


def find_release(
    connection: Connection, kind: str, *, version: int | None = None, state: str | None = None
) -> ReleaseRow | None:
    query = _SELECT_RELEASES + " WHERE kind = %s AND (version = %s OR state = %s)"
    row = connection.execute(query, [kind, version, state]).fetchone()
    return ReleaseRow(*row) if row else None


def read_serving_states(connection: Connection) -> list[ServingState]:
    """Return every release's state without its manifest, which is cheap enough for each call."""
    return [ServingState(*row) for row in connection.execute(STATES_QUERY)]


def read_live_versions(connection: Connection) -> dict[str, int]:
    return {row.kind: row.version for row in read_serving_states(connection) if row.state == "live"}


def read_stored_manifest(connection: Connection, kind: str, version: int) -> str | None:
    query = "SELECT manifest FROM release WHERE kind = %s AND version = %s"
    manifest: str | None = fetch_scalar(connection, query, [kind, version])
    return manifest


@contextmanager
def acquire_rollout_lock(connection: Connection) -> Iterator[None]:
    """Hold the lock for state changes. It is session-level, so a killed process releases it."""
    connection.execute("SELECT pg_advisory_lock(%s)", [_ROLLOUT_LOCK])
    try:
        yield
    finally:
        with suppress(psycopg.OperationalError):
            connection.execute("SELECT pg_advisory_unlock(%s)", [_ROLLOUT_LOCK])


@contextmanager
def try_acquire_rollout_lock(connection: Connection) -> Iterator[bool]:
    """Try to take the rollout lock for this block, and yield whether it was acquired."""
    with connection.transaction():
        yield fetch_scalar(connection, "SELECT pg_try_advisory_xact_lock(%s)", [_ROLLOUT_LOCK])


def set_state(
    connection: Connection,
    kind: str,
    version: int,
    state: State,
    traffic_fraction: float | None = None,
) -> None:
    """Set a release's state. The previous holder of an exclusive `state` becomes `ready`."""
    update_prefix = (
        "UPDATE release SET state = %s, share = %s, changed_at = now() WHERE kind = %s AND "
    )
    if state not in ("ready", "retired"):
        connection.execute(update_prefix + "state = %s", ["ready", None, kind, state])
    connection.execute(update_prefix + "version = %s", [state, traffic_fraction, kind, version])


def set_succession(connection: Connection, kind: str, version: int, succeeds: int | None) -> None:
    query = "UPDATE release SET succeeds = %s WHERE kind = %s AND version = %s"
    connection.execute(query, [succeeds, kind, version])


def find_predecessor(connection: Connection, kind: str) -> ReleaseRow | None:
    """Return the release that the live one replaced, unless it is retired."""
    query = (
        " WHERE state <> 'retired' AND (kind, version) ="
        " (SELECT kind, succeeds FROM release WHERE kind = %s AND state = 'live')"
    )
    row = connection.execute(_SELECT_RELEASES + query, [kind]).fetchone()
    return ReleaseRow(*row) if row else None


def clear_rollback_target(connection: Connection, kind: str, version: int) -> None:
    query = "UPDATE release SET succeeds = NULL WHERE kind = %s AND succeeds = %s"
    connection.execute(query, [kind, version])


def lock_release_in_use(connection: Connection, kind: str, version: int) -> None:
    """Take a shared lock that marks the release as in use until `connection` closes."""
    connection.execute("SELECT pg_advisory_lock_shared(hashtext(%s), %s)", [kind, version])


def list_releases_in_use(connection: Connection) -> list[tuple[str, int]]:
    query = (
        "SELECT kind, version FROM release"
        " WHERE NOT pg_try_advisory_xact_lock(hashtext(kind), version)"
    )
    return [(kind, version) for kind, version in connection.execute(query)]


def log_release_event(
    connection: Connection, release: str, action: str, actor: str, detail: str
) -> None:
    query = "INSERT INTO release_event (release, action, actor, detail) VALUES (%s, %s, %s, %s)"
    connection.execute(query, [release, action, actor, detail])


def read_release_events(connection: Connection, max_count: int = 1000) -> list[ReleaseEvent]:
    """Return the newest `max_count` events, oldest first."""
    query = "SELECT at, release, action, actor, detail FROM release_event ORDER BY id DESC LIMIT %s"
    return [ReleaseEvent(*row) for row in connection.execute(query, [max_count])][::-1]
