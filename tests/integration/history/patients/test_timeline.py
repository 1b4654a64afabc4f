from datetime import timedelta

import pytest

from aida_history.audit.outcomes import read_logged_calls
from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_history.patients import timeline
from aida_preprocess.schema.codes import ICD10, Code
from aida_release.synonyms import Synonyms
from messages import build_visit_message
from support import NOW, build_event_line


def format_minutes_from_now(minutes):
    return (NOW + timedelta(minutes=minutes)).isoformat()


def test_two_years_newest_first(store):
    store.load(*(build_event_line("note", days, text=str(days)) for days in (731, 5, 729, -1)))
    assert [event.text for event in store.read_events()] == ["5", "729"]
    assert [event.text for event in store.read_events(window_days=1000)] == ["5", "729", "731"]


def test_an_event_is_seen_from_when_it_became_known(store):
    store.load(
        build_event_line(
            "lab", 3, code="culture", text="positive", known_at=format_minutes_from_now(60)
        )
    )
    assert store.read_events() == []
    assert len(store.read_events(as_of=NOW + timedelta(minutes=61))) == 1


def test_a_day_without_a_time_is_known_only_when_it_is_over(store):
    store.load({"kind": "note", "patient": "p", "occurred_at": "2025-06-01", "text": "x"})
    assert store.read_events() == []
    assert len(store.read_events(as_of=NOW + timedelta(hours=12))) == 1


def test_planted_leaks_do_not_reach_a_training_case(store):
    current_visit = {"patient": "p", "encounter_id": "now"}
    store.load(
        build_event_line("diagnosis", 30, code="I10", encounter_id="before"),
        {
            **current_visit,
            "kind": "visit",
            "occurred_at": format_minutes_from_now(0),
            "known_at": format_minutes_from_now(40),
            "complaints": "cough",
        },
        {
            **current_visit,
            "kind": "lab",
            "occurred_at": format_minutes_from_now(5),
            "known_at": format_minutes_from_now(9),
            "code": "crp",
            "value": 90,
        },
        {
            **current_visit,
            "kind": "vital",
            "occurred_at": format_minutes_from_now(20),
            "code": "pulse",
            "value": 99,
        },
        {
            **current_visit,
            "kind": "diagnosis",
            "occurred_at": format_minutes_from_now(20),
            "code": "J18.9",
        },
        {
            **current_visit,
            "kind": "lab",
            "occurred_at": format_minutes_from_now(5),
            "code": "LEAK, no result time",
            "value": 1,
        },
        # Each of these would leak the diagnosis.
        {
            **current_visit,
            "kind": "diagnosis",
            "occurred_at": format_minutes_from_now(2),
            "code": "J18",
            "provisional": True,
        },
        {
            **current_visit,
            "kind": "reason",
            "occurred_at": format_minutes_from_now(0),
            "code": "J18.9",
        },
        {
            **current_visit,
            "kind": "medication",
            "occurred_at": format_minutes_from_now(10),
            "title": "LEAK",
        },
        {
            **current_visit,
            "kind": "note",
            "occurred_at": format_minutes_from_now(-5),
            "text": "LEAK",
        },
        {
            **current_visit,
            "kind": "report",
            "occurred_at": format_minutes_from_now(5),
            "known_at": format_minutes_from_now(25),
            "text": "LEAK",
        },
        {
            "patient": "p",
            "kind": "medication",
            "occurred_at": format_minutes_from_now(10),
            "title": "LEAK, no visit id",
        },
        build_event_line("note", -1, text="LEAK from tomorrow"),
        build_event_line("visit", -9, encounter_id="later"),
        build_event_line("diagnosis", 3, encounter_id="later", title="LEAK dated by its onset"),
    )
    [example] = read_stored_examples(store.connection, 730, demo=False)
    case = example.read()
    assert (example.code.code, case.complaints) == ("J18.9", "cough")
    actual = [(event.code, event.present) for event in case.history]
    assert actual == [("pulse", True), ("crp", True), ("I10", False)]


def test_each_final_diagnosis_is_a_case_and_neither_sees_the_other(store):
    store.load(
        build_event_line("visit", 5, encounter_id="v", complaints="x"),
        build_event_line("diagnosis", 4.9, encounter_id="v", code="I10"),
        build_event_line("diagnosis", 4.8, encounter_id="v", code="E11"),
    )
    cases = list(read_stored_examples(store.connection, 730, demo=False))
    assert [(example.code.code, example.read().history) for example in cases] == [
        ("E11", []),
        ("I10", []),
    ]


def test_a_code_is_one_class_under_icd_10_and_its_modification(store):
    modified = f"{ICD10}-cm"
    systems_by_visit = {"both": [ICD10, modified], "plain": [ICD10], "local": ["urn:ward"]}
    for visit, systems in systems_by_visit.items():
        store.load(
            build_event_line("visit", 5, encounter_id=visit, complaints="x"),
            *(
                build_event_line("diagnosis", 4, encounter_id=visit, code="I10", system=system)
                for system in systems
            ),
        )
    labels = [example.code for example in read_stored_examples(store.connection, 730, demo=False)]
    assert labels == [(modified, "I10"), ("urn:ward", "I10"), (modified, "I10")]
    assert [Synonyms([]).agree(Code(ICD10, "I10"), [label]) for label in labels] == [
        True,
        None,
        True,
    ]


def test_past_the_limit_the_oldest_are_truncated_and_flagged(store, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 2)
    store.load(*(build_event_line("note", days, text=str(days)) for days in (1, 2, 3)))
    result = timeline.read_timeline(store.connection, store.find_patient().subject_ids, NOW)
    assert (result.event_count, result.is_truncated) == (3, True)
    assert [event.text for event in store.read_events()] == ["1", "2"]


def test_two_hospitals_visits_with_one_id_are_distinct(store):
    other_hospital = {"patient": "q", "issuer": "south", "encounter_id": "1"}
    store.load(
        {"kind": "patient", "patient": "p", "identifiers": [{"issuer": "south", "value": "q"}]},
        build_event_line("visit", 500, complaints="thirst", **other_hospital),
        build_event_line("lab", 499.9, code="glucose", **other_hospital),
        build_event_line("diagnosis", 499.8, code="E11", **other_hospital),
        build_event_line("visit", 0.1, encounter_id="1", complaints="cough"),
        build_event_line("diagnosis", 0.05, encounter_id="1", code="J20"),
    )
    actual = [(event.code, event.present) for event in store.read_events(encounter_id="1")]
    assert actual == [("E11", False), ("glucose", False), (None, False)]
    cases = read_stored_examples(store.connection, 730, demo=False)
    assert [(example.read().complaints, example.code.code) for example in cases] == [
        ("cough", "J20"),
        ("thirst", "E11"),
    ]


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [((2, 1, None), ["I10"]), ((None, None, None), ["E11", "I10", "J20"])],
)
def test_reference_codes_are_the_principal_diagnosis_or_else_all(store, ranks, expected):
    diagnoses = [
        build_event_line("diagnosis", 4, encounter_id="v", code=code, rank=rank)
        for code, rank in zip(("E11", "I10", "J20"), ranks, strict=True)
    ]
    store.load(build_event_line("visit", 5, encounter_id="v", complaints="x"), *diagnoses)
    examples = list(read_stored_examples(store.connection, 730, demo=False))
    assert [example.code.code for example in examples] == expected
    assert {example.reference_codes for example in examples} == {
        tuple(Code(ICD10, code) for code in expected)
    }
    assert [event.rank for event in store.read_events() if event.code] == list(ranks)

    store.connection.execute(
        "INSERT INTO prediction (id, subject_id, encounter_id, release, code, request, response)"
        " VALUES (gen_random_uuid(), %s, 'v', 'lexical:1', 'I10', '', '')",
        [store.find_patient().subject_id],
    )
    [call] = read_logged_calls(store.connection, NOW)
    assert call.final == examples[0].reference_codes


@pytest.mark.parametrize(
    ("hours_ago", "in_progress", "end_hours_ago", "is_present"),
    [
        (3, None, None, True),
        (3, None, 1, False),
        (3, None, -1, True),
        (3, False, None, False),
        (72, None, None, False),
        (72, True, None, True),
        (24 * 31, True, None, False),
    ],
)
def test_a_visit_in_progress_is_the_present_one(
    store, hours_ago, in_progress, end_hours_ago, is_present
):
    ended_at = format_minutes_from_now(-60 * (end_hours_ago or hours_ago))
    store.load(
        build_event_line("diagnosis", 60, code="I10"),
        build_event_line("visit", hours_ago / 24, encounter_id="v", known_at=ended_at),
        build_event_line("diagnosis", 2 / 24, encounter_id="v", code="J18.9"),
    )
    store.connection.execute("UPDATE event SET in_progress = %s", [in_progress])
    codes = [event.code for event in store.read_events(infer_encounter=True) if event.code]
    assert codes == (["I10"] if is_present else ["J18.9", "I10"])
    assert [event.code for event in store.read_events() if event.code] == ["J18.9", "I10"]


def test_each_visit_of_a_reused_number_has_its_own_label_and_history(store):
    store.feed(
        build_visit_message("p", "A04", began="202503010800").replace(
            "202505011000", "202503011000"
        ),
        build_visit_message("p", "A04", complaints="fall", code="S52.5"),
    )
    first, second = read_stored_examples(store.connection, 730, demo=False)
    assert (first.code.code, first.read().complaints, first.read().history) == (
        "J18.9",
        "cough",
        [],
    )
    assert (second.code.code, second.read().complaints) == ("S52.5", "fall")
    assert [event.code for event in second.read().history] == ["J18.9", None]
