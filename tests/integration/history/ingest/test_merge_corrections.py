"""Corrections across a merge."""

from functools import partial
from itertools import permutations

import pytest

from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_history.patients.merging import merge_patients as merge_manually
from aida_history.patients.merging import unmerge_patient
from aida_history.records import Identifier
from messages import (
    build_cda_document,
    build_merge_message,
    build_result_message,
    build_visit_message,
)


def list_codes_or_texts(events):
    return sorted(event.code or event.text for event in events)


def iter_merged_histories(store, before, after, issuer="H"):
    """Yield the merged history for each arrival order, with the first message replayed last."""
    for order_index, order in enumerate(permutations(range(3))):
        a, b = f"a{order_index}", f"b{order_index}"
        merge_message = build_merge_message(a, b, day=2).replace(
            "^^^H^", "^^^&1.2&ISO^" if issuer != "H" else "^^^H^"
        )
        messages = [before(a), merge_message, after(b)]
        for index in (*order, 0):
            store.feed(messages[index])
        assert store.read_events(a, issuer) == store.read_events(b, issuer)
        yield store.read_events(a, issuer)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"status": "C"}, [2]),
        ({"status": "W"}, []),
        ({"value": 1}, [1]),
        ({}, [2]),
        ({"at": "202505020800"}, [1, 2]),  # Another specimen under the same order number.
        ({"at": "202505020800", "status": "W"}, [1]),
    ],
)
def test_a_result_is_corrected_under_the_identifier_that_survives_a_merge(store, change, expected):
    messages = (
        partial(build_result_message, value=1),
        partial(build_result_message, **{"value": 2, "day": 3} | change),
    )
    for events in iter_merged_histories(store, *messages):
        assert sorted(event.value for event in events) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"trigger": "A11"}, []),
        ({"complaints": "wheeze"}, ["J18.9", "wheeze"]),
        ({"action": "D"}, ["cough"]),
        ({"trigger": "A11", "number": "v2"}, ["J18.9", "cough"]),
        ({"trigger": "A11", "began": ""}, []),
        ({"trigger": "A03", "complaints": ""}, ["J18.9", "cough"]),
        # The number alone is no evidence that two visits are one.
        ({"began": "", "complaints": "fall", "code": "S52"}, ["J18.9", "S52", "cough", "fall"]),
        ({"began": "202504290800"}, ["J18.9", "J18.9", "cough", "cough"]),
    ],
)
def test_a_visit_is_corrected_under_the_identifier_that_survives_a_merge(store, change, expected):
    for events in iter_merged_histories(
        store, build_visit_message, partial(build_visit_message, day=3, **change)
    ):
        assert list_codes_or_texts(events) == expected


def test_a_diagnosis_and_a_reason_are_changed_under_the_other_identifier(store):
    before = partial(build_visit_message, entry="1", complaints="R05^Cough^I10")
    after = partial(before, day=3, code="J20.9", action="U", complaints="R06.2^Wheeze^I10")
    for events in iter_merged_histories(store, before, after):
        assert sorted(event.code for event in events if event.code) == ["J20.9", "R06.2"]


def test_a_bare_discharge_under_the_other_identifier_labels_the_admissions_complaints(store):
    discharge = build_visit_message("b", "A03", complaints="", day=3)
    store.feed(
        build_visit_message("a", "A01", stage="W"), build_merge_message("a", "b", day=2), discharge
    )
    [example] = read_stored_examples(store.connection, 730, demo=False)
    assert (example.code.code, example.read().complaints) == ("J18.9", "cough")


@pytest.mark.parametrize("withdrawal", [{"trigger": "A11"}, {"action": "D"}])
def test_what_was_withdrawn_across_a_merge_can_be_entered_again(store, withdrawal):
    readmission = build_visit_message("b", "A01", stage="W", complaints="wheeze", day=4)
    for message in (
        build_visit_message("a"),
        build_merge_message("a", "b", day=2),
        build_visit_message("b", day=3, **withdrawal),
        readmission,
    ):
        store.feed(message)
    assert list_codes_or_texts(store.read_events("b", "H")) == ["J18.9", "wheeze"]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({"trigger": "A11"}, []),
        ({"trigger": "A11", "began": ""}, []),
        ({"trigger": "A03", "began": "", "code": "J20.9"}, ["J20.9", "wheeze"]),
        ({"action": "D"}, ["wheeze"]),
    ],
)
def test_a_visit_number_that_each_identifier_has_is_two_visits(store, later, expected):
    for order_index, order in enumerate(permutations(range(3))):
        a, b = f"a{order_index}", f"b{order_index}"
        build_survivor_stay = partial(build_visit_message, b, entry="1", complaints="wheeze")
        first = build_visit_message(a, entry="1", stage="W", began="202503010800")
        messages = [
            [first],
            [build_merge_message(a, b, day=2)],
            [build_survivor_stay(day=2), build_survivor_stay(day=3, **later)],
        ]
        for message in (message for index in order for message in messages[index]):
            store.feed(message)
        assert list_codes_or_texts(store.read_events(b, "H")) == sorted(
            ["J18.9", "cough", *expected]
        )


@pytest.mark.parametrize("began", ["202505100800", ""])
def test_a_booking_preserves_the_diagnosis_of_another_visit_of_its_number(store, began):
    booking = build_visit_message(
        "b", "A05", began=began, entry="1", code="M17.1", stage="A", day=3
    )
    store.feed(
        build_visit_message("a", began="202503010800", entry="1"),
        build_merge_message("a", "b", day=2),
        booking,
    )
    [example] = read_stored_examples(store.connection, 730, demo=False)
    assert example.code.code == "J18.9"


def test_a_cancelled_visits_diagnosis_labels_no_other_visit_of_its_number(store):
    survivor_stay = build_visit_message("b", complaints="ankle pain", code="S93.4")
    cancellation = build_visit_message("b", "A11", day=3).partition("PV2")[0]
    store.feed(
        build_visit_message("a", began="202503010800"),
        survivor_stay,
        build_merge_message("a", "b", day=2),
        cancellation,
    )
    [example] = read_stored_examples(store.connection, 730, demo=False)
    assert (example.code.code, example.read().complaints) == ("J18.9", "cough")


def test_a_cancellation_with_no_start_preserves_a_visit_of_years_ago(store):
    old = build_visit_message("a", began="202403010800")
    store.feed(old, build_merge_message("a", "b"), build_visit_message("b", "A11", began=""))
    assert list_codes_or_texts(store.read_events("b", "H")) == ["J18.9", "cough"]


REPLACES = (
    '<relatedDocument typeCode="RPLC"><parentDocument><id root="1.3" extension="1"/>'
    "</parentDocument></relatedDocument>"
)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            '<setId root="1.4"/><versionNumber value="1"/>',
            '<setId root="1.4"/><versionNumber value="2"/>',
        ),
        ("", REPLACES),
        ('<setId root="1.4"/>', '<setId root="1.4"/>' + REPLACES),
    ],
    ids=["version", "replacement", "replacement in a set"],
)
def test_a_cda_document_is_replaced_under_the_identifier_that_survives_a_merge(store, old, new):
    def build_correction(patient):
        return (
            build_cda_document(3, patient, new)
            .replace("13.2", "9.1")
            .replace("20250401", "20250402")
        )

    for events in iter_merged_histories(
        store, partial(build_cda_document, 1, header=old), build_correction, "urn:oid:1.2"
    ):
        assert [event.value for event in events] == [9.1]


def test_an_operators_merge_resolves_results_and_outranks_a_far_future_merge(store):
    a, b = Identifier("H", "a"), Identifier("H", "b")
    store.feed(build_result_message("a", 1), build_result_message("b", 2, status="C"))
    assert (store.read_values("a"), store.read_values("b")) == ([1], [2])
    merge_manually(store.connection, a, b)
    assert store.read_values("a") == [2]
    store.feed(build_merge_message("a", "b").replace("202505011000", "240005011000"))
    merge_manually(store.connection, b, a)
    unmerge_patient(store.connection, b)
    assert (store.read_values("a"), store.read_values("b")) == ([1], [2])
