import pytest

from aida_preprocess.labs.bins import Bins, LabBins
from aida_preprocess.labs.units import convert_to_quantity
from aida_preprocess.schema.events import Kind
from support import build_history_event

BINS = LabBins({"glucose in mol/l": Bins(0.002, 0.012, [0.004, 0.0055, 0.008])})


def get_result_token(code="2345-7", **fields):
    return BINS.tokenize_result(build_history_event(Kind.LAB, code=code, **fields))[0]


def test_convertible_units_share_a_bin():
    assert get_result_token(value=90, unit="mg/dL") == "glucose in mol/l: range 1"
    assert get_result_token("14749-6", value=5.0, unit="mmol/L") == "glucose in mol/l: range 1"
    assert (
        get_result_token(None, title="Glucose", value=0.9, unit="g/L")
        == "glucose in mol/l: range 1"
    )


@pytest.mark.parametrize(
    ("code", "one", "other"),
    [
        ("6690-2", (7.5, "K/uL"), (7.5, "10*3/uL")),
        ("6690-2", (7.5, "10^9/L"), (7500, "/mm3")),
        ("6690-2", (7.5, "G/L"), (7.5, "K/uL")),
        ("2160-0", (1.0, "mg/dL"), (88.4, "µmol/L")),
        ("17861-6", (2.5, "mmol/L"), (5.0, "mEq/L")),
        ("3016-3", (2, "m[IU]/L"), (2, "uIU/mL")),
        ("8310-5", (37, "Cel"), (98.6, "[degF]")),
        ("29463-7", (100, "kg"), (220.46, "[lb_av]")),
    ],
)
def test_conversions(code, one, other):
    first, second = (
        convert_to_quantity(build_history_event(Kind.LAB, code=code, value=v, unit=u))
        for v, u in (one, other)
    )
    assert first.scale == second.scale
    assert first.value == pytest.approx(second.value, rel=1e-3)


def test_mass_and_moles_stay_apart_without_a_molar_mass():
    units = ("mg/dL", "mmol/L", "", "%")
    assert (
        len(
            {
                convert_to_quantity(build_history_event(Kind.LAB, code="x", value=1, unit=u)).scale
                for u in units
            }
        )
        == 4
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"value": 0, "unit": "mmol/L"}, "glucose in mol/l: low outlier"),
        ({"value": 30, "unit": "mmol/L"}, "glucose in mol/l: high outlier"),
        ({"value": 0.01, "comparator": "<", "unit": "mmol/L"}, "glucose in mol/l: low outlier"),
        ({"value": 7, "comparator": "<", "unit": "mmol/L"}, "glucose in mol/l: < the limit"),
        ({"value": 0.005, "unit": "furlongs"}, "a number on an unknown scale"),
        ({"value": 0.005}, "a number on an unknown scale"),
        ({"value": 5, "unit": "mmol/L", "code": "0000-0"}, "a number on an unknown scale"),
        ({"text": " Positive"}, "glucose: says positive"),
        ({}, "glucose: missing"),
    ],
)
def test_unusual_results_get_valid_tokens(fields, expected):
    assert get_result_token(**fields) == expected
