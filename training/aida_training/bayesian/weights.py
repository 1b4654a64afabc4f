"""The per-finding weights that calibrate the probabilities."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from aida_preprocess.knowledge.inference import Floats

WEIGHT_PRECISION = 10
"""The prior precision of a weight around the common weight: a standard deviation of about 0.3."""

OFFSET_PRECISION = 4


class Weights(NamedTuple):
    findings: Floats
    common: float
    offsets: Floats  # Added to each disease's log prior.
    loss: float


def fit_weights(
    terms: NDArray[np.float32],
    views: NDArray[np.float32],
    importance: Floats,
    log_priors: Floats,
    labels: NDArray[np.intp],
) -> Weights:
    """Maximise the likelihood of the labels.

    `terms` is cases by findings by diseases. `views`, cases by views by findings, scales them for
    each way that a case is shown, and `importance` weighs the views.
    """
    count = terms.shape[1]
    one_hot = np.eye(len(log_priors))[labels][:, None]
    observed = one_hot.any((0, 1))

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        weights, common, offsets = parameters[:count], parameters[count], parameters[count + 1 :]
        log_probabilities = log_softmax(
            (views * weights.astype(np.float32)) @ terms + log_priors + offsets, -1
        )
        errors = (np.exp(log_probabilities) - one_hot) * importance[:, None]
        slopes = (errors.astype(np.float32) @ terms.transpose(0, 2, 1) * views).sum((0, 1))
        spread = weights - common
        penalty = WEIGHT_PRECISION * (spread @ spread + (common - 1) ** 2)
        penalty += OFFSET_PRECISION * offsets @ offsets
        gradient = [
            slopes + WEIGHT_PRECISION * spread,
            [WEIGHT_PRECISION * (common - 1 - spread.sum())],
            errors.sum((0, 1)) + OFFSET_PRECISION * offsets,
        ]
        return penalty / 2 - (log_probabilities * one_hot).sum((0, 2)) @ importance, np.concatenate(
            gradient
        )

    start = np.concatenate([np.ones(count + 1), np.zeros(len(observed))])
    bounds = [(0, None)] * (count + 1) + [
        (None, None) if is_observed else (0, 0) for is_observed in observed
    ]
    solution = minimize(compute_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6)
    return Weights(
        solution.x[:count], float(solution.x[count]), solution.x[count + 1 :], float(solution.fun)
    )
