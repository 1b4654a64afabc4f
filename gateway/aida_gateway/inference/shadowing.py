"""Rescore logged requests with a shadow release, in the background.

Its Triton models run at idle priority. Requests are dropped when the queue is full.
"""

import queue
import threading
from typing import Any, NamedTuple
from uuid import UUID

from aida_core.errors import InvalidInputError
from aida_gateway.failures import sanitize_error
from aida_gateway.inference.release_router import ReleaseRouter, can_serve_patient
from aida_gateway.inference.requests import ParsedRequest
from aida_gateway.inference.tasks import Task
from aida_gateway.monitoring.metrics import SHADOWED
from aida_history.audit.prediction_log import append_shadow
from aida_history.database.connections import Pool
from aida_history.feeds.freshness import Freshness
from aida_history.patients.lookup import Patient
from aida_release.names import ShadowName
from aida_release.triton.pool import TritonPool

MAX_QUEUED_JOBS = 256


class _Job(NamedTuple):
    release: ShadowName
    task: Task[Any]
    question: ParsedRequest
    patient: Patient | None
    feeds: Freshness
    prediction_id: UUID


class ShadowScorer:
    def __init__(self, pool: Pool, router: ReleaseRouter, fleet: TritonPool) -> None:
        self._pool, self._router, self._fleet = pool, router, fleet
        self._jobs: queue.Queue[_Job] = queue.Queue(MAX_QUEUED_JOBS)
        threading.Thread(target=self._run_worker, daemon=True).start()

    def submit(
        self,
        release: ShadowName,
        task: Task[Any],
        parsed: ParsedRequest,
        patient: Patient | None,
        feeds: Freshness,
        prediction_id: UUID,
    ) -> None:
        try:
            self._jobs.put_nowait(_Job(release, task, parsed, patient, feeds, prediction_id))
        except queue.Full:
            SHADOWED.labels(release, "dropped").inc()

    def _run_worker(self) -> None:
        while job := self._jobs.get():
            try:
                SHADOWED.labels(job.release, "scored" if self._score(job) else "dropped").inc()
            except Exception as error:
                sanitize_error(error)
                SHADOWED.labels(job.release, "failed").inc()

    def _score(self, job: _Job) -> bool:
        release, task, parsed, patient, feeds, prediction_id = job
        try:
            with self._pool.connection() as connection:
                if release not in self._router.list_shadows(connection):
                    return False
                manifest = self._router.get_manifest(connection, release)
                if not can_serve_patient(connection, manifest, patient):
                    return False
                evidence = task.gather_evidence(connection, parsed, patient, manifest, feeds)
            outputs = self._fleet.infer(release, manifest, evidence.inputs)
            answer = task.get_answer_code(task.build_response(parsed, manifest, evidence, outputs))
        except InvalidInputError:
            answer = None  # Had it been live, it would have had no answer to this call.
        with self._pool.connection() as connection:
            append_shadow(connection, prediction_id, str(release), answer.code if answer else None)
        return True
