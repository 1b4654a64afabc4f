import csv
import gzip
import json
import pickle
import tracemalloc
from collections import Counter
from datetime import UTC, date, datetime
from itertools import islice
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aida_core.errors import InvalidInputError, NotFoundError
from aida_history.formats import native
from aida_history.formats.tabular import mapped_joins
from aida_history.formats.tabular.mapped_tables import convert_message, load_mapping, read_tables
from aida_history.records import Identifier, Person, Record, Rejected, Site, Skipped
from aida_preprocess.schema.codes import ICD9, ICD10
from support import require_public_data
from workbook_files import write_workbook

SITE = Site("local", UTC)
LABS = """
[dictionaries.tests]
key = ["test"]

[tables.labs]
join = { tests = ["test"] }

[tables.labs.fields]
kind = "lab"
patient = "{mrn}"
occurred_at = "{taken}"
code = "{test}"
title = "{tests.name}"
value = "{result}"
"""
HEADER = "mrn;taken;test;result\n"


def list_outcomes(documents):
    return [outcome for document in documents for _, outcome in document.parts]


def read_outcomes(paths, mapping=None, site=SITE):
    chunks, unread = read_tables(paths, mapping, site)
    assert not unread
    return list_outcomes(
        document for chunk in chunks for document in pickle.loads(pickle.dumps(chunk)).convert()
    )


def get_field_or_reason(outcome, field):
    return getattr(outcome.events[0], field) if isinstance(outcome, Record) else outcome.reason


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def mapping(write):
    write("tests.csv", "test,name\nglu,Glucose\n")
    return lambda text=LABS: load_mapping(str(write("mapping.toml", text)))


@pytest.fixture
def read_labs(write, mapping):
    def read_labs(*rows, settings="", site=SITE):
        return read_outcomes(
            [write("labs.csv", HEADER + "\n".join(rows))], mapping(settings + LABS), site
        )

    return read_labs


def test_a_table_of_native_fields_gives_what_its_lines_would(write):
    lab = {"kind": "lab", "patient": "1", "id": "a", "occurred_at": "2021-03", "code": "x"}
    person = {"kind": "patient", "patient": "1", "sex": "F", "birth_date": "1980"}
    paths = [
        write("a.CSV", "Kind,Patient,ID,Occurred At,code\nlab,1,a,2021-03,x"),
        write("b.tsv.GZ", gzip.compress(b"kind\tpatient\tsex\tbirth_date\npatient\t1\tF\t1980")),
    ]
    assert read_outcomes(paths) == [native.convert(person, SITE), native.convert(lab, SITE)]


def test_a_misspelt_field_refuses_the_file(write):
    [rejection] = read_outcomes(
        [write("a.csv", "kind,patient,occurred_at,knwon_at,code\nlab,1,2021,2022,x")]
    )
    assert "knwonat" in rejection.reason


def test_what_nothing_maps_is_unread_and_dictionaries_are_not(write, mapping, tmp_path):
    other = write("staff.csv", "a,b\n1,2")
    paths = [other, write("labs.csv", HEADER), tmp_path / "tests.csv"]
    assert read_tables(paths, mapping(), SITE)[1] == [other]
    assert read_tables([write("patients.csv", "a,b\n1,2")], None, SITE)[1]


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["03/04/2021", "13/04/2021"], "", ["2021-04-03", "2021-04-13"]),
        (["3/4/2021 1:05 PM", "4/13/2021"], "", ["2021-03-04 13:05", "2021-04-13"]),
        (["03.04.2021"], 'date_order = "day-first"', ["2021-04-03"]),
        (["04/13/2021"], 'date_order = "day-first"', [None]),
        (["03/04/2021", "2021-04-13", "03/03/2021"], "", [None, "2021-04-13", "2021-03-03"]),
        (["03/04/2021", "13/04/2021", "04/13/2021"], "", [None, "2021-04-13", "2021-04-13"]),
        (["2000-15-31", "3 Apr 2021", "20210403"], "", [None, "2021-04-03", "2021-04-03"]),
        (["NULL", "", "0", "44289", "13/04/21", "202112"], "", [None] * 6),
    ],
)
def test_dates_are_read_or_rejected_and_never_guessed(read_labs, cells, settings, expected):
    results = read_labs(*(f"1;{cell};glu;5" for cell in cells), settings=settings)
    for outcome, time in zip(results, expected, strict=True):
        if time:
            assert get_field_or_reason(outcome, "occurred_at") == datetime.fromisoformat(
                time
            ).replace(tzinfo=UTC)
        else:
            assert outcome.reason.startswith("taken: ")
            assert outcome.subject == Identifier("local", "1")


def test_the_last_row_settles_the_first_chunks_dates(read_labs):
    results = read_labs(*["1;03/04/2021;glu;5"] * 2001, "1;04/13/2021;glu;5")
    assert get_field_or_reason(results[0], "occurred_at").month == 3
    assert len({record.key for record in results}) == 2  # Identical rows are one event.


def test_birth_dates_are_settled_by_their_own_column(write):
    rows = "kind,patient,birth_date,updated_at\npatient,1,03/04/1980,13/04/2021\n"
    assert read_outcomes([write("a.csv", rows)])[0].reason.startswith("birth_date: could be")
    resolved = read_outcomes([write("a.csv", rows + "patient,2,12/25/1980 00:00,\n")])
    assert [result.person.birth_date for result in resolved] == ["1980-03-04", "1980-12-25"]


def test_a_time_without_a_zone_is_the_sites(read_labs):
    site = Site("local", ZoneInfo("Asia/Tokyo"))
    results = read_labs("1;2021-04-03 09:00;glu;5", "1;2021-04-03T09:00Z;glu;5", site=site)
    assert [get_field_or_reason(result, "occurred_at").hour for result in results] == [0, 9]


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["1,234", "5,1", "1.234,5"], "", 1.234),
        (["1,234", "5.1"], "", 1234),
        (["1,234"], 'decimal = ","', 1.234),
        (["1,234"], 'decimal = "."', 1234),
        (["1.020", "7"], "", 1.02),
        (["1 234,5"], "", 1234.5),
        (["1e-3"], "", 0.001),
        (["−５．４"], "", -5.4),
        (["1,234", "7"], "", None),
        (["1,234", "5,1", "5.1"], "", None),
        (["1.020", "5,1"], "", None),
    ],
)
def test_a_decimal_mark_is_determined_by_the_column_or_the_mapping(
    read_labs, cells, settings, expected
):
    value = get_field_or_reason(
        read_labs(*(f"1;2021;glu;{cell}" for cell in cells), settings=settings)[0], "value"
    )
    assert value == expected if expected else value.startswith("result: a comma or point")


def test_results_in_words_and_empty_ones_are_not_numbers(read_labs):
    results = read_labs(
        *(f"1;2021;glu;{cell}" for cell in ["<0,01", "positive", "-", "NA", "NULL", ""])
    )
    assert [
        (event.value, event.comparator, event.text) for result in results for event in result.events
    ] == [
        (0.01, "<", None),
        (None, None, "positive"),
        (None, None, "-"),
        *[(None, None, None)] * 3,
    ]
    assert get_field_or_reason(read_labs("1;2021;NA;140")[0], "code") == "NA"


def test_ranges(write):
    rows = ["3,5 - 5,1;;", "<5;;", "-2-2;;", ";3,5;5,1", "negative;;", ";<5;"]
    text = "kind;patient;occurred_at;code;range;low;high\n"
    *results, bad = read_outcomes(
        [write("a.csv", text + "".join(f"lab;1;2021;k;{r}\n" for r in rows))]
    )
    ranges = [
        (get_field_or_reason(result, "low"), get_field_or_reason(result, "high"))
        for result in results
    ]
    assert ranges == [(3.5, 5.1), (None, 5), (-2, 2), (3.5, 5.1), (None, None)]
    assert bad.reason.startswith("low: ")


def test_a_placeholder_is_never_a_patient(read_labs):
    *bad, good = read_labs(
        *(f"{value};2021;glu;5" for value in ["NULL", "None", "#REF!", "1,2E+11", "12.0"])
    )
    assert [result.reason[:5] for result in bad] == ["mrn: "] * 4
    assert good.subject.value == "12"


def test_a_bad_row_is_rejected_alone(read_labs):
    results = read_labs("1;2021;glu;5;6", "1;2021;5", '1;2021;"glu"x;5', "1;2021;glu;5")
    assert list(map(type, results)) == [Rejected, Rejected, Rejected, Record]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labs.csv", "mrn;taken;test\n1;2021;glu", "no column is named 'result'"),
        ("labs.csv", HEADER.encode("utf-16"), "not UTF-8"),
        ("labs.csv.gz", gzip.compress(HEADER.encode())[:-9], "damaged gzip"),
        ("labs.parquet", b"PAR1 cut short", "damaged Parquet"),
    ],
)
def test_a_file_error_is_a_rejection(write, mapping, name, content, cause):
    [rejection] = read_outcomes([write(name, content)], mapping())
    assert cause in rejection.reason


def test_an_unreadable_file_names_its_error_without_a_mapping(write):
    assert "not UTF-8" in read_outcomes([write("a.csv", "kind,patient".encode("utf-16"))])[0].reason


def test_joins(write, mapping, tmp_path):
    path, loaded_mapping = write("labs.csv", HEADER + "1;2021;glu;5\n1;2021;k;4"), mapping()
    assert [
        get_field_or_reason(result, "title") for result in read_outcomes([path], loaded_mapping)
    ] == ["Glucose", None]
    write("tests.csv", "test,name\nglu,Glucose\nglu,Urea\nk,K\nk,K")
    conflicting, consistent = read_outcomes([path], loaded_mapping)
    assert conflicting.reason.startswith("test: ")
    assert get_field_or_reason(consistent, "title") == "K"
    (tmp_path / "tests.csv").unlink()
    assert "dictionary tests" in read_outcomes([path], loaded_mapping)[0].reason


def test_each_table_takes_its_nearest_dictionary(write, mapping):
    paths = [write(f"{site}/labs.csv", HEADER + "1;2021;glu;5") for site in ("a", "ab")]
    paths += [write(f"{site}/d/tests.csv", f"test,name\nglu,{site}") for site in ("a", "ab")]
    assert [get_field_or_reason(result, "title") for result in read_outcomes(paths, mapping())] == [
        "a",
        "ab",
    ]


def test_rules_skip_and_make_several_events(write, mapping):
    text = """
        [tables.bp]
        fields = { kind = "vital", patient = "{mrn}", occurred_at = "{day} {hour}" }
        rules = [
            { when = { status = "draft" }, skip = "not signed" },
            { id = "{n}/s", title = "Systolic", value = "{sys}" },
            { when = { dia = ".+" }, id = "{n}/d", title = "Diastolic", value = "{dia}" },
        ]
    """
    rows = "n,mrn,day,hour,status,sys,dia\n1,1,2021-04-13,9:00,,120,80\n2,1,,,Draft,1,1"
    path = write("bp.csv", rows)
    assert [
        get_field_or_reason(result, "value") for result in read_outcomes([path], mapping(text))
    ] == [120, 80, "not signed"]
    assert read_outcomes([path], mapping(text.replace("/d", "/s")))[1].reason.startswith("id: ")


def test_other_identifiers_are_never_placeholders(write, mapping):
    text = '[tables.a.fields]\nkind = "patient"\npatient = "{mrn}"\nidentifiers.lab = "{no}"'
    results = read_outcomes([write("a.csv", "mrn,no\n1,77\n2,None\n3,NULL")], mapping(text))
    assert [result.person.aliases for result in results] == [(Identifier("lab", "77"),), (), ()]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"{mrn}"', '"mrn"', "patient must read a column"),
        ('"{mrn}"', '"{mrn"', "brace"),
        ('"{mrn}"', '{ from = "{mrn}" }', "tables.labs.fields.patient: must be"),
        ("title =", "knwon_at =", "knwon_at is not a field"),
        ("occurred_at", "known_at", "occurred_at is not mapped"),
        ('"lab"', '"test"', "kind must be"),
        ("{ tests =", "{ names =", r"no \[dictionaries.names\]"),
        ("join =", "joins =", "tables.labs.joins"),
        ("join =", "join", "line 6"),
    ],
)
def test_an_invalid_mapping_error_names_the_field(mapping, old, new, cause):
    with pytest.raises(InvalidInputError, match=cause):
        mapping(LABS.replace(old, new))


def test_an_unknown_mapping_lists_the_builtin_ones():
    with pytest.raises(NotFoundError, match="mimic-iv, meds"):
        load_mapping("mimic")


def test_a_message_in_any_form_gives_the_same_record(write, mapping, tmp_path):
    row = {"mrn": 1, "taken": "2021-04-03", "test": "glu", "result": 1.234}
    columns = {key: [value] for key, value in row.items()} | {"taken": [date(2021, 4, 3)]}
    payloads = [
        (HEADER + "1;2021-04-03;glu;1,234").encode(),
        json.dumps(row).encode(),
        json.dumps([row], indent=1).encode(),
        write("x.parquet", columns).read_bytes(),
    ]
    loaded_mapping, misses = (
        mapping('decimal = ","' + LABS),
        mapped_joins._load_dictionary.cache_info().misses,
    )
    results = [
        list_outcomes(convert_message("ehr.labs", value, loaded_mapping, tmp_path, SITE))
        for value in payloads
    ]
    assert results == [results[0]] * 4
    assert (
        get_field_or_reason(results[0][0], "value"),
        get_field_or_reason(results[0][0], "title"),
    ) == (1.234, "Glucose")
    assert mapped_joins._load_dictionary.cache_info().misses == misses + 1
    [rejection] = list_outcomes(
        convert_message("other", payloads[0], loaded_mapping, tmp_path, SITE)
    )
    assert rejection.reason.startswith("table: ")


def test_json_may_not_leave_out_the_known_time(mapping, tmp_path):
    loaded_mapping, row = (
        mapping(LABS + 'known_at = "{done}"'),
        b'{"mrn": 1, "taken": "2021", "test": "k"}',
    )
    [rejection] = list_outcomes(convert_message("labs", row, loaded_mapping, tmp_path, SITE))
    assert rejection.reason.startswith("done: ")


def test_memory_does_not_grow_with_the_table(write, mapping):
    def measure_peak_bytes(rows):
        path = write("labs.csv", HEADER + "".join(f"{n};2021;glu;{n}\n" for n in range(rows)))
        loaded_mapping = mapping('decimal = "."\ndate_order = "year-first"' + LABS)
        tracemalloc.start()
        for _ in read_tables([path], loaded_mapping, SITE)[0]:
            pass
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(16_000) < 1.5 * measure_peak_bytes(4000)


def test_meds(write):
    time = datetime.fromisoformat("2021-04-03 09:00")
    rows = [
        (None, "GENDER//F", None),
        (None, "EYE_COLOR//BLUE", None),
        (datetime.fromisoformat("1980-02-01"), "MEDS_BIRTH", None),
        (time, "HOSPITAL_ADMISSION//URGENT//HOME", None),
        (time, "LAB//50912//mg/dL", 1.1),
        (time, "DIAGNOSIS//ICD//9//V707", None),
        (time, "ICD10CM/I50.9", None),
        (time, "PROCEDURE//ICD//9//3961", None),
        (time, "MEDICATION//Aspirin//Administered", None),
        (time, "DRG//HEART FAILURE", 3.0),
        (time, "LOINC/29308-4", None),
        (None, "LAB//50912//mg/dL", 1.1),
    ]
    times, codes, numbers = zip(*rows, strict=True)
    data = {"subject_id": [7] * len(rows), "time": times, "code": codes}
    data |= {"numeric_value": pa.array(numbers, pa.float32()), "hadm_id": [5.0] * len(rows)}
    shard = write("data/train/0.parquet", data)
    assert "metadata/codes" in read_outcomes([shard])[0].reason
    names = write("metadata/codes.parquet", {"code": [codes[4]], "description": ["Creatinine"]})
    sex, eyes, birth, *records, timeless = read_outcomes([shard, names])
    assert read_outcomes([shard])[0] == sex
    assert (sex.person, birth.person) == (Person("female"), Person(None, "1980-02-01"))
    assert sex.subject == birth.subject
    assert sex.key != birth.key
    assert isinstance(eyes, Skipped)
    assert timeless.reason == "time: is empty"
    visit, lab, old, new, procedure, *_ = events = [result.events[0] for result in records]
    kinds = "visit lab diagnosis diagnosis procedure medication note note"
    assert " ".join(result.kind for result in events) == kinds
    assert (visit.title, visit.encounter_id) == ("URGENT", "5")
    assert (lab.title, lab.value, lab.unit) == ("Creatinine", 1.1, "mg/dL")
    assert [(old.system, old.code), (new.system, new.code)] == [(ICD9, "V707"), (ICD10, "I50.9")]
    assert procedure.system is None


def test_mimics_other_tables_and_early_results(write):
    micro = (
        "microevent_id,subject_id,hadm_id,chartdate,charttime,storedate,storetime,spec_type_desc,"
        "test_name,org_name,ab_name,interpretation,comments\n"
        "1,7,,2150-01-01 00:00:00,,2150-01-03 00:00:00,,URINE,CULTURE,E. COLI,AMPICILLIN,R,___\n"
        "2,7,,,2150-01-01 10:00:00,,2150-01-01 09:58:00,URINE,CULTURE,,,,No growth\n"
    )
    omr = "subject_id,chartdate,seq_num,result_name,result_value\n7,2150-01-01,1,Weight (Lbs),150"
    results = read_outcomes([write("microbiologyevents.csv", micro), write("omr.csv", omr)])
    culture, early, weight = (result.events[0] for result in results)
    assert culture.text == "E. COLI. AMPICILLIN: R"
    assert (culture.known_at.day, culture.known_at.hour) == (3, 23)
    assert early.known_at == early.occurred_at
    assert (weight.kind, weight.value, weight.unit) == ("vital", 150, "Lbs")


def test_the_mimic_demo_agrees_with_its_source():
    directory = require_public_data("mimic-iv-demo") / "hosp"

    def read_source_rows(name):
        with gzip.open(directory / f"{name}.csv.gz", "rt", newline="") as file:
            yield from csv.DictReader(file)

    def parse_time(text):
        return datetime.fromisoformat(text).replace(tzinfo=UTC)

    chunks, unread = read_tables(sorted(directory.iterdir()), None, SITE)
    assert not unread
    counts, results = Counter(), {}
    for chunk in chunks:
        name = chunk.file.rpartition("/")[2].partition(".")[0]
        counts[name] += len(chunk.convert.args[-1])
        if len(results.setdefault(name, [])) < 6000:  # Converting every lab takes too long here.
            results[name] += list_outcomes(chunk.convert())
    assert next(iter(results)) == "patients"
    assert counts == {name: sum(1 for _ in read_source_rows(name)) for name in results}
    assert len(counts) == 6
    for records in results.values():
        assert len({record.key for record in records}) == len(records)

    def iter_pairs(name):
        for record, row in zip(
            results[name], islice(read_source_rows(name), len(results[name])), strict=True
        ):
            assert record.subject.value == row["subject_id"]
            yield record.person or record.events[0], row

    for person, row in iter_pairs("patients"):
        assert int(person.birth_date) + int(row["anchor_age"]) == int(row["anchor_year"])
    discharged = {
        row["hadm_id"]: parse_time(row["dischtime"]) for row in read_source_rows("admissions")
    }
    for event, row in [*iter_pairs("diagnoses_icd"), *iter_pairs("procedures_icd")]:
        assert event.known_at >= discharged[row["hadm_id"]]
        assert event.code.replace(".", "") == row["icd_code"]
        assert event.title
        assert event.rank == (int(row["seq_num"]) if event.kind == "diagnosis" else None)
        assert (event.system == ICD9) == (event.kind == "diagnosis" and row["icd_version"] == "9")
    for event, row in iter_pairs("labevents"):
        assert event.known_at == parse_time(max(row["storetime"], row["charttime"]))
        assert event.text != "___"
        assert event.flag == (row["flag"] or None)
        if row["valuenum"]:
            assert event.value == float(row["valuenum"])
        elif event.value is not None:
            assert event.comparator


def test_decimal_comma_of_another_test_settles_no_number(read_labs):
    platelets, potassium = read_labs("1;2021;plt;250,000", "1;2021;k;4,2")
    assert platelets.reason.startswith("result: a comma or point may mark")
    assert get_field_or_reason(potassium, "value") == 4.2


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,001", "1001", "1.001E+3", "1,000"], ["1001", "1001", "1001", "1000"]),
        (["1.001", "1 001", "1001"], [None, None, "1001"]),
        (["12.000", "\\N"], [None, None]),
        (["123.456.789"], ["123.456.789"]),
    ],
)
def test_thousands_separator_never_splits_or_mixes_patients(read_labs, cells, expected):
    results = read_labs(*(f"{cell};2021;glu;5" for cell in cells))
    assert [r.subject.value if isinstance(r, Record) else None for r in results] == expected


@pytest.mark.parametrize(
    ("first", "second", "is_rejected"),
    [
        ("lab,1,5,2021-04-01,K,4,,", "lab,1,5,2021-04-01,Na,140,,", True),
        ("lab,1,5,2021-04-01,K,4,,", "lab,1,5.0,2021-04-02,K,5,,", True),
        ("lab,1,5,2021-04-01,K,4,2021-04-01,", "lab,1,5,2021-04-01,Na,140,2021-04-02,", True),
        ("diagnosis,1,5,2021,Flu,,,", "diagnosis,1,5,2021,Gout,,,", True),
        ("diagnosis,1,5,2021,Flu,,2021,", "diagnosis,1,5,2021,Gout,,2022,", False),
        ("lab,1,5,2021-04-01,K,4,,", "lab,1,5,2021-04-01,K,5,,", False),
        ("lab,1,5,2021-04-01,K,4,,", "lab,2,5,2021-04-01,Na,140,,", False),
        ("lab,1,5,2021-04-01,K,4,,", "lab,1,5,,,,,true", False),
    ],
)
def test_one_id_on_different_events_rejects_both(write, first, second, is_rejected):
    header = "kind,patient,id,occurred_at,title,value,updated_at,retracted"
    path = write("a.csv", "\n".join([header, first, "lab,1,6,2021,K,4,,", second]))
    assert [isinstance(r, Rejected) for r in read_outcomes([path])] == [
        is_rejected,
        False,
        is_rejected,
    ]


@pytest.mark.parametrize("settings", ["", 'decimal = "."\ndate_order = "year-first"'])
def test_column_of_midnights_is_a_column_of_dates(read_labs, settings):
    midnight = "1;2021-04-03 00:00:00;glu;5"
    record, _ = read_labs(midnight, "1;2021-04-04T00:00;glu;5", settings=settings)
    assert get_field_or_reason(record, "known_at").hour == 23
    timed, _ = read_labs(midnight, "1;2021-04-04 09:00:00;glu;5", settings=settings)
    assert get_field_or_reason(timed, "known_at").hour == 0
    assert record.former.key == timed.key


def test_onset_column_gives_no_known_time(write, mapping):
    text = '[tables.a.fields]\nkind = "diagnosis"\npatient = "{mrn}"\ncode = "{code}"\n'
    path = write("a.csv", "mrn,code,Onset Date,made\n1,C34.9,2020,2021")
    for field, column, expected in [
        ("occurred_at", "Onset Date", True),
        ("onset_at", "made", True),
        ("occurred_at", "made", False),
    ]:
        [record] = read_outcomes([path], mapping(f'{text}{field} = "{{{column}}}"'))
        assert record.estimate_known_at == expected


def test_workbook_gives_the_same_records_as_csv(write, mapping, tmp_path):
    expected = read_outcomes([write("labs.csv", HEADER + "1001;2021-04-03;glu;1.25")], mapping())
    rows = [
        ["Laboratory export"],
        [],
        HEADER.strip().split(";"),
        [1001, date(2021, 4, 3), "glu", 1.25],
    ]
    named_by_file = write_workbook(tmp_path / "labs.xlsx", {"Sheet1": rows})
    assert read_outcomes([named_by_file], mapping()) == expected

    (tmp_path / "tests.csv").unlink()
    loaded_mapping = load_mapping(str(tmp_path / "mapping.toml"))
    sheets = {"About": [["x"]], "Labs": rows, "Tests": [["test", "name"], ["glu", "Glucose"]]}
    chunks, unread = read_tables(
        [write_workbook(tmp_path / "labs.xlsx", sheets)], loaded_mapping, SITE
    )
    assert list_outcomes(document for chunk in chunks for document in chunk.convert()) == expected
    assert [sheet.name for sheet in unread] == ["About"]


def test_encoding_applies_to_tables_and_dictionaries(write, mapping):
    path, loaded_mapping = write("labs.csv", (HEADER + "1;2021;глю;5").encode("cp1251")), mapping()
    write("tests.csv", "test,name\nглю,Глюкоза".encode("cp1251"))
    assert (
        get_field_or_reason(
            read_outcomes([path], loaded_mapping, Site("local", UTC, encoding="cp1251"))[0], "title"
        )
        == "Глюкоза"
    )
    assert "--encoding" in read_outcomes([path], loaded_mapping)[0].reason


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_encoding_applies_to_a_mapping_file(write, mapping, encoding):
    text = LABS.replace("{mrn}", "{карта}")
    path = str(write("encoded.toml", text.encode(encoding)))
    assert load_mapping(path, encoding) == mapping(text) != mapping()
    assert load_mapping("meds", encoding) == load_mapping("meds")
    with pytest.raises(InvalidInputError, match="--encoding"):
        load_mapping(path)


def test_meds_codes_of_the_current_mimic_etl(write):
    codes = [
        "LAB//RESULT//50912//mg/dL",
        "LAB//RESULT//51237//UNK",
        "MEDICATION//START//Heparin//63323026201",
        "MEDICATION//Heparin//Administered//UNK",
        "Blood Pressure Sitting//SYSTOLIC",
        "LAB//SPECIMEN_COLLECTED//50912//STAT",
        "MEDICATION//Heparin//Not Given",
        "MEDICATION//Insulin//Not Given per Sliding Scale//00002751001",
        "MEDICATION//Heparin//Hold Dose//UNK",
        "MEDICATION//STOP//Heparin//UNK",
    ]
    write("metadata/codes.csv", "code,description\n")
    rows = "".join(f"7,2150-01-01 09:00:00,{code},1.1\n" for code in codes)
    results = read_outcomes([write("data/0.csv", "subject_id,time,code,numeric_value\n" + rows)])
    creatinine, inr, order, dose, pressure, *skipped = results
    assert [get_field_or_reason(lab, "unit") for lab in (creatinine, inr)] == ["mg/dL", None]
    assert not creatinine.estimate_known_at
    assert get_field_or_reason(creatinine.former, "unit") == "50912//mg/dL"
    assert get_field_or_reason(order, "title") == get_field_or_reason(dose, "title") == "Heparin"
    assert (get_field_or_reason(pressure, "kind"), get_field_or_reason(pressure, "value")) == (
        "vital",
        1.1,
    )
    assert list(map(type, skipped)) == [Skipped] * 5
