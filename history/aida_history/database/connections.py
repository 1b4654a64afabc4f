"""Connections to Postgres, and the schema's migrations."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from typing import Any

import orjson
import psycopg
from psycopg import sql
from psycopg.adapt import PyFormat
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from aida_core.errors import (
    AidaError,
    FailedPreconditionError,
    InvalidInputError,
    SchemaVersionError,
    UnavailableError,
)

Connection = psycopg.Connection[tuple[Any, ...]]

CONNECT_TIMEOUT_SECONDS = 2
READ_TIMEOUT_SECONDS, WRITE_TIMEOUT_SECONDS = 5, 300
"""Maximum time for which a server thread may hold a pooled connection."""

_STALL_THRESHOLD_SECONDS = 0.5
_MIGRATION_LOCK = 0xA1DA
_MIGRATIONS = sorted((files("aida_history") / "migrations").iterdir(), key=lambda file: file.name)

_CONNECTION_OPTIONS: dict[str, Any] = {
    "autocommit": True,
    "client_encoding": "utf8",
    "connect_timeout": CONNECT_TIMEOUT_SECONDS,
    "tcp_user_timeout": 10_000,  # With keepalives, this detects an unreachable host.
    "keepalives_idle": 10,
    "application_name": "aida",
}


def _configure(connection: Connection) -> None:
    # A response implies a durable log entry, even if the server disables synchronous commits.
    connection.execute(
        "SELECT set_config('TimeZone', 'UTC', false), set_config('jit', 'off', false),"
        " CASE current_setting('synchronous_commit') WHEN 'off'"
        " THEN set_config('synchronous_commit', 'on', false) END"
    )


def _configure_for_serving(connection: Connection) -> None:
    _configure(connection)
    # Planning the as-of query over 16 partitions takes longer than running it.
    connection.execute("SET plan_cache_mode = force_generic_plan")
    connection.execute("SET client_connection_check_interval = 200")  # Milliseconds.


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Convert psycopg errors to `AidaError`s that quote no row data."""
    try:
        yield
    except psycopg.OperationalError as error:
        # Without a SQLSTATE the message comes from libpq and describes only the connection.
        cause = error.sqlstate or str(error).partition("\n")[0]
        raise UnavailableError(f"Postgres is unavailable: {cause}") from None
    except psycopg.DatabaseError as error:  # Its text may quote a row.
        cause = f"{type(error).__name__} ({error.sqlstate})"
        raise AidaError(f"Postgres refused a statement: {cause}") from None


@contextmanager
def connect(url: str, *, require_current_schema: bool = True) -> Iterator[Connection]:
    """Yield a connection in autocommit mode. It never migrates: see `migrate_schema`."""
    try:
        conninfo_to_dict(url)
    except psycopg.ProgrammingError:  # Its text would quote the password.
        raise InvalidInputError("AIDA_DATABASE_URL: not a postgresql:// URL") from None
    with translate_database_errors(), psycopg.connect(url, **_CONNECTION_OPTIONS) as connection:
        _configure(connection)
        if require_current_schema:
            check_schema_version(connection)
        yield connection


class Pool:
    """A thread-safe connection pool that reconnects after an outage.

    A connection held past its timeout has its socket shut down. That wakes the blocked thread and
    makes Postgres cancel the query, so a stalled server fails calls instead of hanging them.
    """

    def __init__(self, url: str, size: int, *, reads: bool = True) -> None:
        self._pool = ConnectionPool(
            url,
            kwargs=_CONNECTION_OPTIONS,
            configure=_configure_for_serving if reads else _configure,
            min_size=1,
            max_size=size,
            timeout=CONNECT_TIMEOUT_SECONDS,
            reconnect_timeout=CONNECT_TIMEOUT_SECONDS,  # A longer backoff would delay recovery.
            open=True,
        )
        self._timeout_seconds = READ_TIMEOUT_SECONDS if reads else WRITE_TIMEOUT_SECONDS
        self._checked_out: dict[Connection, tuple[float, Callable[[], bool] | None]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._abort_overdue_connections, daemon=True).start()

    @contextmanager
    def connection(self, is_abandoned: Callable[[], bool] | None = None) -> Iterator[Connection]:
        """Yield a pooled connection. Its query is aborted once `is_abandoned` returns true."""
        with translate_database_errors():
            connection, acquired_at = self._pool.getconn(), time.monotonic()
            self._checked_out[connection] = acquired_at, is_abandoned
            try:
                yield connection
            finally:
                with self._lock:
                    was_aborted = self._checked_out.pop(connection, None) is None
                is_broken = connection.broken and (
                    not was_aborted or time.monotonic() - acquired_at > _STALL_THRESHOLD_SECONDS
                )
                if was_aborted:
                    connection.close()
                self._pool.putconn(connection)
                if is_broken:  # The idle connections are probably broken too.
                    self._pool.drain()

    def _abort_overdue_connections(self) -> None:
        while not self._pool.closed:
            time.sleep(0.1)
            with self._lock:
                for connection, (acquired_at, is_abandoned) in list(self._checked_out.items()):
                    held_seconds = time.monotonic() - acquired_at
                    # Letting a short query finish is cheaper than reconnecting.
                    if held_seconds > self._timeout_seconds or (
                        held_seconds > 0.1 and is_abandoned and is_abandoned()
                    ):
                        del self._checked_out[connection]
                        _abort_connection(connection)

    def close(self) -> None:
        self._pool.close()


def _abort_connection(connection: Connection) -> None:
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as connection_socket,
    ):
        connection_socket.shutdown(socket.SHUT_RDWR)


def check_schema_version(connection: Connection) -> None:
    """Raise SchemaVersionError unless exactly this version's migrations have been applied."""
    actual, required = _read_schema_version(connection), len(_MIGRATIONS)
    if actual != required:
        remedy = "run `aida migrate`" if actual < required else "upgrade aida-triton"
        raise SchemaVersionError(
            f"the database has schema version {actual}, and this aida requires {required}: {remedy}"
        )


def migrate_schema(url: str) -> None:
    """Apply the missing migrations in one transaction. Concurrent calls are safe."""
    with connect(url, require_current_schema=False) as connection, connection.transaction():
        if _read_schema_version(connection) < len(_MIGRATIONS):
            if connection.info.parameter_status("server_encoding") != "UTF8":
                raise FailedPreconditionError("the database's encoding must be UTF8")
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
            connection.execute("CREATE TABLE IF NOT EXISTS migration (version integer PRIMARY KEY)")
            applied = _read_schema_version(connection)
            for version, script in enumerate(_MIGRATIONS[applied:], applied + 1):
                connection.execute(script.read_bytes())
                connection.execute("INSERT INTO migration VALUES (%s)", [version])
        check_schema_version(connection)


def fetch_scalar(connection: Connection, query: str, parameters: Any = None) -> Any:
    """Return the first column of the first row, or None if there is no row."""
    row = connection.execute(query, parameters).fetchone()
    return row[0] if row else None


def format_array(values: Iterable[int | str]) -> str:
    """Format numbers or alphanumeric strings as an array literal, which is faster than a list."""
    return "{" + ",".join(map(str, values)) + "}"


def encode_json(value: Any) -> str | None:
    """Encode `value` as a JSON parameter; None stays SQL's NULL."""
    return None if value is None else orjson.dumps(value).decode()


def copy_rows(
    connection: Connection,
    table: str,
    column_types: Mapping[str, str],
    rows: Sequence[Sequence[Any]],
) -> None:
    """Insert `rows`, whose values are in the order of `column_types`, with a binary COPY."""
    if not rows:
        return
    cursor = connection.cursor()
    # By default COPY takes a pure-Python dumper for bytea. This is the compiled one.
    cursor.adapters.register_dumper(None, cursor.adapters.get_dumper(bytes, PyFormat.BINARY))
    with cursor.copy(_build_copy_statement(table, *column_types)) as stream:
        stream.set_types(list(column_types.values()))
        for row in rows:
            stream.write_row(row)


@cache
def _build_copy_statement(table: str, *columns: str) -> bytes:
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT BINARY)")
    names = sql.SQL(", ").join(map(sql.Identifier, columns))
    return statement.format(sql.Identifier(table), names).as_bytes(None)


def force_index_plans(connection: Connection) -> None:
    """Allow only index lookups in query plans, until the transaction ends.

    Otherwise a prepared statement that was planned while a table was small would scan all of it.
    """
    connection.execute(
        "SELECT set_config('enable_seqscan', 'off', true),"
        " set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true)"
    )


def _read_schema_version(connection: Connection) -> int:
    if fetch_scalar(connection, "SELECT to_regclass('migration')") is None:
        return 0
    return int(fetch_scalar(connection, "SELECT coalesce(max(version), 0) FROM migration"))
