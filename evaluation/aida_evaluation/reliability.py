"""Reliability bins and expected calibration error."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

DEFAULT_BIN_EDGES = tuple(tenth / 10 for tenth in range(1, 10))


class ReliabilityBin(NamedTuple):
    """The field names are `--json` keys."""

    said: float  # The mean probability.
    came: float  # The observed frequency.
    size: int


def compute_reliability_bins(
    predicted: NDArray[Any], observed: NDArray[Any], edges: Sequence[float] = DEFAULT_BIN_EDGES
) -> list[ReliabilityBin]:
    bin_indices = np.digitize(predicted, edges)
    return [
        ReliabilityBin(float(predicted[mask].mean()), float(observed[mask].mean()), int(mask.sum()))
        for mask in (bin_indices == index for index in np.unique(bin_indices))
    ]


def compute_calibration_error(bands: Sequence[ReliabilityBin]) -> float | None:
    distance = sum(band.size * abs(band.said - band.came) for band in bands)
    return distance / sum(band.size for band in bands) if bands else None
