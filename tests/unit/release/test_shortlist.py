from types import SimpleNamespace

import numpy as np
import pytest

from aida_preprocess.safety.rules import load_rules
from aida_preprocess.safety.screening import screen_case
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD10
from aida_release.abstention import Reason, Scores, find_abstention_reason
from aida_release.manifest import Guarantee, Label, Limits
from aida_release.shortlist import select_shortlist

CODES = ["K21.9", "O21.0", "K29.7", "K30", "K25.9", "K80.2", "R11"]
COUNTS = {"target_accuracy": 0.85, "confidence": 0.9, "cases": 1, "answered": 1, "wrong": 0}
MANIFEST = SimpleNamespace(
    guarantee=Guarantee(threshold=None, **COUNTS),
    shortlist_guarantee=Guarantee(threshold=0.2, **COUNTS),
    limits=Limits(min_known_words=0.5, max_distance=100, unapproved_shortlist_subgroups={"80+"}),
    classes=[Label(system=ICD10, code=code, title="") for code in CODES],
    certified=True,
)
TWO_CODES = [0.5, 0.46, 0.02, 0.01, 0.01, 0, 0]


def get_shortlist(probabilities, distance=0, known_words=1, **fields):
    tensors = {"probabilities": probabilities, "uncertainty": [0], "distance": [distance]}
    tensors |= {"usage": [9, 0, 0, 0], "words": [20, known_words]}
    scores = Scores.from_tensors({name: np.array(values) for name, values in tensors.items()})
    screening = screen_case(Case(**{"complaints": "Nausea"} | fields), load_rules())[1]
    reason = find_abstention_reason(scores, screening, MANIFEST)
    indices = select_shortlist(scores, screening, MANIFEST, reason)
    assert reason is Reason.UNCERTAIN or not indices
    return [CODES[index] for index in indices]


@pytest.mark.parametrize(
    ("probabilities", "expected_size"),
    [
        ([0.99, 0.01, 0, 0, 0, 0, 0], 2),
        (TWO_CODES, 2),
        ([0.4, 0.3, 0.26, 0.02, 0.01, 0.01, 0], 3),
        ([0.3, 0.2, 0.15, 0.1, 0.1, 0.08, 0.07], 5),
        ([0.16, 0.14, 0.14, 0.14, 0.14, 0.14, 0.14], 0),
        ([np.nan] * 7, 0),
    ],
)
def test_a_list_is_as_short_as_its_probabilities_allow(probabilities, expected_size):
    assert get_shortlist(probabilities) == CODES[:expected_size]


@pytest.mark.parametrize(
    "changes",
    [
        {"sex": "male"},
        {"age": 85},
        {"distance": 101},
        {"known_words": 0.1},
        {"complaints": "Nausea, vomiting blood"},
    ],
)
def test_the_safety_policy_withholds_a_list(changes):
    assert get_shortlist(TWO_CODES, **changes) == []


def test_an_implausible_code_leaves_a_list_that_stands_without_it():
    probabilities = [0.5, 0.03, 0.46, 0.01, 0, 0, 0]
    assert get_shortlist(probabilities, sex="male") == ["K21.9", "K29.7"]
