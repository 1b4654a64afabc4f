"""Storing feed messages of any format. The caller acknowledges them afterwards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import Any

from aida_core.errors import AidaError, InvalidInputError
from aida_history.database.connections import Connection
from aida_history.feeds import dead_letter
from aida_history.feeds.dead_letter import Message
from aida_history.formats.tabular.mapped_tables import convert_message, load_mapping
from aida_history.ingest.documents import build_rejected_chunk, split_into_chunks
from aida_history.ingest.loader import (
    Fault,
    LoadItem,
    LoadOptions,
    LoadResult,
    convert_chunks,
    load_items,
)
from aida_history.records import Identifier, Record, Rejected, SourceConfig

TOMBSTONE_PREFIX = b"Kafka tombstone for key: "
"""A tombstone has no value, so its dead letter holds this prefix and its key."""

_REGISTRY_HEADER_BYTES = 5  # A zero byte and a big-endian schema ID.

_load_cached_mapping = cache(load_mapping)


def _unwrap_payload(payload: bytes) -> bytes:
    """Strip Schema Registry framing from a JSON `payload`. Refuse what can't be converted."""
    if payload.startswith(TOMBSTONE_PREFIX):
        raise InvalidInputError(
            "a Kafka tombstone (a key with a null value) names no record, so nothing was deleted;"
            " send the deletion in the record's own format"
        )
    if not payload.startswith(b"\0\0") or len(payload) <= _REGISTRY_HEADER_BYTES:
        return payload
    if not (body := payload[_REGISTRY_HEADER_BYTES:]).lstrip().startswith((b"{", b"[")):
        raise InvalidInputError(
            "Schema Registry framing around Avro or Protobuf is not supported; use a JSON Schema"
            " or string serializer"
        )
    return body


def read_message(message: Message, reading: SourceConfig) -> list[LoadItem]:
    try:
        payload = _unwrap_payload(message.payload)
        if reading.mapping and payload:
            directory = Path(reading.dictionaries or ".")
            mapping = _load_cached_mapping(reading.mapping, reading.encoding)
            rows = convert_message(message.topic, payload, mapping, directory, reading.site)
            return [LoadItem("", False, row) for row in rows]
        stream = BufferedReader(BytesIO(payload))
        return convert_chunks(list(split_into_chunks("", stream, reading.site)))
    except AidaError as error:  # Such as a mapping that is gone by the time of a replay.
        return convert_chunks([build_rejected_chunk("", 1, str(error))])
    except Exception as error:  # One message that meets a bug of ours must not stop a feed.
        return convert_chunks(
            [build_rejected_chunk("", 1, f"it could not be read ({type(error).__name__})")]
        )


def receive(
    connection: Connection,
    feed: str,
    reading: SourceConfig,
    messages: Sequence[Message],
    *,
    same_people: bool = False,
) -> LoadResult:
    """Commit each of `messages`, as records or as a dead letter, before returning."""
    items: list[LoadItem] = []
    message_indexes: list[int] = []
    for number, message in enumerate(messages):
        items += read_message(message, reading)
        message_indexes += [number] * (len(items) - len(message_indexes))
    options = LoadOptions(reading.issuer, same_people=same_people, stop_on_conflict=False)
    result = load_items(connection, items, options)

    faults: dict[int, list[Fault]] = defaultdict(list)
    for fault in result.faults:
        faults[message_indexes[fault.item]].append(fault)
    subjects: dict[int, set[Identifier]] = {number: set() for number in faults}
    for number, item in zip(message_indexes, items, strict=True):
        if number in subjects:
            for _, part in item.document.parts:
                if isinstance(part, Record | Rejected):
                    subjects[number].update(
                        part.identifiers if isinstance(part, Record) else part.aliases
                    )
    for number, message_faults in faults.items():
        dead_letter.store_dead_letter(
            connection, feed, asdict(reading), messages[number], message_faults, subjects[number]
        )
    return result


def replay(
    connection: Connection, number: int, changes: dict[str, Any], *, same_people: bool = False
) -> LoadResult:
    """Reload a dead letter with `changes` to its source configuration. Delete it on success."""
    feed, stored, message = dead_letter.fetch_dead_letter(connection, number)
    reading = replace(SourceConfig(**stored), **changes)
    result = receive(connection, feed, reading, [message], same_people=same_people)
    if not result.faults:
        dead_letter.discard_dead_letters(connection, [number])
    return result
