"""Fit the calibration temperature and, where it helps, the lexical model's weight."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from aida_release.steps.score import Blend

MIN_GAIN = 3.0
"""The tuning log-likelihood gain required to blend. Two extra weights rarely gain it by chance."""

_BOUNDS = (0.01, 10.0)


def fit_blend(tensors: Mapping[str, NDArray[Any]], is_right: NDArray[np.bool_]) -> Blend:
    """Maximize the probability of the classes that `is_right` marks, in cases that have any."""
    has_label = is_right.any(axis=1)

    def fit_weights(*used: bool) -> tuple[Blend, float]:
        def compute_loss(weights: NDArray[np.float64]) -> float:
            probabilities = (Blend(*weights * used).compute_probabilities(tensors) * is_right)[
                has_label
            ].sum(1)
            # L2 regularization towards 1 prevents overconfidence on a small, error-free split.
            return float(
                -np.log(probabilities + 1e-12).sum() + ((weights - 1) ** 2 * used).sum() / 2
            )

        best = minimize(compute_loss, np.ones(3), bounds=[_BOUNDS, _BOUNDS, (0, _BOUNDS[1])])
        return Blend(*(best.x * used).tolist()), best.fun

    if "logits" not in tensors:
        return fit_weights(False, True, False)[0]
    (network_only, network_loss), (blended, blended_loss) = (
        fit_weights(True, False, False),
        fit_weights(True, True, True),
    )
    return blended if network_loss - blended_loss > MIN_GAIN else network_only
