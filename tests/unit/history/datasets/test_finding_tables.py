from datetime import date

import pytest

from aida_core.errors import InvalidInputError
from aida_history.datasets.finding_tables import FindingColumns, read_finding_table
from aida_preprocess.knowledge.files import read_knowledge_base

BASE = read_knowledge_base()


@pytest.fixture
def read(tmp_path):
    def read(*lines, learn_new=False, **columns):
        (tmp_path / "cases.csv").write_text("\n".join(lines), "utf-8")
        columns = FindingColumns(**columns)
        return read_finding_table(tmp_path / "cases.csv", BASE, columns, learn_new=learn_new)

    return read


def get_answers(case):
    return {
        answer.name: answer.value or answer.duration_days or answer.severity or answer.state
        for answer in case.query.findings
    }


def test_columns_are_matched_by_synonym_with_units_and_qualifiers(read):
    (first, second), notes = read(
        "Code;Age;Sex;Date;Myalgia;Fever days;Headache severity;Hb (g/L);Reference",
        "A90;34;F;25/07/2024;Yes;5;Severe;105,5;dengue 70%, malaria 30%",
        "malaria;;;;0;;;N/A;",
    )
    assert get_answers(first) == {
        "muscle_pain": "present",
        "fever": 5,
        "headache": "severe",
        "haemoglobin": 10.55,
    }
    assert (first.query.date, first.query.demographics.sex) == (date(2024, 7, 25), "female")
    assert first.reference == {"dengue": 70, "malaria": 30}
    assert get_answers(second) == {"muscle_pain": "absent"}
    assert not notes


def test_no_unknown_or_leaking_column_is_used_silently(read):
    rows = [
        f"{'dengue' if n % 2 else 'malaria'},{n},{n % 2},{n // 2 % 2},{n % 3 // 2},{n // 4 % 2}"
        for n in range(40)
    ]
    lines = ["code,id,ward,deng_test,odd,cough", *rows]
    assert set(get_answers(read(*lines).cases[0])) == {"cough"}
    cases, notes = read(*lines, learn_new=True)
    assert set(get_answers(cases[0])) == {"cough", "odd"}
    assert [note.split(": ")[1] for note in notes] == ["id.", "ward.", "dengtest.", "odd."]
    assert set(get_answers(read(*lines, used=["ward"], ignored=["co*h"]).cases[0])) == {"ward"}
    with pytest.raises(InvalidInputError, match="no column is named 'wrad'"):
        read(*lines, ignored=["wrad"])


def test_ambiguous_columns_are_excluded_and_reported(read):
    lines = ["code,sex,rash,hb,cough", "A90,1,yes,120,no", "B54,0,,135,yes"]
    cases, notes = read(*lines)
    assert (get_answers(cases[0]), len(notes)) == ({"cough": "absent"}, 3)
    assert get_answers(read(*lines, blank_is_absent=True).cases[1])["rash"] == "absent"


def test_yes_wins_in_a_row_that_contradicts_itself(read):
    (case,), notes = read("code,cough,sputum", "J18,no,yes")
    assert get_answers(case) == {"productive_cough": "present"}
    assert "contradict" in notes[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("A90,maybe,3,2", "line 2: cough: must be yes, no"),
        (",yes,3,2", "line 2: code: is empty"),
        ("A90,yes,300,2", "line 2: age"),
        ("A90,yes,3,long", "line 2: feverdays"),
    ],
)
def test_a_bad_cell_is_named(read, row, message):
    with pytest.raises(InvalidInputError, match=message):
        read("code,cough,age,fever_days", row)


def test_numbers_as_spreadsheets_write_them(read):
    cases, _ = read("code;plt", "A90;1 250", "A90;8.5E+01", "A90;８５")
    assert [get_answers(case)["platelets"] for case in cases] == [1250, 85, 85]
    with pytest.raises(InvalidInputError, match="line 2: plt: beside decimal commas"):
        read("code;temp;plt", "A90;39,2;1.250")


def test_patient_age_and_sex_headers_are_read_as_in_a_case_table(tmp_path):
    (path := tmp_path / "cases.csv").write_text(
        "Pt ID,Age (months),Sex (M/F),cough,code\n1001.0,30,F,yes,J06\n1002,<12,M,no,J06\n"
    )
    cases = read_finding_table(path, read_knowledge_base(), FindingColumns(patient="ptid")).cases
    actual = [(case.patient, *case.query.demographics.model_dump().values()) for case in cases]
    assert actual == [("1001", 2, "female"), ("1002", 0, "male")]
