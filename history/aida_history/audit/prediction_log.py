"""The prediction log: every answer and abstention, committed before it is sent."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import NamedTuple
from uuid import UUID

import orjson
from psycopg import errors

from aida_core.errors import NotFoundError
from aida_history.database.connections import Connection, translate_database_errors
from aida_history.database.statements import Statement

EXCHANGE_QUERY = """
SELECT release, subject_id, request, response FROM prediction WHERE request_id = %(request_id)s
"""


@dataclass(frozen=True, kw_only=True)
class Entry:
    id: UUID
    request_id: str | None
    subject_id: int | None
    encounter_id: str | None
    release: str
    age: int | None
    sex: str | None
    uncertainty: float | None
    code: str | None
    abstention: str | None
    doctor_code: str | None
    doctor_system: str | None
    shown: bool | None
    caller: str
    request: bytes
    response: bytes
    trial: bool = False
    shortlist: list[str] | None = None


class Exchange(NamedTuple):
    release: str
    subject_id: int | None
    request: bytes
    response: bytes


_COLUMNS = ", ".join(field.name for field in fields(Entry))
# All gateways insert in the same order, so groups with the same request ids cannot deadlock.
_APPEND = Statement(f"""
INSERT INTO prediction ({_COLUMNS})
SELECT {_COLUMNS} FROM json_populate_recordset(NULL::prediction, %(entries)s::json)
ORDER BY request_id
ON CONFLICT (request_id) DO NOTHING RETURNING id
""")


def append_entries(connection: Connection, entries: Sequence[Entry]) -> set[UUID]:
    """Insert `entries` atomically. Return the ids of those with a new `request_id`."""
    document = orjson.dumps(entries, default=lambda value: "\\x" + value.hex()).decode()
    with translate_database_errors():
        try:
            return {entry_id for (entry_id,) in _APPEND.fetch_rows(connection, entries=document)}
        except errors.ForeignKeyViolation:
            raise NotFoundError("patient: was erased during this call") from None


def find_exchange(connection: Connection, request_id: str | None) -> Exchange | None:
    row = connection.execute(EXCHANGE_QUERY, {"request_id": request_id}).fetchone()
    return Exchange(*row) if row else None


def append_shadow(
    connection: Connection, prediction_id: UUID, release: str, code: str | None
) -> None:
    """Log a shadow release's answer, unless the patient has been erased since the prediction."""
    with suppress(errors.ForeignKeyViolation):
        query = "INSERT INTO shadow_prediction VALUES (%s, %s, %s) ON CONFLICT DO NOTHING"
        connection.execute(query, [prediction_id, release, code])
