import numpy as np
import pytest

from aida_evaluation.bayesian.metrics import Outcome, summarize_differentials


def test_the_figures_of_four_cases():
    first, second = np.array([0.5, 0.3, 0.2, 0]), np.array([0.1, 0.9, 0, 0])
    figures = summarize_differentials(
        list("abcd"),
        [
            Outcome(first, False, "a", {"a": 50, "b": 30, "d": 20}, "high"),
            Outcome(first, True, "b", None, "low"),
            Outcome(second, False, "b", None, "high"),
            Outcome(second, False, "another"),
        ],
    )
    expected = {
        "hit1": 0.5,
        "hit3": 0.75,
        "coverage": 0.75,
        "selective_accuracy": 2 / 3,
        "precision": 0.25 * 0.5 + 0.5 * 0.5,
        "recall": 0.5,
        "calibration_error": 0.2,
        "jaccard": 0.5,
        "cosine": 0.34 / 0.38,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert figures["by_specificity"]["high"]["hit1"] == 1
    assert figures["by_specificity"]["low"]["selective_accuracy"] is None
    assert figures["outside"] == {"cases": 1, "abstention_rate": 0}
