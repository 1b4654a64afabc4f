"""A member of a Kafka consumer group. An offset is committed only after Postgres has its message.

A message may therefore be read twice; the ledger deduplicates it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from confluent_kafka import OFFSET_INVALID, Consumer, KafkaError, KafkaException, TopicPartition

from aida_core.errors import AidaError, InvalidInputError, UnavailableError
from aida_history.database.connections import Connection, Pool
from aida_history.feeds import freshness
from aida_history.feeds.dead_letter import Message
from aida_history.feeds.freshness import Feed, Progress
from aida_history.feeds.receiver import TOMBSTONE_PREFIX, receive
from aida_history.records import SourceConfig

MAX_BATCH_MESSAGES = 500
POLL_TIMEOUT_SECONDS = 0.1
REPORT_INTERVAL_SECONDS = 1.0
BROKER_TIMEOUT_SECONDS = 5.0

_LOG = logging.getLogger("aida.feed")
_DEFAULTS = {"auto.offset.reset": "earliest", "queued.max.messages.kbytes": "16384"}
# How long a killed member's partitions stay unread. With `group.protocol=consumer` the broker sets
# this, and librdkafka refuses the property.
_CLASSIC_DEFAULTS = {"session.timeout.ms": "15000"}
_FIXED = {"enable.auto.commit": "false", "enable.partition.eof": "true"}

Partition = tuple[str, int]


def _format_partition(partition: Partition) -> str:
    return f"{partition[0]}/{partition[1]}"


@contextmanager
def _translate_kafka_errors() -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise UnavailableError(f"Kafka is unavailable: {error.args[0].str()}") from None


class KafkaFeed:
    def __init__(
        self, pool: Pool, feed: Feed, reading: SourceConfig, topics: Sequence[str]
    ) -> None:
        self._pool, self._feed, self._source_config, self._topics = (
            pool,
            feed,
            reading,
            list(topics),
        )
        self._stored: dict[Partition, int] = {}  # All lower offsets are stored.
        self._expected: dict[Partition, int] = {}  # The next offset, unless some were deleted.
        # A sampled end offset and its time. Once it is stored, the partition is current to then.
        self._target_offsets: dict[Partition, tuple[int, float]] = {}
        self._parts: set[str] = set()
        self._received = False

    def run(self, settings: Mapping[str, str], stopping: threading.Event) -> None:
        is_classic = settings.get("group.protocol", "").lower() != "consumer"
        is_eager = is_classic and "cooperative" not in settings.get(
            "partition.assignment.strategy", ""
        )
        properties: dict[str, Any] = {
            "group.id": f"aida-{self._feed.name}",
            **_DEFAULTS,
            **(_CLASSIC_DEFAULTS if is_classic else {}),
            **settings,
        }

        def assign_partitions(consumer: Consumer, partitions: list[TopicPartition]) -> None:
            self._clear_partitions(consumer, partitions)
            self._retry_until_stopped(
                partial(self._set_start_offsets, consumer, partitions), stopping
            )
            (consumer.assign if is_eager else consumer.incremental_assign)(partitions)

        try:
            consumer = Consumer(properties | _FIXED | {"logger": _LOG})
        except KafkaException as error:
            raise InvalidInputError(f"Kafka's settings: {error.args[0].str()}") from None
        with closing(consumer):
            self._retry_until_stopped(
                lambda connection: self._register_partitions(consumer, connection), stopping
            )
            consumer.subscribe(
                self._topics, on_assign=assign_partitions, on_revoke=self._clear_partitions
            )
            reported_at = 0.0
            while not stopping.is_set():
                self._consume(consumer, stopping)
                if time.monotonic() - reported_at > REPORT_INTERVAL_SECONDS:
                    with suppress(KafkaException, UnavailableError):  # It then shows as a stall.
                        self._report_progress(consumer)
                    reported_at = time.monotonic()

    def _clear_partitions(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        for entry in partitions:
            self._stored.pop((entry.topic, entry.partition), None)
            self._target_offsets.pop((entry.topic, entry.partition), None)
            self._expected.pop((entry.topic, entry.partition), None)

    def _set_start_offsets(
        self, consumer: Consumer, partitions: list[TopicPartition], connection: Connection
    ) -> None:
        """Start each of `partitions` at the lower of the broker's offset and Postgres's.

        The broker's expires while a group is empty, and is ahead of a restored database.
        """
        if not partitions:
            return
        stored_offsets = freshness.read_offsets(connection, self._feed.name)
        with _translate_kafka_errors():
            committed = consumer.committed(partitions, BROKER_TIMEOUT_SECONDS)
        committed_offsets = {(entry.topic, entry.partition): entry.offset for entry in committed}
        for entry in partitions:
            partition = (entry.topic, entry.partition)
            stored_offset = stored_offsets.get(_format_partition(partition), OFFSET_INVALID)
            offsets = [n for n in (stored_offset, committed_offsets[partition]) if n >= 0]
            if offsets:
                entry.offset = min(offsets)
                self._expected[partition] = offsets[0]

    def _count_lost_offsets(
        self, consumer: Consumer, jumps: Mapping[Partition, int]
    ) -> dict[str, int]:
        """Count the deleted offsets of each partition in `jumps`, which holds the expected ones.

        Compaction and transaction markers also leave holes, but inside the log's watermarks.
        """
        lost_counts = {}
        for partition, expected in jumps.items():
            with _translate_kafka_errors():
                watermarks = consumer.get_watermark_offsets(
                    TopicPartition(*partition), BROKER_TIMEOUT_SECONDS
                )
            if watermarks is None:
                raise UnavailableError("Kafka is unavailable: the watermark request timed out")
            low, high = watermarks
            if not low <= expected <= high:  # Above `high`, the topic was truncated or recreated.
                lost_counts[_format_partition(partition)] = max(low - expected, expected - high)
                _LOG.error(
                    "%s: next offset %d is outside the log (%d to %d); load the missing records"
                    " from their source, then run `aida feed accept-gap %s`",
                    *(_format_partition(partition), expected, low, high, self._feed.name),
                )
        return lost_counts

    def _register_partitions(self, consumer: Consumer, connection: Connection) -> None:
        """Register every partition of the topics, including unassigned ones."""
        parts = set()
        for topic in self._topics:
            try:
                metadata = consumer.list_topics(topic, BROKER_TIMEOUT_SECONDS).topics[topic]
            except KafkaException as error:
                consumer.poll(0)  # Logs why, such as a refused password.
                raise UnavailableError(f"Kafka is unavailable: {error.args[0].str()}") from None
            if metadata.error:
                raise UnavailableError(f"topic {topic}: {metadata.error.str()}")
            parts |= {f"{topic}/{number}" for number in metadata.partitions}
        if parts != self._parts:
            freshness.register_feed(connection, self._feed, parts)
            self._parts = parts

    def _consume(self, consumer: Consumer, stopping: threading.Event) -> None:
        messages: list[Message] = []
        next_offsets: dict[Partition, int] = {}
        jumps: dict[Partition, int] = {}  # The expected offset, where another one came.
        for record in consumer.consume(MAX_BATCH_MESSAGES, POLL_TIMEOUT_SECONDS):
            error, topic, offset = record.error(), record.topic() or "", record.offset() or 0
            partition = (topic, record.partition() or 0)
            if error is not None and error.code() != KafkaError._PARTITION_EOF:
                if error.fatal():
                    raise AidaError(f"Kafka: {error.str()}")
                _LOG.warning("Kafka: %s", error.str())
                continue
            if (
                expected := next_offsets.get(partition, self._expected.get(partition, offset))
            ) != offset:
                jumps.setdefault(partition, expected)
            next_offsets[partition] = offset + (error is None)
            if error is None:
                payload, key = record.value(), record.key()
                if payload is None and key:
                    payload = TOMBSTONE_PREFIX + key
                position = f"{_format_partition(partition)}@{offset}"
                messages.append(Message(topic, position, payload or b""))

        def store_batch(connection: Connection) -> None:
            lost_counts = self._count_lost_offsets(consumer, jumps)
            offsets = {_format_partition(key): offset for key, offset in next_offsets.items()}
            if not offsets.keys() <= self._parts:  # The topic has grown.
                self._register_partitions(consumer, connection)
            if messages:
                result = receive(connection, self._feed.name, self._source_config, messages)
                for fault in result.faults[:1]:
                    _LOG.warning("first rejection of the batch: %s", fault.rejection.reason)
            freshness.store_offsets(connection, self._feed.name, offsets, lost_counts)

        # `stopping` may have interrupted `_set_start_offsets`, without which a gap goes unnoticed.
        if (
            not next_offsets
            or stopping.is_set()
            or not self._retry_until_stopped(store_batch, stopping)
        ):
            return
        if messages:
            self._received = True
            offsets = [
                TopicPartition(*partition, offset) for partition, offset in next_offsets.items()
            ]
            with suppress(KafkaException):  # After a rebalance, another member rereads these.
                consumer.commit(offsets=offsets, asynchronous=False)
        self._stored |= next_offsets
        self._expected |= next_offsets

    def _retry_until_stopped(
        self, operation: Callable[[Connection], None], stopping: threading.Event
    ) -> bool:
        """Retry `operation` with backoff. Return False if `stopping` is set first."""
        backoff_seconds = POLL_TIMEOUT_SECONDS
        while True:
            try:
                with self._pool.connection() as connection:
                    operation(connection)
                return True
            except UnavailableError as error:
                _LOG.warning("%s; trying again", error)
            if stopping.wait(backoff_seconds := min(2 * backoff_seconds, 2.0)):
                return False

    def _report_progress(self, consumer: Consumer) -> None:
        progress = {}
        for entry in consumer.assignment():
            partition = (entry.topic, entry.partition)
            if (stored := self._stored.get(partition)) is None:
                continue
            sampled_at = time.monotonic()
            _, end = consumer.get_watermark_offsets(entry, BROKER_TIMEOUT_SECONDS)
            target_offset, target_sampled_at = self._target_offsets.setdefault(
                partition, (end, sampled_at)
            )
            current_for = None
            if stored >= target_offset:
                current_for = timedelta(
                    seconds=time.monotonic() - (target_sampled_at, sampled_at)[stored >= end]
                )
                self._target_offsets[partition] = (end, sampled_at)
            progress[_format_partition(partition)] = Progress(max(end - stored, 0), current_for)
        with self._pool.connection() as connection:
            freshness.report_progress(
                connection, self._feed.name, progress, received=self._received
            )
        self._received = False
