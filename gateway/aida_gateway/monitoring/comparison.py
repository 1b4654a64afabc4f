"""Compare a shadow release with the live release on the same visits.

A correct answer scores 1 and an abstention 0. A wrong answer scores -p/(1-p), where p is the live
release's minimum answer probability. The verdict comes from a betting test on per-visit differences
(Waudby-Smith and Ramdas), which stays valid under repeated evaluation.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import logsumexp

from aida_release.intervals import compute_difference_interval

ERROR_RATE = 0.05
"""Probability of ever declaring one of two equal releases better or worse."""

_STAKES = 0.9 / 2.0 ** np.arange(7)

Verdict = Literal["better", "worse", "too early"]


class Pair(NamedTuple):
    """Whether each agreed with the doctor. None is an abstention."""

    live: bool | None
    shadow: bool | None
    patient: str
    shown: bool | None


def compare_releases(pairs: Sequence[Pair], min_probability: float) -> dict[str, Any]:
    cost = min_probability / (1 - min_probability)
    utility = {True: 1.0, None: 0.0, False: -cost}
    live, shadow = [utility[pair.live] for pair in pairs], [utility[pair.shadow] for pair in pairs]
    differences = (np.array(shadow) - np.array(live)) / (1 + cost)
    not_shown = np.array([pair.shown is False for pair in pairs], bool)
    gain = (
        compute_difference_interval(shadow, live, [pair.patient for pair in pairs])
        if pairs
        else None
    )
    return {
        "verdict": _compute_verdict(differences),
        # A doctor who saw the live answer is biased towards it.
        "verdict_where_not_shown": _compute_verdict(differences[not_shown]),
        "visits": len(pairs),
        "not_shown": int(not_shown.sum()),
        "gain": gain and gain._asdict(),
        **{
            side: {
                name: sum(getattr(pair, side) is result for pair in pairs)
                for name, result in (("right", True), ("wrong", False), ("abstained", None))
            }
            for side in ("live", "shadow")
        },
    }


def _compute_verdict(differences: Any) -> Verdict:
    def is_significant(sign: int) -> bool:
        wealth = np.log1p(sign * np.outer(_STAKES, differences)).sum(axis=1)
        return bool(logsumexp(wealth) - np.log(len(_STAKES)) >= np.log(2 / ERROR_RATE))

    return "better" if is_significant(1) else "worse" if is_significant(-1) else "too early"
