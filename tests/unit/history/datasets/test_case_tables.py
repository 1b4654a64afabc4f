from datetime import UTC

import pytest

from aida_core.errors import InvalidInputError
from aida_history.datasets.case_tables import Columns, read_case_table, read_cases
from aida_history.formats.tabular.date_columns import read_date_column
from aida_history.formats.tabular.rows import normalize_column_name


def read(tmp_path, text, **columns):
    (path := tmp_path / "cases.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    examples = read_cases(path, Columns(**columns))
    return [
        (
            example.patient,
            example.code.code,
            example.read().complaints,
            example.read().age,
            example.read().sex,
        )
        for example in examples
    ]


@pytest.mark.parametrize(
    "text",
    [
        'patient_id,complaints,code,age,sex\n1,"cough, fever",J06.9,40,female\n',
        "\ufeffPatient ID;Complaints;CODE;Age;Gender\r\n1;cough, fever;j069;40,0;F\r\n;;;;\r\n",
        "Visits, 2024\n\nmrn\tcomplaints\tcode\tage\tsex\t\n\n1\t cough, fever \tJ06,9\t40\tf\t\n",
        'sep=,\npatient, complaints, code, age, sex\n1, "cough, fever", J06.9, 40.5, Female',
        '{"patient": 1, "Complaints": "cough, fever", "code": "J069", "age": 40, "sex": "F"}\n\n',
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    assert read(tmp_path, text) == [("1", "J06.9", "cough, fever", 40, "female")]


def test_icd10_may_be_named_as_its_modification(tmp_path):
    assert read(tmp_path, "complaints,code\ncough,j069", system="ICD-10-CM")[0][1] == "J06.9"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("symptoms,code\ncough,J06\n", "no column is named 'complaints'"),
        ("complaints,code\ncough, fever,J06\n", "line 2: more cells"),
        ('complaints,code\n"cough,J06\nrash,L30\n', "unexpected end"),
        ("complaints,code\ncough,\n", "line 2: code: is empty"),
        ("complaints,code\ncough,a cold\n", "not an ICD-10 code"),
        ("complaints,code,age\ncough,J06,400\n", "line 2: age"),
        ("complaints,code,Code\ncough,J06,J07\n", "two columns named code"),
        ("complaints,code\n", "holds no cases"),
        ("complaints,code\nкашель,J06\n".encode("cp1251"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(tmp_path, text)


def test_any_code_system_can_label(tmp_path):
    assert read(tmp_path, "complaints,code\ncough,10509002\n", system="snomed")[0][1] == "10509002"


@pytest.mark.parametrize(
    "cells",
    [
        ("2021-04-03", "2021-04-25"),
        ("03.04.2021", "25.04.2021"),
        ("4/3/2021 1:05 PM", "4/25/2021"),
        ("3 Apr 2021", "25-Apr-2021"),
    ],
)
def test_one_row_settles_the_order_of_a_date_column(cells):
    spans = read_date_column(dict(zip("ab", cells, strict=True)), UTC)
    assert [str(span.first.date()) for span in spans] == ["2021-04-03", "2021-04-25"]


def test_an_ambiguous_date_column_is_never_guessed():
    with pytest.raises(InvalidInputError, match="b: could be day first"):
        read_date_column({"a": "01/01/2021", "b": "03/04/2021"}, UTC)


def test_without_patients_a_repeated_row_is_one_patient_wherever_it_stands(tmp_path):
    first = read(tmp_path, "complaints,code\nrash,L30\ncough,J06\ncough,J20\n")
    [again] = read(tmp_path, "complaints,code\ncough,j06\n")
    assert [row[0] == again[0] for row in first] == [False, True, False]


@pytest.mark.parametrize(
    "header",
    [
        *(
            "Patient No",
            "Patient No.",
            "Patient #",
            "Patient №",
            "Pt ID",
            "Pt. No",
            "PAT_ID",
            "MRN#",
        ),
        *("M.R.N.", "Medical Record Number", "NHS Number", "person_id", "new_patient_id", "UHID"),
        *("Patient ID (MRN)", "Subject", "ID пациента"),
    ],
)
def test_patient_headers_are_recognized(tmp_path, header):
    assert read(tmp_path, f"{header},complaints,code\nA7,cough,J06\n")[0][0] == "A7"


@pytest.mark.parametrize(
    "header", ["Patient Name", "Patient (name)", "PT", "ID", "Hospital ID", "Age group", "Sexual"]
)
def test_other_headers_are_listed_as_unread(tmp_path, header):
    (path := tmp_path / "cases.csv").write_text(f"{header},complaints,code\n7,cough,J06\n")
    table = read_case_table(path, Columns())
    assert (table.role_columns, table.unread_columns) == ({}, [normalize_column_name(header)])


@pytest.mark.parametrize(
    ("headers", "cells", "expected"),
    [
        ("Age (years),Sex (M/F)", "40,F", (40, "female")),
        ("Patient Age,Gender [m/f]", "40,m", (40, "male")),
        ("AGE_YRS,Sex at birth", "40,m", (40, "male")),
        ("Age (months),Sex M/F", "30,m", (2, "male")),
        ("age_in_days,sex", "200,m", (0, "male")),
        ("Age (decades),sex,gender", "4,f,f", (None, "female")),
        ("age,sex", r"\N,\N", (None, None)),
    ],
)
def test_age_and_sex_headers_are_read_with_their_units(tmp_path, headers, cells, expected):
    assert read(tmp_path, f"complaints,code,{headers}\ncough,J06,{cells}\n")[0][3:] == expected


def test_two_candidate_columns_are_ambiguous_until_one_is_named(tmp_path):
    text = "MRN,Patient No,complaints,code\n7,1,cough,J06\n"
    with pytest.raises(InvalidInputError, match=r"between 'mrn' and 'patientno'.*--patient-column"):
        read(tmp_path, text)
    assert read(tmp_path, text, patient="MRN")[0][0] == "7"
    with pytest.raises(InvalidInputError, match="--age-column"):
        read(tmp_path, "Age (years),Age (months),complaints,code\n2,2,cough,J06\n")


def test_identifiers_are_parsed_as_ingest_parses_them(tmp_path):
    rows = read(tmp_path, "mrn,complaints,code\n1001,cough,J06\n1001.0,rash,L30\n")
    assert [row[0] for row in rows] == ["1001", "1001"]
    with pytest.raises(InvalidInputError, match="line 2: mrn: is empty"):
        read(tmp_path, "mrn,complaints,code\n\\N,cough,J06\n")


def test_rows_of_one_visit_share_their_reference_codes(tmp_path):
    rows = ["1,a,,J06", "1,a,,I10", "2,a,2,J06", "2,a,1,I10", "3,,,J06", "3,,,I10"]
    lines = ["mrn,Visit ID,seq_num,code,complaints", *(f"{row},cough" for row in rows)]
    (path := tmp_path / "cases.csv").write_text("\n".join(lines))
    actual = [
        [code.code for code in example.correct_codes] for example in read_cases(path, Columns())
    ]
    assert actual == [["I10", "J06"], ["I10", "J06"], ["I10"], ["J06"], ["I10"]]
