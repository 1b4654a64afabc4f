"""95% confidence intervals, with cases clustered by patient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Z = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def compute_wilson_interval(hits: Sequence[bool], patients: Sequence[str]) -> Estimate:
    """Return the rate of `hits` with its Wilson interval, at the effective sample size."""
    mean, variance = _compute_mean_and_variance(hits, patients)
    effective_size = (
        min(mean * (1 - mean) / variance, len(hits)) if variance > 0 else len(set(patients))
    )
    centre = (mean + Z**2 / (2 * effective_size)) / (1 + Z**2 / effective_size)
    half_width = (
        Z
        * np.sqrt(mean * (1 - mean) / effective_size + Z**2 / (4 * effective_size**2))
        / (1 + Z**2 / effective_size)
    )
    return Estimate(
        mean, max(0.0, float(centre - half_width)), min(1.0, float(centre + half_width))
    )


def compute_difference_interval(
    first: Sequence[float], second: Sequence[float], patients: Sequence[str]
) -> Estimate:
    """Return the mean of the paired differences `first - second`, with its interval."""
    mean, variance = _compute_mean_and_variance(
        [a - b for a, b in zip(first, second, strict=True)], patients
    )
    return Estimate(mean, mean - Z * variance**0.5, mean + Z * variance**0.5)


def _compute_mean_and_variance(
    values: Sequence[float], patients: Sequence[str]
) -> tuple[float, float]:
    indices = {patient: index for index, patient in enumerate(dict.fromkeys(patients))}
    mean = float(np.mean(values))
    by_patient = np.bincount([indices[patient] for patient in patients], np.array(values) - mean)
    return mean, float((by_patient**2).sum()) / len(values) ** 2
