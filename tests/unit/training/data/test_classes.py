from types import SimpleNamespace

import pytest

from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import normalize_diagnosis_code
from aida_training.data.classes import choose_classes, find_implied_pairs, select_labels

COUNTS = {"J06.9": 50, "I10": 30, "C50.1": 10, "O80": 8, "Z00": 2}
TRAIN = [
    Example(str(n), normalize_diagnosis_code(code), Case)
    for code, k in COUNTS.items()
    for n in range(k)
]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "C50.1 I10 J06.9 O80"),
        ({"classes": 2}, "I10 J06.9"),
        ({"class_coverage": 0.85}, "C50.1 I10 J06.9"),
        ({"exclude": ["o", "C00-C50"]}, "I10 J06.9"),
        ({"include": ["j069", "A-C"]}, "C50.1 J06.9"),
    ],
)
def test_choice_of_classes(options, expected):
    defaults = {"classes": None, "class_coverage": None, "include": [], "exclude": []}
    chosen = choose_classes(TRAIN, SimpleNamespace(**defaults | options))
    assert [code.code for code in chosen] == expected.split()


def test_a_code_that_always_accompanies_a_rarer_one_is_not_trained_on_beside_it():
    visits = [("J06.9", "I10"), ("N30.0", "I10"), ("I10",), ("E11.9", "E78.5")] * 5
    examples = [
        Example(str(index), code, None, reference_codes=codes)
        for index, names in enumerate(visits)
        for codes in [tuple(map(normalize_diagnosis_code, names))]
        for code in codes
    ]
    pairs = find_implied_pairs(examples)
    labels = [item.code.code for item in examples if item.code in select_labels(item, pairs)]
    assert labels == ["J06.9", "N30.0", "I10", "E11.9"] * 5
