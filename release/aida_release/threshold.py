"""A threshold with a guarantee, by Learn-then-Test with Wiens's fallback procedure.

The tuning split fixes the candidates, their order, and a few starting points that share the level
1 - confidence. Each candidate is tested in turn on the calibration split. One that passes hands
its level to the next; one that fails loses it, and testing resumes at the next starting point. So
the probability of certifying any threshold that misses the target is at most 1 - confidence.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from aida_release.manifest import Guarantee

CANDIDATES = 100
STARTS = {0.0: 0.7, 0.25: 0.2, 0.5: 0.1}
"""Each starting point's fraction of the level. The key is its position between the candidate that
is likeliest to pass (0) and the last one that meets the target on the tuning split (1)."""


class Outcomes(NamedTuple):
    """Per-case results of a split. A case withheld by a rule has infinite uncertainty."""

    uncertainty: NDArray[np.float64]
    correct: NDArray[np.bool_]

    def count_answers(
        self, thresholds: NDArray[np.float64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the answered and wrong case counts at each of `thresholds`."""
        answered = np.searchsorted(np.sort(self.uncertainty), thresholds, "right")
        return answered, np.searchsorted(
            np.sort(self.uncertainty[~self.correct]), thresholds, "right"
        )

    def compute_risks(self) -> NDArray[np.float64]:
        """Return the risk-coverage curve: the error rate of the k least uncertain cases."""
        wrong = ~self.correct[np.argsort(self.uncertainty, kind="stable")]
        return np.cumsum(wrong) / np.arange(1, len(wrong) + 1)

    def mask_answerable(self, target: float) -> NDArray[np.bool_]:
        """Mask the largest set of cases that meets `target` on this split (no guarantee)."""
        ordered = np.sort(self.uncertainty)
        allowed = ordered[(self.compute_risks() <= 1 - target) & np.isfinite(ordered)]
        return self.uncertainty <= allowed.max(initial=-np.inf)  # type: ignore[no-any-return]


SplitsAt = Callable[[float], tuple[Outcomes, Outcomes]]
"""The tuning and calibration outcomes at a target, which the other reasons to abstain depend on."""


def certify(get_splits: SplitsAt, target: float, confidence: float) -> Guarantee:
    """Return the guarantee at `target`; if it is uncertified, with what would help."""
    guarantee = certify_outcomes(*get_splits(target), target, confidence)
    if guarantee.certified:
        return guarantee
    return guarantee.model_copy(
        update={"shortfall": _describe_shortfall(get_splits, target, confidence)}
    )


def certify_outcomes(
    tuning: Outcomes, calibration: Outcomes, target: float, confidence: float
) -> Guarantee:
    threshold = _select_threshold(tuning, calibration, target, confidence)
    answered, wrong = calibration.count_answers(
        np.array([-np.inf if threshold is None else threshold])
    )
    return Guarantee(
        target_accuracy=target,
        confidence=confidence,
        threshold=threshold,
        cases=len(calibration.correct),
        answered=int(answered[0]),
        wrong=int(wrong[0]),
    )


def _list_candidates(tuning: Outcomes) -> NDArray[np.float64]:
    finite: NDArray[np.float64] = tuning.uncertainty[np.isfinite(tuning.uncertainty)]
    if not len(finite):
        return finite
    quantiles = np.arange(1, CANDIDATES + 1) / CANDIDATES
    # The last one admits every uncertainty, also those just above the tuning split's largest.
    return np.unique(np.asarray([*np.quantile(finite, quantiles), 1.0], np.float64))


def _compute_p_values(
    split: Outcomes, thresholds: NDArray[np.float64], target: float
) -> NDArray[np.float64]:
    """Return the binomial probability of so few errors if the true accuracy is `target`."""
    answered, wrong = split.count_answers(thresholds)
    return np.asarray(bdtr(wrong, answered, 1 - target))


def _select_threshold(
    tuning: Outcomes, calibration: Outcomes, target: float, confidence: float
) -> float | None:
    candidates = _list_candidates(tuning)
    if not len(candidates):
        return None
    first = int(_compute_p_values(tuning, candidates, target).argmin())
    answered, wrong = tuning.count_answers(candidates)
    last = np.flatnonzero(wrong <= answered * (1 - target)).max(initial=first)
    levels = np.zeros(len(candidates))
    for position, fraction in STARTS.items():
        levels[round(first + position * (last - first))] += fraction * (1 - confidence)
    threshold, level = None, 0.0
    p_values = _compute_p_values(calibration, candidates, target)
    for candidate, p_value, added_level in zip(candidates, p_values, levels, strict=True):
        level += added_level
        if level and p_value <= level:
            threshold = float(candidate)
        else:
            level = 0.0
    return threshold


def _describe_shortfall(get_splits: SplitsAt, target: float, confidence: float) -> str:
    """Describe the case count or lower target that would allow certification."""
    tuning, calibration = get_splits(target)
    cases = len(calibration.correct)
    lower_targets = (percent / 100 for percent in range(int(target * 100), 0, -1))
    reachable = next(
        (
            candidate
            for candidate in lower_targets
            if _select_threshold(*get_splits(candidate), candidate, confidence) is not None
        ),
        None,
    )
    needed = _estimate_required_cases(tuning, calibration, target, confidence)
    return " ".join(
        [
            f"{100 * target:g}% accuracy could not be shown on {cases} calibration cases.",
            f"About {needed:,} would be needed."
            if needed
            else "Even its surest answers fall short, so it needs more or better training data.",
            f"A target of {reachable:.0%} could be certified." if reachable else "",
        ]
    ).strip()


def _estimate_required_cases(
    tuning: Outcomes, calibration: Outcomes, target: float, confidence: float
) -> int | None:
    """Estimate the calibration size at which the observed error rates would pass, if any."""
    combined = Outcomes(
        np.append(tuning.uncertainty, calibration.uncertainty),
        np.append(tuning.correct, calibration.correct),
    )
    total = len(combined.correct)
    answered, wrong = combined.count_answers(_list_candidates(combined))
    # Skip thresholds with too few cases, and apply Laplace smoothing to the rest.
    enough = answered >= min(20, total / 2)
    answered, error = answered[enough], (wrong[enough] + 1) / (answered[enough] + 2)
    for size in np.geomspace(len(calibration.correct) * 1.2 + 10, 1e6, 100):
        expected = np.floor(answered * size / total).astype(int)
        if (bdtr(np.round(expected * error), expected, 1 - target) <= 1 - confidence).any():
            return int(float(f"{size:.2g}"))
    return None
