"""Decide whether an int8 or fp16 network may replace the fp32 one."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aida_release.abstention import compute_min_probability
from aida_release.steps.score import Floats
from aida_release.threshold import Outcomes

MIN_AGREEMENT = 0.995
MAX_ACCURACY_LOSS = 0.01


class PrecisionComparison(NamedTuple):
    agreement: float  # On the top code, among the cases that could be answered.
    accuracy_loss: float  # Among all cases.

    @property
    def acceptable(self) -> bool:
        return self.agreement >= MIN_AGREEMENT and self.accuracy_loss <= MAX_ACCURACY_LOSS


def compare_precisions(
    fp32: Floats, converted: Floats, labels: NDArray[np.int64], target: float
) -> PrecisionComparison:
    """Compare the `fp32` and `converted` networks' calibrated tuning probabilities."""
    confidence, correct = converted.max(axis=1), converted.argmax(axis=1) == labels
    uncertainty = np.where(confidence < compute_min_probability(target), np.inf, 1 - confidence)
    answered = Outcomes(uncertainty, correct).mask_answerable(target)
    agrees = converted.argmax(axis=1) == fp32.argmax(axis=1)
    return PrecisionComparison(
        float((agrees[answered] if answered.any() else agrees).mean()),
        float((fp32.argmax(axis=1) == labels).mean() - correct.mean()),
    )
