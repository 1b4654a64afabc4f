import pytest

from aida_core.errors import InvalidInputError
from aida_preprocess.schema.missing_values import (
    is_filler_identifier,
    is_missing,
    is_none_known,
    is_null_marker,
)
from aida_preprocess.schema.number_parsing import parse_number, parse_range, parse_result
from aida_preprocess.schema.table_identifiers import parse_table_identifier


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("5.1", 5.1), ("5,1", 5.1), ("−2", -2), ("1 234,5", 1234.5), ("1,234.5", 1234.5)],
        *[("1.020", 1.02), ("0,125", 0.125), ("1e-3", 0.001), ("１２", 12), (" .5 ", 0.5)],
        *[(text, None) for text in ("10³", "10^3", "10E5", "½", "1_000", "nan", "inf", "1:40", "")],
    ],
)
def test_parse_number(text, expected):
    assert parse_number(text, "value") == expected


def test_comma_before_three_digits_needs_a_decimal_mark():
    with pytest.raises(InvalidInputError, match="value: a comma before three digits"):
        parse_number("7,500", "value")
    assert [parse_number("7,500", "value", mark) for mark in ".,"] == [7500, 7.5]


def test_parse_result_reads_the_comparator():
    assert parse_result("≤ 0,01", "value") == (0.01, "<=")
    assert parse_result("1+", "value") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3,5 - 5,1 mmol/L", (3.5, 5.1, "mmol/L")),
        ("-2 to 2", (-2, 2, "")),
        ("<5", (None, 5, "")),
        ("≥60", (60, None, "")),
        ("4,500-11,000", None),
        ("negative", None),
    ],
)
def test_parse_range(text, expected):
    assert parse_range(text) == expected


@pytest.mark.parametrize(
    "text", ["1001", "1001.0", "1001,00", "1,001", "1,001.0", "1'001", "1\xa0001", "1.001E+3"]
)
def test_reformatted_identifier_is_normalized(text):
    assert parse_table_identifier(text, "mrn") == "1001"


@pytest.mark.parametrize("text", ["007", "12E3", "A-1,001", "943 476 5919", "123.456.789"])
def test_other_identifier_is_unchanged(text):
    assert parse_table_identifier(text, "mrn") == text


@pytest.mark.parametrize("text", ["1.23E+11", "1E+3", "12345678901234568.0", "12.000", "1,000"])
def test_rounded_or_ambiguous_identifier_is_rejected(text):
    with pytest.raises(InvalidInputError, match=r"^mrn: "):
        parse_table_identifier(text, "mrn")


def test_missing_values():
    assert parse_table_identifier("\\N", "mrn") == ""
    assert all(map(is_null_marker, ["", "NA", "null", "\\N", "#REF!"]))
    assert not any(map(is_null_marker, ["Na", "none", "-"]))
    assert all(map(is_missing, ["None", "-", "N/A"]))
    assert all(map(is_filler_identifier, ["0000", "\\N", "UNK", "Na"]))


@pytest.mark.parametrize(
    ("system", "code", "title", "expected"),
    [
        ("SCT", "716186003", None, True),
        (None, "160245001", None, True),
        ("site", "160245001", None, False),
        ("ips", "no-known-medications", None, True),
        ("ips", "no-problem-info", None, True),
        (None, "N.K.D.A.", None, True),
        ("site", "900388", "No Known Drug Allergies", True),
        (None, None, "NKDA - no known drug allergy", True),
        (None, None, "None", True),
        (None, None, "No known allergies except penicillin", False),
        (None, None, "Unknown drug", False),
        (None, "N39.0", "Nickel", False),
        (None, None, None, False),
    ],
)
def test_is_none_known(system, code, title, expected):
    assert is_none_known(system, code, title) == expected
