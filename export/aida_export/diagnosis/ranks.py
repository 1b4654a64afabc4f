"""Fitting HUQ's mix of a case's aleatoric and epistemic ranks."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from aida_release.steps.score import Floats, Ranks
from aida_release.threshold import Outcomes


def fit_ranks(aleatoric: Floats, epistemic: Floats, correct: NDArray[np.bool_]) -> Ranks:
    """Grid-search for the minimum area under the risk-coverage curve. Ties go to softmax."""

    def build_ranks(delta_min: float, delta_max: float, alpha: float) -> Ranks:
        in_distribution = np.sort(aleatoric[epistemic <= delta_min])
        return Ranks(
            np.sort(aleatoric), np.sort(epistemic), in_distribution, delta_min, delta_max, alpha
        )

    grid = product(
        [-np.inf, *np.quantile(epistemic, [0.05, 0.1, 0.15, 0.2])],
        np.quantile(aleatoric, [1, 0.95, 0.9, 0.85, 0.8]),
        np.linspace(1, 0, 11),
    )
    return min(
        (
            build_ranks(*settings)
            for settings in grid
            if epistemic.any() or settings[::2] == (-np.inf, 1)
        ),
        key=lambda candidate: (
            Outcomes(candidate.compute_uncertainty(aleatoric, epistemic), correct)
            .compute_risks()
            .mean()
        ),
    )
