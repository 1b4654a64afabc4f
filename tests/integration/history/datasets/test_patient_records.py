from datetime import timedelta

import numpy as np

from aida_history.datasets.patient_records import read_stored_records
from aida_preprocess.next_visit.concepts import Grouping
from aida_preprocess.next_visit.tensors import VisitVocabulary
from aida_preprocess.next_visit.trajectories import build_course
from aida_release.steps.forecast import build_case_tensors, open_visits_prepare
from aida_training.next_visit.vocabulary import fit_vocabulary
from support import NOW, build_event_line

LATER = NOW.replace(year=2150)  # As de-identified dates may be.


def build_future_line(kind, days_ago, visit=None, known=None, **fields):
    known_at = (LATER - timedelta(days=days_ago if known is None else known)).isoformat()
    return build_event_line(
        kind, days_ago, now=LATER, encounter_id=visit, known_at=known_at, **fields
    )


def test_training_and_serving_get_the_same_tensors_despite_planted_leaks(store, tmp_path):
    alias = [{"issuer": "other", "value": "q"}]
    store.load(
        {"kind": "patient", "patient": "p", "birth_date": "2100", "identifiers": alias},
        build_future_line("visit", 900, "a", known=895),
        build_future_line("medication", 899, "a", title="Heparin"),
        build_future_line("diagnosis", 900, "a", known=895, code="I10"),
        build_future_line("visit", 500, "b"),
        build_future_line("visit", 100, "c"),
        build_future_line("visit", 10, "d"),
        # Each happened before the first forecast, and became known after it.
        build_future_line("diagnosis", 2000, "c", code="C50.9"),
        build_future_line("diagnosis", 900, "a", known=300, code="E11.9"),
        build_future_line("diagnosis", 1500, known=99.9, code="N18.3"),
    )
    assert list(read_stored_records(store.connection, demo=True)) == []
    [record] = read_stored_records(store.connection, demo=False)
    course = build_course(record, Grouping())
    assert [sorted(concept.code for concept in visit.concepts) for visit in course.visits] == [
        ["I10", "heparin"],
        [],
        ["E11.9"],
        ["C50.9", "N18.3"],
        [],
    ]

    fit_vocabulary([course] * 3, Grouping()).save(tmp_path)
    vocabulary, prepare = VisitVocabulary.load(tmp_path), open_visits_prepare(tmp_path)
    training_tensors = vocabulary.encode_visits(course.visits) | vocabulary.build_course_tensors(
        course
    )
    for index, visit in enumerate(course.visits[:-1]):
        serving_tensors = prepare(build_case_tensors(record.read(visit.closed_at)))
        for name in ("visit_codes", "visit_times"):
            np.testing.assert_array_equal(
                serving_tensors[name], training_tensors[name][:, : index + 1]
            )
        for name in ("person", "own_codes"):
            np.testing.assert_array_equal(serving_tensors[name][0], training_tensors[name][index])
