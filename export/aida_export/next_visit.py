"""Write a next-visit release directory, calibrating the files that are served."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit

from aida_core.errors import ReleaseVerificationError
from aida_export.onnx_graph import export_graph
from aida_export.probes import build_forecast_probe
from aida_preprocess.examples import MIN_PATIENT_SUPPORT
from aida_preprocess.next_visit.tensors import EVER, ForecastClass, VisitVocabulary, discretize_gaps
from aida_preprocess.next_visit.trajectories import Cohort, Course
from aida_preprocess.next_visit.visits import DAY, WINDOW_DAYS, Visit
from aida_release.manifest import BaseManifest, Label, Probe, TrainingRecord, compute_checksums
from aida_release.steps.forecast import NETWORK, build_case_tensors, open_forecast
from aida_release.steps.forecast_calibration import (
    COVERAGE,
    Array,
    ForecastCalibration,
    GapDistribution,
)
from aida_release.steps.runtimes import Step, open_network
from aida_training.next_visit.transfer import VisitModel

MAX_CALIBRATION_FORECASTS = 5000
"""Calibration fits only six parameters, so more forecasts would add little."""

TOLERANCE = 1e-3
_OUTPUTS = ["code_logits", "gap_logits"]
_AS_OF = datetime(2020, 6, 1, tzinfo=UTC)


class NextVisitArtifacts(NamedTuple):
    classes: list[ForecastClass]  # In the order of `probabilities`.
    probes: list[Probe]
    notes: TrainingRecord


def write_next_visit(directory: Path, model: VisitModel, cohort: Cohort) -> NextVisitArtifacts:
    """Write every file except the manifest. The test patients are not read."""
    model.save(directory)
    network = _export_network(model, directory / NETWORK)
    longest = sorted(max(outcome.days for outcome in course.outcomes) for course in cohort.train)
    range_count = int(discretize_gaps(np.log(longest[-MIN_PATIENT_SUPPORT]))) + 1
    calibration = _calibrate(network, model.vocabulary, cohort.validation, range_count)
    calibration.save(directory)
    forecast, classes = open_forecast(directory), model.vocabulary.classes
    probes = [
        Probe(
            case=case.to_json().decode(),
            probabilities=forecast(build_case_tensors(case))["probabilities"].round(6).tolist(),
        )
        for case in (build_forecast_probe(classes, visits) for visits in (0, 2, 40))
    ]
    visit_counts = [
        outcome.after + 1 for course in cohort.validation for outcome in course.outcomes
    ]
    notes: TrainingRecord = {
        "calibration": calibration.lines.round(3).tolist(),
        "visit_deciles": np.quantile(visit_counts, np.linspace(0, 1, 11)).astype(int).tolist(),
    }
    return NextVisitArtifacts(classes, probes, notes)


def write_next_visit_manifest(
    directory: Path, artifacts: NextVisitArtifacts, *, synthetic: bool, notes: TrainingRecord
) -> BaseManifest:
    """Write the manifest for the files from `write_next_visit`."""
    manifest = BaseManifest(
        kind="next-visit",
        created_at=datetime.now(UTC),
        synthetic=synthetic,
        precision="fp32",
        window_days=WINDOW_DAYS,
        used_inputs=frozenset(["history", "age", "sex"]),
        classes=[
            Label(system=label.system, code=label.code, title=label.title)
            for label in artifacts.classes
        ],
        training=notes | artifacts.notes,
        probes=artifacts.probes,
        checksums=compute_checksums(directory),
    )
    manifest.write(directory)
    return manifest


def _export_network(model: VisitModel, path: Path) -> Step:
    """Export and verify at several lengths: a graph may be valid only at the traced one."""
    concepts = list(model.vocabulary.concept_indices)

    def make_inputs(size: int, codes: int) -> dict[str, Array]:
        visits = [
            Visit(_AS_OF + n * n * DAY, True, set(concepts[n % 7 :][:codes])) for n in range(size)
        ]
        return model.vocabulary.build_forecast_tensors(visits, 40, "female")

    axes = {"visit_codes": {1: "visits", 2: "codes"}, "visit_times": {1: "visits"}}
    example = {k: (torch.from_numpy(v), axes.get(k, {})) for k, v in make_inputs(5, 2).items()}
    export_graph(model.network, example, _OUTPUTS, path)
    network = open_network(path, "onnxruntime")
    for tensors in (make_inputs(1, 0), make_inputs(2, 1), make_inputs(9, 3), make_inputs(150, 40)):
        with torch.no_grad():
            expected = model.network(**{k: torch.from_numpy(v) for k, v in tensors.items()})
        actual = network(tensors)
        for name, tensor in zip(_OUTPUTS, expected, strict=True):
            if not np.allclose(actual[name], tensor.numpy(), rtol=0, atol=TOLERANCE):
                raise ReleaseVerificationError(
                    "the exported network differs from the one that was trained"
                )
    return network


def _calibrate(
    network: Step, vocabulary: VisitVocabulary, courses: Sequence[Course], range_count: int
) -> ForecastCalibration:
    points = [(course, outcome) for course in courses for outcome in course.outcomes]
    odds, new, occurred, gap_quantiles = [], [], [], []
    for course, outcome in points[:: len(points) // MAX_CALIBRATION_FORECASTS + 1]:
        tensors = vocabulary.build_forecast_tensors(
            course.visits[: outcome.after + 1], outcome.age, course.sex
        )
        outputs = network(tensors)
        gap = GapDistribution.from_logits(0, outputs["gap_logits"][0], range_count)
        odds.append(gap.compute_code_log_odds(outputs["code_logits"][0]))
        new.append(tensors["own_codes"][0, EVER] == 0)
        occurred.append(
            np.isin(np.arange(len(new[-1])), vocabulary.lookup_indices(outcome.concepts))
        )
        gap_quantiles.append(gap.compute_cdf(outcome.days))
    lines = [
        _fit_platt_scaling(np.array(odds)[mask], np.array(occurred)[mask])
        for mask in (~np.array(new), new)
    ]
    levels = np.quantile(gap_quantiles, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2]).clip(0.01, 0.99)
    return ForecastCalibration(np.array(lines), levels, np.array(range_count))


def _fit_platt_scaling(odds: Array, occurred: Array) -> Array:
    """Fit Platt scaling's slope and offset, regularized towards the identity."""
    inputs, identity = np.stack([odds, np.ones_like(odds)], axis=1), np.array([1.0, 0.0])

    def compute_loss(line: Array) -> tuple[float, Array]:
        margins, change = inputs @ line, line - identity
        value = (np.logaddexp(0, margins) - margins * occurred).sum() + change @ change
        return value, inputs.T @ (expit(margins) - occurred) + 2 * change

    return np.asarray(
        minimize(compute_loss, identity, jac=True, bounds=[(0.1, None), (None, None)]).x
    )
