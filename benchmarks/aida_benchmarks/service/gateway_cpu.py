"""The gateway's CPU time for each Predict, user and system, over all its processes."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from random import Random
from typing import Any

import psutil

from aida_benchmarks.harness import create_patient_request
from aida_cli.local import stack
from aida_client import Client, PredictRequest
from aida_core import settings
from aida_history.database.connections import Connection
from aida_release.names import ReleaseName

CALL_COUNTS = {0: 400, 10: 150}  # By the patient's event count.
CALLER_COUNTS = (1, 8)
WARM_UP_CALL_COUNT = 24


def measure_cpu_times(connection: Connection, release: ReleaseName) -> Iterator[dict[str, Any]]:
    for event_count, call_count in CALL_COUNTS.items():
        request = create_patient_request(
            connection, release, event_count, Random(1 + event_count), datetime.now(UTC)
        )
        for caller_count in CALLER_COUNTS:
            yield {
                "case": f"CPU time per Predict, {event_count} events, concurrency {caller_count}",
                "cpu_ms": _measure_cpu_ms(request, call_count, caller_count),
            }


def _measure_cpu_ms(request: PredictRequest, call_count: int, caller_count: int) -> float:
    with (
        Client(settings.get_gateway_address()) as client,
        ThreadPoolExecutor(caller_count) as threads,
    ):
        list(threads.map(client.predict, [request] * WARM_UP_CALL_COUNT))
        start_seconds = _get_cpu_seconds()
        list(threads.map(client.predict, [request] * call_count))
        return 1000 * (_get_cpu_seconds() - start_seconds) / call_count


def _get_cpu_seconds() -> float:
    primary = psutil.Process(stack.GATEWAY.get_pid())
    times = [process.cpu_times() for process in (primary, *primary.children(recursive=True))]
    return sum(time.user + time.system for time in times)
