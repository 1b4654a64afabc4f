"""Read the state that a prediction needs before routing, in one round trip to Postgres."""

from datetime import datetime
from typing import Any, NamedTuple

import orjson

from aida_history.audit.prediction_log import EXCHANGE_QUERY, Exchange
from aida_history.database.connections import Connection
from aida_history.database.release_states import STATES_QUERY, ServingState
from aida_history.database.statements import Statement
from aida_history.feeds.freshness import FRESHNESS_QUERY, Freshness
from aida_history.patients.lookup import PATIENT_QUERY
from aida_history.records import Identifier

_REQUEST_STATE = Statement(f"""
SELECT feeds.*, exchange.*, to_json(ARRAY(
    SELECT json_build_array(kind, version, state, share) FROM ({STATES_QUERY}) AS states
))::text, patient.*
FROM ({FRESHNESS_QUERY}) AS feeds
LEFT JOIN ({EXCHANGE_QUERY}) AS exchange ON true
LEFT JOIN ({PATIENT_QUERY}) AS patient ON true
""")


class RequestState(NamedTuple):
    feeds: Freshness
    exchange: Exchange | None  # The logged call with the same `request_id`.
    releases: list[ServingState]
    patient_row: tuple[Any, ...] | None  # The argument of `build_patient`.


def read_request_state(
    connection: Connection, request_id: str | None, identifier: Identifier | None, as_of: datetime
) -> RequestState:
    issuer, value = identifier or (None, None)
    [row] = _REQUEST_STATE.fetch_rows(
        connection, request_id=request_id, issuer=issuer, value=value, as_of=as_of
    )
    feeds, exchange, releases, patient = row[:2], row[2:6], row[6], row[7:]
    return RequestState(
        Freshness(*feeds),
        None if exchange[0] is None else Exchange(*exchange),
        [ServingState(*release) for release in orjson.loads(releases)],
        None if patient[0] is None else patient,
    )
