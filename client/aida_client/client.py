"""The sync and async clients.

Every call has a deadline. All but the stream and `manage` are retried within it while the service
is UNAVAILABLE. That is safe because a request without a `request_id` is given one before its first
attempt, and the gateway answers and logs each id once.
"""

import json
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar, cast

import grpc
from google.protobuf.message import Message

from aida_client.errors import (
    AidaClientError,
    UnauthenticatedError,
    create_error,
    translate_rpc_errors,
)
from aida_client.tokens import Token, create_metadata_provider
from aida_client.v1 import diagnosis_pb2 as pb
from aida_client.v1.diagnosis_pb2_grpc import DiagnosisServiceStub
from aida_client.v1.differential_pb2 import DifferentialRequest, DifferentialResponse
from aida_client.v1.differential_pb2_grpc import DifferentialServiceStub
from aida_client.v1.forecast_pb2 import ForecastNextVisitRequest, ForecastNextVisitResponse
from aida_client.v1.forecast_pb2_grpc import ForecastServiceStub
from aida_client.v1.history_pb2 import PushDocumentRequest, PushDocumentResponse
from aida_client.v1.history_pb2_grpc import HistoryServiceStub
from aida_client.v1.release_pb2 import AddReleaseRequest
from aida_client.v1.release_pb2_grpc import ReleaseServiceStub

TIMEOUT = 30.0
STREAM_TIMEOUT = 3600.0
RELEASE_TIMEOUT = 600.0

_RETRY_CONFIG = {
    "name": [
        *(
            {"service": "aida.v1.DiagnosisService", "method": method}
            for method in ("Predict", "ListModels", "RecordDiagnosis")
        ),
        *(
            {"service": f"aida.v1.{service}Service"}
            for service in ("History", "Forecast", "Differential")
        ),
    ],
    "retryPolicy": {
        "maxAttempts": 5,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"],
    },
}
_CHANNEL_OPTIONS = [
    ("grpc.service_config", json.dumps({"methodConfig": [_RETRY_CONFIG]})),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # An `http_proxy` variable set for other programs must not receive patients' records.
    ("grpc.enable_http_proxy", 0),
]


RequestT = TypeVar("RequestT", pb.PredictRequest, DifferentialRequest, ForecastNextVisitRequest)


def _ensure_request_id(request: RequestT) -> RequestT:
    if request.request_id:
        return request
    copy = type(request)(request_id=str(uuid.uuid4()))
    copy.MergeFrom(request)
    return copy


def _build_stream_request(request: pb.PredictRequest) -> pb.PredictStreamRequest:
    return pb.PredictStreamRequest(request=_ensure_request_id(request))


@contextmanager
def _capture_errors(failures: list[Exception]) -> Iterator[None]:
    """Append exceptions to `failures`: gRPC would swallow those of the request iterator."""
    try:
        yield
    except Exception as error:
        failures.append(error)


@contextmanager
def _finalize_stream(call: Any, failures: list[Exception]) -> Iterator[None]:
    """Cancel `call` on any exit. After the last result, raise the first of `failures`."""
    try:
        with translate_rpc_errors():
            yield
    finally:
        call.cancel()
    if failures:
        raise failures[0]


def _unpack_stream_response(item: pb.PredictStreamResponse) -> pb.PredictResponse | AidaClientError:
    if item.HasField("response"):
        return item.response
    code = next(code for code in grpc.StatusCode if code.value[0] == item.error.code)
    return create_error(code, item.error.message)


class _BaseClient:
    _grpc: Any  # The module that makes channels.

    def __init__(
        self,
        target: str,
        *,
        credentials: grpc.ChannelCredentials | None = None,
        token: Token | None = None,
    ) -> None:
        """A gateway that this user runs on this machine needs neither credentials nor token."""
        self._metadata = create_metadata_provider(target, token, encrypted=bool(credentials))
        self._channel = (
            self._grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
            if credentials
            else self._grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        )
        self._stub = DiagnosisServiceStub(self._channel)
        self._differentials = DifferentialServiceStub(self._channel)
        self._forecasts = ForecastServiceStub(self._channel)
        self._history = HistoryServiceStub(self._channel)
        self._releases = ReleaseServiceStub(self._channel)

    def _resolve_release_call(self, request: Message) -> tuple[Any, Any]:
        if not isinstance(request, AddReleaseRequest):
            return getattr(self._releases, type(request).__name__.removesuffix("Request")), request
        return self._add_release, request.chunk

    def _add_release(self, pack: bytes, **options: Any) -> Any:
        """Upload `pack` in chunks, from offset 0 on every attempt."""
        chunk_size = 2**20
        chunks = (
            AddReleaseRequest(chunk=pack[offset : offset + chunk_size])
            for offset in range(0, len(pack), chunk_size)
        )
        return self._releases.AddRelease(chunks, **options)


class Client(_BaseClient):
    """A connection to the gateway at `host:port`. Share one between threads."""

    _grpc = grpc

    def predict(
        self, request: pb.PredictRequest, *, timeout: float = TIMEOUT
    ) -> pb.PredictResponse:
        """Return a diagnosis or an abstention; check `response.HasField("diagnosis")`."""
        return cast(
            pb.PredictResponse, self._call(self._stub.Predict, _ensure_request_id(request), timeout)
        )

    def forecast_next_visit(
        self, request: ForecastNextVisitRequest, *, timeout: float = TIMEOUT
    ) -> ForecastNextVisitResponse:
        """Forecast a stored patient's next visit, or abstain."""
        return cast(
            ForecastNextVisitResponse,
            self._call(self._forecasts.ForecastNextVisit, _ensure_request_id(request), timeout),
        )

    def differential(
        self, request: DifferentialRequest, *, timeout: float = TIMEOUT
    ) -> DifferentialResponse:
        """Return ranked diseases or an abstention, with danger signs and the next question."""
        return cast(
            DifferentialResponse,
            self._call(self._differentials.Differential, _ensure_request_id(request), timeout),
        )

    def record_diagnosis(
        self, request: pb.RecordDiagnosisRequest, *, timeout: float = TIMEOUT
    ) -> None:
        self._call(self._stub.RecordDiagnosis, request, timeout)

    def list_models(self, *, timeout: float = TIMEOUT) -> list[pb.Model]:
        response = self._call(self._stub.ListModels, pb.ListModelsRequest(), timeout)
        return list(response.models)

    def push_document(
        self, content: bytes, *, issuer: str = "", timeout: float = TIMEOUT
    ) -> PushDocumentResponse:
        """Store FHIR, HL7 v2 or CDA. Rejected records are in the response, and raise nothing."""
        request = PushDocumentRequest(content=content, issuer=issuer)
        return cast(PushDocumentResponse, self._call(self._history.PushDocument, request, timeout))

    def manage(self, request: Message, *, timeout: float = RELEASE_TIMEOUT) -> Any:
        """Call the method of `ReleaseService` that takes this request, from `v1.release_pb2`."""
        return self._call(*self._resolve_release_call(request), timeout)

    def _call(self, method: Any, request: Any, timeout: float) -> Any:
        deadline, metadata = time.monotonic() + timeout, self._metadata()
        try:
            with translate_rpc_errors():
                return method(request, timeout=timeout, metadata=metadata)
        except UnauthenticatedError:
            if (renewed := self._metadata()) == metadata:
                raise
        with translate_rpc_errors():  # As when the local gateway restarted during the retries.
            return method(request, timeout=deadline - time.monotonic(), metadata=renewed)

    def predict_stream(
        self, requests: Iterable[pb.PredictRequest], *, timeout: float = STREAM_TIMEOUT
    ) -> Iterator[pb.PredictResponse | AidaClientError]:
        """Yield one result per request, in order. Per-request errors are yielded, not raised."""
        failures: list[Exception] = []

        def iter_requests() -> Iterator[pb.PredictStreamRequest]:
            with _capture_errors(failures):
                yield from map(_build_stream_request, requests)

        call = self._stub.PredictStream(iter_requests(), timeout=timeout, metadata=self._metadata())
        with _finalize_stream(call, failures):
            yield from map(_unpack_stream_response, call)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient):
    """`Client` for asyncio. Create it inside the running loop."""

    _grpc = grpc.aio

    async def predict(
        self, request: pb.PredictRequest, *, timeout: float = TIMEOUT
    ) -> pb.PredictResponse:
        return cast(
            pb.PredictResponse,
            await self._call(self._stub.Predict, _ensure_request_id(request), timeout),
        )

    async def forecast_next_visit(
        self, request: ForecastNextVisitRequest, *, timeout: float = TIMEOUT
    ) -> ForecastNextVisitResponse:
        return cast(
            ForecastNextVisitResponse,
            await self._call(
                self._forecasts.ForecastNextVisit, _ensure_request_id(request), timeout
            ),
        )

    async def differential(
        self, request: DifferentialRequest, *, timeout: float = TIMEOUT
    ) -> DifferentialResponse:
        return cast(
            DifferentialResponse,
            await self._call(
                self._differentials.Differential, _ensure_request_id(request), timeout
            ),
        )

    async def record_diagnosis(
        self, request: pb.RecordDiagnosisRequest, *, timeout: float = TIMEOUT
    ) -> None:
        await self._call(self._stub.RecordDiagnosis, request, timeout)

    async def list_models(self, *, timeout: float = TIMEOUT) -> list[pb.Model]:
        response = await self._call(self._stub.ListModels, pb.ListModelsRequest(), timeout)
        return list(response.models)

    async def push_document(
        self, content: bytes, *, issuer: str = "", timeout: float = TIMEOUT
    ) -> PushDocumentResponse:
        request = PushDocumentRequest(content=content, issuer=issuer)
        return cast(
            PushDocumentResponse, await self._call(self._history.PushDocument, request, timeout)
        )

    async def manage(self, request: Message, *, timeout: float = RELEASE_TIMEOUT) -> Any:
        return await self._call(*self._resolve_release_call(request), timeout)

    async def _call(self, method: Any, request: Any, timeout: float) -> Any:
        deadline, metadata = time.monotonic() + timeout, self._metadata()
        try:
            with translate_rpc_errors():
                return await method(request, timeout=timeout, metadata=metadata)
        except UnauthenticatedError:
            if (renewed := self._metadata()) == metadata:
                raise
        with translate_rpc_errors():  # As when the local gateway restarted during the retries.
            return await method(request, timeout=deadline - time.monotonic(), metadata=renewed)

    async def predict_stream(
        self,
        requests: Iterable[pb.PredictRequest] | AsyncIterable[pb.PredictRequest],
        *,
        timeout: float = STREAM_TIMEOUT,
    ) -> AsyncIterator[pb.PredictResponse | AidaClientError]:
        failures: list[Exception] = []

        async def iter_requests() -> AsyncIterator[pb.PredictStreamRequest]:
            with _capture_errors(failures):
                if isinstance(requests, AsyncIterable):
                    async for request in requests:
                        yield _build_stream_request(request)
                else:
                    for request in requests:
                        yield _build_stream_request(request)

        call = cast(Any, self._stub).PredictStream(
            iter_requests(), timeout=timeout, metadata=self._metadata()
        )
        with _finalize_stream(call, failures):
            async for item in call:
                yield _unpack_stream_response(item)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
