"""Filling the embedding cache in the background: from calls, and ahead of them.

Nothing waits for this. An embedding that is missing is computed by the call that needs it.
"""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Self

import orjson

from aida_gateway.failures import log_and_suppress_errors
from aida_gateway.inference.release_router import ReleaseRouter
from aida_history.database.connections import Pool
from aida_history.database.embeddings import (
    Embedding,
    claim_active_patient,
    delete_inactive_queue_entries,
    read_embeddings,
    store_embeddings,
)
from aida_history.patients.timeline import read_timeline
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.screening import remove_unasserted_findings
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.sequence import MAX_EVENTS
from aida_release.manifest import BaseManifest
from aida_release.names import ReleaseName
from aida_release.steps.runtimes import Tensors
from aida_release.triton.pool import TritonPool

IDLE_SECONDS = 0.2
"""Warming runs only after this long without a call, so it does not slow a busy gateway."""

POLL_SECONDS = 1.0
PATIENTS_PER_ROUND = 200
"""After this many, the live releases are read again."""

WARMUP_BATCH_SIZE = 4
"""Events warmed at once. A call that arrives meanwhile waits for no more than these."""


class EmbeddingCache:
    def __init__(
        self,
        pool: Pool,
        router: ReleaseRouter,
        fleet: TritonPool,
        capacity: int,
        rules: SafetyRules,
    ) -> None:
        self._pool, self._router, self._capacity = pool, router, capacity
        self._fleet, self._rules = fleet, rules
        self._computed: queue.Queue[tuple[str, Tensors]] = queue.Queue(64)
        self._last_call = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run_worker, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join(2 * POLL_SECONDS)

    def record_request(self, manifest: BaseManifest, outputs: Tensors) -> None:
        """Enqueue the embeddings in `outputs` for storage, unless the queue is full."""
        self._last_call = time.monotonic()
        if manifest.text_encoder and outputs["to_store"].item() != b"[]":
            with suppress(queue.Full):
                self._computed.put_nowait((manifest.text_encoder, outputs))

    def _run_worker(self) -> None:
        warming: Iterator[bool] = iter(())
        wait_seconds = POLL_SECONDS
        while not self._stopping.is_set():
            try:
                self._store(*self._computed.get(timeout=wait_seconds))
            except queue.Empty:
                if time.monotonic() - self._last_call < IDLE_SECONDS:
                    wait_seconds = IDLE_SECONDS
                elif next(warming, False):
                    wait_seconds = 0
                else:
                    warming, wait_seconds = self._warm(), POLL_SECONDS

    def _store(self, encoder: str, outputs: Tensors) -> None:
        vectors = outputs["vectors"].astype("<f4")
        embeddings = [
            Embedding(origin, bytes.fromhex(key), vectors[row].tobytes())
            for origin, key, row in orjson.loads(outputs["to_store"].item())
        ]
        if embeddings and self._capacity:
            with log_and_suppress_errors(), self._pool.connection() as connection:
                store_embeddings(connection, encoder, embeddings, self._capacity)

    def _warm(self) -> Iterator[bool]:
        """Embed the active patients' events, one batch for each iteration."""
        with log_and_suppress_errors():
            with self._pool.connection() as connection:
                live = self._router.get_live_manifests(connection)
            for release, manifest in live.items():
                if manifest.text_encoder and self._capacity:
                    yield from self._warm_release(release, manifest, manifest.text_encoder)

    def _warm_release(
        self, release: ReleaseName, manifest: BaseManifest, encoder: str
    ) -> Iterator[bool]:
        for _ in range(PATIENTS_PER_ROUND):
            now, days = datetime.now(UTC), manifest.window_days
            with self._pool.connection() as connection:
                if not (subjects := claim_active_patient(connection, encoder)):
                    delete_inactive_queue_entries(connection)
                    return
                timeline = read_timeline(connection, subjects, now, window_days=days)
                cache = read_embeddings(connection, subjects, encoder)
            history = read_case(Case().to_json(timeline.events)).history[:MAX_EVENTS]
            texts = [event for event in history if event.origin]
            for start in range(0, len(texts), WARMUP_BATCH_SIZE):
                case = Case(as_of=now, history=texts[start : start + WARMUP_BATCH_SIZE])
                asserted = remove_unasserted_findings(case, self._rules)
                inputs = {"case": asserted.to_json(), "cache": cache}
                self._store(encoder, self._fleet.infer(release, manifest, inputs))
                yield True
            yield True
