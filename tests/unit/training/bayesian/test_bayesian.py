from dataclasses import replace

import numpy as np
import pytest

from aida_core.errors import InvalidInputError
from aida_evaluation.bayesian.metrics import Outcome, summarize_differentials
from aida_export.bayesian import write_base
from aida_preprocess.knowledge.files import read_knowledge_base
from aida_preprocess.knowledge.labelled_cases import LabelledCase
from aida_preprocess.knowledge.query import Query, read_query
from aida_release.bayesian.differential import Differential, build_probe_queries
from aida_training.bayesian.learning import fit_knowledge_base

BASE = read_knowledge_base()
SHARES = {"Dengue": (0.2, 0.7, 0.3), "J18.9": (0.8, 0.2, 0.5), "Odd fever": (0.5, 0.5, 0.9)}


def generate_cohort(count, seed):
    """Made-up patients, whose cough is recorded six times over."""
    random, cases = np.random.default_rng(seed), []
    for label in random.choice(list(SHARES), count).tolist():
        cough, rash, rigors = np.where(
            random.random(3) < SHARES[label], "present", "absent"
        ).tolist()
        states = {"cough": cough, "rash": rash, "rigors": rigors} | {
            f"copy{n}": cough for n in range(5)
        }
        findings = [{"name": name, "state": state} for name, state in states.items()]
        findings.append({"name": "girth", "value": random.normal(50 + 5 * (label == "Dengue"), 8)})
        age = {"age_years": int(random.integers(90 if label == "J18.9" else 50))}
        cases.append(LabelledCase(Query(findings=findings, demographics=age), label))
    return cases


@pytest.mark.parametrize("alone", [True, False])
def test_a_learned_file_is_calibrated_despite_copies(tmp_path, alone):
    write_base(
        fit_knowledge_base(BASE, generate_cohort(800, 0), alone=alone).base, tmp_path / "base.toml"
    )
    base = read_knowledge_base(tmp_path / "base.toml")
    model = Differential(base)
    outcomes = [
        Outcome.from_case(base, case, model(case.query)[0], False)
        for case in generate_cohort(1500, 1)
    ]
    figures = summarize_differentials(list(base.diseases), outcomes)
    assert figures["hit1"] > 0.68
    assert figures["calibration_error"] < 0.05
    assert len(base.diseases) == (3 if alone else 16)
    assert base.findings["rash"].chance["dengue"] == pytest.approx(0.7, abs=0.06)
    assert "not clinically reviewed" in base.notice
    for probe in build_probe_queries(base):
        model(read_query(probe))
    stiff = Query(findings=[{"name": "neck stiffness", "state": "present"}])
    assert model(stiff)[1]["danger_signs"] == ["stiff_neck"]


def test_a_few_cases_move_the_written_numbers_a_little():
    base, notes = fit_knowledge_base(
        BASE, [case for case in generate_cohort(18, 0) if case.label != "Odd fever"]
    )
    cough, written = base.findings["cough"].chance, BASE.findings["cough"].chance
    assert cough["dengue"] == pytest.approx(written["dengue"], abs=0.15)
    assert cough["influenza"] == written["influenza"]
    assert base.findings["eschar"].chance == BASE.findings["eschar"].chance
    assert "influenza" in notes[0]


def test_a_rare_label_is_not_kept():
    cases = generate_cohort(60, 0)
    base, notes = fit_knowledge_base(
        BASE, [*cases, LabelledCase(cases[0].query, "Rabies")], alone=True
    )
    assert "rabies" not in (base.model_dump_json() + str(notes)).lower()
    with pytest.raises(InvalidInputError, match="two diseases"):
        fit_knowledge_base(BASE, [case for case in cases if case.label == "Dengue"], alone=True)


@pytest.mark.parametrize("alone", [True, False])
def test_learning_keeps_danger_signs_and_synonyms(alone):
    def query(state):
        return Query(
            findings=[{"name": name, "state": state} for name in ("melena", "thrombocytopenia")]
        )

    cases = [LabelledCase(query("present"), "dengue"), LabelledCase(query("absent"), "flu")] * 10
    model = Differential(fit_knowledge_base(BASE, cases, alone=alone).base)
    assert model(query("present"))[1]["danger_signs"] == ["gut_bleeding"]


def test_a_base_learned_from_cases_alone_keeps_the_alarms():
    model = Differential(fit_knowledge_base(BASE, generate_cohort(100, 0), alone=True).base)
    findings = [{"name": "severe dehydration", "state": "present"}, {"name": "temp", "value": 42}]
    assert model(Query(findings=findings))[1]["danger_signs"] == [
        "severe_dehydration",
        "hyperpyrexia",
    ]


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("label", ["None of these", "rare {}"])
def test_other_and_rare_labels_teach_none_of_these(alone, label):
    cases = [
        replace(case, label=label.format(index)) if case.label == "Odd fever" else case
        for index, case in enumerate(generate_cohort(300, 0))
    ]
    base, notes = fit_knowledge_base(BASE, cases, alone=alone)
    assert "none_of_these" not in base.model_dump_json()
    assert base.findings["rigors"].outside == pytest.approx(0.9, abs=0.12)
    assert base.settings.max_outside > base.settings.outside_prior > 0.2
    assert 'taught "none of these"' in notes[-1]


def test_repeated_visits_of_one_patient_count_once():
    cases = [replace(case, patient=str(index)) for index, case in enumerate(generate_cohort(60, 0))]
    repeated = fit_knowledge_base(BASE, cases + [cases[0]] * 30, alone=True)
    assert repeated.base == fit_knowledge_base(BASE, cases, alone=True).base
    assert "repeats of one patient's disease: 30" in repeated.notes[-1]
