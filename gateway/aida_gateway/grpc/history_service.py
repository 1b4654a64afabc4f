"""`aida.v1.HistoryService`: documents pushed over gRPC."""

import threading
from dataclasses import replace

from aida_client.v1 import history_pb2 as pb
from aida_core.errors import InvalidInputError, ResourceExhaustedError
from aida_core.validation import check_name
from aida_gateway.request_context import RequestContext
from aida_history.database.connections import Pool
from aida_history.feeds.dead_letter import Message
from aida_history.feeds.receiver import receive
from aida_history.ingest.loader import MAX_LISTED_REJECTIONS
from aida_history.records import SourceConfig

FEED = "push"
MAX_QUEUED_DOCUMENTS = 32
MAX_CONCURRENT_DOCUMENTS = 2
"""Limits CPU contention with Predict, and peak memory for large documents."""


class HistoryService:
    def __init__(self, pool: Pool, source_config: SourceConfig) -> None:
        self._pool, self._source_config = pool, source_config
        self._worker_slots = threading.Semaphore(MAX_CONCURRENT_DOCUMENTS)
        self._queue_slots = threading.Semaphore(MAX_CONCURRENT_DOCUMENTS + MAX_QUEUED_DOCUMENTS)

    def PushDocument(
        self, request: pb.PushDocumentRequest, call: RequestContext
    ) -> pb.PushDocumentResponse:
        if not request.content.strip():
            raise InvalidInputError("content: must not be empty")
        source_config = self._source_config
        if issuer := check_name(request.issuer, "issuer"):
            source_config = replace(source_config, issuer=issuer, issuer_chosen=True)
        if not self._queue_slots.acquire(blocking=False):
            raise ResourceExhaustedError(
                f"document queue is full (limit {MAX_QUEUED_DOCUMENTS}); retry with backoff"
            )
        try:
            with self._worker_slots, self._pool.connection(call.is_abandoned) as connection:
                call.check_deadline()
                result = receive(
                    connection, FEED, source_config, [Message("", "gRPC", request.content)]
                )
        finally:
            self._queue_slots.release()
        rejections = (fault.rejection for fault in result.faults[:MAX_LISTED_REJECTIONS])
        return pb.PushDocumentResponse(
            stored=result.stored,
            skipped=result.skipped.total(),
            rejected=len(result.faults),
            rejections=[
                pb.Rejection(line=item.line, part=item.part, reason=item.reason)
                for item in rejections
            ],
        )
