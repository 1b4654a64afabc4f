from types import SimpleNamespace

import numpy as np
import pytest

from aida_preprocess.safety.rules import load_rules
from aida_preprocess.safety.screening import screen_case
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD10
from aida_release.abstention import Reason, Scores, find_abstention_reason, rank_differential
from aida_release.manifest import Guarantee, Label, Limits

CLASSES = [
    Label(system=ICD10, code="K21.9", title=""),
    Label(system=ICD10, code="O21.0", title=""),
    Label(system=ICD10, code="J06.9", title="", approved=False),
    Label(system=ICD10, code="M17.9", title="", age_range=(50, 90)),
    Label(system=ICD10, code="I21.9", title=""),
]
MANIFEST = SimpleNamespace(
    guarantee=Guarantee(
        target_accuracy=0.8, confidence=0.9, threshold=0.5, cases=1, answered=1, wrong=0
    ),
    limits=Limits(
        min_known_words=0.5, max_distance=100, age_range=(18, 95), unapproved_subgroups={"80+"}
    ),
    classes=CLASSES,
    certified=True,
)
CHEST_PAIN = "Heartburn and crushing chest pain radiating to the left arm"


def make_scores(top_code="K21.9", **changes):
    probabilities = [0.9 if label.code == top_code else 0.025 for label in CLASSES]
    tensors = {"probabilities": probabilities, "uncertainty": [0.5], "distance": [100]}
    tensors |= {"usage": [9, 0, 1, 0], "words": [20, 1]} | changes
    return Scores.from_tensors({name: np.array(values) for name, values in tensors.items()})


def make_screening(**fields):
    return screen_case(Case(**{"complaints": "Heartburn"} | fields), load_rules())[1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"uncertainty": [0.51]}, Reason.UNCERTAIN),
        ({"uncertainty": [np.nan]}, Reason.UNCERTAIN),
        ({"probabilities": [0.59, 0.31, 0.1, 0, 0]}, Reason.UNCERTAIN),
        ({"top_code": "J06.9"}, Reason.CODE_NOT_APPROVED),
        ({"distance": [101]}, Reason.UNLIKE_TRAINING_DATA),
        ({"words": [20, 0.4]}, Reason.UNLIKE_TRAINING_DATA),
        ({"words": [2, 1]}, Reason.TOO_LITTLE_INFORMATION),
        ({"usage": [9, 0, 0, 1]}, Reason.VISIT_TOO_LONG),
    ],
)
def test_reasons_that_come_from_the_scores(changes, expected):
    assert find_abstention_reason(make_scores(**changes), make_screening(), MANIFEST) is expected


@pytest.mark.parametrize(
    ("top_code", "fields", "expected"),
    [
        ("O21.0", {"sex": "female", "age": 28}, None),
        ("O21.0", {"sex": "other", "age": 28}, None),
        ("O21.0", {}, None),
        ("O21.0", {"sex": "male", "age": 28}, Reason.IMPLAUSIBLE_CODE),
        ("O21.0", {"sex": "female", "age": 75}, Reason.IMPLAUSIBLE_CODE),
        ("K21.9", {"age": 18}, None),
        ("K21.9", {"age": 17}, Reason.AGE_OUT_OF_RANGE),
        ("K21.9", {"age": 0}, Reason.AGE_OUT_OF_RANGE),
        ("M17.9", {"age": 50}, None),
        ("M17.9", {"age": 25}, Reason.AGE_OUT_OF_RANGE),
        ("K21.9", {"age": 85}, Reason.SUBGROUP_NOT_APPROVED),
        ("K21.9", {"complaints": CHEST_PAIN}, Reason.EMERGENCY_SIGN),
        ("K21.9", {"examination": CHEST_PAIN}, Reason.EMERGENCY_SIGN),
        ("I21.9", {"complaints": CHEST_PAIN}, None),
    ],
)
def test_reasons_that_come_from_the_patient(top_code, fields, expected):
    scores, screening = make_scores(top_code), make_screening(**fields)
    assert find_abstention_reason(scores, screening, MANIFEST) is expected


@pytest.mark.parametrize(
    ("complaints", "expected"), [("", None), ("No heartburn", Reason.TOO_LITTLE_INFORMATION)]
)
def test_a_visit_whose_text_is_all_denied_is_not_a_visit_without_text(complaints, expected):
    scores, screening = make_scores(words=[-1, 1]), make_screening(complaints=complaints)
    assert find_abstention_reason(scores, screening, MANIFEST) is expected


@pytest.mark.parametrize(
    ("top_code", "fields", "expected"),
    [
        ("K21.9", {}, ["K21.9", "O21.0", "J06.9"]),
        ("K21.9", {"sex": "male", "age": 30}, ["K21.9", "J06.9", "I21.9"]),
        ("I21.9", {"complaints": CHEST_PAIN}, ["I21.9"]),
    ],
)
def test_the_differential_leaves_out_what_the_policy_rules_out(top_code, fields, expected):
    indices = rank_differential(make_scores(top_code), make_screening(**fields), CLASSES, 3)
    assert [CLASSES[index].code for index in indices] == expected
