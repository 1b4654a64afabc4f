"""Metrics of differentials on labelled cases. hit@k includes abstained cases."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from aida_evaluation.reliability import compute_calibration_error, compute_reliability_bins
from aida_preprocess.knowledge.inference import Floats
from aida_preprocess.knowledge.labelled_cases import LabelledCase
from aida_preprocess.knowledge.schema import KnowledgeBase
from aida_release.intervals import compute_wilson_interval


class Outcome(NamedTuple):
    probabilities: Floats  # In the order of the base's diseases.
    abstained: bool
    truth: str  # A disease outside the base is a miss, and an error if answered.
    reference: dict[str, float] | None = None  # A differential: weights by disease.
    specificity: str = ""

    @classmethod
    def from_case(
        cls, base: KnowledgeBase, case: LabelledCase, probabilities: Floats, abstained: bool
    ) -> Self:
        reference: dict[str, float] = {}
        for label, weight in case.reference.items():
            name = base.find_disease(label) or label
            reference[name] = reference.get(name, 0) + weight
        truth = base.find_disease(case.label) or case.label
        return cls(probabilities, abstained, truth, reference, case.specificity)


def summarize_differentials(diseases: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, Any]:
    def group_by(field: str) -> dict[str, Any]:
        return {
            level: _compute_metrics(
                diseases, [outcome for outcome in outcomes if getattr(outcome, field) == level]
            )
            for level in sorted({getattr(outcome, field) for outcome in outcomes} - {""})
        }

    outside = [outcome.abstained for outcome in outcomes if outcome.truth not in diseases]
    return {
        **_compute_metrics(diseases, outcomes),
        "outside": {"cases": len(outside), "abstention_rate": _compute_mean(outside)},
        "by_specificity": group_by("specificity"),
        "by_disease": group_by("truth"),
    }


def _compute_metrics(diseases: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, Any]:
    tops = [_select_top_three(diseases, outcome.probabilities) for outcome in outcomes]
    truths = np.array([outcome.truth for outcome in outcomes])
    predictions = np.array([next(iter(top)) for top in tops])
    correct, answered = (
        predictions == truths,
        np.array([not outcome.abstained for outcome in outcomes]),
    )
    flags = {
        "hit1": correct,
        "hit3": np.array([truth in top for truth, top in zip(truths, tops, strict=True)]),
        "coverage": answered,
        "selective_accuracy": correct[answered],
    }
    estimates = {
        name: compute_wilson_interval(values.tolist(), [str(case) for case in range(len(values))])
        for name, values in flags.items()
        if len(values)
    }
    # Each disease's precision, weighted by how often it is the truth. So weighted, recall is hit@1.
    precision = sum(
        (truths == disease).mean() * correct[predictions == disease].mean()
        for disease in sorted(set(predictions))
    )
    confidences = np.array([outcome.probabilities.max() for outcome in outcomes])
    pairs = [
        (top, outcome.reference)
        for top, outcome in zip(tops, outcomes, strict=True)
        if outcome.reference
    ]
    return {
        "cases": len(outcomes),
        "selective_accuracy": None,
        **{name: estimate.value for name, estimate in estimates.items()},
        "precision": float(precision),
        "recall": float(correct.mean()),
        "calibration_error": compute_calibration_error(
            compute_reliability_bins(confidences, correct)
        ),
        "jaccard": _compute_mean(
            [len(a.keys() & b.keys()) / len(a.keys() | b.keys()) for a, b in pairs]
        ),
        "cosine": _compute_mean([_compute_cosine(*pair) for pair in pairs]),
        "intervals": {name: [estimate.low, estimate.high] for name, estimate in estimates.items()},
    }


def _select_top_three(diseases: Sequence[str], probabilities: Floats) -> dict[str, float]:
    return {
        diseases[index]: probabilities[index]
        for index in np.argsort(-probabilities, kind="stable")[:3]
    }


def _compute_cosine(one: dict[str, float], other: dict[str, float]) -> float:
    norm_product = np.linalg.norm(list(one.values())) * np.linalg.norm(list(other.values()))
    return float(sum(one[name] * other.get(name, 0) for name in one) / (norm_product or 1))


def _compute_mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None
