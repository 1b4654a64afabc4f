"""An MLLP listener for HL7 v2. It acknowledges a message only after Postgres has it."""

import asyncio
import logging
import math
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from hl7.mllp import HL7StreamReader, HL7StreamWriter, InvalidBlockError, start_hl7_server

from aida_core.errors import (
    AidaError,
    FailedPreconditionError,
    PermissionDeniedError,
    ServerStartError,
    UnavailableError,
)
from aida_history.database.connections import Pool
from aida_history.feeds import freshness
from aida_history.feeds.dead_letter import Message
from aida_history.feeds.freshness import Feed, Progress
from aida_history.feeds.receiver import receive
from aida_history.formats.hl7.acknowledgements import Disposition, build_acknowledgements
from aida_history.ingest.documents import MAX_LINE_BYTES
from aida_history.records import SourceConfig

MAX_CONNECTIONS = 64
REPORT_INTERVAL_SECONDS = 1.0
RETRY_INTERVAL_SECONDS = 1.0

_LOG = logging.getLogger("aida.feed")
_PART = "listener"


class SenderAuth(NamedTuple):
    """The TLS context and the authorization check for senders."""

    context: ssl.SSLContext  # Requires a client certificate.
    check: Callable[[str], object]  # Raises unless the PEM certificate has write permission.


PeerUserCheck = Callable[[socket.socket], bool]
"""Without TLS: tests whether a loopback peer runs as the current user."""


def enable_keepalive(connection: socket.socket) -> None:
    """Make the kernel close `connection` within two minutes after its peer vanishes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 6)


class MllpFeed:
    def __init__(
        self,
        pool: Pool,
        feed: Feed,
        reading: SourceConfig,
        senders: SenderAuth | PeerUserCheck,
        idle_timeout: timedelta,
    ) -> None:
        self._idle_timeout_seconds = idle_timeout.total_seconds()
        self._senders = senders
        self._pool, self._feed, self._source_config = pool, feed, reading
        # Monotonic time of each connection's last message; infinite while one is being stored.
        self._idle_since: dict[HL7StreamWriter, float] = {}
        self._received = False

    async def run(self, host: str, port: int, stopping: threading.Event) -> None:
        try:
            server = await start_hl7_server(
                self._serve_connection,
                host,
                port,
                limit=MAX_LINE_BYTES,
                ssl=self._senders.context if isinstance(self._senders, SenderAuth) else None,
            )
        except OSError as error:
            raise ServerStartError(f"can't listen on {host}:{port}: {error.strerror}") from None
        with closing(server):
            with self._pool.connection() as connection:
                freshness.register_feed(connection, self._feed, [_PART])
            while not await asyncio.to_thread(stopping.wait, REPORT_INTERVAL_SECONDS):
                await asyncio.to_thread(self._report_progress)

    async def _serve_connection(self, reader: HL7StreamReader, writer: HL7StreamWriter) -> None:
        try:
            check_sender = self._build_sender_check(writer)
            check_sender()
            self._register_connection(writer)
            enable_keepalive(writer.get_extra_info("socket"))
            while True:
                async with asyncio.timeout(self._idle_timeout_seconds):
                    await writer.drain()
                    message = await reader.readblock()
                check_sender()  # Its certificate may have expired while we waited.
                self._idle_since[writer] = math.inf
                for acknowledgement in await self._store_and_acknowledge(message):
                    writer.writeblock(acknowledgement)
                self._idle_since[writer] = time.monotonic()
        except (InvalidBlockError, ValueError):
            _LOG.warning("closed a connection: a message is not MLLP, or is longer than 16 MiB")
        except AidaError as error:
            _LOG.warning("closed a connection: %s", error)
        except TimeoutError:
            writer.transport.abort()  # `close` would wait for a peer that does not read.
        except (asyncio.IncompleteReadError, OSError):
            pass  # The sender disconnected. It resends unacknowledged messages.
        finally:
            self._idle_since.pop(writer, None)
            writer.close()

    def _register_connection(self, writer: HL7StreamWriter) -> None:
        """Register `writer`. At the connection limit, close the one that is idle the longest."""
        if len(self._idle_since) >= MAX_CONNECTIONS:
            evicted = min(self._idle_since, key=self._idle_since.__getitem__)
            if self._idle_since[evicted] == math.inf:
                raise FailedPreconditionError(
                    f"all {MAX_CONNECTIONS} connections are storing a message"
                )
            del self._idle_since[evicted]
            evicted.transport.abort()
            _LOG.warning("closed the longest idle connection (limit %d)", MAX_CONNECTIONS)
        self._idle_since[writer] = time.monotonic()

    def _build_sender_check(self, writer: HL7StreamWriter) -> Callable[[], object]:
        if not isinstance(self._senders, SenderAuth):
            if not self._senders(writer.get_extra_info("socket")):
                raise PermissionDeniedError(
                    "another user's program needs a certificate: see AIDA_ACCESS"
                )
            return lambda: None
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        return partial(self._senders.check, ssl.DER_cert_to_PEM_cert(certificate))

    async def _store_and_acknowledge(self, message: bytes) -> list[bytes]:
        while True:
            try:
                disposition, text = await asyncio.to_thread(self._store_message, message)
                return build_acknowledgements(message, disposition, text)
            except AidaError as error:
                _LOG.warning("a message was not stored: %s", error)
                text = "not stored: send it again"
                if acknowledgements := build_acknowledgements(message, Disposition.FAILED, text):
                    return acknowledgements
            # MSH-15 and MSH-16 ask for no error report, so the sender will not resend it.
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    def _store_message(self, message: bytes) -> tuple[Disposition, str]:
        with self._pool.connection() as connection:
            messages = [Message("", "MLLP", message)]
            result = receive(connection, self._feed.name, self._source_config, messages)
        self._received = True
        if not result.faults:
            return Disposition.STORED, ""
        is_partial = result.stored or result.skipped
        disposition = Disposition.PARTLY_REJECTED if is_partial else Disposition.REJECTED
        return disposition, f"set aside: {result.faults[0].rejection.reason}"

    def _report_progress(self) -> None:
        with suppress(UnavailableError), self._pool.connection() as connection:
            received, self._received = self._received, False
            progress = {_PART: Progress(None, timedelta())}
            freshness.report_progress(connection, self._feed.name, progress, received=received)
