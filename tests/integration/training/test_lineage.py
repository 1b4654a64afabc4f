"""A derived release never holds out a training patient of its parent."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aida_core.errors import InvalidInputError
from aida_history.datasets.diagnosed_visits import find_renamed_patients, read_identifier_watermark
from aida_history.patients.merging import merge_patients
from aida_history.records import Identifier
from aida_preprocess.examples import Example, compute_split_position
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import Code
from aida_training.data.lineage import ParentLineage
from aida_training.data.plan import make_plan
from aida_training.options import Options
from support import NOW, build_event_line

READ = partial(Case, complaints="cough")


def make_visits(numbers, name="p", days=0):
    return [
        Example(f"{name}{n}", Code("x", "ab"[n % 2]), READ, "", NOW + timedelta(days + n))
        for n in numbers
    ]


def build_plan(
    examples, parent=None, *, holdout=None, stored=False, renamed=frozenset(), **options
):
    source = parent and ParentLineage("longformer:1", parent.provenance, renamed)
    return make_plan(
        examples, holdout, Options(kind="longformer", **options), stored=stored, parent=source
    )


def collect_patients(*splits):
    return {example.patient for split in splits for example in split}


def get_held_out_patients(training_plan):
    return collect_patients(training_plan.splits.tuning, training_plan.splits.calibration)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(250, 500)), min_size=3, max_size=3))
def test_no_release_holds_out_an_ancestors_training_patient_as_the_store_changes(spans):
    parent, trained_patients = None, set()
    for span in spans:
        stored = make_visits(range(*span))
        parent = build_plan(stored, parent, stored=True)
        tested = [
            example
            for example in stored
            if compute_split_position(example, 0, by_time=False) >= parent.splits.test_from
        ]
        assert trained_patients.isdisjoint(get_held_out_patients(parent) | collect_patients(tested))
        assert len(parent.splits.calibration) > 0.1 * len(stored)
        trained_patients |= collect_patients(parent.splits.train)


def test_the_same_table_in_another_order_gives_the_same_splits():
    teacher = build_plan(table := make_visits(range(200)))
    assert get_held_out_patients(build_plan(table[::-1], teacher)) == get_held_out_patients(teacher)


@pytest.mark.parametrize(
    "changed",
    [
        {"examples": make_visits(range(200), "pseudonym")},
        {
            "examples": [
                replace(example, code=Code("x", example.code.code * 2))
                for example in make_visits(range(200))
            ]
        },
        {"examples": make_visits(range(300))},
        {"examples": make_visits(range(200)), "holdout": make_visits(range(40))},
        {"examples": make_visits(range(200)), "seed": 1},
        {"examples": make_visits(range(200)), "stored": True},
    ],
)
def test_other_cases_than_a_tables_are_refused(changed):
    with pytest.raises(InvalidInputError, match="not the cases that longformer:1 was trained on"):
        build_plan(parent=build_plan(make_visits(range(200))), **changed)


def test_a_holdout_may_change_but_not_to_training_patients():
    teacher = build_plan(table := make_visits(range(100)), holdout=make_visits(range(40), "h"))
    assert (
        len(get_held_out_patients(build_plan(table, teacher, holdout=make_visits(range(50), "i"))))
        == 50
    )
    for holdout in (None, make_visits(range(90, 130))):
        with pytest.raises(InvalidInputError, match="not the cases"):
            build_plan(table, teacher, holdout=holdout)


def test_by_time_a_training_patient_who_came_back_is_not_held_out():
    teacher = build_plan(cases := make_visits(range(200)), split_by="time", stored=True)
    student = build_plan(
        cases + make_visits(range(50), days=300), teacher, split_by="time", stored=True
    )
    assert get_held_out_patients(student) == get_held_out_patients(teacher)


def test_patients_under_new_names_are_not_held_out():
    teacher = build_plan(make_visits(range(400)), stored=True)
    now = make_visits(range(40), "new") + make_visits(range(40, 400))
    renamed = collect_patients(now[:40])
    assert get_held_out_patients(build_plan(now, teacher, stored=True)) & renamed
    student = build_plan(now, teacher, stored=True, renamed=renamed)
    assert not get_held_out_patients(student) & renamed
    assert (
        not get_held_out_patients(build_plan(now, student, stored=True, renamed=renamed)) & renamed
    )
    with pytest.raises(InvalidInputError, match="too few stored patients"):
        build_plan(now, teacher, stored=True, renamed=collect_patients(now))


def test_the_store_lists_merged_and_renamed_patients(store):
    def make_patient(name, *issuers):
        others = [{"issuer": issuer, "value": name} for issuer in issuers]
        return {"kind": "patient", "patient": name, "identifiers": others}

    store.load(
        make_patient("same", "a"),
        *(build_event_line("visit", patient=name) for name in ("b", "c", "d", "e")),
    )
    mark = read_identifier_watermark(store.connection)
    store.load(make_patient("b", "a"), make_patient("c", "z"), make_patient("fresh", "a"))
    merge_patients(store.connection, Identifier("local", "e"), Identifier("local", "d"))
    assert find_renamed_patients(store.connection, mark) == {"a|b", "local|d"}
