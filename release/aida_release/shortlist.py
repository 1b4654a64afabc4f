"""A short list of codes for a visit on which no single code can be answered."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aida_preprocess.safety.screening import Screening
from aida_preprocess.schema.demographics import get_subgroups
from aida_release.abstention import (
    Reason,
    Scores,
    check_abstention_rules,
    compute_min_probability,
    is_too_distant,
    rank_allowed_classes,
)
from aida_release.manifest import Label, Limits, Manifest

MIN_CODES, MAX_CODES = 2, 5


class Shortlist(NamedTuple):
    indices: list[int]  # Of classes, likeliest first.
    uncertainty: float  # The probability outside the longest list that could be given.


def propose_shortlist(
    scores: Scores,
    screening: Screening,
    limits: Limits,
    classes: Sequence[Label],
    target_accuracy: float,
) -> Shortlist | None:
    """Return the list that the fixed rules allow for a case, before its threshold is applied."""
    reason = check_abstention_rules(scores, screening, limits, classes, target_accuracy)
    if reason not in (None, Reason.UNCERTAIN) or is_too_distant(scores, limits):
        return None
    if limits.unapproved_shortlist_subgroups & {*get_subgroups(screening.age, screening.sex)}:
        return None
    # A list of every class would say nothing.
    indices = rank_allowed_classes(scores, screening, classes, min(MAX_CODES, len(classes) - 1))
    totals = np.cumsum(scores.probabilities[indices])
    if len(indices) < MIN_CODES or not totals[-1] >= compute_min_probability(target_accuracy):
        return None
    # A list stops growing once it leaves out a third of the error that the target allows.
    size = int(np.searchsorted(totals, 1 - (1 - target_accuracy) / 3)) + 1
    return Shortlist(indices[: max(size, MIN_CODES)], 1 - float(totals[-1]))


def select_shortlist(
    scores: Scores, screening: Screening, manifest: Manifest, reason: Reason | None
) -> list[int]:
    """Return the certified list for a case that was abstained on for `reason`; it may be empty."""
    guarantee = manifest.shortlist_guarantee
    if reason is not Reason.UNCERTAIN or guarantee is None or guarantee.threshold is None:
        return []
    shortlist = propose_shortlist(
        scores, screening, manifest.limits, manifest.classes, guarantee.target_accuracy
    )
    return shortlist.indices if shortlist and shortlist.uncertainty <= guarantee.threshold else []
