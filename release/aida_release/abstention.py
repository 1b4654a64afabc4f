"""The abstention policy: from the ensemble's outputs and a case's screening to a decision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aida_preprocess.safety.screening import Screening
from aida_preprocess.schema.demographics import get_subgroups
from aida_release.manifest import AgeRange, Label, Limits, Manifest

MIN_LETTERS = 3


class Reason(Enum):
    """The names are those of `aida.v1.AbstentionReason`."""

    UNCERTAIN = "the model is not sure enough"
    UNCERTIFIED = "this release is not certified, so it answers nothing"
    VISIT_TOO_LONG = "the present visit alone is longer than this release can read"
    UNLIKE_TRAINING_DATA = "this visit is unlike those that the model was trained on"
    TOO_LITTLE_INFORMATION = "the complaints state too few findings that the patient has now"
    CODE_NOT_APPROVED = "the likeliest code is one that this release gets wrong too often"
    STALE_HISTORY = "a feed has stalled, so this patient's history may be out of date"
    EMERGENCY_SIGN = "this visit has an emergency sign, so no routine diagnosis is given"
    IMPLAUSIBLE_CODE = "the patient's sex or age rules out the likeliest code"
    AGE_OUT_OF_RANGE = "the model, or its likeliest code, was not trained on patients of this age"
    SUBGROUP_NOT_APPROVED = "this release misses its target for patients of this sex or age band"


@dataclass(frozen=True, slots=True)
class Scores:
    probabilities: NDArray[np.float64]
    uncertainty: float
    distance: float  # From the training cases of the likeliest class.
    length: int  # Tokens or events.
    events_used: int
    history_truncated: bool
    visit_too_long: bool
    letters: int  # In the complaints; -1 when the visit has no text at all.
    known_words: float
    tensors: Mapping[str, NDArray[Any]]

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, NDArray[Any]]) -> Self:
        length, events_used, truncated, too_long = tensors["usage"].tolist()
        letters, known_words = tensors["words"].tolist()
        return cls(
            tensors["probabilities"],
            tensors["uncertainty"].item(),
            tensors["distance"].item(),
            length,
            events_used,
            truncated > 0,
            too_long > 0,
            int(letters),
            known_words,
            tensors,
        )

    def rank_classes(self, count: int) -> list[int]:
        """Return the indices of the `count` most probable classes, in descending order."""
        return list(np.argsort(-self.probabilities, kind="stable")[:count].tolist())


def compute_min_probability(target_accuracy: float) -> float:
    """Return the minimum answer probability: at most twice the target's error rate.

    The target is an average, so easy cases could otherwise offset low-confidence answers.
    """
    return max(1 - 2 * (1 - target_accuracy), target_accuracy / 2)


def find_abstention_reason(
    scores: Scores, screening: Screening, manifest: Manifest
) -> Reason | None:
    """Return why the release abstains on this case, or None if it answers."""
    guarantee = manifest.guarantee
    if not manifest.certified:
        return Reason.UNCERTIFIED
    reason = check_abstention_rules(
        scores, screening, manifest.limits, manifest.classes, guarantee.target_accuracy
    )
    # A NaN uncertainty fails this comparison, and so abstains.
    is_certain = guarantee.threshold is not None and scores.uncertainty <= guarantee.threshold
    return reason or (None if is_certain else Reason.UNCERTAIN)


def check_abstention_rules(
    scores: Scores,
    screening: Screening,
    limits: Limits,
    classes: Sequence[Label],
    target_accuracy: float,
) -> Reason | None:
    """Apply the rules that are fixed before the threshold is chosen."""
    label = classes[int(scores.probabilities.argmax())]
    if screening.is_withheld_by_alert(label.system, label.code):
        return Reason.EMERGENCY_SIGN
    if reason := _check_case(scores, screening, limits):
        return reason
    if scores.probabilities.max() < compute_min_probability(target_accuracy):
        return Reason.UNCERTAIN
    if reason := _check_code(label, screening):
        return reason
    if is_too_distant(scores, limits):
        return Reason.UNLIKE_TRAINING_DATA
    return None if label.approved else Reason.CODE_NOT_APPROVED


def rank_differential(
    scores: Scores, screening: Screening, classes: Sequence[Label], count: int
) -> list[int]:
    """Return up to `count` class indices: the likeliest, then the next that the policy allows."""
    indices = scores.rank_classes(1) + rank_allowed_classes(scores, screening, classes, count)
    return list(dict.fromkeys(indices))[:count]


def rank_allowed_classes(
    scores: Scores, screening: Screening, classes: Sequence[Label], count: int
) -> list[int]:
    """Return the indices of the `count` likeliest classes that the policy allows."""
    ranked = scores.rank_classes(len(classes))
    return list(islice((i for i in ranked if not _check_code(classes[i], screening)), count))


def is_too_distant(scores: Scores, limits: Limits) -> bool:
    return limits.max_distance is not None and scores.distance > limits.max_distance


def _check_case(scores: Scores, screening: Screening, limits: Limits) -> Reason | None:
    if scores.visit_too_long:
        return Reason.VISIT_TOO_LONG
    # A visit may have no text, but not because all of its findings were negated.
    if scores.letters < MIN_LETTERS and (scores.letters >= 0 or screening.has_unasserted_text):
        return Reason.TOO_LITTLE_INFORMATION
    if scores.known_words < limits.min_known_words:
        return Reason.UNLIKE_TRAINING_DATA
    if _is_outside(screening.age, limits.age_range):
        return Reason.AGE_OUT_OF_RANGE
    if not limits.unapproved_subgroups.isdisjoint(get_subgroups(screening.age, screening.sex)):
        return Reason.SUBGROUP_NOT_APPROVED
    return None


def _check_code(label: Label, screening: Screening) -> Reason | None:
    if screening.is_withheld_by_alert(label.system, label.code):
        return Reason.EMERGENCY_SIGN
    if screening.is_ruled_out(label.system, label.code):
        return Reason.IMPLAUSIBLE_CODE
    return Reason.AGE_OUT_OF_RANGE if _is_outside(screening.age, label.age_range) else None


def _is_outside(age: int | None, age_range: AgeRange | None) -> bool:
    return age is not None and age_range is not None and not age_range[0] <= age <= age_range[1]
