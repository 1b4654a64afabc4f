from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aida_core.errors import InvalidInputError
from aida_preprocess.examples import (
    Example,
    choose_inputs,
    compute_split_position,
    split_by_patient,
)
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import Code
from support import NOW


def make_examples(patients, visits=3, prefix="p"):
    return [
        Example(f"{prefix}{p}", Code("", "x"), Case, "", NOW + timedelta(days=p * 7 % 101 + 30 * v))
        for p in range(patients)
        for v in range(visits)
    ]


@given(st.integers(20, 300), st.integers(0, 99), st.booleans())
def test_no_patient_is_in_two_splits_or_in_the_test_cases(patients, seed, by_time):
    cases = make_examples(patients)
    splits = split_by_patient(cases, seed, keep_test=True, by_time=by_time)
    test = [
        example
        for example in cases
        if compute_split_position(example, seed, by_time=by_time) >= splits.test_from
    ]
    groups = [{example.patient for example in part} for part in (*splits[:3], test)]
    assert sum(map(len, groups)) == len(set().union(*groups))
    assert len(splits.calibration) == len(groups[2]) == 2 * round(0.15 * patients) - len(groups[1])
    assert abs(len(groups[2]) - 2 * len(groups[1])) <= 2


def test_by_time_trains_only_on_the_past():
    train, tuning, calibration, _ = split_by_patient(make_examples(100), 0, by_time=True)
    assert max(example.diagnosed_at for example in train) <= min(
        example.diagnosed_at for example in tuning + calibration
    )


def test_a_holdout_is_shared_and_its_patients_leave_training():
    splits = split_by_patient(make_examples(100, 1), 0, holdout=make_examples(40, 1))
    assert [len(part) for part in splits[:3]] == [60, 13, 27]


def test_too_few_patients_are_refused():
    with pytest.raises(InvalidInputError, match="only 5 patients"):
        split_by_patient(make_examples(5), 0)


def test_a_model_needs_what_most_cases_have_and_reads_what_some_have():
    provided_inputs = (
        [{"complaints"}] * 300 + [{"complaints", "age"}] * 50 + [{"complaints", "labs"}]
    )
    assert choose_inputs(provided_inputs) == ({"complaints", "age"}, {"complaints"})
