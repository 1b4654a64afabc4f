"""Which stored visits `aida evaluate` scores. The history store's queries are mocked."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from aida_core.errors import InvalidInputError
from aida_pipelines import held_out_visits
from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD10, Code

WATERMARK = 100
FIRST_IDS = {"returned": 1, "incomplete": 2, "held_out": 3, "merged": 4, "new": WATERMARK + 1}


def make_date(day):
    return datetime(2025, 1, day, tzinfo=UTC)


def make_example(patient, day, complaints="cough"):
    case = Case(complaints=complaints)
    return Example(patient, Code(ICD10, "J06"), lambda: case, diagnosed_at=make_date(day))


def make_manifest(split_by, test_from, until=None):
    training = {
        "options": {"split_by": split_by, "seed": 0},
        "test_from": test_from,
        "seen": {"until": until},
        "identifiers": [WATERMARK],
    }
    return SimpleNamespace(training=training, required_inputs=frozenset({"complaints"}))


TIME_SPLIT = make_manifest("time", make_date(10).timestamp(), make_date(20).timestamp())


@pytest.fixture(autouse=True)
def mock_store(monkeypatch):
    examples = [
        *(make_example(patient, 1) for patient in FIRST_IDS),
        make_example("returned", 25),
        make_example("incomplete", 15, complaints=""),
        make_example("held_out", 15),
    ]
    for name, function in {
        "_read_examples": lambda *_: examples,
        "resolve_stored_identifier": lambda _, value, issuer: value,
        "describe_patient": lambda _, name: (name, FIRST_IDS[name]),
        "find_renamed_patients": lambda *_: {"merged"},
    }.items():
        monkeypatch.setattr(held_out_visits, name, function)


def read_listed_visits(tmp_path, manifest, *patients):
    (path := tmp_path / "patients.txt").write_text("\n".join(patients))
    examples = held_out_visits.read_listed_examples(
        None, manifest, path, issuer=None, encoding=None, are_new=False
    )
    return {(example.patient, example.diagnosed_at.day) for example in examples}


@pytest.mark.parametrize("patient", ["returned", "incomplete"])
def test_a_time_split_refuses_a_training_patient_with_a_later_visit(tmp_path, patient):
    with pytest.raises(InvalidInputError, match=r"1 of these patients \(first on lines 2\)"):
        read_listed_visits(tmp_path, TIME_SPLIT, "held_out", patient)


def test_a_time_split_scores_new_patients_and_the_test_period_of_held_out_ones(tmp_path):
    visits = read_listed_visits(tmp_path, TIME_SPLIT, "held_out", "new")
    assert visits == {("held_out", 15), ("new", 1)}


def test_a_patient_split_excludes_a_renamed_patient_from_the_test_range(tmp_path):
    manifest = make_manifest("patient", 1e-12)
    patients = {item.patient for item in held_out_visits.read_test_examples(None, manifest)}
    assert patients == FIRST_IDS.keys() - {"merged"}
    with pytest.raises(InvalidInputError, match="1 of these patients"):
        read_listed_visits(tmp_path, manifest, "merged")
