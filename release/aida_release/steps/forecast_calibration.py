"""From the next-visit network's logits to probabilities and days."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, softmax

from aida_preprocess.next_visit.tensors import GAP_BIN_COUNT, GAP_EDGES
from aida_release.arrays import load_arrays, save_arrays

COVERAGE = 0.8
"""Of the interval around the time until the next visit."""

_FILE = "score/calibration.npz"

Array = NDArray[Any]


@dataclass(frozen=True)
class GapDistribution:
    """The distribution of the gap to the next visit: uniform in log days between `edges`."""

    edges: Array
    weights: Array

    @classmethod
    def from_logits(
        cls, elapsed_days: float, gap_logits: Array, ranges: int = GAP_BIN_COUNT
    ) -> Self:
        """Condition on `elapsed_days`, within the first `ranges` bins, or else the last."""
        log_elapsed = min(np.log(max(elapsed_days, 1e-9)), GAP_EDGES[ranges] - 1e-6)
        edges = np.clip(GAP_EDGES, log_elapsed, GAP_EDGES[ranges])
        with np.errstate(divide="ignore"):
            return cls(edges, softmax(gap_logits + np.log(np.diff(edges))))

    def compute_mean_log(self) -> float:
        return float(self.weights @ (self.edges[:-1] + self.edges[1:]) / 2)

    def compute_cdf(self, days: float) -> float:
        return float(
            np.interp(np.log(max(days, 1e-9)), self.edges, self._compute_cumulative_weights())
        )

    def compute_quantiles(self, levels: Array) -> Array:
        return np.asarray(np.exp(np.interp(levels, self._compute_cumulative_weights(), self.edges)))

    def compute_code_log_odds(self, code_logits: Array) -> Array:
        """Return each code's log odds, marginalized over the remaining bins."""
        return np.asarray(logit(np.clip(self.weights @ expit(code_logits), 1e-9, 1 - 1e-9)))

    def _compute_cumulative_weights(self) -> Array:
        return np.concatenate([[0], self.weights.cumsum()])


@dataclass(frozen=True)
class ForecastCalibration:
    lines: Array  # Platt's slope and offset: for a code that the patient has had, and a new one.
    levels: Array  # The network's quantiles that held `COVERAGE` of the validation gaps.
    ranges: Array  # How many of the gap's ranges several patients reached.

    def compute_probabilities(self, log_odds: Array, is_new: Array) -> Array:
        slopes, offsets = self.lines[is_new.astype(int)].T
        return np.asarray(expit(slopes * log_odds + offsets))

    def save(self, release: Path) -> None:
        save_arrays(release / _FILE, asdict(self))

    @classmethod
    def load(cls, release: Path) -> Self:
        return cls(**load_arrays(release / _FILE))
