"""Feeds as processes. Kafka is librdkafka's test cluster, or the broker in AIDA_TEST_KAFKA."""

import json
import os
import signal
import socket
import subprocess
import threading
import uuid
from contextlib import contextmanager, suppress
from itertools import count

import psutil
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from hl7.client import MLLPClient

from aida_core.errors import UnavailableError
from aida_history.database.connections import connect, fetch_scalar
from aida_history.feeds.freshness import list_feed_statuses
from messages import build_cda_document, build_fhir_resource, build_result_message
from support import SCRIPTS, Store, build_event_line, run_home_servers, wait_until


@pytest.fixture(scope="module")
def home():
    """A dedicated home, since these tests kill its Postgres."""
    with run_home_servers("--no-restart") as home:
        yield home


@pytest.fixture
def kafka(tmp_path):
    """A producer, its topic of four partitions, and a consumer's options."""
    topic, brokers = f"test-{uuid.uuid4().hex}", os.environ.get("AIDA_TEST_KAFKA")
    settings = {"bootstrap.servers": brokers} if brokers else {"test.mock.num.brokers": 1}
    if brokers:
        admin = AdminClient(settings)
        admin.create_topics([NewTopic(topic, 4)])[topic].result()
    producer = Producer(settings | {"log_level": 3})
    [broker, *_] = producer.list_topics(topic, 10).brokers.values()
    session_timeout_ms = 6000 if brokers else 4000  # The minimum that each allows.
    (config := tmp_path / "kafka.properties").write_text(
        f"# A comment\nbootstrap.servers = {broker.host}:{broker.port}\n"
        f"session.timeout.ms={session_timeout_ms}\nheartbeat.interval.ms=200\n"
    )
    return producer, topic, ["kafka", "--name", topic, "--topic", topic, "--config", config]


@contextmanager
def manage_feeds(home):
    started = []

    def start(*arguments):
        command = [SCRIPTS / "aida", "feed", *map(str, arguments)]
        started.append(subprocess.Popen(command, env=home.environment, stderr=subprocess.DEVNULL))
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()


def query_scalar(home, query):
    with suppress(UnavailableError), connect(home.get_database_url()) as connection:
        return fetch_scalar(connection, query)
    return 0


def get_feed_status(home, name):
    with connect(home.get_database_url()) as connection:
        return next((feed for feed in list_feed_statuses(connection) if feed["name"] == name), {})


def kill_postgres(home):
    server = psutil.Process(home.read_state("postgres")["pid"])
    for process in (server, *server.children()):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    wait_until(lambda: not query_scalar(home, "SELECT 1"))


def test_twenty_kills_leave_every_event_stored_once(home, kafka):
    producer, topic, options = kafka
    sent, done = count(), threading.Event()

    def send_notes():
        while not done.wait(0.01):
            number = next(sent)
            note = build_event_line("note", patient=f"k{number % 7}", title="killed", value=number)
            producer.produce(topic, json.dumps(note), partition=number % 4)
        producer.flush()

    def count_stored():
        return query_scalar(home, "SELECT count(*) FROM event WHERE title = 'killed'")

    with manage_feeds(home) as start:
        consumers = [start(*options), start(*options)]
        (producer_thread := threading.Thread(target=send_notes)).start()
        try:
            for kill_index in range(20):
                before = count_stored()
                wait_until(lambda: count_stored() > before)  # noqa: B023  Each kill falls mid-feed.
                if kill_index % 2:
                    kill_postgres(home)
                    home("up", "--no-restart")
                else:
                    consumers.pop(0).kill()
                    consumers.append(start(*options))
        finally:
            done.set()
            producer_thread.join()
        total = next(sent)
        wait_until(lambda: count_stored() >= total and get_feed_status(home, topic)["lag"] == 0)
    values = query_scalar(
        home, "SELECT array_agg(value ORDER BY value) FROM event WHERE title = 'killed'"
    )
    assert values == list(range(total))


def test_two_consumers_share_a_topic_of_any_format_and_dead_letter_invalid_messages(home, kafka):
    producer, topic, options = kafka
    valid_messages = [
        build_result_message("p", 1),
        build_cda_document(1),
        json.dumps(build_fhir_resource("Condition")),
        json.dumps(build_event_line("note", text="x")),
    ]
    with manage_feeds(home) as start, connect(home.get_database_url()) as connection:
        first, second = (start(*options, "--issuer", name) for name in ("one", "two"))
        numbers = count()

        def is_topic_shared():
            for partition in range(4):
                note = build_event_line("note", title="shared", value=next(numbers))
                producer.produce(topic, json.dumps(note), partition=partition)
            producer.flush()
            return query_scalar(
                home, "SELECT count(DISTINCT source) = 2 FROM event WHERE title = 'shared'"
            )

        wait_until(is_topic_shared)
        for message in ("{broken", None, *valid_messages):
            producer.produce(topic, message, partition=0)
        producer.flush()
        wait_until(lambda: query_scalar(home, "SELECT count(*) FROM event WHERE text = 'x'"))
        store = Store(connection, None)
        assert len(store.read_events("p", "H")) == len(store.read_events("p", "urn:oid:1.2")) == 1
        [dead_letter] = wait_until(lambda: home("feed", "set-aside", "--name", topic))
        assert dead_letter["position"].startswith(f"{topic}/0@")
        assert home("feed", "show", dead_letter["id"])["content"] == "{broken"
        assert home.run("feed", "replay").returncode == 2
        assert home.run("feed", "discard", dead_letter["id"], 10**9).returncode == 3
        assert home("feed", "discard", dead_letter["id"]) == {"discarded": 1}
        first.terminate(), second.terminate()
        assert (first.wait(30), second.wait(30)) == (0, 0)


def test_mllp_acknowledges_only_what_is_committed(home):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    with manage_feeds(home) as start:
        start("mllp", "--listen", f"127.0.0.1:{port}")
        wait_until(lambda: get_feed_status(home, "mllp"))
        with MLLPClient("127.0.0.1", port) as sender:
            assert b"MSA|AA|m1" in sender.send_message(build_result_message("mllp", 77))
            assert (
                query_scalar(home, "SELECT count(*) FROM event WHERE value = 77 AND kind = 'lab'")
                == 1
            )
            assert b"MSA|AE|m1" in sender.send_message(
                build_result_message("mllp", 78, at="20001531")
            )
            assert get_feed_status(home, "mllp")["set_aside"] == 1
            kill_postgres(home)
            assert b"MSA|AR|m1" in sender.send_message(build_result_message("mllp", 79, order="o2"))
            home("up", "--no-restart")
            wait_until(
                lambda: (
                    b"MSA|AA" in sender.send_message(build_result_message("mllp", 79, order="o2"))
                )
            )
