"""Load on a gateway's Predict, from a thread. No call is retried, so each failure is seen."""

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle
from typing import Any, NamedTuple

import grpc

from aida_client import PredictRequest, PredictResponse
from aida_client.tokens import get_local_token_path
from aida_client.v1.diagnosis_pb2_grpc import DiagnosisServiceStub
from aida_core import settings

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
]


class Result(NamedTuple):
    request_index: int  # The index into `requests`.
    started_at: float  # On the monotonic clock.
    ended_at: float
    status: str
    response: PredictResponse | None


@contextmanager
def generate_load(
    requests: Sequence[PredictRequest], *, callers: int = 0, rate: float = 0, deadline: float = 60
) -> Iterator[list[Result]]:
    """Send `requests` once from `callers` closed-loop callers, or cyclically at `rate` per second.

    The yielded list grows as calls end, and is complete when the context exits.
    """
    address, stop = settings.get_gateway_address(), threading.Event()
    indexes = cycle(range(len(requests))) if rate else iter(range(len(requests)))
    token_file = get_local_token_path(address.rpartition(":")[2], settings.get_home_directory())
    results: list[Result] = []

    async def call(stub: Any, index: int) -> None:
        started_at, token = time.monotonic(), ""
        with suppress(FileNotFoundError):  # Each start of the gateway makes a new one.
            token = token_file.read_text("ascii")
        metadata = [("authorization", f"Bearer {token}")]
        try:
            status, response = (
                "OK",
                await stub(requests[index], timeout=deadline, metadata=metadata),
            )
        except grpc.aio.AioRpcError as error:
            status, response = error.code().name, None
        results.append(Result(index, started_at, time.monotonic(), status, response))

    async def run_caller(stub: Any) -> None:
        for index in indexes:
            await call(stub, index)

    async def run_load() -> None:
        async with (
            grpc.aio.insecure_channel(address, _OPTIONS) as channel,
            asyncio.TaskGroup() as tasks,
        ):
            stub, next_call_at = DiagnosisServiceStub(channel).Predict, time.monotonic()
            for _ in range(callers):
                tasks.create_task(run_caller(stub))
            while rate and not stop.is_set():
                tasks.create_task(call(stub, next(indexes)))
                await asyncio.sleep((next_call_at := next_call_at + 1 / rate) - time.monotonic())

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(asyncio.run, run_load())
        try:
            yield results
        finally:
            stop.set()
        future.result()


def compute_answer_rate(results: Sequence[Result]) -> float:
    elapsed_seconds = max(result.ended_at for result in results) - min(
        result.started_at for result in results
    )
    return sum(result.status == "OK" for result in results) / elapsed_seconds


def measure_throughput(requests: Sequence[PredictRequest], callers: int) -> float:
    """Return answers per second. Each request is sent once, so all runs do the same work."""
    with generate_load(requests, callers=callers) as results:
        pass
    return compute_answer_rate(results)
