"""Which version of a record is valid, and which times the store derives."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import permutations

import pytest

from aida_core.errors import InvalidInputError
from aida_history.database.connections import connect, fetch_scalar
from aida_history.ingest.loader import LoadItem, LoadOptions, load_items
from aida_history.patients.erasure import erase_patient
from aida_history.patients.merging import merge_patients
from aida_history.patients.pruning import prune_history
from aida_history.records import (
    NO_SUBJECT,
    UNKNOWN_TIME,
    Document,
    Identifier,
    Merge,
    Person,
    Record,
    RecordStatus,
    SequenceRole,
    Version,
    build_merge_record,
)
from aida_preprocess.schema.events import Event, Kind
from support import NOW, build_event_line

PATIENT = Identifier("local", "p")


def get_time_days_ago(day_count):
    return NOW - timedelta(days=day_count)


def build_lab(value, updated_at=None, *, sequence=None, taken_at=None, subject=PATIENT, **fields):
    times = dict.fromkeys(["occurred_at", "known_at"], taken_at or get_time_days_ago(10))
    event = Event(kind=Kind.LAB, value=value, **times)
    return Record(("lab", *subject), subject, Version(sequence, updated_at), [event], **fields)


def load_separately(connection, *records):
    for record in records:
        load_items(
            connection, [LoadItem("", True, Document(1, [("", record)]))], LoadOptions("test")
        )


def read_values(store, as_of=NOW, patient="p"):
    return [event.value for event in store.read_events(patient, as_of=as_of)]


def test_an_as_of_read_returns_the_version_known_then(store):
    lab = build_event_line("lab", id="1", title="Potassium")
    versions = [
        {"value": 6.8, "updated_at": get_time_days_ago(9).isoformat()},
        {"value": 4.1, "updated_at": get_time_days_ago(6).isoformat()},
        {"retracted": True, "updated_at": get_time_days_ago(3).isoformat()},
    ]
    for patient, order in enumerate(permutations(versions)):
        for version in order:
            store.load(lab | version | {"patient": str(patient)})
        actual = [read_values(store, get_time_days_ago(n), str(patient)) for n in (11, 8, 5, 2)]
        assert actual == [[], [6.8], [4.1], []]


@pytest.mark.parametrize(("value", "expected"), [(4.1, [6.8]), (6.8, [])])
def test_an_undated_version_with_a_later_known_time(store, value, expected):
    """A new value follows the old one. The same value corrects a known time that was too early."""
    lab = build_event_line("lab", id="1", title="Potassium", value=6.8)
    store.load(lab, lab | {"value": value, "known_at": get_time_days_ago(5).isoformat()})
    assert (read_values(store, get_time_days_ago(7)), read_values(store)) == (expected, [value])


@pytest.mark.parametrize("is_one_load", [True, False])
@pytest.mark.parametrize(
    ("correction", "expected"),
    [({"value": 4.1}, [4.1]), ({"retracted": True}, []), ({"unit": "mmol/L"}, [6.8])],
)
@pytest.mark.parametrize("days_ago", [2, 30], ids=["live", "backfill"])
def test_an_undated_correction_counts_from_its_receipt_if_the_source_is_live(
    store, days_ago, correction, expected, is_one_load
):
    now = datetime.now(UTC)
    lab = build_event_line("lab", days_ago, now=now, id="1", title="Potassium", value=6.8)
    lab["known_at"] = lab["occurred_at"]
    versions = [lab, lab | correction]
    for lines in [versions] if is_one_load else [[version] for version in versions]:
        store.load(*lines)
    store.load(*reversed(versions))  # A replay changes nothing.
    past, present = (
        [(event.value, event.unit) for event in store.read_events(as_of=now + timedelta(days=n))]
        for n in (-1, 1)
    )
    assert present == [(value, correction.get("unit")) for value in expected]
    assert past == ([(6.8, None)] if days_ago == 2 else present)


@pytest.mark.parametrize(("order", "expected"), [((0, 1, 2), 2), ((1, 0, 2), 2), ((2, 1, 0), 0)])
def test_a_far_future_time_ranks_by_its_arrival(store, order, expected):
    times = [datetime(2400, 1, 1, tzinfo=UTC), get_time_days_ago(9), get_time_days_ago(8)]
    load_separately(store.connection, *(build_lab(index, times[index]) for index in order))
    assert read_values(store) == [expected]


def test_a_correction_in_the_repeated_hour_outranks_a_later_clock_time(store):
    times = [get_time_days_ago(9) + timedelta(minutes=minutes) for minutes in (45, 15)]
    for value, time in enumerate(times):
        load_separately(
            store.connection, build_lab(value, time, updated_until=time + timedelta(hours=1))
        )
    assert read_values(store) == [1]


def test_a_sequence_after_time_only_breaks_ties(store):
    role = {"sequence_role": SequenceRole.AFTER_TIME}
    newer = build_lab(1, get_time_days_ago(5), sequence=2, **role)
    load_separately(
        store.connection, newer, build_lab(2, get_time_days_ago(6), sequence=10, **role)
    )
    assert read_values(store) == [1]


@pytest.mark.parametrize("times", [(None, None), (get_time_days_ago(9), get_time_days_ago(8))])
def test_a_deleted_record_returns_with_a_new_version_and_not_with_a_replay(store, times):
    first, second = build_lab(1, times[0]), build_lab(2, times[1])
    deletion = Record(first.name, NO_SUBJECT, Version(standing=RecordStatus.RETRACTED))
    load_separately(store.connection, first, deletion, first)
    assert read_values(store) == []
    load_separately(store.connection, second, deletion)
    assert read_values(store) == [2]


def test_a_result_with_no_known_time_is_known_after_a_day_or_on_receipt(store):
    load_separately(store.connection, build_lab(1, estimate_known_at=True))
    assert [event.known_at for event in store.read_events()] == [get_time_days_ago(9)]

    before = datetime.now(UTC)
    subject, taken_at = Identifier("local", "q"), before - timedelta(hours=1)
    recent = build_lab(1, taken_at=taken_at, subject=subject, estimate_known_at=True)
    load_separately(store.connection, recent)
    after = datetime.now(UTC)
    load_separately(store.connection, recent)
    [event] = store.read_events("q", as_of=after)
    assert before < event.known_at < after


def test_an_onset_is_known_on_receipt_until_its_visit_is_stored(store):
    onset = Event(
        kind=Kind.DIAGNOSIS, occurred_at=get_time_days_ago(90), known_at=UNKNOWN_TIME, code="I10"
    )
    onset.encounter_id = "v"
    load_separately(store.connection, Record(("condition",), PATIENT, events=[onset]))
    assert store.read_events() == []
    store.load(build_event_line("visit", 5, id="v", encounter_id="v"))
    _, diagnosis = store.read_events()
    assert (diagnosis.occurred_at, diagnosis.known_at) == (
        get_time_days_ago(90),
        get_time_days_ago(5),
    )
    store.load(build_event_line("visit", id="v", retracted=True))
    assert store.read_events() == []


def test_an_unverified_alias_finds_one_patient_and_never_joins_two(store):
    alias = Identifier("insurer", "7")

    def build_patient(value):
        subject, person = Identifier("local", value), Person(aliases=(alias,))
        return Record(("patient", value), subject, person=person, unverified_aliases=(alias,))

    load_separately(store.connection, build_patient("p"), build_lab(1))
    assert len(store.read_events("7", "insurer")) == 1
    load_separately(store.connection, build_patient("q"))
    assert (read_values(store), read_values(store, patient="q")) == ([1], [])
    assert store.find_patient("7", "insurer") is None


def test_erasure_and_pruning_delete_superseded_versions(store):
    def count_rows():
        return [
            fetch_scalar(store.connection, f"SELECT count(*) FROM {t}") for t in ("event", "record")
        ]

    for patient, day_count in (("p", 10), ("q", 400)):
        store.load(
            *(build_event_line("note", day_count, patient, id="1", text=text) for text in "xy")
        )
    assert count_rows() == [4, 4]
    prune_history(store.connection, get_time_days_ago(100))
    assert count_rows() == [2, 2]
    erase_patient(store.connection, PATIENT)
    assert count_rows() == [0, 0]


@pytest.mark.parametrize(
    ("change", "field_name"), [({"sex": "m"}, "sex"), ({"birth_date": "1981"}, "birth date")]
)
def test_a_merge_of_contradicting_demographics_needs_force(store, change, field_name):
    patient = {"kind": "patient", "patient": "p", "sex": "f", "birth_date": "1980-01-02"}
    store.load(patient, patient | change | {"patient": "q"})
    retired = Identifier("local", "q")
    with pytest.raises(InvalidInputError, match=f"differ in {field_name};.*--force"):
        merge_patients(store.connection, retired, PATIENT)
    assert len(store.find_patient().subject_ids) == 1
    merge_patients(store.connection, retired, PATIENT, force=True)
    assert (store.find_patient("q").sex, store.find_patient("q").birth_date) == (
        "female",
        "1980-01-02",
    )


def test_concurrent_writers_of_a_result_its_correction_and_their_merge(store, database_url):
    def write(records):
        with connect(database_url) as connection:
            load_separately(connection, *records)

    def build_triple(index):
        old, new = Identifier("local", f"old{index}"), Identifier("local", f"new{index}")
        shared = {"shared_name": ("1",), "clinical_time": get_time_days_ago(10)}
        return (
            build_lab(1, get_time_days_ago(9), subject=old, **shared),
            build_lab(2, get_time_days_ago(8), subject=new, **shared),
            build_merge_record(Merge(old, new), None),
        )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, zip(*map(build_triple, range(20)), strict=True)))
    assert [read_values(store, patient=f"old{index}") for index in range(20)] == [[2]] * 20
