"""`aida feed`."""

import asyncio
import logging
import signal
import ssl
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from aida_cli.local.tcp_proxy import is_same_user
from aida_cli.output import format_table, print_result
from aida_core import settings
from aida_core.errors import InvalidInputError, NotFoundError
from aida_core.terminal import print_stderr
from aida_core.validation import check_name
from aida_history.audit.patient_reads import log_dead_letter_read
from aida_history.database.connections import Pool, connect
from aida_history.feeds import dead_letter, freshness, receiver
from aida_history.feeds.freshness import Feed
from aida_history.feeds.kafka import KafkaFeed
from aida_history.feeds.mllp import MllpFeed, SenderAuth
from aida_history.formats.tabular.mapped_tables import load_mapping
from aida_pipelines.identifiers import build_source_config


def run_kafka_feed(arguments: Namespace) -> None:
    properties = read_properties(arguments.config) if arguments.config else {}
    properties |= {"bootstrap.servers": arguments.brokers} if arguments.brokers else {}
    if "bootstrap.servers" not in properties:
        raise InvalidInputError("--brokers: is needed, or bootstrap.servers in --config")
    directory = str((arguments.dictionaries or Path()).absolute())
    source_config = replace(
        build_source_config(arguments.issuer, arguments.encoding),
        dictionaries=directory,
        **_resolve_mapping(arguments),
    )
    with _open_feed(arguments) as (pool, feed, stop_event):
        KafkaFeed(pool, feed, source_config, arguments.topic).run(properties, stop_event)


def run_mllp_feed(arguments: Namespace) -> None:
    from aida_gateway.auth.access import Access, Permission, parse_listen_address

    access = Access.read(path) if (path := settings.load_settings().access) else None
    if access and not access.certificates:
        raise InvalidInputError("AIDA_ACCESS: MLLP knows its senders by [certificates] alone")
    host, port = parse_listen_address(arguments.listen, secured=bool(access))
    senders = (
        is_same_user
        if access is None
        else SenderAuth(
            access.tls.create_context(ssl.CERT_REQUIRED),
            lambda certificate: access.identify(None, certificate).require(Permission.WRITE),
        )
    )
    with _open_feed(arguments) as (pool, feed, stop_event):
        listener = MllpFeed(
            pool,
            feed,
            build_source_config(arguments.issuer, arguments.encoding),
            senders,
            arguments.idle_timeout,
        )
        asyncio.run(listener.run(host, port, stop_event))


def list_feeds(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        rows = freshness.list_feed_statuses(connection)
    print_result(arguments, rows, format_table(rows) if rows else "No feed is configured.")


def remove_feed(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        if not freshness.remove_feed(connection, check_name(arguments.name, "name")):
            raise NotFoundError("there is no such feed: see `aida feed list`")
    print_result(arguments, {"removed": arguments.name}, "Removed. Predict no longer waits for it.")


def accept_gap(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        accepted = freshness.accept_gap(connection, check_name(arguments.name, "name"))
    if accepted is None:
        raise NotFoundError("there is no such feed: see `aida feed list`")
    lines = []
    if accepted["lost_offsets"]:
        lines.append(f"Accepted the loss of {accepted['lost_offsets']:,} offsets.")
    if accepted["silence"]:
        lines.append("Accepted the sender's silence for 24 hours, or until its next message.")
    print_result(arguments, accepted, "\n".join(lines) or "The feed has no gap.")


def list_dead_letters(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        rows = dead_letter.list_dead_letters(connection, arguments.name)
    print_result(arguments, rows, format_table(rows) if rows else "No message is set aside.")


def print_dead_letter(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        *_, message = dead_letter.fetch_dead_letter(connection, arguments.id)
        log_dead_letter_read(connection, arguments.id, settings.get_user_name())
    if arguments.json or sys.stdout.isatty():
        text = message.payload.decode(errors="backslashreplace")
        print_result(arguments, {"content": text}, text.replace("\r", "\n"))
    else:
        sys.stdout.buffer.write(message.payload)


def replay_dead_letters(arguments: Namespace) -> None:
    changes = _resolve_mapping(arguments) | {
        "aliases": settings.load_settings().issuer_aliases,
        "record_number_systems": settings.load_settings().record_number_systems,
    }
    if arguments.encoding:
        changes["encoding"] = arguments.encoding
    if arguments.issuer:
        changes |= {"issuer": build_source_config(arguments.issuer).issuer, "issuer_chosen": True}
    result = {"replayed": 0, "stored": 0, "still_set_aside": 0}
    with connect(settings.get_database_url()) as connection:
        for message_id in arguments.ids or [
            row["id"] for row in dead_letter.list_dead_letters(connection)
        ]:
            load_result = receiver.replay(
                connection, message_id, changes, same_people=arguments.same_people
            )
            result["replayed"] += 1
            result["stored"] += load_result.stored
            result["still_set_aside"] += bool(load_result.faults)
            for fault in load_result.faults:
                print_stderr(str(fault.rejection._replace(file=f"message {message_id}")))
    text = "Replayed {replayed:,}: stored {stored:,} records; {still_set_aside:,} stay set aside."
    print_result(arguments, result, text.format(**result))
    if result["still_set_aside"]:
        sys.exit(InvalidInputError.exit_code)


def discard_dead_letters(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        count = dead_letter.discard_dead_letters(connection, arguments.ids)
    print_result(arguments, {"discarded": count}, f"Discarded {count:,}.")


def _resolve_mapping(arguments: Namespace) -> dict[str, Any]:
    """Validate --mapping. A file's path is made absolute, as a replay may run elsewhere."""
    if not (name := arguments.mapping):
        return {}
    load_mapping(name, arguments.encoding)
    return {"mapping": str(Path(name).absolute()) if Path(name).is_file() else name}


def read_properties(path: Path) -> dict[str, str]:
    """Read the `NAME=VALUE` lines of the UTF-8 file at `path`."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:  # Its message would quote a byte of a password.
        raise InvalidInputError(
            f"{path}: invalid UTF-8 at byte {error.start}; save the file as UTF-8"
        ) from None
    properties = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        name, separator, value = map(str.strip, line.partition("="))
        if name and not name.startswith(("#", "!")):
            if not separator:
                raise InvalidInputError(f"{path}, line {line_number}: must be NAME=VALUE")
            properties[name] = value
    return properties


@contextmanager
def _open_feed(arguments: Namespace) -> Iterator[tuple[Pool, Feed, threading.Event]]:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    feed = Feed(check_name(arguments.name, "--name"), arguments.stale_after, arguments.quiet_after)
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    with connect(settings.get_database_url()):  # Checks the schema version.
        pool = Pool(settings.get_database_url(), 4, reads=False)
    with closing(pool):
        print_stderr(f"The feed {feed.name} is running. Stop it with Ctrl-C.")
        yield pool, feed, stop_event
