"""Compare releases' accuracy and Triton latency on the same cases."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aida_core.errors import InvalidInputError
from aida_core.progress import track_progress
from aida_evaluation.diagnosis.metrics import compute_hits, compute_overall_metrics, list_patients
from aida_evaluation.diagnosis.results import Result, run_cases
from aida_preprocess.examples import Example
from aida_preprocess.safety.rules import SafetyRules
from aida_release.intervals import compute_difference_interval
from aida_release.manifest import Manifest
from aida_release.names import ReleaseName
from aida_release.triton.client import Triton

TIMED_CASES = 1000
TIMING_BATCH_SIZE = 25
"""The number of cases timed on one release before switching to the next."""


def compare_side_by_side(
    triton: Triton,
    manifests: Mapping[ReleaseName, Manifest],
    rules: SafetyRules,
    examples: Mapping[ReleaseName, Sequence[Example]],
) -> list[dict[str, Any]]:
    """Return one row per release. `lead1` and `ratio` are relative to the first; higher wins.

    `examples` has the same cases in one order per release. Only cases that all accept count.
    """
    required_inputs = frozenset().union(
        *(manifest.required_inputs for manifest in manifests.values())
    )
    usable = [
        required_inputs <= example.read().get_provided_inputs()
        for example in next(iter(examples.values()))
    ]
    if not any(usable):
        raise InvalidInputError(
            f"no case has all that they need: {', '.join(sorted(required_inputs))}"
        )
    results = {}
    for release, manifest in manifests.items():
        usable_examples = [
            example
            for example, is_usable in zip(examples[release], usable, strict=True)
            if is_usable
        ]
        results[release] = run_cases(
            triton, release, manifest, rules, usable_examples, f"Evaluating {release}"
        )

    latencies, first = _measure_latencies(triton, results), next(iter(manifests))
    return [
        {
            "release": str(release),
            "teacher": manifests[release].training["options"].get("teacher"),
            "synthetic": manifests[release].synthetic,
            "target_accuracy": manifests[release].guarantee.target_accuracy,
            "left_out": usable.count(False),
            **compute_overall_metrics(release_results, manifests[release]),
            "lead1": compute_difference_interval(
                compute_hits(release_results, 1),
                compute_hits(results[first], 1),
                list_patients(release_results),
            )._asdict(),
            "timed": len(latencies[release]),
            "median_ms": float(np.median(latencies[release])),
            "p95_ms": float(np.quantile(latencies[release], 0.95)),
            "ratio": float(np.median(latencies[first]) / np.median(latencies[release])),
        }
        for release, release_results in results.items()
    ]


def _measure_latencies(
    triton: Triton, results: Mapping[ReleaseName, Sequence[Result]]
) -> dict[ReleaseName, list[float]]:
    """Time sequential requests in ms, interleaving releases so host load affects all equally."""
    count = len(next(iter(results.values())))
    indices = np.linspace(0, count - 1, min(count, TIMED_CASES)).round().astype(int)
    latencies: dict[ReleaseName, list[float]] = {release: [] for release in results}
    for start in track_progress(range(0, len(indices), TIMING_BATCH_SIZE), "Timing"):
        for release, release_results in results.items():
            cases = [
                release_results[index].example.read().to_json()
                for index in indices[start : start + TIMING_BATCH_SIZE]
            ]
            for case in cases:
                start_time = time.perf_counter()
                triton.score(release, case)
                latencies[release].append(1000 * (time.perf_counter() - start_time))
    return latencies
