"""Interleaved timing. It needs only the standard library."""

import statistics
import time
from collections.abc import Callable, Mapping

PAUSE_SECONDS = 0.25
"""Between timed functions, since a library's threads keep spinning after its work ends."""


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float = 0.5
) -> dict[str, float]:
    """Return the median seconds of each of `calls`, interleaved after one warm-up call each."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for round_index in range(rounds + 1):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            deadline = time.perf_counter() + (seconds if round_index else 0)
            while True:
                started_at = time.perf_counter()
                call()
                ended_at = time.perf_counter()
                times[name] += [ended_at - started_at] if round_index else []
                if ended_at >= deadline:
                    break
    return {name: statistics.median(samples) for name, samples in times.items()}
