import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from aida_core.errors import DeadlineExceededError, ResourceExhaustedError, UnavailableError
from aida_gateway.auth.access import LocalAccess
from aida_gateway.grpc.interceptors import AuthInterceptor
from aida_gateway.inference.admission import MIN_QUEUE_LIMIT, AdmissionController
from aida_gateway.request_context import RequestContext
from support import wait_until

SHORT, LONG = 100, 8192


def acquire_and_release_slot(admission, tokens, call=None):
    with admission.acquire_slot(call or RequestContext("test"), tokens):
        return True


def test_a_short_case_passes_a_queue_of_long_ones_and_the_queue_is_bounded():
    admission = AdmissionController(lambda: 1, slots=3)
    with ThreadPoolExecutor(40) as threads:
        with admission.acquire_slot(RequestContext("test"), LONG):
            calls = [threads.submit(acquire_and_release_slot, admission, LONG) for _ in range(40)]
            wait_until(lambda: sum(call.done() for call in calls) == 8)
            assert acquire_and_release_slot(admission, SHORT)
            assert sum(call.done() for call in calls) == 8
        refused = [isinstance(call.exception(), ResourceExhaustedError) for call in calls]
    assert sum(refused) == 8


def test_a_caller_who_leaves_the_queue_takes_no_slot():
    admission, disconnected = AdmissionController(lambda: 1, slots=1), threading.Event()
    with ThreadPoolExecutor() as threads, admission.acquire_slot(RequestContext("test"), SHORT):
        leaving = RequestContext("test", active=lambda: not disconnected.is_set())
        call = threads.submit(acquire_and_release_slot, admission, SHORT, leaving)
        disconnected.set()
        assert isinstance(call.exception(), DeadlineExceededError)
    assert acquire_and_release_slot(admission, SHORT)


def test_a_call_that_would_miss_its_deadline_is_refused_before_it_waits():
    admission = AdmissionController(lambda: 1, slots=1)
    for _ in range(8):
        with admission.acquire_slot(RequestContext("test"), SHORT):
            time.sleep(0.05)
    with (
        admission.acquire_slot(RequestContext("test"), SHORT),
        pytest.raises(ResourceExhaustedError),
    ):
        acquire_and_release_slot(
            admission, SHORT, RequestContext("test", deadline=time.monotonic() + 0.08)
        )


def test_queued_requests_fail_when_no_server_is_healthy():
    servers = [1]
    admission = AdmissionController(lambda: len(servers), slots=1)
    with ThreadPoolExecutor() as threads, admission.acquire_slot(RequestContext("test"), SHORT):
        waiting = threads.submit(acquire_and_release_slot, admission, SHORT)
        wait_until(lambda: admission._short.waiting)
        servers.clear()
        assert isinstance(waiting.exception(10), UnavailableError)
        with pytest.raises(UnavailableError):
            admission.reject_if_full(RequestContext("test"))
    assert acquire_and_release_slot(admission, SHORT)


def test_calls_that_a_stalled_server_holds_take_no_slot_of_another():
    servers = [1, 2]
    admission = AdmissionController(lambda: len(servers), slots=1)
    with admission.acquire_slot(RequestContext("test"), SHORT):
        servers.pop()
        assert acquire_and_release_slot(
            admission, SHORT, RequestContext("test", deadline=time.monotonic() + 5)
        )


def test_each_triton_server_adds_its_slots():
    admission = AdmissionController(lambda: 2, slots=2)
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(admission.acquire_slot(RequestContext("test"), SHORT))
        with pytest.raises(DeadlineExceededError):
            acquire_and_release_slot(
                admission, SHORT, RequestContext("test", deadline=time.monotonic() + 0.2)
            )


def test_a_reserved_call_counts_as_queued_and_is_not_refused_later():
    admission = AdmissionController(lambda: 1, slots=1)
    calls = [RequestContext("test") for _ in range(1 + MIN_QUEUE_LIMIT)]
    with ExitStack() as reservations:
        for call in calls:
            reservations.enter_context(admission.reserve(call))
        with pytest.raises(ResourceExhaustedError, match="128 queued, limit 128"):
            admission.reject_if_full(RequestContext("test"))
        assert acquire_and_release_slot(admission, SHORT, calls[0])
    admission.reject_if_full(RequestContext("test"))


def test_a_full_gpu_batch_runs_while_two_more_are_admitted():
    admission = AdmissionController(lambda: 1, slots=128)
    with ExitStack() as contexts:
        for _ in range(128):
            contexts.enter_context(admission.acquire_slot(RequestContext("test"), SHORT))
        for _ in range(256):
            contexts.enter_context(admission.reserve(RequestContext("test")))
        with pytest.raises(ResourceExhaustedError):
            admission.reject_if_full(RequestContext("test"))


def test_overload_is_refused_before_the_request_is_received():
    admission, finished = AdmissionController(lambda: 1, slots=1), threading.Event()
    handlers = {"Predict": grpc.unary_unary_rpc_method_handler(lambda *_: b"")}
    service = grpc.method_handlers_generic_handler("aida.v1.DiagnosisService", handlers)
    guard = AuthInterceptor(LocalAccess("secret", "test"), admission)
    server = grpc.server(ThreadPoolExecutor(1), [service], [guard])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with ExitStack() as contexts, grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        contexts.callback(server.stop, 0)
        contexts.callback(finished.set)
        for _ in range(1 + MIN_QUEUE_LIMIT):
            contexts.enter_context(admission.reserve(RequestContext("test")))
        predict = channel.stream_unary("/aida.v1.DiagnosisService/Predict")
        metadata = [("authorization", "Bearer secret")]
        future = predict.future(iter(finished.wait, True), timeout=20, metadata=metadata)
        assert future.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
