"""Feeds in threads, against Postgres and librdkafka's test cluster on loopback."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka import Producer

from aida_cli.commands.history.feeds import read_properties
from aida_core.errors import InvalidInputError
from aida_history.database.connections import Pool, fetch_scalar
from aida_history.feeds import dead_letter, freshness
from aida_history.feeds.freshness import Feed, Progress
from aida_history.feeds.kafka import KafkaFeed
from aida_history.feeds.mllp import MAX_CONNECTIONS, MllpFeed
from aida_history.records import SourceConfig
from messages import build_result_message
from support import build_event_line, wait_until

FEED = Feed("feed", timedelta(minutes=15))
READING = SourceConfig("local", "UTC")


@contextmanager
def run_in_thread(database_url, run_feed):
    stopping = threading.Event()
    with closing(Pool(database_url, 4, reads=False)) as pool:
        thread = threading.Thread(target=run_feed, args=[pool, stopping])
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()


@pytest.fixture
def producer():
    return Producer({"test.mock.num.brokers": 1, "log_level": 3})


def run_kafka(database_url, producer, properties=None):
    [broker] = producer.list_topics("topic", 10).brokers.values()
    settings = {"bootstrap.servers": f"{broker.host}:{broker.port}", "group.protocol": "consumer"}
    return run_in_thread(
        database_url,
        lambda pool, stopping: KafkaFeed(pool, FEED, READING, ["topic"]).run(
            settings | (properties or {}), stopping
        ),
    )


@contextmanager
def run_mllp(database_url, store, idle_timeout=timedelta(hours=1)):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = reserved.getsockname()

    def run_feed(pool, stopping):
        listener = MllpFeed(pool, FEED, READING, lambda _: True, idle_timeout)
        asyncio.run(listener.run(*address, stopping))

    with run_in_thread(database_url, run_feed), ExitStack() as connections:
        wait_until(lambda: freshness.list_feed_statuses(store.connection))
        yield lambda: connections.enter_context(socket.create_connection(address, 20))


def send_payloads(producer, *payloads, key=None):
    for payload in payloads:
        producer.produce("topic", payload, key, partition=0)
        producer.flush()


def encode_note(text):
    return json.dumps(build_event_line("note", text=text)).encode()


def count_events(store):
    return fetch_scalar(store.connection, "SELECT count(*) FROM event")


def is_stale(store, as_of=None):
    return freshness.read_freshness(store.connection, as_of or datetime.now(UTC)).stale


def send_message(connection, message):
    connection.sendall(b"\x0b" + message.encode() + b"\x1c\r")


def test_offsets_lost_to_retention_keep_the_feed_stale_until_accepted(
    postgres, database_url, store, producer
):
    started_at = datetime.now(UTC)
    send_payloads(producer, encode_note("first"))
    with run_kafka(database_url, producer):
        wait_until(lambda: freshness.read_offsets(store.connection, "feed").get("topic/0") == 1)
        assert not is_stale(store)
    # The test cluster keeps 5 MiB a partition. A new group has no offset, like an expired one.
    send_payloads(producer, encode_note("lost"), *[b" " * 900_000] * 7, encode_note("last"))
    with run_kafka(database_url, producer, {"group.id": "expired"}):
        wait_until(lambda: freshness.read_offsets(store.connection, "feed")["topic/0"] == 10)
        wait_until(lambda: freshness.list_feed_statuses(store.connection)[0]["lag"] == 0)
        assert sorted(event.text for event in store.read_events()) == ["first", "last"]
        assert is_stale(store) and not is_stale(store, started_at)
        accepted = postgres("feed", "accept-gap", "feed", AIDA_DATABASE_URL=database_url)
        assert accepted == {"lost_offsets": 3, "silence": False}
        assert not is_stale(store)


def test_registry_json_is_read_and_tombstones_and_avro_are_refused_by_name(
    database_url, store, producer
):
    header = b"\0\0\0\0\x07"
    send_payloads(producer, None, key="Observation/1")
    send_payloads(producer, header + b"\x02\x06abc", header + encode_note("framed"))
    with run_kafka(database_url, producer):
        wait_until(lambda: count_events(store))
    tombstone, avro = dead_letter.list_dead_letters(store.connection)
    assert "tombstone" in tombstone["reason"] and "Schema Registry" in avro["reason"]
    assert dead_letter.fetch_dead_letter(store.connection, tombstone["id"])[2].payload.endswith(
        b"Observation/1"
    )
    assert [event.text for event in store.read_events()] == ["framed"]


def test_properties_are_decoded_strictly(tmp_path):
    path = tmp_path / "kafka.properties"
    path.write_text("# A comment\r\nsasl.password = pä=ss\r\n", "utf-8-sig")
    assert read_properties(path) == {"sasl.password": "pä=ss"}
    path.write_text("sasl.password=päss", "latin-1")
    with pytest.raises(InvalidInputError, match="invalid UTF-8 at byte 15"):
        read_properties(path)


def test_a_silent_sender_stalls_the_feed_by_default(store):
    connection = store.connection
    freshness.register_feed(connection, FEED, ["part"])
    connection.execute(
        "INSERT INTO feed_activity SELECT 'feed', generate_series("
        "now() - interval '15 days', now() - interval '5 minutes', interval '5 minutes')"
    )
    freshness.report_progress(connection, "feed", {"part": Progress(0, timedelta())}, received=True)
    assert not is_stale(store)
    connection.execute("UPDATE feed SET last_message_at = now() - interval '1 hour'")
    assert is_stale(store)
    assert freshness.accept_gap(connection, "feed") == {"lost_offsets": None, "silence": True}
    assert not is_stale(store)


def test_idle_connections_do_not_lock_out_a_sender(database_url, store):
    with run_mllp(database_url, store) as connect:
        oldest, *_ = [connect() for _ in range(MAX_CONNECTIONS)]
        send_message(sender := connect(), build_result_message("p", 1))
        assert b"MSA|AA" in sender.recv(1000)
        assert oldest.recv(1) == b""


def test_an_unfinished_message_times_out(database_url, store):
    with run_mllp(database_url, store, timedelta(seconds=0.2)) as connect:
        (sender := connect()).sendall(b"\x0bMSH|")
        with suppress(ConnectionResetError):
            assert sender.recv(1) == b""


def test_a_message_that_asks_for_no_acknowledgement_survives_a_failed_write(
    database_url, store, caplog
):
    store.connection.execute("ALTER TABLE identifier RENAME TO unavailable")
    with run_mllp(database_url, store) as connect:
        send_message(
            sender := connect(), build_result_message("p", 1).replace("|2.5", "|2.5|||NE|NE")
        )
        wait_until(lambda: "was not stored" in caplog.text)
        store.connection.execute("ALTER TABLE unavailable RENAME TO identifier")
        send_message(
            sender, build_result_message("p", 2, order="o2", day=2).replace("|2.5", "|2.5|||AL|NE")
        )
        assert b"MSA|CA|m2" in sender.recv(1000)
    assert store.read_values("p") == [1, 2]
