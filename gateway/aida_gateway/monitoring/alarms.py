"""Sequential test for an increase in a failure rate, valid when run after every visit.

Recent windows of geometrically increasing size are each compared with all earlier visits plus the
release's calibration cases, so neither the prior rate nor the change point need be known. The
threshold grows with the visit count, which keeps the overall false-alarm probability small.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_RATE_INCREASE = 0.04
"""Minimum effect size: with enough visits, even a negligible increase is significant."""

_WINDOWS = np.unique((20 * 1.3 ** np.arange(48)).astype(int))


class Baseline(NamedTuple):
    failures: int = 0
    cases: int = 0


class RateIncrease(NamedTuple):
    visits: int  # Size of the most recent window.
    rate: float
    rate_before: float


def detect_rate_increase(failures: ArrayLike, baseline: Baseline) -> RateIncrease | None:
    """Return the significant increase in `failures` as of the last visit, if any."""
    totals = _compute_cumulative_counts(failures)
    end = np.array([len(totals) - 1])
    windows = [*_WINDOWS[end > _WINDOWS], *end[end >= _WINDOWS[0]]]
    tests = [
        (*(value.item() for value in _evaluate_window(totals, end, size, baseline)), size)
        for size in windows
    ]
    margin, after, before, size = max(tests, default=(0, 0, 0, 0))
    return RateIncrease(int(size), after, before) if margin > 0 else None


def compute_alarm_history(failures: ArrayLike, baseline: Baseline) -> NDArray[np.bool_]:
    """Return, for each visit, whether `detect_rate_increase` would have fired after it."""
    totals = _compute_cumulative_counts(failures)
    times = np.arange(_WINDOWS[0], len(totals))
    active = np.zeros(len(totals), bool)
    active[times] = _evaluate_window(totals, times, times, baseline)[0] > 0
    for size in _WINDOWS[len(totals) - 1 > _WINDOWS]:
        ends = times[times > size]
        active[ends] |= _evaluate_window(totals, ends, size, baseline)[0] > 0
    return active[1:]


def _compute_cumulative_counts(failures: ArrayLike) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(failures, dtype=np.int64)])


def _evaluate_window(
    totals: NDArray[np.int64], end: NDArray[np.int64], size: ArrayLike, baseline: Baseline
) -> tuple[NDArray[np.float64], ...]:
    """Return the last `size` visits' margin over the threshold, rate, and prior rate."""
    start = end - np.asarray(size)
    cases = start + baseline.cases + 1
    before = (totals[start] + baseline.failures + 0.5) / cases
    after = (totals[end] - totals[start]) / (end - start)
    # On this scale a rate's variance is 1 / 4n, whatever the rate.
    gap = np.arcsin(np.sqrt(after)) - np.arcsin(np.sqrt(before))
    z = 2 * gap / np.sqrt(1 / (end - start) + 1 / cases)
    threshold = np.sqrt(2 * np.log(np.maximum(end, 500) * 6))
    return np.where(after - before >= MIN_RATE_INCREASE, z - threshold, -1.0), after, before
