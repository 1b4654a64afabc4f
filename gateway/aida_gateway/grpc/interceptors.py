"""The gRPC interceptor: checks each call's permission, and maps its error to a status."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from aida_core.errors import DeadlineExceededError, InvalidInputError, PermissionDeniedError
from aida_gateway.auth.access import Access, LocalAccess, Permission
from aida_gateway.failures import sanitize_error
from aida_gateway.inference.admission import AdmissionController
from aida_gateway.monitoring.metrics import CALLS
from aida_gateway.request_context import RequestContext

_RELEASE_ACTIONS = ("Add", "Verify", "Shadow", "Canary", "Promote", "RollBack", "Stop", "Retire")
METHOD_PERMISSIONS = {
    "/aida.v1.DiagnosisService/Predict": Permission.PREDICT,
    "/aida.v1.DiagnosisService/PredictStream": Permission.PREDICT,
    "/aida.v1.DiagnosisService/ListModels": Permission.PREDICT,
    "/aida.v1.DiagnosisService/RecordDiagnosis": Permission.PREDICT,
    "/aida.v1.DifferentialService/Differential": Permission.PREDICT,
    "/aida.v1.ForecastService/ForecastNextVisit": Permission.PREDICT,
    "/aida.v1.HistoryService/PushDocument": Permission.WRITE,
    "/aida.v1.ReleaseService/ListReleases": Permission.MONITOR,
    "/aida.v1.ReleaseService/ListReleaseEvents": Permission.MONITOR,
    **{f"/aida.v1.ReleaseService/{action}Release": Permission.ADMIN for action in _RELEASE_ACTIONS},
}
"""A method that is neither here nor in `PUBLIC_METHODS` is denied."""

_INFERENCE_METHODS = {
    "/aida.v1.DiagnosisService/Predict",
    "/aida.v1.DifferentialService/Differential",
    "/aida.v1.ForecastService/ForecastNextVisit",
}

TRIAL_HEADER = "aida-trial"
"""With the value `true`, the call is logged, but neither monitored nor shadowed."""

PUBLIC_METHODS = {
    "/grpc.health.v1.Health/Check",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    "/grpc.health.v1.Health/Watch",
}

MAX_PUBLIC_STREAMS = 64
"""Unauthenticated clients can hold these indefinitely, so they must not exhaust the threads."""


class AuthInterceptor(grpc.ServerInterceptor):
    """Passes a `RequestContext` to each protected method, instead of gRPC's context."""

    def __init__(self, access: Access | LocalAccess, admission: AdmissionController) -> None:
        self._access, self._admission = access, admission
        self._guarded: dict[str, Any] = {}
        self._semaphore = threading.Semaphore(MAX_PUBLIC_STREAMS)
        self._open_streams: set[grpc.ServicerContext] = set()

    def cancel_public_streams(self) -> None:
        """Cancel the public streams, which never end and would block a drain."""
        for context in self._open_streams.copy():
            context.cancel()

    def intercept_service(self, continuation: Any, details: Any) -> Any:
        if details.method not in self._guarded:
            handler = continuation(details)
            if handler is None:
                return None
            wrap = (
                self._wrap_public_handler
                if details.method in PUBLIC_METHODS
                else self._wrap_protected_handler
            )
            self._guarded[details.method] = wrap(details.method, handler)
        return self._guarded[details.method]

    def _wrap_public_handler(self, method: str, handler: Any) -> Any:
        if not handler.response_streaming:
            return handler
        cardinality = _get_cardinality(handler)

        def stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            def release_slot() -> None:
                self._open_streams.remove(context)
                self._semaphore.release()

            if not self._semaphore.acquire(blocking=False):
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"too many streams like {method}")
            self._open_streams.add(context)
            if not context.add_callback(release_slot):
                release_slot()
            yield from getattr(handler, cardinality)(request, context)

        create_handler = getattr(grpc, f"{cardinality}_rpc_method_handler")
        return create_handler(stream, handler.request_deserializer, handler.response_serializer)

    def _wrap_protected_handler(self, method: str, handler: Any) -> Any:
        handle: Callable[[Any, RequestContext], Any] = getattr(handler, _get_cardinality(handler))

        def dispatch(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
            call = self._authorize(method, context)
            if method in _INFERENCE_METHODS:  # Before the request is received or parsed.
                self._admission.reject_if_full(call)
            if handler.request_streaming:
                return handle(requests, call)
            return handle(_parse_unary_request(requests, handler.request_deserializer), call)

        def handle_unary(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
            with _translate_errors(method, context):
                return dispatch(requests, context)

        def stream(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            with _translate_errors(method, context):
                yield from dispatch(requests, context)

        # Register as client-streaming, or gRPC would read and parse an unauthenticated request.
        parse = handler.request_deserializer if handler.request_streaming else None
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(stream, parse, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(
            handle_unary, parse, handler.response_serializer
        )

    def _authorize(self, method: str, context: grpc.ServicerContext) -> RequestContext:
        metadata: dict[str, Any] = dict(context.invocation_metadata())
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        certificates: Any = (
            context.auth_context().get("x509_pem_cert", ()) if self._access.tls else ()
        )
        caller = self._access.identify(
            token.strip() if scheme.lower() == "bearer" else None,
            next((certificate.decode() for certificate in certificates), None),
        )
        if method not in METHOD_PERMISSIONS:
            raise PermissionDeniedError("no permission grants access to this method")
        return RequestContext(
            caller.require(METHOD_PERMISSIONS[method]).name,
            time.monotonic() + context.time_remaining(),
            caller.expires,
            context.is_active,
            context.add_callback,  # type: ignore[arg-type]
            metadata.get("traceparent"),
            metadata.get(TRIAL_HEADER) == "true",
        )


def _get_cardinality(handler: Any) -> str:
    streaming = (handler.request_streaming, handler.response_streaming)
    return "_".join("stream" if is_streaming else "unary" for is_streaming in streaming)


def _parse_unary_request(requests: Iterator[bytes], parse: Callable[[bytes], Any]) -> Any:
    try:
        return parse(next(requests))
    except (DecodeError, StopIteration):
        raise InvalidInputError("the request is not this method's, or not UTF-8 text") from None


@contextmanager
def _translate_errors(method: str, context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_disconnected = isinstance(error, grpc.RpcError)  # Raised while reading the request.
        failure = (
            DeadlineExceededError("the call ended before its request")
            if is_disconnected
            else sanitize_error(error)
        )
        CALLS.labels(method.rpartition("/")[2], failure.status).inc()
        context.abort(grpc.StatusCode[failure.status], str(failure))
    CALLS.labels(method.rpartition("/")[2], "OK").inc()
