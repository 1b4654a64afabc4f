from dataclasses import replace
from types import SimpleNamespace

import pytest

from aida_evaluation.diagnosis.metrics import list_missed_targets, summarize
from aida_evaluation.diagnosis.results import Result
from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import normalize_diagnosis_code
from aida_release.abstention import Reason
from aida_release.intervals import compute_difference_interval, compute_wilson_interval


def make_result(number, truth, top, doctor, abstention=None):
    example = Example(
        str(number), normalize_diagnosis_code(truth), Case, doctor=normalize_diagnosis_code(doctor)
    )
    codes = [normalize_diagnosis_code(code) for code in top.split()]
    return Result(example, 20 * number, "male", codes, codes[::-1], codes, 0.9, number, abstention)


def test_metrics_match_a_worked_example():
    results = [
        make_result(0, "I10", "I10 E11 J06", "I10"),
        make_result(1, "I48.1", "I48.2 I10 E11", "I48.1"),
        make_result(2, "J06", "J06 I10 E11", "E11", Reason.UNCERTAIN),
        make_result(3, "E11", "I10 J06 E11", "I10"),
    ]
    metrics = summarize(results, SimpleNamespace(synonyms=[["I48.1", "I48.2"]]))
    names = ("hit1", "hit3", "coverage", "selective_accuracy")
    assert [metrics[name] for name in names] == pytest.approx([2 / 4, 3 / 4, 3 / 4, 1 / 3])
    assert [metrics["with_synonyms"][name] for name in names] == pytest.approx(
        [3 / 4, 1, 3 / 4, 2 / 3]
    )
    assert (metrics["baseline"]["hit1"], metrics["baseline"]["lead1"]["value"]) == (1 / 4, 1 / 4)
    assert metrics["risk_coverage"]["huq_rde"]["area"] == pytest.approx(
        (0 + 1 / 2 + 1 / 3 + 2 / 4) / 4
    )
    assert metrics["reliability"]["error"] == pytest.approx(0.4)
    assert list(metrics["by_age"]) == ["under 1", "18-39", "40-64"]
    assert set(metrics["doctors"]["exact"]["right"].values()) == {1 / 4}
    assert metrics["doctors"]["with_synonyms"]["accuracy"]["differ"] == {
        "cases": 1,
        "doctor": 0,
        "model": 1,
    }


def test_any_reference_code_or_a_finer_one_is_a_right_answer():
    codes = (normalize_diagnosis_code("E11.9"), normalize_diagnosis_code("I10"))
    example = Example("p", codes[0], Case, reference_codes=codes)
    results = [
        Result(example, 50, None, [normalize_diagnosis_code(top)], [], [], 0.9, 0, None)
        for top in ("I10", "E11", "E11.9", "E11.2")
    ]
    assert summarize(results, SimpleNamespace(synonyms=[]))["hit1"] == 3 / 4


def test_results_under_the_target_are_listed_by_group_and_predicted_code():
    results = [make_result(2, "I10", "I10", "I10"), make_result(4, "E11", "J06", "E11")] * 2
    results = [
        replace(item, example=replace(item.example, patient=str(index)))
        for index, item in enumerate(results * 10)
    ]
    figures = summarize(results, SimpleNamespace(synonyms=[]))
    assert {
        code: row["selective_accuracy"] for code, row in figures["by_predicted_code"].items()
    } == {
        "I10": 1,
        "J06": 0,
    }
    assert [
        (miss["group"], miss["answered"], miss["beyond_chance"])
        for miss in list_missed_targets(figures, 0.85)
    ] == [
        ("all answers", 40, True),
        ("male", 40, True),
        ("age 80+", 20, True),
        ("answers of J06", 20, True),
    ]


def test_wilsons_interval():
    patients = [str(number) for number in range(100)]
    assert compute_wilson_interval([True] * 80 + [False] * 20, patients) == pytest.approx(
        (0.8, 0.711, 0.867), abs=1e-3
    )


def test_copies_of_a_patients_case_do_not_narrow_an_interval():
    one, other, patients = [True, False, True, True] * 5, [False] * 20, list("abcdefghijklmnopqrst")
    assert compute_wilson_interval(one * 9, patients * 9) == pytest.approx(
        compute_wilson_interval(one, patients)
    )
    assert compute_difference_interval(one * 9, other * 9, patients * 9) == pytest.approx(
        compute_difference_interval(one, other, patients)
    )
