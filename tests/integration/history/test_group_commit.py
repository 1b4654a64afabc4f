"""Group commit of the prediction log, and the prepared statements that it uses."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from aida_core.errors import NotFoundError
from aida_history import group_commit
from aida_history.audit.prediction_log import Entry, find_exchange
from aida_history.database.connections import Pool, connect, fetch_scalar
from aida_history.database.statements import Statement
from aida_history.group_commit import LogWriter
from support import wait_until

BLOCKED_COUNT_QUERY = """
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND wait_event_type = 'Lock'
"""


@pytest.fixture
def connection(database_url):
    with connect(database_url) as connection:
        yield connection


@pytest.fixture
def writer(database_url, connection):
    with closing(Pool(database_url, 4)) as pool:
        yield LogWriter(pool)


def append_entry(writer, **fields):
    required = {"id": uuid.uuid4(), "release": "lexical:1", "code": "J45", "trial": False}
    messages = {"request": b"\0\xff\\", "response": b""}
    entry = Entry(**dict.fromkeys(Entry.__annotations__) | required | messages | fields)
    return writer.append(entry, lambda: False)


@pytest.fixture
def append_as_group(writer, connection, database_url, monkeypatch):
    """Queue entries behind a blocked commit, and return their futures once all are done."""
    monkeypatch.setattr(group_commit, "STALL_TIMEOUT_SECONDS", 60)

    def append_all(field_sets):
        with ThreadPoolExecutor(20) as threads, connect(database_url) as lock_holder:  # noqa: SIM117
            with lock_holder.transaction():
                lock_holder.execute("LOCK prediction IN SHARE MODE")
                threads.submit(append_entry, writer)
                wait_until(lambda: fetch_scalar(connection, BLOCKED_COUNT_QUERY))
                futures = [threads.submit(append_entry, writer, **fields) for fields in field_sets]
                wait_until(lambda: len(writer._queue) == len(futures))
                assert not any(future.done() for future in futures)
        return futures

    return append_all


def test_concurrent_entries_share_one_transaction(append_as_group, connection):
    futures = append_as_group([{}] * 10)
    assert [future.result() for future in futures] == [True] * 10
    query = "SELECT count(*), count(DISTINCT xmin::text) FROM prediction"
    assert connection.execute(query).fetchone() == (11, 2)


def test_a_request_id_repeated_in_one_group_is_logged_once(append_as_group):
    futures = append_as_group([{"request_id": "same"}] * 3)
    assert sorted(future.result() for future in futures) == [False, False, True]


def test_a_rejected_entry_fails_only_its_own_call(append_as_group, connection):
    first, erased, last = append_as_group([{}, {"subject_id": 404}, {}])
    assert isinstance(erased.exception(), NotFoundError)
    assert first.result() and last.result()
    assert fetch_scalar(connection, "SELECT count(*) FROM prediction") == 3


def test_a_commit_blocked_on_one_patient_does_not_block_others(writer, connection, database_url):
    query = "INSERT INTO identifier (issuer, value) VALUES ('local', 'p') RETURNING id"
    subject_id = fetch_scalar(connection, query)
    with ThreadPoolExecutor() as threads, connect(database_url) as erasure, erasure.transaction():
        erasure.execute("SELECT FROM identifier FOR UPDATE")
        blocked = threads.submit(append_entry, writer, subject_id=subject_id)
        wait_until(lambda: fetch_scalar(connection, BLOCKED_COUNT_QUERY))
        assert append_entry(writer)
        assert not blocked.done()
    assert blocked.result()


def test_values_are_stored_unchanged(writer, connection):
    text = 'é "\\ {a,b} %(x)s'
    assert append_entry(writer, request_id=text, shortlist=[text, "NULL"], uncertainty=1 / 3)
    assert find_exchange(connection, text) == ("lexical:1", None, b"\0\xff\\", b"")
    row = connection.execute("SELECT shortlist, uncertainty FROM prediction").fetchone()
    assert row == ([text, "NULL"], 1 / 3)


def test_a_statement_works_in_a_transaction_and_after_deallocation(connection):
    statement = Statement("SELECT %(a)s::int + %(b)s::int * %(a)s::int")
    assert statement.fetch_rows(connection, a=2, b=3) == [(8,)]
    connection.execute("DEALLOCATE ALL")
    with connection.transaction():
        assert statement.fetch_rows(connection, a=1, b=3) == [(4,)]
    assert statement.fetch_rows(connection, a=2, b=4) == [(10,)]


def test_a_statement_on_a_terminated_connection_raises_operational_error(database_url, connection):
    statement = Statement("SELECT 1")
    with psycopg.connect(database_url, autocommit=True) as other:
        statement.fetch_rows(other)
        connection.execute("SELECT pg_terminate_backend(%s, 5000)", [other.info.backend_pid])
        with pytest.raises(psycopg.OperationalError):
            statement.fetch_rows(other)
        assert other.broken
