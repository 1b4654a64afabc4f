from dataclasses import replace
from datetime import timedelta

import pytest

from aida_preprocess.next_visit.concepts import GROUP_SYSTEM, Grouping, build_group_key
from aida_preprocess.next_visit.trajectories import build_course, split_records
from aida_preprocess.next_visit.visits import group_into_visits
from aida_preprocess.schema.codes import ICD10
from aida_preprocess.schema.events import Kind
from support import NOW, build_history_event
from synthetic_visits import (
    generate_patient,
    make_case_from_history,
    make_patient_record,
    make_visit_events,
)


def list_codes(visits):
    return [sorted(concept.code for concept in visit.concepts) for visit in visits]


def test_visits_of_one_day_are_one():
    history = [
        *make_visit_events(30, "I10"),
        *make_visit_events(29.9, drug=" Aspirin  81"),
        *make_visit_events(5),
    ]
    assert list_codes(group_into_visits(make_case_from_history(history), Grouping())) == [
        ["I10", "aspirin 81"],
        [],
    ]


def test_a_visit_that_is_still_open_is_not_read():
    visit, diagnosis = make_visit_events(5, "J18.9")
    history = [replace(visit, known_at=NOW + timedelta(days=1)), diagnosis]
    assert group_into_visits(make_case_from_history(history), Grouping()) == []


def test_late_coding_is_a_label_of_its_visit_but_an_input_only_once_known():
    visit, diagnosis = make_visit_events(50, "J18.9")
    history = [
        *make_visit_events(90),
        visit,
        replace(diagnosis, known_at=NOW - timedelta(days=40)),
        *make_visit_events(10),
    ]
    course = build_course(make_patient_record("p", history), Grouping())
    assert list_codes(course.visits) == [[], [], ["J18.9"], []]
    assert list_codes(course.outcomes) == [["J18.9"], [], []]
    assert [outcome.days for outcome in course.outcomes] == [40, 40, 30]
    assert [visit.attended for visit in course.visits] == [True, True, False, True]


def test_labels_are_final_and_may_be_tied_by_time_or_another_name():
    [visit] = make_visit_events(10)
    history = [
        *make_visit_events(90),
        replace(visit, other_ids=["number"]),
        build_history_event(Kind.DIAGNOSIS, 200, code="by name", encounter_id="number"),
        build_history_event(Kind.MEDICATION, 9.9, code="by time"),
        build_history_event(Kind.DIAGNOSIS, 10, code="suspected", provisional=True),
    ]
    course = build_course(make_patient_record("p", history), Grouping())
    assert list_codes(course.outcomes) == [["by name", "by time"]]
    assert list_codes(course.visits)[0] == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("J06.9", (GROUP_SYSTEM, "Colds")),
        ("J06.0", (GROUP_SYSTEM, "Throat")),
        ("E11.65", (ICD10, "E11")),
    ],
)
def test_the_nearest_row_groups_a_code_and_else_its_category(code, expected):
    grouping = Grouping(
        True, {build_group_key("", "j06"): "Colds", build_group_key(ICD10, "J060"): "Throat"}
    )
    assert (
        grouping.map_to_concept(build_history_event(Kind.REASON, system=f"{ICD10}-cm", code=code))[
            1:
        ]
        == expected
    )


def test_a_patient_stays_in_one_split_as_others_arrive():
    def list_patients(patients):
        splits = split_records(map(generate_patient, range(patients)), Grouping(), 3)
        return [{course.record.patient for course in split} for split in splits]

    few, many = list_patients(30), list_patients(60)
    assert all(set() < before <= after for before, after in zip(few, many, strict=True))
    assert sum(map(len, many)) == len(set.union(*many)) == 60
