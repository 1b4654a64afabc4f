import pytest

from aida_preprocess.safety.plausibility import is_ruled_out
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.schema.codes import ICD9, ICD10


@pytest.mark.parametrize(
    ("code", "age", "sex", "expected"),
    [
        ("O21.0", 28, "male", True),
        ("O21", 82, "female", True),
        ("o210", 4, None, True),
        ("O9A.211", 30, "male", True),
        ("O21.0", 28, "female", False),
        ("O21.0", 28, "other", False),
        ("O21.0", None, None, False),
        ("O94", 70, "female", False),
        ("N40.1", 70, "female", True),
        ("N40", 6, "male", True),
        ("C50.9", 60, "male", False),
        ("D07.5", 60, "female", True),
        ("D07", 60, "female", False),
        ("D07", 60, "male", False),
        ("P59.9", 40, "male", True),
        ("P59.9", 0, "male", False),
        ("M17.9", 0, "male", True),
        ("M19", 5, "male", False),
        ("J06.9", 0, "female", False),
    ],
)
def test_sex_and_age_rule_out_icd10_codes(code, age, sex, expected):
    for system in (ICD10, f"{ICD10}-cm"):
        assert is_ruled_out(system, code, age, sex, load_rules()) is expected


def test_other_code_systems_are_never_ruled_out():
    assert not is_ruled_out(ICD9, "O21.0", 28, "male", load_rules())
