"""The comparison of a probe's probabilities with those that the release recorded."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aida_release.kinds import Precision
from aida_release.manifest import Probe

TOLERANCE: dict[Precision, float] = {"fp32": 0.005, "fp16": 0.02, "int8": 0.1}
"""The maximum probe distance between hosts. Beside int8, only some hosts use bf16."""


def compute_probe_distance(probe: Probe, probabilities: NDArray[Any]) -> float:
    """Return the total variation distance between `probabilities` and the recorded ones."""
    difference = np.abs(probabilities - probe.probabilities).sum()
    return float(difference / 2 / max(probabilities.sum(), 1))
