"""Next-visit forecasts on Synthea's synthetic patients, beside the baselines.

Every model is exported, calibrated and asked through the ensemble's own steps, with each history
read as of its forecast. All are scored on the same test patients, whom none of them saw.
"""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from aida_evaluation.next_visit.forecasts import (
    MODEL_NAME,
    ForecastResults,
    run_forecasts,
    summarize_forecasts,
)
from aida_export.next_visit import write_next_visit
from aida_history.database.connections import Connection
from aida_history.datasets.patient_records import read_stored_records
from aida_preprocess.next_visit.concepts import Grouping, build_group_key
from aida_preprocess.next_visit.trajectories import Cohort, build_course, split_records
from aida_release.steps.forecast import build_case_tensors, open_forecast
from aida_training.next_visit.fitting import fit_next_visit
from aida_training.next_visit.transfer import VisitModel

SEED = 0
SMALL_SITE = 40
"""Training patients of the small site. It has a quarter as many for validation."""

LOCAL_CODE_STRIDE = 3
"""The small site uses a local name for every Nth code."""

Row = dict[str, Any]


def run(connection: Connection) -> list[Row]:
    records = [replace(r, read=cache(r.read)) for r in read_stored_records(connection, demo=False)]
    return measure(split_records(records, Grouping(), SEED))


def measure(cohort: Cohort) -> list[Row]:
    model, answers = _run_trial(cohort, Grouping())
    metrics = summarize_forecasts(answers, model.vocabulary, cohort)
    methods = metrics.pop("methods")
    model_metrics = methods.pop(MODEL_NAME)
    rows = [{"case": MODEL_NAME, "ratio": metrics.pop("ratio"), **model_metrics, **metrics}]
    for name, figures in methods.items():
        ratio = model_metrics["recall10"] / figures["recall10"]
        rows.append({"case": f"{MODEL_NAME} against {name}", "ratio": ratio, **figures})
    _, without_skip_gram = _run_trial(cohort, Grouping(), skip_gram=False)
    rows += [_measure_effect("skip-gram", answers, without_skip_gram), _measure_transfer(cohort)]
    return [row | {"synthetic": True} for row in rows]


def _measure_transfer(cohort: Cohort) -> Row:
    """Measure transfer between two sites with disjoint patients and overlapping codes."""
    train, validation_count = SMALL_SITE, SMALL_SITE // 4
    source = _train(
        Cohort(cohort.train[train:], cohort.validation[validation_count:], []), Grouping()
    )
    used = {
        concept for course in cohort.train for visit in course.visits for concept in visit.concepts
    }
    renamed = enumerate(sorted(used)[::LOCAL_CODE_STRIDE])
    local = Grouping(table={build_group_key(c.system, c.code): f"local {n}" for n, c in renamed})
    splits = cohort.train[:train], cohort.validation[:validation_count], cohort.test
    site = Cohort(*([build_course(course.record, local) for course in split] for split in splits))
    (_, transferred), (_, from_scratch) = (
        _run_trial(site, local, source=source),
        _run_trial(site, local),
    )
    return _measure_effect("transfer to a small site", transferred, from_scratch)


def _train(cohort: Cohort, grouping: Grouping, **options: Any) -> VisitModel:
    with tempfile.TemporaryDirectory(prefix="aida-bench-") as progress:
        return fit_next_visit(cohort, grouping, SEED, Path(progress), **options)[0]


def _run_trial(
    cohort: Cohort, grouping: Grouping, **options: Any
) -> tuple[VisitModel, ForecastResults]:
    model = _train(cohort, grouping, **options)
    with tempfile.TemporaryDirectory(prefix="aida-bench-") as directory:
        write_next_visit(Path(directory), model, cohort)
        forecast = open_forecast(Path(directory))
    return model, run_forecasts(
        lambda case: forecast(build_case_tensors(case)), model.vocabulary, cohort.test
    )


def _measure_effect(name: str, treatment: ForecastResults, control: ForecastResults) -> Row:
    """Compare recall@10. The interval covers patient sampling, but not the training seed."""
    treatment_recalls, control_recalls = (
        answers.truth.compute_recalls(answers.forecasts.scores)[10]
        for answers in (treatment, control)
    )
    return {
        "case": f"{MODEL_NAME}: {name}",
        "ratio": float(treatment_recalls.mean() / control_recalls.mean()),
        **treatment.truth.compute_metrics(treatment.forecasts),
        "without": control.truth.compute_metrics(control.forecasts),
        "gain": treatment.truth.estimate_gain(treatment_recalls, control_recalls)._asdict(),
    }
