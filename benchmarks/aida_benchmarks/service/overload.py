"""Five times the load that the service can take, on the default encoder.

It lasts ten minutes, or 45 seconds with `--quick`.

`ratio` is the answers per second under overload, over the peak of closed-loop callers.
"""

import statistics
import time
from collections import Counter
from datetime import UTC, datetime
from random import Random
from typing import Any

import psutil

from aida_benchmarks.harness import create_patient_request, start_scratch_service
from aida_benchmarks.longformer_releases import build_untrained_release
from aida_benchmarks.service.load import compute_answer_rate, generate_load, measure_throughput
from aida_cli.local import stack, triton
from aida_core.terminal import print_stderr

OVERLOAD_FACTOR = 5
MINUTES, QUICK_MINUTES = 10, 0.75
DEADLINE = 5.0


def run(quick: bool = False) -> list[dict[str, Any]]:
    minutes, repeat_count = (QUICK_MINUTES, 1) if quick else (MINUTES, 3)
    with start_scratch_service() as connection:
        release, random, now = (
            build_untrained_release(connection).release,
            Random(0),
            datetime.now(UTC),
        )
        requests = [
            create_patient_request(connection, release, random.randrange(20), random, now)
            for _ in range(100)
        ]
        measure_throughput(requests, 1)
        peak = max(measure_throughput(requests * repeat_count, callers) for callers in (1, 2, 4, 8))
        print_stderr(f"Offering {OVERLOAD_FACTOR * peak:.0f} calls a second for {minutes} minutes")
        memory = []
        with generate_load(requests, rate=OVERLOAD_FACTOR * peak, deadline=DEADLINE) as results:
            for _ in range(10):
                time.sleep(6 * minutes)
                memory.append(_measure_rss_megabytes())

    def compute_median_seconds(status: str) -> float:
        return statistics.median(
            result.ended_at - result.started_at for result in results if result.status == status
        )

    return [
        {
            "case": f"{OVERLOAD_FACTOR} times the capacity",
            "ratio": compute_answer_rate(results) / peak,
            "peak_per_second": peak,
            "statuses": dict(Counter(result.status for result in results)),
            "answer_seconds": compute_median_seconds("OK"),
            "refusal_seconds": compute_median_seconds("RESOURCE_EXHAUSTED"),
            "gateway_mb": [sample[0] for sample in memory],
            "triton_mb": [sample[1] for sample in memory],
        }
    ]


def _measure_rss_megabytes() -> list[int]:
    return [
        sum(process.memory_info().rss for process in (main, *main.children(recursive=True)))
        // 10**6
        for main in (
            psutil.Process(service.get_pid()) for service in (stack.GATEWAY, triton.SERVICE)
        )
    ]
