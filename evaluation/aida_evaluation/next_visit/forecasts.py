"""Evaluate a next-visit release against its baselines on held-out patients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from tqdm import tqdm

from aida_core.errors import InvalidInputError
from aida_evaluation.next_visit.baselines import Array, Forecasts, compute_baselines
from aida_evaluation.next_visit.metrics import GroundTruth, compute_mean, compute_reliability
from aida_preprocess.next_visit.tensors import VisitVocabulary
from aida_preprocess.next_visit.trajectories import Cohort, Course
from aida_preprocess.next_visit.visits import DAY, VISIT_MERGE_WINDOW

MODEL_NAME = "next-visit"
CALIBRATED_TOP = 10
MAX_CHECKED_FORECASTS = 5000
"""The maximum number of forecasts in the check before automatic promotion."""


Forecaster = Callable[[bytes], Mapping[str, Array]]
"""From a case as JSON to the ensemble's outputs."""


class ForecastResults(NamedTuple):
    truth: GroundTruth
    forecasts: Forecasts
    answered: Array
    in_interval: Array  # The next visit began inside the interval.


def evaluate_forecasts(
    forecast: Forecaster, vocabulary: VisitVocabulary, cohort: Cohort
) -> dict[str, Any]:
    if not cohort.train or not cohort.validation:
        raise InvalidInputError("the baselines need the release's training and validation patients")
    return summarize_forecasts(run_forecasts(forecast, vocabulary, cohort.test), vocabulary, cohort)


def find_promotion_blocker(
    forecast: Forecaster, vocabulary: VisitVocabulary, cohort: Cohort
) -> str | None:
    """Return why a release must not be promoted automatically: untestable, or below a baseline."""
    size = sum(len(course.outcomes) for course in cohort.test)
    test = cohort.test[:: size // MAX_CHECKED_FORECASTS + 1]
    try:
        truth, model_forecasts, *_ = run_forecasts(forecast, vocabulary, test)
    except InvalidInputError as error:
        return f"It could not be tested: {error}."

    def compute_recalls(forecasts: Forecasts) -> list[tuple[float, int]]:
        # With ten codes or fewer, every method ties at ten.
        recalls = truth.compute_recalls(forecasts.scores)
        return [(round(float(recalls[top].mean()), 9), top) for top in (10, 5, 1)]

    baseline_forecasts = compute_baselines(
        vocabulary, cohort.train, cohort.validation, test, fitted=False
    )
    baseline_recalls, name = max(
        (compute_recalls(method), name) for name, method in baseline_forecasts.items()
    )
    for (model_recall, top), (baseline_recall, _) in zip(
        compute_recalls(model_forecasts), baseline_recalls, strict=True
    ):
        if model_recall > baseline_recall:
            break
        if model_recall < baseline_recall:
            return (
                f"On {len(test):,} held-out patients its recall@{top} is {model_recall:.1%},"
                f' and that of the baseline "{name}" is {baseline_recall:.1%}.'
            )
    return None


def run_forecasts(
    forecast: Forecaster, vocabulary: VisitVocabulary, courses: Sequence[Course]
) -> ForecastResults:
    """Run `forecast` after each visit, on the history known at that time."""
    if not courses or not (truth := GroundTruth(courses, vocabulary)).select_rows().any():
        raise InvalidInputError("no test patient has a second visit with a diagnosis or a drug")
    points = [(course, outcome) for course in courses for outcome in course.outcomes]
    model_forecasts = Forecasts(np.zeros(truth.labels.shape), np.zeros(len(points)))
    answered, in_interval = np.zeros(len(points), bool), np.zeros(len(points), bool)
    for row in tqdm(np.flatnonzero(truth.scored), "Forecasting", disable=None, leave=False):
        course, outcome = points[row]
        outputs = forecast(course.record.read(course.visits[outcome.after].closed_at).to_json())
        model_forecasts.scores[row] = outputs["probabilities"]
        model_forecasts.log_gaps[row] = np.log(outputs["gap_days"].item())
        if answer := orjson.loads(outputs["result"].item()).get("forecast"):
            earliest, latest = (
                float(answer["time_until"][bound][:-1]) for bound in ("earliest", "latest")
            )
            gap_seconds = (outcome.days * DAY - VISIT_MERGE_WINDOW).total_seconds()
            answered[row], in_interval[row] = True, earliest <= gap_seconds <= latest
    return ForecastResults(truth, model_forecasts, answered, in_interval)


def summarize_forecasts(
    answers: ForecastResults, vocabulary: VisitVocabulary, cohort: Cohort
) -> dict[str, Any]:
    """Summarize `answers`. Recall and R² include abstentions; calibration uses the top codes."""
    truth, model_forecasts, answered, in_interval = answers
    baseline_forecasts = compute_baselines(vocabulary, *cohort)
    methods = {MODEL_NAME: model_forecasts, **baseline_forecasts}
    recalls = {name: truth.compute_recalls(method.scores)[10] for name, method in methods.items()}
    best = max(baseline_forecasts, key=lambda name: recalls[name].mean())
    top = np.argsort(-model_forecasts.scores[answered], axis=1)[:, :CALIBRATED_TOP]
    top_values = (
        np.take_along_axis(matrix[answered], top, 1)
        for matrix in (model_forecasts.scores, truth.labels)
    )
    return {
        "patients": len(cohort.test),
        "visits": int(truth.scored.sum()),
        "visits_with_codes": int(truth.select_rows().sum()),
        "coverage": compute_mean(answered[truth.scored]),
        "answered_recall10": compute_mean(recalls[MODEL_NAME][answered[truth.select_rows()]]),
        "interval_coverage": compute_mean(in_interval[answered]),
        **compute_reliability(*top_values),
        "best_baseline": best,
        "ratio": float(recalls[MODEL_NAME].mean() / recalls[best].mean())
        if recalls[best].any()
        else None,
        "gain": truth.estimate_gain(recalls[MODEL_NAME], recalls[best])._asdict(),
        "methods": {name: truth.compute_metrics(method) for name, method in methods.items()},
    }
