"""The next-visit ensemble's Python steps: a case as tensors, and logits as a forecast."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from aida_preprocess.next_visit.tensors import EVER, GAP_EDGES, ForecastClass, VisitVocabulary
from aida_preprocess.next_visit.visits import DAY, Visit, group_into_visits
from aida_preprocess.schema.cases import Case, read_case
from aida_release.steps.forecast_calibration import (
    COVERAGE,
    Array,
    ForecastCalibration,
    GapDistribution,
)
from aida_release.steps.runtimes import Step, Tensors, open_network

NETWORK = "network/model.onnx"
MIN_VISITS = 2
MAX_FORECAST_CODES = 30
"""Diagnoses in a forecast, and as many drugs."""

OVERDUE_QUANTILE = 0.95


class HistorySummary(NamedTuple):
    """Counts of the history, passed as a tensor from the first step to the last."""

    visits: float
    events: float
    codes: float  # Distinct diagnoses, drugs and procedures.
    known_codes: float
    elapsed_days: float  # Since the last visit.


def open_visits_prepare(directory: Path) -> Step:
    vocabulary = VisitVocabulary.load(directory)

    def prepare(tensors: Mapping[str, Array]) -> Tensors:
        case = read_case(tensors["case"].item())
        # A graph can't take an empty sequence. The last step abstains on this one.
        visits = group_into_visits(case, vocabulary.grouping) or [Visit(case.as_of)]
        codes = {
            concept for visit in visits for concept in visit.concepts if concept.sort != "visit"
        }
        summary = HistorySummary(
            sum(visit.attended for visit in visits),
            sum(visit.events for visit in visits),
            len(codes),
            len(vocabulary.lookup_indices(codes)),
            (case.as_of - visits[-1].at) / DAY,
        )
        # The network learned from the age at the last visit.
        age = case.age and max(case.age - round(summary.elapsed_days / 365.25), 0)
        return vocabulary.build_forecast_tensors(visits, age, case.sex) | {
            "standing": np.array(summary)
        }

    return prepare


def open_visits_score(directory: Path) -> Step:
    classes, calibration = (
        VisitVocabulary.load(directory).classes,
        ForecastCalibration.load(directory),
    )
    ranges, sorts = int(calibration.ranges), np.array([label.sort for label in classes])

    def score(tensors: Mapping[str, Array]) -> Tensors:
        summary = HistorySummary(*tensors["standing"].tolist())
        gap_logits, is_new = tensors["gap_logits"][0], tensors["own_codes"][0, EVER] == 0
        gap = GapDistribution.from_logits(summary.elapsed_days, gap_logits, ranges)
        probabilities = calibration.compute_probabilities(
            gap.compute_code_log_odds(tensors["code_logits"][0]), is_new
        )
        result: dict[str, Any] = {
            "visits_used": int(summary.visits),
            "history": {"events_used": int(summary.events)},
        }
        if message := _get_abstention_message(summary, max_gap_days=np.exp(GAP_EDGES[ranges])):
            reason = "ABSTENTION_REASON_TOO_LITTLE_HISTORY"
            result["abstention"] = {"reason": reason, "message": message}
        else:
            order = np.argsort(-probabilities, kind="stable")
            result["forecast"] = {
                name: [
                    _describe_code(classes[index], probabilities[index], is_new[index])
                    for index in order[sorts[order] == sort][:MAX_FORECAST_CODES]
                ]
                for name, sort in (("diagnoses", "diagnosis"), ("drugs", "drug"))
            }
            gap_quantile = GapDistribution.from_logits(0, gap_logits, ranges).compute_cdf(
                summary.elapsed_days
            )
            result["forecast"] |= {
                "time_until": _estimate_time_until(gap, calibration.levels, summary.elapsed_days),
                "overdue": gap_quantile > OVERDUE_QUANTILE,
                "unknown_codes": int(summary.codes - summary.known_codes),
            }
        return {
            "probabilities": probabilities,
            "gap_days": np.exp([gap.compute_mean_log()]),
            "result": np.array([orjson.dumps(result)], object),
        }

    return score


def open_forecast(directory: Path) -> Step:
    """Return a function that runs the ensemble's three steps in this process."""
    prepare, score = open_visits_prepare(directory), open_visits_score(directory)
    network = open_network(directory / NETWORK, "onnxruntime")

    def forecast(tensors: Mapping[str, Array]) -> Tensors:
        prepared = prepare(tensors)
        return score(prepared | network(prepared))

    return forecast


def build_case_tensors(case: Case | bytes) -> Tensors:
    return {"case": np.array([case if isinstance(case, bytes) else case.to_json()], object)}


def _get_abstention_message(summary: HistorySummary, max_gap_days: float) -> str:
    if summary.visits < MIN_VISITS:
        return f"A forecast needs {MIN_VISITS} finished visits."
    if not summary.codes:
        return "No visit has a diagnosis, a drug or a procedure."
    if summary.known_codes * 2 < summary.codes:
        return "Most of this patient's codes are unknown to the release."
    if summary.elapsed_days >= max_gap_days:
        return "The last visit is longer ago than the gaps that the release learned from."
    return ""


def _describe_code(label: ForecastClass, probability: float, is_new: bool) -> dict[str, Any]:
    fields = {"code": label.code, "system": label.system, "title": label.title}
    return fields | {"probability": float(probability), "is_new": bool(is_new)}


def _estimate_time_until(
    gap: GapDistribution, levels: Array, elapsed_days: float
) -> dict[str, Any]:
    earliest, latest = gap.compute_quantiles(levels)
    expected = np.exp(gap.compute_mean_log())
    days = {
        "expected": expected,
        "earliest": min(earliest, expected),
        "latest": max(latest, expected),
    }
    times = {
        name: f"{max(day_count - elapsed_days, 0) * 86400:.0f}s" for name, day_count in days.items()
    }
    return times | {"coverage": COVERAGE}
