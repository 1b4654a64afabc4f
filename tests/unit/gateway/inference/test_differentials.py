import orjson
import pytest

from aida_client import AbstentionReason
from aida_gateway.inference.differentials import build_differential_response
from aida_preprocess.knowledge.files import read_knowledge_base
from aida_preprocess.knowledge.query import Query
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.schema.cases import Case
from aida_release.bayesian.differential import Differential

BASE = read_knowledge_base()
COLD = ["fever", "runny nose", "sore throat", "cough"]
DENGUE = ["fever", "eye pain", "rash", "muscle pain"]


def run_differential(*findings, base=BASE, sex=None):
    answers = [
        {"name": finding, "state": "present"} if isinstance(finding, str) else finding
        for finding in findings
    ]
    _, result = Differential(base)(Query(findings=answers))
    return build_differential_response(orjson.dumps(result), Case(age=30, sex=sex), load_rules())


def recode_disease(name, code):
    disease = BASE.diseases[name].model_copy(update={"code": code})
    return BASE.model_copy(update={"diseases": BASE.diseases | {name: disease}})


@pytest.mark.parametrize(
    ("finding", "rule"),
    [
        ("crushing chest pain", "acute_coronary_syndrome"),
        ("hemiparesis", "stroke"),
        ("fits", "seizure"),
        ("melena", "major_bleeding"),
        ("lockjaw", "danger_sign"),
        ("hypotension", "sepsis"),
        ({"name": "SpO2", "value": 80}, "critical_breathing"),
        ({"name": "temp", "value": 107, "unit": "F"}, "critical_temperature"),
    ],
)
def test_an_emergency_raises_the_alert_of_predict_and_withholds_a_routine_ranking(finding, rule):
    response = run_differential(*COLD, finding)
    assert {rule, "danger_sign"} <= {alert.rule for alert in response.alerts}
    assert response.HasField("abstention") and not response.diseases


def test_a_ranking_led_by_the_emergency_is_kept():
    response = run_differential("fever", "headache", "stiff neck", "photophobia")
    assert (response.alerts[0].rule, response.diseases[0].name) == ("meningitis", "meningitis")


def test_a_ranking_led_by_a_cause_of_the_danger_sign_is_kept():
    response = run_differential(*DENGUE, "severe abdominal pain")
    assert (response.alerts[0].rule, response.diseases[0].name) == ("danger_sign", "dengue")


def test_a_denied_sign_raises_no_alert():
    response = run_differential(*COLD, {"name": "stiff neck", "state": "absent"})
    assert response.diseases and not response.alerts


def test_a_disease_that_the_sex_rules_out_leaves_the_ranking():
    base = recode_disease("chikungunya", "N70.0")
    assert "chikungunya" in [
        disease.name for disease in run_differential(*DENGUE, base=base).diseases
    ]
    response = run_differential(*DENGUE, base=base, sex="male")
    assert "chikungunya" not in [disease.name for disease in response.diseases]
    assert sum(disease.candidate.probability for disease in response.diseases) == pytest.approx(1)
    hypotheses = [*response.diseases, response.none_of_these]
    assert sum(hypothesis.overall_probability for hypothesis in hypotheses) == pytest.approx(1)


def test_an_impossible_first_disease_is_an_abstention():
    response = run_differential(*DENGUE, base=recode_disease("dengue", "O23.0"), sex="male")
    assert response.abstention.reason == AbstentionReason.ABSTENTION_REASON_IMPLAUSIBLE_CODE
    assert not response.diseases
