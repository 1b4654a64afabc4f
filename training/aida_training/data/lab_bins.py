"""Fitting lab bins: HBOS marks the outliers, and Birch cuts the rest into ranges."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from aida_preprocess.examples import MIN_PATIENT_SUPPORT
from aida_preprocess.labs.bins import Bins, LabBins
from aida_preprocess.labs.units import convert_to_quantity
from aida_preprocess.schema.events import Event
from aida_preprocess.text.rendering import MEASUREMENT_KINDS

MIN_VALUES = 30
MAX_VALUES = 5000
"""The size of the reservoir sample for one scale."""

MIN_RANGES, MAX_RANGES = 3, 30
OUTLIER_FRACTION = 0.05

Floats = NDArray[np.float64]


def fit_lab_bins(events: Iterable[tuple[str, Event]]) -> LabBins:
    """Fit bins to (patient, event) pairs, ignoring values that have a comparator."""
    random = np.random.default_rng(0)
    values: defaultdict[str, list[float]] = defaultdict(list)
    value_counts: defaultdict[str, int] = defaultdict(int)
    patients: defaultdict[str, set[str]] = defaultdict(set)
    for patient, event in events:
        quantity = convert_to_quantity(event) if event.kind in MEASUREMENT_KINDS else None
        if quantity is None or quantity.value is None or event.comparator:
            continue
        scale = quantity.scale
        value_counts[scale] += 1
        if value_counts[scale] <= MAX_VALUES:
            values[scale].append(quantity.value)
        elif (slot := random.integers(value_counts[scale])) < MAX_VALUES:
            values[scale][slot] = quantity.value
        if len(patients[scale]) < MIN_PATIENT_SUPPORT:
            patients[scale].add(patient)
    return LabBins(
        {
            scale: fit_bins(np.array(values[scale]))
            for scale in sorted(values)
            if value_counts[scale] >= MIN_VALUES and len(patients[scale]) >= MIN_PATIENT_SUPPORT
        }
    )


def fit_bins(values: Floats) -> Bins:
    from sklearn.cluster import Birch  # Slow to import, and only labs need it.

    low, high = _find_inlier_range(values)
    inliers = values[(values >= low) & (values <= high)]
    distinct = np.unique(inliers)
    if len(distinct) < MIN_RANGES:  # A constant, or a yes and a no: the span is cut evenly.
        return Bins(low, high, np.linspace(low, high, MIN_RANGES + 1)[1:-1].tolist())
    range_count = int(
        np.clip(np.sqrt(len(inliers)) / 2, MIN_RANGES, min(MAX_RANGES, len(distinct)))
    )
    scaled = ((inliers - low) / (high - low))[:, None]
    # Fine enough for Birch's leaves to outnumber the ranges that they are merged into.
    radius = min(0.005, np.sort(np.diff(distinct))[-(range_count - 1)] / (high - low) / 4)
    labels = Birch(threshold=radius, n_clusters=range_count).fit_predict(scaled)
    order = np.argsort(inliers)
    cuts = np.flatnonzero(np.diff(labels[order]))
    return Bins(low, high, ((inliers[order][cuts] + inliers[order][cuts + 1]) / 2).tolist())


def _find_inlier_range(values: Floats) -> tuple[float, float]:
    """Apply one-dimensional HBOS: the sparsest bins, up to `OUTLIER_FRACTION`, are outliers.

    The histogram excludes the extreme tails, so that one mistyped value cannot distort it.
    """
    first, last = np.quantile(values, [0.005, 0.995], method="nearest")
    margin = max(last - first, 1e-3 * abs(last), 1e-9) / 100  # No edge is a patient's own value.
    bin_count = int(np.clip(np.sqrt(len(values)), 10, 50))
    counts, edges = np.histogram(values, bin_count, (first - margin, last + margin))
    ascending = np.argsort(counts, kind="stable")
    dense = ascending[np.cumsum(counts[ascending]) > OUTLIER_FRACTION * len(values)]
    return float(edges[dense.min()]), float(edges[dense.max() + 1])
