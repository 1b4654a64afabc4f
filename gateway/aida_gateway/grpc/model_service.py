"""The gRPC inference services, which delegate to `Predictor`."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import grpc

from aida_client.v1 import diagnosis_pb2 as pb
from aida_client.v1.differential_pb2 import DifferentialRequest, DifferentialResponse
from aida_client.v1.forecast_pb2 import ForecastNextVisitRequest, ForecastNextVisitResponse
from aida_core.validation import MAX_NAME_LENGTH
from aida_gateway.failures import sanitize_error
from aida_gateway.inference.predictor import Predictor
from aida_gateway.inference.tasks import FORECAST
from aida_gateway.monitoring.outcomes import record_diagnosis
from aida_gateway.request_context import RequestContext

MIN_STREAM_WINDOW = 3
"""A stream's requests in flight at once, so that Postgres works while Triton does."""


class ModelServices:
    """`DiagnosisService`, `ForecastService` and `DifferentialService`."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        # With a GPU's slot count, one stream fills batches and still leaves slots for other calls.
        self._stream_window = max(MIN_STREAM_WINDOW, predictor.admission.slot_count // 2)

    def Predict(self, request: pb.PredictRequest, call: RequestContext) -> pb.PredictResponse:
        return self._predictor.predict(request, call)

    def ForecastNextVisit(
        self, request: ForecastNextVisitRequest, call: RequestContext
    ) -> ForecastNextVisitResponse:
        return self._predictor.handle_request(FORECAST, request, call)

    def Differential(
        self, request: DifferentialRequest, call: RequestContext
    ) -> DifferentialResponse:
        return self._predictor.handle_request(self._predictor.differential, request, call)

    def ListModels(
        self, request: pb.ListModelsRequest, call: RequestContext
    ) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=self._predictor.list_live_models(call))

    def RecordDiagnosis(
        self, request: pb.RecordDiagnosisRequest, call: RequestContext
    ) -> pb.RecordDiagnosisResponse:
        with self._predictor.pool.connection(call.is_abandoned) as connection:
            record_diagnosis(connection, request, self._predictor.site, call.caller)
        return pb.RecordDiagnosisResponse()

    def PredictStream(
        self, requests: Iterator[pb.PredictStreamRequest], call: RequestContext
    ) -> Iterator[pb.PredictStreamResponse]:
        # Requests are read in a thread of their own: a caller may wait for each answer before it
        # sends the next request, or send them all first.
        pending: queue.SimpleQueue[Future[pb.PredictStreamResponse] | None] = queue.SimpleQueue()
        semaphore = threading.Semaphore(self._stream_window)
        assert call.on_cancel is not None
        call.on_cancel(semaphore.release)

        def read_requests(workers: ThreadPoolExecutor) -> None:
            with suppress(grpc.RpcError, RuntimeError):  # The call ended, and its workers too.
                for item in requests:
                    semaphore.acquire()
                    pending.put(workers.submit(self._stream_item, item.request, call))
            pending.put(None)

        with ThreadPoolExecutor(self._stream_window) as workers:
            threading.Thread(target=read_requests, args=[workers], daemon=True).start()
            while future := pending.get():
                yield future.result()
                semaphore.release()

    def _stream_item(
        self, request: pb.PredictRequest, call: RequestContext
    ) -> pb.PredictStreamResponse:
        item = pb.PredictStreamResponse(request_id=request.request_id[:MAX_NAME_LENGTH])
        try:
            item.response.CopyFrom(self._predictor.predict(request, replace(call)))
        except Exception as error:
            failure = sanitize_error(error)
            item.error.code = grpc.StatusCode[failure.status].value[0]
            item.error.message = str(failure)
        return item
