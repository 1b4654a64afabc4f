"""Prometheus metrics. No label value comes from a request."""

from collections import deque
from collections.abc import Iterable
from functools import cache
from time import perf_counter_ns
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.registry import Collector

STAGES = ("history", "inference", "log")

_LOCAL = CollectorRegistry()  # Of this process.
ProcessCollector(registry=_LOCAL)
CALLS = Counter("aida_calls", "Calls, by how they ended.", ["method", "status"], registry=_LOCAL)
SHADOWED = Counter(
    "aida_shadow_calls", "Calls given to a shadow.", ["release", "result"], registry=_LOCAL
)
_ANSWERS = Counter(
    "aida_predictions", "Answers and abstentions.", ["release", "outcome"], registry=_LOCAL
)
_SECONDS = Histogram(
    "aida_stage_seconds",
    "Where the time of an answered call went.",
    ["stage"],
    registry=_LOCAL,
    buckets=[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30],
)
_STAGE_SECONDS = {stage: _SECONDS.labels(stage) for stage in (*STAGES, "total")}

_RECENT: deque[dict[str, int]] = deque(maxlen=1000)

_NON_ADDITIVE_SUFFIXES = ("_created", "_start_time_seconds")


class Snapshot(NamedTuple):
    """The metrics of one process."""

    families: list[Metric]
    recent_timings: list[dict[str, int]]


WORKER_SNAPSHOTS: dict[int, Snapshot] = {}
"""In the primary process: each worker's latest snapshot, by its index."""


def take_snapshot() -> Snapshot:
    return Snapshot(list(_LOCAL.collect()), list(_RECENT.copy()))


def get_recent_timings() -> list[dict[str, int]]:
    """Return the nanoseconds by stage of each process's last calls, for the console."""
    return [timings for snapshot in _list_snapshots() for timings in snapshot.recent_timings]


def _list_snapshots() -> list[Snapshot]:
    return [take_snapshot(), *WORKER_SNAPSHOTS.copy().values()]


class _ProcessSumCollector(Collector):
    """Sums the samples of all the gateway's processes. Of a timestamp, it keeps the earliest."""

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
        for family in (family for snapshot in _list_snapshots() for family in snapshot.families):
            families[family.name] = Metric(family.name, family.documentation, family.type)
            for sample in family.samples:
                key = family.name, sample.name, tuple(sample.labels.items())
                values.setdefault(key, []).append(sample.value)
        for (family_name, name, labels), numbers in values.items():
            value = min(numbers) if name.endswith(_NON_ADDITIVE_SUFFIXES) else sum(numbers)
            families[family_name].add_sample(name, dict(labels), value)
        return families.values()


REGISTRY = CollectorRegistry()
"""What `/metrics` serves."""
REGISTRY.register(_ProcessSumCollector())


class StageTimer:
    """The start time of a call and the end time of each stage, in `perf_counter` nanoseconds."""

    def __init__(self) -> None:
        self.timestamps = [perf_counter_ns()]

    def end_stage(self) -> None:
        self.timestamps.append(perf_counter_ns())

    def get_durations(self) -> dict[str, int]:
        """Return the nanoseconds of each stage that has ended, and their total."""
        times = self.timestamps
        intervals = zip(STAGES, times, times[1:], strict=False)
        return {stage: end - start for stage, start, end in intervals} | {
            "total": times[-1] - times[0]
        }


def count_answer(release: str, abstention: str | None, durations: dict[str, int]) -> None:
    _get_answer_counter(release, abstention).inc()
    _RECENT.append(durations)
    for stage, nanoseconds in durations.items():
        _STAGE_SECONDS[stage].observe(nanoseconds / 1e9)


@cache
def _get_answer_counter(release: str, abstention: str | None) -> Counter:
    outcome = abstention.removeprefix("ABSTENTION_REASON_").lower() if abstention else "answered"
    return _ANSWERS.labels(release, outcome)
