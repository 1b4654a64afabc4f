"""Doctor AI's metrics: recall@k, and R² of the log time gaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aida_evaluation.next_visit.baselines import Array, Forecasts
from aida_evaluation.reliability import compute_calibration_error, compute_reliability_bins
from aida_preprocess.next_visit.concepts import Concept
from aida_preprocess.next_visit.tensors import VisitVocabulary
from aida_preprocess.next_visit.trajectories import Course
from aida_release.intervals import Estimate, compute_difference_interval

RECALL_CUTOFFS = (1, 5, 10, 20, 30)
SCOPES = ("all", "diagnosis", "drug", "new")
_BIN_EDGES = (0.01, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9)


class GroundTruth:
    """The outcome after each visit of `courses`. A code outside the classes counts as missed."""

    def __init__(self, courses: Sequence[Course], vocabulary: VisitVocabulary) -> None:
        outcomes = [(course, outcome) for course in courses for outcome in course.outcomes]
        self.patients = np.array([course.record.patient for course, _ in outcomes])
        self.log_gaps = np.log([outcome.days for _, outcome in outcomes])
        # Only a visit is forecast from, or late coding would count the next visit twice.
        self.scored = np.array(
            [course.visits[outcome.after].attended for course, outcome in outcomes]
        )
        concepts = [label.concept for label in vocabulary.classes]
        labels, new, sizes = [], [], []
        for course in courses:
            past_concepts: set[Concept] = set()
            for outcome in course.outcomes:
                past_concepts |= course.visits[outcome.after].concepts
                labels.append([concept in outcome.concepts for concept in concepts])
                new.append([concept not in past_concepts for concept in concepts])
                occurred, drugs = (
                    outcome.concepts,
                    sum(concept.sort == "drug" for concept in outcome.concepts),
                )
                sizes.append(
                    (len(occurred), len(occurred) - drugs, drugs, len(occurred - past_concepts))
                )
        self.labels = np.array(labels)
        drug = np.array([concept.sort == "drug" for concept in concepts])
        self._ranked = dict(zip(SCOPES, (drug | ~drug, ~drug, drug, np.array(new)), strict=True))
        self._sizes = dict(zip(SCOPES, np.array(sizes).T, strict=True))

    def select_rows(self, scope: str = "all") -> Array:
        """Return the mask of forecasts whose next visit has a code in `scope`."""
        return np.asarray(self.scored & (self._sizes[scope] > 0))

    def compute_recalls(self, scores: Array, scope: str = "all") -> dict[int, Array]:
        """Return recall at each of `RECALL_CUTOFFS` for the forecasts selected by `scope`."""
        ranked, rows = self._ranked[scope], self.select_rows(scope)
        order = np.argsort(np.where(ranked, -scores, np.inf)[rows], axis=1, kind="stable")
        hits = np.take_along_axis(
            (self.labels & ranked)[rows], order[:, : RECALL_CUTOFFS[-1]], axis=1
        )
        return {top: hits[:, :top].sum(axis=1) / self._sizes[scope][rows] for top in RECALL_CUTOFFS}

    def compute_metrics(self, forecasts: Forecasts) -> dict[str, float | None]:
        figures = {
            f"recall{top}{'' if scope == 'all' else f'_{scope}'}": compute_mean(recalls)
            for scope in SCOPES
            for top, recalls in self.compute_recalls(forecasts.scores, scope).items()
        }
        actual, predicted = self.log_gaps[self.scored], forecasts.log_gaps[self.scored]
        r2 = float(1 - np.mean((predicted - actual) ** 2) / actual.var()) if actual.var() else None
        return figures | {"r2": r2}

    def estimate_gain(self, one: Array, other: Array) -> Estimate:
        """Estimate the difference between two methods' recalls, with its 95% interval."""
        return compute_difference_interval(
            one.tolist(), other.tolist(), self.patients[self.select_rows()].tolist()
        )


def compute_mean(values: Array) -> float | None:
    return float(values.mean()) if values.size else None


def compute_reliability(probabilities: Array, occurred: Array) -> dict[str, Any]:
    """Return observed frequency by predicted probability, and the calibration error."""
    bands = compute_reliability_bins(probabilities, occurred, _BIN_EDGES)
    rows = [band._asdict() for band in bands]
    return {"calibration_error": compute_calibration_error(bands), "reliability": rows}
