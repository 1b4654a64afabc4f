"""Prepared statements that are executed directly through libpq, for the queries of every Predict.

`Connection.execute` builds a cursor and its adapters for each call, and parses a query of over
4,096 bytes again each time. For these short queries, that takes most of the client's CPU time.
"""

import re
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from psycopg import abc, errors, pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGresult

from aida_history.database.connections import Connection

_PLACEHOLDER = re.compile(r"%\((\w+)\)s")
_SUCCESS = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)
_statement_numbers = count()


@dataclass(slots=True)
class _Session:
    """The state of one connection. It must not refer to the connection, which is a weak key."""

    transformer: abc.Transformer = field(default_factory=Transformer)
    prepared_names: set[bytes] = field(default_factory=set)


_sessions: WeakKeyDictionary[Connection, _Session] = WeakKeyDictionary()


class Statement:
    """A query with `%(name)s` placeholders. Postgres must be able to infer each one's type."""

    def __init__(self, query: str) -> None:
        names = list(dict.fromkeys(_PLACEHOLDER.findall(query)))
        self._query, self._parameter_names = query, names
        self._formats = [PyFormat.TEXT] * len(names)
        self._name = f"aida_{next(_statement_numbers)}".encode()
        self._sql = _PLACEHOLDER.sub(lambda match: f"${names.index(match[1]) + 1}", query).encode()

    def fetch_rows(self, connection: Connection, **parameters: Any) -> list[tuple[Any, ...]]:
        """Execute the statement in one round trip, and return all its rows."""
        # psycopg deallocates every statement after a rollback. Outside a transaction the resulting
        # error can be retried, but inside one it would abort the transaction.
        if connection.pgconn.transaction_status != pq.TransactionStatus.IDLE:
            return connection.execute(self._query, parameters, binary=True, prepare=True).fetchall()
        session = _sessions.get(connection) or _sessions.setdefault(connection, _Session())
        values = [parameters[name] for name in self._parameter_names]
        with connection.lock:
            try:
                return self._execute(connection, session, values)
            except errors.InvalidSqlStatementName:
                session.prepared_names.discard(self._name)
                return self._execute(connection, session, values)

    def _execute(
        self, connection: Connection, session: _Session, values: list[Any]
    ) -> list[tuple[Any, ...]]:
        pgconn, transformer = connection.pgconn, session.transformer
        if self._name not in session.prepared_names:
            _check_result(pgconn.prepare(self._name, self._sql))
            session.prepared_names.add(self._name)
        encoded = transformer.dump_sequence(values, self._formats)
        # The annotation in psycopg omits None, which is SQL's NULL.
        result = pgconn.exec_prepared(self._name, encoded, result_format=pq.Format.BINARY)  # type: ignore[arg-type]
        _check_result(result)
        transformer.set_pgresult(result)
        try:
            return transformer.load_rows(0, result.ntuples, tuple)
        finally:
            transformer.set_pgresult(None)


def _check_result(result: PGresult) -> None:
    if result.status in _SUCCESS:
        return
    error = errors.error_from_result(result)
    # An error without a SQLSTATE comes from libpq: the connection has failed.
    raise error if error.sqlstate else errors.OperationalError(str(error))
