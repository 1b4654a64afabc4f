"""Planning and fitting the lexical model on unusual data, in one process."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

from aida_export.diagnosis.builder import finalize_release, write_model
from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD10, Code
from aida_training.data import plan as planning
from aida_training.data.preprocessing import fit_preprocessing
from aida_training.lexical import fitting
from aida_training.options import Options

TEXTS = ("cough and fever", "pain in the back")


def make_examples(patient_count, texts=TEXTS, system=ICD10, visit_count=1):
    readers = [partial(Case, complaints=text, age=40) for text in texts]
    codes = [Code(system, "J06"), Code(system, "M54")]
    return [
        Example(str(index), codes[index % 2], readers[index % len(readers)])
        for index in range(patient_count)
        for _ in range(visit_count)
    ]


@pytest.mark.parametrize(
    ("texts", "system", "expected_hit1"),
    [
        (TEXTS, ICD10, 1),
        (TEXTS, "urn:example:local", 1),
        (("咳嗽和发烧 🤒", "腰背疼痛 🦴"), ICD10, 1),
        (("cough\tand \x01fever", "pain\tin the\nback"), ICD10, 1),
        (("identical text",), ICD10, None),
        (("",), ICD10, None),
        ([chr(0x4E00 + index) for index in range(20)], ICD10, None),
    ],
    ids=["plain", "local_codes", "cjk", "control", "identical", "no_text", "no_shared_ngram"],
)
def test_twenty_patients_and_two_classes_give_an_uncertified_release(
    tmp_path, texts, system, expected_hit1
):
    options = Options(kind="lexical", without=["history"])
    plan = planning.make_plan(make_examples(20, texts, system), None, options, stored=False)
    fitted = fit_preprocessing(plan)
    write_model(tmp_path, fitted, None)
    manifest = finalize_release(tmp_path, plan, fitted, synthetic=True, notes={})
    assert not manifest.certified
    assert all(sum(probe.probabilities) == pytest.approx(1, abs=1e-4) for probe in manifest.probes)
    assert expected_hit1 in (None, manifest.training["tuning_hit1"])


@pytest.mark.parametrize("kind", ["lexical", "longformer"])
def test_visits_per_patient_and_tuning_cases_are_bounded(monkeypatch, kind):
    monkeypatch.setattr(planning, "MAX_VISITS_PER_PATIENT", 4)
    monkeypatch.setattr(planning, "MAX_TUNING_CASES", 10)
    monkeypatch.setattr(planning, "LEXICAL_TUNING_CASES", 10)
    examples = make_examples(40, visit_count=9)
    plan = planning.make_plan(examples, None, Options(kind=kind), stored=True)
    visit_counts = Counter(example.patient for example in plan.lexical_examples)
    assert set(visit_counts.values()) == {4}
    assert visit_counts.keys().isdisjoint(item.patient for item in plan.splits.calibration)
    assert len(plan.splits.tuning) == 10
    # Every tuning case has leave-one-patient-out scores.
    assert all(fitting.fit_lexical(plan, fit_preprocessing(plan)).tuning_outputs)


def test_shared_weights_default_to_their_prior_when_no_scored_case_has_a_class(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_CASES_FOR_SHARED_WEIGHTS", 0)
    plan = planning.make_plan(make_examples(20), None, Options(kind="lexical"), stored=False)
    weights = fitting.fit_lexical(plan, fit_preprocessing(plan)).arrays["feature_weights"]
    assert weights[0] == 2
    assert np.count_nonzero(weights) == 1
