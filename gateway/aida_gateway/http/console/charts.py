"""Compute chart coordinates for the templates to draw."""

import math
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from aida_gateway.monitoring.metrics import STAGES
from aida_gateway.monitoring.report import Report

WIDTH, HEIGHT = 480, 170
_STEPS = 4
_SPAN = 0.2
"""An axis length is a multiple of this, so that its ticks are whole percentages."""


class Mark(NamedTuple):
    x: float
    y: float
    top: float
    bottom: float
    point: Report


def build_signal_chart(
    trend: Sequence[Report], signal: str, expected: float | None
) -> Report | None:
    """Build the chart of `signal`; its axis is anchored at 0% abstention or 100% agreement."""
    points = [(index, point) for index, point in enumerate(trend) if point[f"{signal}_interval"]]
    if not points:
        return None
    best = float(signal == "agreement")
    bounds = [end for _, point in points for end in point[f"{signal}_interval"]]
    max_distance = max(
        abs(rate - best) for rate in (*bounds, best if expected is None else expected)
    )
    span = max(math.ceil(max_distance / _SPAN), 1) * _SPAN
    low = best * (1 - span)

    def compute_x(index: int) -> float:
        return round(WIDTH * (index + 0.5) / len(trend), 1)

    def compute_y(rate: float) -> float:
        return round(HEIGHT * (1 - (rate - low) / span), 1)

    def build_mark(index: int, point: Report) -> Mark:
        lower, upper = point[f"{signal}_interval"]
        return Mark(
            compute_x(index),
            compute_y(point[f"{signal}_rate"]),
            compute_y(upper),
            compute_y(lower),
            point,
        )

    within_a_day = trend[-1]["last_at"] - trend[0]["first_at"] < timedelta(days=1)
    tick_indices = sorted({0, len(trend) // 2, len(trend) - 1})
    steps = [abs(low + span * step / _STEPS) for step in range(_STEPS + 1)]
    return {
        "width": WIDTH,
        "height": HEIGHT,
        "marks": [build_mark(*indexed_point) for indexed_point in points],
        "levels": [(compute_y(rate), rate) for rate in steps],
        "times": [(compute_x(index), trend[index]["last_at"]) for index in tick_indices],
        "time_format": "%H:%M:%S" if within_a_day else "%d %b",
        "expected": None if expected is None else (compute_y(expected), expected),
    }


def summarize_latencies(calls: Collection[dict[str, int]]) -> list[dict[str, Any]]:
    """Return per-stage percentiles in milliseconds, from the nanoseconds in `calls`."""
    rows = []
    for stage in (*STAGES, "total") if calls else ():
        median, p95, p99 = np.percentile([call[stage] / 1e6 for call in calls], [50, 95, 99])
        rows.append({"stage": stage, "calls": len(calls), "median": median, "p95": p95, "p99": p99})
    return rows
