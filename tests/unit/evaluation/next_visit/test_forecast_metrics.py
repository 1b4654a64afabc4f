import numpy as np
import pytest

from aida_evaluation.next_visit.baselines import Forecasts
from aida_evaluation.next_visit.metrics import GroundTruth, compute_reliability
from aida_preprocess.next_visit.concepts import Grouping
from aida_preprocess.next_visit.tensors import ForecastClass, VisitVocabulary
from aida_preprocess.next_visit.trajectories import build_course
from aida_preprocess.schema.codes import ICD10
from synthetic_visits import make_patient_record, make_visit_events


def test_recall_is_over_visits_with_codes_and_counts_unknown_codes_as_missed():
    classes = [ForecastClass("diagnosis", ICD10, code, "") for code in ("A01", "B01")]
    history = [
        *make_visit_events(100, "A01"),
        *make_visit_events(90),
        *make_visit_events(50, "A01", "B01", "C01", "D01"),
    ]
    course = build_course(make_patient_record("p", history), Grouping())
    truth = GroundTruth([course], VisitVocabulary(Grouping(), classes, []))
    figures = truth.compute_metrics(Forecasts(np.array([[0.9, 0.1]] * 2), np.log([10, 40])))
    assert (figures["recall1"], figures["recall30"]) == (0.25, 0.5)
    assert figures["recall1_new"] == pytest.approx(1 / 3)
    assert figures["recall10_drug"] is None
    assert figures["r2"] == pytest.approx(1)


def test_errors_in_opposite_directions_do_not_cancel():
    metrics = compute_reliability(np.array([0.25, 0.75]), np.array([True, False]))
    assert metrics["calibration_error"] == 0.75
