"""Simulated alarms, checked after every visit. `ratio` is allowed over observed failures."""

from typing import Any

import numpy as np

from aida_gateway.monitoring.alarms import Baseline, compute_alarm_history

SIGNALS = {"agreement 85% to 75%": (0.15, 0.25), "abstention 10% to 20%": (0.1, 0.2)}
CALIBRATION_CASES = 500
CHANGES = (
    (0, CALIBRATION_CASES),
    (0, 5000),
    (1000, CALIBRATION_CASES),
    (10_000, CALIBRATION_CASES),
)
"""Pairs of the visit count before the change and the baseline's calibration case count."""

MAX_DETECTION_VISITS, STATIONARY_VISITS = 1000, 100_000
MAX_FAILURE_RATE = 0.05


def run(runs: int = 1000, seed: int = 2) -> list[dict[str, Any]]:
    random, rows = np.random.default_rng(seed), []

    def simulate(
        cases: int, rate: float, visits: int, changed_rate: float = 0, changed_visits: int = 0
    ) -> Any:
        baseline = Baseline(random.binomial(cases, rate), cases)
        rates = np.repeat([rate, changed_rate], [visits, changed_visits])
        return compute_alarm_history(random.random(len(rates)) < rates, baseline)

    def build_row(case: str, failures: list[bool], **extra_columns: Any) -> dict[str, Any]:
        failed = float(np.mean(failures))
        return {
            "case": case,
            "ratio": MAX_FAILURE_RATE / max(failed, 1 / runs),
            "failed": failed,
            **extra_columns,
        }

    for name, (before, after) in SIGNALS.items():
        false_alarms = [
            simulate(CALIBRATION_CASES, before, STATIONARY_VISITS).any() for _ in range(runs)
        ]
        rows.append(
            build_row(f"{name.split()[0]}, no change in {STATIONARY_VISITS:,} visits", false_alarms)
        )
        for start, cases in CHANGES:
            alarms_after_change = np.array(
                [
                    simulate(cases, before, start, after, MAX_DETECTION_VISITS)[start:]
                    for _ in range(runs)
                ]
            )
            delay = np.median(
                np.where(
                    alarms_after_change.any(axis=1), alarms_after_change.argmax(axis=1) + 1, np.inf
                )
            )
            case = f"{name}, after {start:,} visits and {cases:,} calibration cases"
            rows.append(
                build_row(case, list(~alarms_after_change.any(axis=1)), median_visits=float(delay))
            )
    return rows
