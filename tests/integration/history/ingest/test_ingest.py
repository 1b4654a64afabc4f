import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import permutations
from zoneinfo import ZoneInfo

import pytest

from aida_core.errors import InvalidInputError, PatientConflictError
from aida_history.database.connections import connect, fetch_scalar
from aida_history.ingest.documents import MAX_LINE_BYTES
from support import Store, build_event_line, write_lines

PATIENT = {"kind": "patient", "patient": "p", "sex": "F", "birth_date": "1980"}


def test_loading_twice_stores_once(store):
    lines = [
        PATIENT,
        build_event_line("note", text="with an id", id="1"),
        build_event_line("note", text="without"),
    ]
    first, second = store.load(*lines), store.load(*lines)
    assert (first.stored, second.stored, second.skipped) == (3, 0, {"already stored": 3})
    assert len(store.read_events()) == 2
    assert (store.find_patient().sex, store.find_patient().birth_date) == ("female", "1980")


def test_the_newest_version_wins_in_any_order(store):
    for patient, order in enumerate(permutations((1, 2, 3))):
        for day in order:
            updated = f"2025-05-0{day}"
            store.load(
                build_event_line(
                    "lab", patient=patient, id="1", code="k", value=day, updated_at=updated
                )
            )
        assert [event.value for event in store.read_events(str(patient))] == [3]


def test_an_edited_line_corrects_and_a_replay_does_not_undo_it(store):
    first, edited = (build_event_line("lab", id="1", code="k", value=value) for value in (1, 2))
    store.load(first), store.load(edited), store.load(first)
    assert [event.value for event in store.read_events()] == [2]


def test_a_retraction_holds_in_any_order(store):
    for patient, step in (("a", 1), ("b", -1)):
        diagnosis = build_event_line("diagnosis", patient=patient, id="1", code="C50")
        store.load(*[diagnosis, diagnosis | {"retracted": True}][::step], diagnosis)
        assert store.read_events(patient) == []


def test_an_id_is_scoped_by_patient_and_kind(store):
    lines = [
        build_event_line(kind, patient=p, id="1", code="x")
        for p in "ab"
        for kind in ("lab", "note")
    ]
    assert store.load(*lines).stored == 4


def test_two_hospitals_patient_123_are_distinct(store):
    for hospital in ("north", "south"):
        store.load(build_event_line("note", patient=123, text=hospital), issuer=hospital)
    assert [event.text for event in store.read_events("123", "north")] == ["north"]
    assert store.find_patient("123") is None


def test_another_person_under_a_stored_identifier_stops_the_load(store):
    store.load(PATIENT)
    with pytest.raises(InvalidInputError, match=r"line 2: .*--issuer"):
        store.load(build_event_line("note", text="his"), PATIENT | {"sex": "male"})
    assert store.read_events() == []


def test_linked_identifiers_share_a_history_until_the_link_is_removed(store):
    linked = PATIENT | {"identifiers": [{"issuer": "lab", "value": "7"}], "updated_at": "2025-01"}
    store.load(
        build_event_line("note", patient="7", issuer="lab", text="x"),
        linked,
        build_event_line("note", text="y"),
    )
    assert len(store.read_events()) == len(store.read_events("7", "lab")) == 2
    store.load(PATIENT | {"updated_at": "2025-02"})
    assert [event.text for event in store.read_events()] == ["y"]


def test_linked_records_that_contradict_are_not_served(store):
    store.load(PATIENT, PATIENT | {"patient": "q", "sex": "m", "identifiers": [{"value": "p"}]})
    with pytest.raises(PatientConflictError, match="two people"):
        store.find_patient()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, (0, None, None)),
        ("<0.01", (0.01, "<", None)),
        ("5,1", (5.1, None, None)),
        ("positive", (None, None, "positive")),
        (None, (None, None, None)),
    ],
)
def test_results_keep_their_meaning(store, value, expected):
    store.load(build_event_line("lab", code="x", value=value))
    [lab] = store.read_events()
    assert (lab.value, lab.comparator, lab.text) == expected


def test_a_time_without_a_zone_is_the_sites(store):
    store.load(
        build_event_line("note", text="x", occurred_at="2025-05-01 10:00"),
        zone=ZoneInfo("Asia/Tokyo"),
    )
    assert store.read_events()[0].occurred_at == datetime(2025, 5, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"occurred_at": "2000-15-31"}, "occurred_at"),
        ({"occurred_at": "03/04/2021"}, "occurred_at"),
        ({"occurred_at": None}, "occurred_at"),
        ({"known_at": "1999"}, "known_at"),
        ({"knwon_at": "2025"}, "knwon_at"),
        ({"kind": "MARKER"}, "kind"),
        ({"patient": "MARKER\x00"}, "patient"),
        ({"value": "1,234"}, "value"),
        ({"value": True}, "value"),
        ({"value": "<1", "comparator": ">"}, "comparator"),
        ({"low": "9", "high": 1}, "low"),
        ({"kind": "diagnosis", "code": "J06.9, I10"}, "code"),
        ({"flag": "MARKER"}, "flag"),
        ({"text": "MARKER" * 20_000}, "text"),
    ],
)
def test_a_bad_line_is_rejected_by_field_and_the_rest_is_stored(store, fields, cause):
    report = store.load(
        build_event_line("lab", code="a") | fields, build_event_line("lab", code="b")
    )
    [rejection] = store.rejections
    assert (report.stored, report.rejected, rejection.line) == (1, 1, 1)
    assert rejection.reason.startswith(cause)
    assert "MARKER" not in rejection.reason


def test_any_script_and_nul_are_stored(store):
    store.load(build_event_line("note", text="咳\x00🤒 \\N\t'); DROP TABLE event; --"))
    assert store.read_events()[0].text == "咳 🤒 \\N\t'); DROP TABLE event; --"


def test_bom_crlf_and_uppercase_suffix_are_accepted(store, tmp_path):
    text = "\ufeff" + json.dumps(build_event_line("Note", text="x")) + "\r\n\r\n"
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(text.encode()))
    assert store.load_paths(tmp_path).stored == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"[" * 100_000, "not one JSON object"),
        ("a.jsonl", b"[1]", "not one JSON object"),
        ("a.jsonl", "{}".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b"x" * (MAX_LINE_BYTES + 1), "longer than 16 MiB"),
        ("a.jsonl.gz", gzip.compress(b"\n" * 99)[:-12], "damaged gzip"),
    ],
    ids=range(5),
)
def test_unreadable_files_are_rejected_with_the_cause(store, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert store.load_paths(tmp_path / name).rejected == 1
    assert cause in store.rejections[0].reason


def test_concurrent_writers_store_each_record_once(database_url, tmp_path):
    lines = [build_event_line("note", patient=n % 7, id=n, text="x") for n in range(3000)]
    paths = [write_lines(tmp_path / f"{step}.jsonl", lines[::step]) for step in (1, -1)]

    def load_file(path):
        with connect(database_url) as connection:
            return Store(connection, tmp_path).load_paths(path).stored

    with ThreadPoolExecutor() as writers:
        assert sum(writers.map(load_file, paths)) == 3000
    with connect(database_url) as connection:
        assert fetch_scalar(connection, "SELECT count(*) FROM event") == 3000


def test_update_times_let_a_typing_error_be_corrected_but_not_a_person_be_swapped(store):
    store.load(PATIENT | {"birth_date": "1950-03-04", "updated_at": "2025-01"})
    store.load(PATIENT | {"birth_date": "1951-03-04", "updated_at": "2025-02"})
    for updated in ("2024", "2026"):
        with pytest.raises(InvalidInputError, match="another hospital"):
            store.load(PATIENT | {"birth_date": "2001-07-04", "updated_at": updated})
    assert store.find_patient().birth_date == "1951-03-04"


def test_twins_on_one_insurance_are_not_served_as_one(store):
    for twin in "pq":
        numbers = [{"issuer": "mrn", "value": twin}, {"issuer": "insurer", "value": "family"}]
        store.load(PATIENT | {"patient": twin, "identifiers": numbers})
    with pytest.raises(PatientConflictError, match="two people"):
        store.find_patient()
