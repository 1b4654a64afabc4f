"""Fit the abstention policy: limits, approved codes and subgroups, and certified threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from aida_preprocess.examples import Example
from aida_preprocess.safety.screening import Screening
from aida_preprocess.schema.demographics import get_subgroups
from aida_release.abstention import Scores, check_abstention_rules
from aida_release.manifest import Guarantee, Label, Limits
from aida_release.shortlist import propose_shortlist
from aida_release.synonyms import Synonyms
from aida_release.threshold import Outcomes, certify, certify_outcomes
from aida_training.data.plan import Plan

OUTLIER_FRACTION = 0.01
"""The fraction of tuning cases that each of `max_distance` and `min_known_words` may reject."""

KNOWN_WORDS_BOUNDS = (0.1, 0.55)
"""Bounds of `min_known_words`. Text with no known word is never answered, and a site whose texts
all come from one template must still accept a doctor's own words."""

DISTANCE_MARGIN = 1.5
PRIOR_CASES = 30
"""The pseudo-count that shrinks a code's or subgroup's accuracy towards the overall accuracy."""

SUBGROUP_SIGNIFICANCE = 0.01


class Policy(NamedTuple):
    limits: Limits
    classes: list[Label]
    guarantee: Guarantee
    shortlist_guarantee: Guarantee | None = None


class ScoredCase(NamedTuple):
    scores: Scores
    screening: Screening


def mark_correct_predictions(
    plan: Plan, predictions: Sequence[int], examples: Sequence[Example]
) -> NDArray[np.bool_]:
    agree = Synonyms(plan.options.synonyms).agree
    pairs = zip(predictions, examples, strict=True)
    return np.array(
        [bool(agree(plan.classes[top], example.correct_codes)) for top, example in pairs]
    )


def choose_policy(
    plan: Plan, tuning: Sequence[ScoredCase], calibration: Sequence[ScoredCase]
) -> Policy:
    """Fit the policy on `tuning` alone, as the guarantee requires; certify on `calibration`."""
    options = plan.options
    max_distance = np.quantile([case.scores.distance for case in tuning], 1 - OUTLIER_FRACTION)
    min_known_words = np.quantile([case.scores.known_words for case in tuning], OUTLIER_FRACTION)
    base_limits = Limits(
        min_known_words=float(np.clip(min_known_words, *KNOWN_WORDS_BOUNDS)),
        max_distance=float(max_distance) * DISTANCE_MARGIN or None,
        age_range=plan.age_range,
    )
    base_labels = [
        Label(system=code.system, code=code.code, title=title, age_range=age_range)
        for code, title, age_range in zip(
            plan.classes, plan.titles, plan.class_age_ranges, strict=True
        )
    ]
    predictions = np.array([case.scores.rank_classes(1)[0] for case in tuning])
    tuning_correct = mark_correct_predictions(plan, predictions.tolist(), plan.splits.tuning)
    calibration_tops = [case.scores.rank_classes(1)[0] for case in calibration]
    calibration_correct = mark_correct_predictions(plan, calibration_tops, plan.splits.calibration)
    subgroups = [get_subgroups(case.screening.age, case.screening.sex) for case in tuning]

    def approve_classes(target: float) -> tuple[Limits, list[Label]]:
        def find_answerable(limits: Limits) -> NDArray[np.bool_]:
            uncertainty = _get_uncertainties(tuning, limits, base_labels, target)
            return Outcomes(uncertainty, tuning_correct).mask_answerable(target)

        min_accuracy = target - 0.1 if options.code_accuracy is None else options.code_accuracy
        # Subgroups come first, so that one subgroup's errors don't count against every code.
        unapproved = find_unapproved_subgroups(
            subgroups, find_answerable(base_limits), tuning_correct, target
        )
        limits = base_limits.model_copy(update={"unapproved_subgroups": unapproved})
        answered = find_answerable(limits)
        accuracies = compute_shrunk_accuracy(
            predictions[answered], tuning_correct[answered], len(base_labels), target
        )
        return limits, [
            label.model_copy(update={"approved": bool(accuracy >= min_accuracy)})
            for label, accuracy in zip(base_labels, accuracies, strict=True)
        ]

    def get_outcomes(target: float) -> tuple[Outcomes, Outcomes]:
        limits, labels = approve_classes(target)
        return (
            Outcomes(_get_uncertainties(tuning, limits, labels, target), tuning_correct),
            Outcomes(_get_uncertainties(calibration, limits, labels, target), calibration_correct),
        )

    target = options.target_accuracy
    policy = Policy(*approve_classes(target), certify(get_outcomes, target, options.confidence))
    return _add_shortlist_guarantee(plan, policy, tuning, calibration)


def _add_shortlist_guarantee(
    plan: Plan, policy: Policy, tuning: Sequence[ScoredCase], calibration: Sequence[ScoredCase]
) -> Policy:
    """Certify shortlists on the cases that `policy` does not answer with a single code."""
    target, threshold = plan.options.target_accuracy, policy.guarantee.threshold
    agree = Synonyms(plan.options.synonyms).agree

    def get_outcomes(
        cases: Sequence[ScoredCase], examples: Sequence[Example], limits: Limits
    ) -> Outcomes:
        outcomes = Outcomes(np.full(len(cases), np.inf), np.zeros(len(cases), np.bool_))
        uncertainties = _get_uncertainties(cases, limits, policy.classes, target)
        for row in np.flatnonzero(uncertainties > (-np.inf if threshold is None else threshold)):
            scores, screening = cases[row]
            if shortlist := propose_shortlist(scores, screening, limits, policy.classes, target):
                outcomes.uncertainty[row] = shortlist.uncertainty
                outcomes.correct[row] = any(
                    agree(plan.classes[index], examples[row].correct_codes)
                    for index in shortlist.indices
                )
        return outcomes

    tuned = get_outcomes(tuning, plan.splits.tuning, policy.limits)
    subgroups = [get_subgroups(case.screening.age, case.screening.sex) for case in tuning]
    unapproved = find_unapproved_subgroups(
        subgroups, tuned.mask_answerable(target), tuned.correct, target
    )
    tuned.uncertainty[[not unapproved.isdisjoint(names) for names in subgroups]] = np.inf
    limits = policy.limits.model_copy(update={"unapproved_shortlist_subgroups": unapproved})
    calibrated = get_outcomes(calibration, plan.splits.calibration, limits)
    guarantee = certify_outcomes(tuned, calibrated, target, plan.options.confidence)
    return policy._replace(limits=limits, shortlist_guarantee=guarantee)


def find_unapproved_subgroups(
    subgroups: Sequence[Sequence[str]],
    answered: NDArray[np.bool_],
    correct: NDArray[np.bool_],
    target: float,
) -> frozenset[str]:
    """Return the subgroups whose `answered` cases are shown to miss `target`.

    `subgroups` names those of each case. One is unapproved if an exact binomial test puts it
    below `target`, or if its shrunk accuracy is 10 points below, as for a code.
    """
    unapproved = set()
    for name in {name for names in subgroups for name in names}:
        is_member = np.array([name in names for names in subgroups])[answered]
        accuracy = compute_shrunk_accuracy(
            is_member.astype(np.int64), correct[answered], 2, target
        )[1]
        p_value = bdtr(correct[answered][is_member].sum(), is_member.sum(), target)
        if accuracy < target - 0.1 or p_value < SUBGROUP_SIGNIFICANCE:
            unapproved.add(name)
    return frozenset(unapproved)


def compute_shrunk_accuracy(
    answers: NDArray[np.int64], correct: NDArray[np.bool_], classes: int, target: float
) -> NDArray[np.float64]:
    """Return each predicted class's accuracy, shrunk towards the overall accuracy."""
    overall = correct.mean() if len(correct) else target
    correct_counts = np.bincount(answers, correct, classes) + PRIOR_CASES * overall
    return correct_counts / (np.bincount(answers, minlength=classes) + PRIOR_CASES)  # type: ignore[no-any-return]


def _get_uncertainties(
    cases: Sequence[ScoredCase], limits: Limits, labels: list[Label], target: float
) -> NDArray[np.float64]:
    """Return each case's uncertainty, or infinity where a fixed rule abstains."""
    return np.array(
        [
            np.inf
            if check_abstention_rules(scores, screening, limits, labels, target)
            else scores.uncertainty
            for scores, screening in cases
        ]
    )
