"""Baselines for a next-visit release, fitted on the same patients and codes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import lsqr
from scipy.special import expit

from aida_preprocess.next_visit.tensors import (
    COUNT,
    EVER,
    HISTORY_FEATURE_COUNT,
    LAST,
    MONTHS,
    RECENT,
    VisitVocabulary,
)
from aida_preprocess.next_visit.trajectories import Course

PENALTIES = (10.0, 3.0, 1.0, 0.3)
GAP_PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0)
PRIOR_WEIGHTS = (10.0, 30.0, 100.0, 300.0)
"""Candidate weights of the population prior, in visits, added to a patient's counts."""

ITERATIONS = 40
MAX_VALUES = 20_000_000
"""Forecasts times classes that the regressions are fitted on, which bounds their memory."""

_FEATURE_ROWS = [EVER, LAST, RECENT, MONTHS]

Array = NDArray[Any]


class Forecasts(NamedTuple):
    """A row for each forecast."""

    scores: Array  # Of each class; higher is likelier.
    log_gaps: Array


class _FeatureTable(NamedTuple):
    features: Any  # Sparse: every code's recent and full history, age, sex and the gaps so far.
    code_history: Any  # Sparse: a row for each forecast and class, with that class's history.
    labels: Array
    log_gaps: Array
    last_gaps: Array
    mean_gaps: Array


def compute_baselines(
    vocabulary: VisitVocabulary,
    train: Sequence[Course],
    validation: Sequence[Course],
    test: Sequence[Course],
    *,
    fitted: bool = True,
) -> dict[str, Forecasts]:
    """Forecast every outcome of `test`, choosing hyperparameters on `validation`.

    Without `fitted`, return only the frequency baselines.
    """
    mean_log_gap = float(
        np.mean([np.log(outcome.days) for course in train for outcome in course.outcomes])
    )
    train_table, validation_table = (
        _build_table(_sample_courses(split, vocabulary), vocabulary, mean_log_gap)
        for split in (train, validation)
    )
    test_table = _build_table(test, vocabulary, mean_log_gap)
    rates = train_table.labels.mean(axis=0, dtype=float)

    def score_frequencies(table: _FeatureTable, prior_weight: float) -> Array:
        """Add the population prior to the patient's counts. Ties go to the more recent code."""
        return np.asarray(
            np.expm1(_get_code_history(table, COUNT))
            + 1e-3 * _get_code_history(table, RECENT)
            + prior_weight * rates
        )

    def compute_recall(prior_weight: float) -> float:
        top = np.argsort(-score_frequencies(validation_table, prior_weight), axis=1)[:, :10]
        hit_counts = np.take_along_axis(validation_table.labels, top, 1).sum(axis=1)
        return float((hit_counts / validation_table.labels.sum(axis=1).clip(1)).sum())

    patient_scores, blend = (
        score_frequencies(test_table, 1e-6),
        score_frequencies(test_table, max(PRIOR_WEIGHTS, key=compute_recall)),
    )
    forecasts = {
        "last visit": Forecasts(
            1e6 * _get_code_history(test_table, LAST) + patient_scores, test_table.last_gaps
        ),
        "patient's most frequent": Forecasts(patient_scores, test_table.mean_gaps),
        "population's most frequent": Forecasts(
            np.broadcast_to(rates, test_table.labels.shape),
            np.full(len(test_table.labels), mean_log_gap),
        ),
        "both frequencies": Forecasts(blend, test_table.mean_gaps),
    }
    if fitted:
        gaps = _predict_ridge(train_table, validation_table, test_table, mean_log_gap)
        forecasts["logistic"] = Forecasts(
            _predict_logistic(train_table, validation_table, test_table), gaps
        )
    return forecasts


def _get_code_history(table: _FeatureTable, row: int) -> Array:
    return np.asarray(table.code_history[:, [row]].toarray(), float).reshape(table.labels.shape)


def _sample_courses(courses: Sequence[Course], vocabulary: VisitVocabulary) -> Sequence[Course]:
    values = sum(len(course.outcomes) for course in courses) * len(vocabulary.classes)
    return courses[:: values // MAX_VALUES + 1]


def _build_table(
    courses: Sequence[Course], vocabulary: VisitVocabulary, mean_log_gap: float
) -> _FeatureTable:
    parts = []
    for course in courses:
        arrays = vocabulary.build_course_tensors(course, len(vocabulary.concept_indices))
        code_history, size = arrays["own_codes"], len(course.outcomes)
        times = vocabulary.encode_visits(course.visits[:size])["visit_times"][0]
        # Log gaps between known visits; the first visit gets the population mean.
        gaps = np.where(times[:, 1], mean_log_gap, np.log(np.expm1((times[:, 0] + 2) * 2)))
        means = np.cumsum(gaps) / np.arange(1, size + 1)
        spans = np.eye(12)[np.clip(gaps / np.log(2), 0, 11).astype(int)]
        columns = [code_history[:, _FEATURE_ROWS].reshape(size, -1), arrays["person"], times, spans]
        features = np.hstack([*columns, (means - mean_log_gap)[:, None]], dtype=np.float32)
        by_class = (
            code_history[:, :, : len(vocabulary.classes)]
            .transpose(0, 2, 1)
            .reshape(-1, HISTORY_FEATURE_COUNT)
        )
        matrices = sparse.csr_array(features), sparse.csr_array(by_class)
        parts.append(_FeatureTable(*matrices, arrays["labels"], arrays["log_gaps"], gaps, means))
    features, code_history, *rest = zip(*parts, strict=True)
    return _FeatureTable(
        sparse.vstack(features), sparse.vstack(code_history), *map(np.concatenate, rest)
    )


def _predict_logistic(
    train_table: _FeatureTable, validation_table: _FeatureTable, test_table: _FeatureTable
) -> Array:
    """Fit one regression per class, with shared code-history weights as in the network."""
    rows, classes = train_table.labels.shape
    prior = np.log((train_table.labels.sum(axis=0) + 0.5) / rows).astype(np.float32)
    # L-BFGS needs far fewer steps when each weight is scaled by the curvature at the start.
    squares, rates = train_table.features.power(2).sum(axis=0), np.exp(prior)
    hits = train_table.code_history.power(2).T @ train_table.labels.ravel()
    curvature = np.concatenate([hits, rows * rates, np.outer(squares, rates).ravel()])

    def compute_logits(flat: Array, table: _FeatureTable) -> Array:
        history_weights, bias, weights = np.split(
            flat.astype(np.float32), [HISTORY_FEATURE_COUNT, HISTORY_FEATURE_COUNT + classes]
        )
        shared = (table.code_history @ history_weights).reshape(-1, classes)
        return np.asarray(table.features @ weights.reshape(-1, classes) + shared + bias + prior)

    def compute_loss(margins: Array, table: _FeatureTable) -> float:
        softplus = np.maximum(margins, 0) + np.log1p(np.exp(-np.abs(margins)))
        return float((softplus - margins * table.labels).sum(dtype=float))

    def compute_objective(scaled: Array, scale: Array, penalties: Array) -> tuple[float, Array]:
        flat = scaled * scale
        margins = compute_logits(flat, train_table)
        errors = expit(margins) - train_table.labels
        gradients = (
            train_table.code_history.T @ errors.ravel(),
            errors.sum(0),
            (train_table.features.T @ errors).ravel(),
        )
        value = compute_loss(margins, train_table) + penalties @ flat**2 / 2
        return value, (np.concatenate(gradients) + penalties * flat) * scale

    best, min_loss = np.zeros(len(curvature)), np.inf
    for penalty in PENALTIES:
        penalties = np.where(np.arange(len(best)) < HISTORY_FEATURE_COUNT + classes, 0.01, penalty)
        scale = (curvature + penalties) ** -0.5
        settings = {"jac": True, "method": "L-BFGS-B", "options": {"maxiter": ITERATIONS}}
        flat = minimize(compute_objective, best / scale, (scale, penalties), **settings).x * scale
        if (
            validation_loss := compute_loss(
                compute_logits(flat, validation_table), validation_table
            )
        ) >= min_loss:
            break
        best, min_loss = flat, validation_loss
    return np.asarray(expit(compute_logits(best, test_table)))


def _predict_ridge(
    train_table: _FeatureTable,
    validation_table: _FeatureTable,
    test_table: _FeatureTable,
    mean_log_gap: float,
) -> Array:
    fits = (
        lsqr(train_table.features, train_table.log_gaps - mean_log_gap, p**0.5)[0]
        for p in GAP_PENALTIES
    )
    best = min(
        fits,
        key=lambda w: np.square(
            validation_table.features @ w + mean_log_gap - validation_table.log_gaps
        ).sum(),
    )
    return np.asarray(test_table.features @ best + mean_log_gap)
