import zipfile
from datetime import date, datetime

import openpyxl
import pytest

from aida_core.errors import InvalidInputError
from aida_history.formats.tabular import workbooks
from aida_history.formats.tabular.rows import read_rows, scan_rows
from aida_pipelines.code_lists import read_code_list
from workbook_files import write_workbook

HEADER = "patient,taken,text,code\n"


def scan_patients(text):
    rows = scan_rows((HEADER + text).encode(), ["patient"])
    return [(line, row["patient"] if isinstance(row, dict) else None) for line, row in rows]


def replace_in_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in data for data in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(old, new))


@pytest.mark.parametrize(
    "last_row",
    [
        "3,2026-01-03,rash,L20",
        '3,2026-01-03,cut of 2",S61',
        '3,2026-01-03,rash,L20"',
        '3,2026-01-03,"rash, itch",L20',
    ],
)
@pytest.mark.parametrize("middle_count", [0, 1, 3])
def test_stray_quote_rejects_only_its_row(last_row, middle_count):
    text = '1,2026-01-01,"cough, fever,J06\n' + "2,2026-01-02,pain,R52\n" * middle_count + last_row
    expected = [None, *["2"] * middle_count, "3"]
    assert scan_patients(text) == list(enumerate(expected, 2))


@pytest.mark.parametrize(
    "note",
    ["cough\nfever", "cough, fever, pain\n\nfor 2 days, 39,5, no rash, no itch", 'a ""b""\r\nc'],
)
def test_multiline_cell_is_one_row(note):
    rows = scan_patients(f'1,2026-01-01,"{note}",J06\n2,2026-01-02,pain,R52')
    assert rows == [(2, "1"), (3 + note.count("\n"), "2")]


@pytest.mark.parametrize("label", ["J06", "common cold"])
def test_multiline_cell_in_a_two_column_table(label):
    text = "cough, fever 39\nchills, sweats\nweak, tired\nsore throat"
    rows = scan_rows(f'text,code\n"{text}",{label}\n'.encode(), ["code"])
    assert list(rows) == [(2, {"text": text, "code": label})]


def test_stray_quotes_in_a_table_of_words():
    rows = scan_rows(b'text,code\n"cough,flu\nfever,flu\nsneezing",flu\n', ["code"])
    assert [isinstance(row, dict) for _, row in rows] == [False, True, True]


def test_recovery_from_stray_quotes_is_bounded():
    with pytest.raises(InvalidInputError, match="too many quotes"):
        scan_patients(f'{"x" * 50}","y\n' * 50_000)


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-8-sig"])
def test_encoding_option(tmp_path, encoding):
    path = tmp_path / "a.csv"
    path.write_text("код;text\n1;Кашель\n", encoding)
    assert list(read_rows(path, ["код"], encoding)) == [(2, {"код": "1", "text": "Кашель"})]
    if encoding != "utf-8-sig":
        with pytest.raises(InvalidInputError, match=r"not UTF-8 text; .* --encoding"):
            list(read_rows(path, ["код"]))


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (1001, "#,##0", "1001"),
        (123, "00000", "00123"),
        (250, "0.00", "250.00"),
        (5.15, "0.0", "5.15"),
        (0.1 + 0.2, "General", "0.3"),
        (1.234, "General", "1.2340"),
        (0.97, "0%", "97%"),
        (12345678901234567, "0", "1.23456789012346E+16"),
        (date(2026, 4, 3), "dd/mm/yy", "2026-04-03"),
        (datetime.fromisoformat("2026-04-03 09:30"), "dd/mm/yy", "2026-04-03 09:30:00"),
        ("#N/A", "General", "#N/A"),
    ],
)
def test_workbook_cell_becomes_text(tmp_path, value, number_format, expected):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["A2"] = "value", value
    workbook.active["A2"].number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    assert list(read_rows(tmp_path / "a.xlsx", ["value"])) == [(2, {"value": expected})]


def test_every_visible_sheet_with_the_header_is_read(tmp_path):
    sheets = {
        "About": [["An export"]],
        "2025": [["Cases"], [], [None, "Code"], [None, "J06"]],
        "2026": [["code"], [], [], ["I10"]],
        "Backup": [["code"], ["R52"]],
    }
    path = write_workbook(tmp_path / "a.xlsx", sheets, hidden=["Backup"])
    replace_in_sheet(path, b'ref="A1:A4"', b'ref="A1:A1"')
    rows = dict(read_rows(path, ["code"]))
    assert [(f"{line}", row["code"]) for line, row in rows.items()] == [
        ("4 of sheet '2025'", "J06"),
        ("4 of sheet '2026'", "I10"),
    ]
    assert read_code_list("--codes", [f"@{path}"], set()) == ["J06", "I10"]
    with pytest.raises(InvalidInputError, match="no column is named 'text'"):
        list(read_rows(path, ["code", "text"]))


@pytest.mark.parametrize(("result", "expected"), [("5", "5"), ("", None), ("0", None)])
def test_formula_needs_a_saved_result(tmp_path, result, expected):
    path = write_workbook(tmp_path / "a.xlsx", {"A": [["value"], [1], ["=2+3"], [2]]})
    replace_in_sheet(path, b"</f><v></v>", f"</f><v>{result}</v>".encode())
    first, formula, last = (row for _, row in scan_rows(path, ["value"]))
    assert (first, last) == ({"value": "1"}, {"value": "2"})
    assert formula == {"value": expected} if expected else "no saved result" in formula


def test_oversized_or_damaged_workbook_is_refused(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "a.xlsx", {"A": [["value"], [1]]})
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", path.stat().st_size + 1)
    with pytest.raises(InvalidInputError, match="uncompressed, limit"):
        list(read_rows(path, ["value"]))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InvalidInputError, match="damaged or password-protected"):
        list(read_rows(path, ["value"]))
