import json
import re
import shutil

import numpy as np
import pytest

from aida_core.errors import InvalidInputError
from aida_preprocess.knowledge.files import SHIPPED_BASE_PATH, read_knowledge_base
from aida_preprocess.knowledge.query import Query
from aida_preprocess.knowledge.schema import KnowledgeBase
from aida_release.bayesian.differential import (
    KNOWLEDGE_FILE,
    Differential,
    build_probe_queries,
    open_differential,
)

BASE = read_knowledge_base()
DENGUE = ["fever", "headache", "retro-orbital pain", "Myalgia", "rash"]


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.copy(SHIPPED_BASE_PATH, directory / KNOWLEDGE_FILE)
    return open_differential(directory)


@pytest.fixture
def run_query(step):
    def run_query(*findings, **fields):
        states = {"-": "ABSENT", "?": "UNKNOWN"}
        findings = [
            {
                "name": finding.lstrip("-?"),
                "state": f"FINDING_STATE_{states.get(finding[0], 'PRESENT')}",
            }
            if isinstance(finding, str)
            else finding
            for finding in findings
        ]
        case = json.dumps({"findings": findings, **fields}).encode()
        outputs = step({"case": np.array([case], object)})
        probabilities = dict(zip(BASE.diseases, outputs["probabilities"], strict=True))
        return json.loads(outputs["result"].item()) | {"probabilities_by_name": probabilities}

    return run_query


def make_measurement(name, number, unit=""):
    return {"name": name, "value": number, "unit": unit}


def test_a_ranking_comes_with_its_reasons(run_query):
    result = run_query(*DENGUE, "-cough", make_measurement("platelets", 0.6, "lakh/cumm"))
    first = result["diseases"][0]
    assert (first["name"], first["candidate"]["code"]) == ("dengue", "A97.9")
    assert "low_platelets" in [finding["name"] for finding in first["findings_for"]]
    influenza = next(disease for disease in result["diseases"] if disease["name"] == "influenza")
    assert "cough" in [finding["name"] for finding in influenza["findings_against"]]
    assert sum(result["probabilities_by_name"].values()) == pytest.approx(1)
    assert "not clinically reviewed" in result["notice"]


def test_what_is_unknown_repeated_or_implied_changes_nothing(run_query):
    plain = run_query(*DENGUE, "-cough")["probabilities_by_name"]
    assert (
        run_query(*DENGUE, "-cough", "?jaundice", "pyrexia", "-sputum")["probabilities_by_name"]
        == plain
    )
    assert (
        run_query("rigors")["probabilities_by_name"]
        == run_query("chills", "rigors")["probabilities_by_name"]
    )


def test_duration_season_and_region_count(run_query):
    def get_probability(disease, *findings, **fields):
        return run_query(*findings, **fields)["probabilities_by_name"][disease]

    short, long = ({"name": "cough", "duration_days": days} for days in (3, 30))
    assert get_probability("tuberculosis", long) > 5 * get_probability("tuberculosis", short)
    assert get_probability("dengue", date="2025-10-01") > get_probability(
        "dengue", date="2025-04-01"
    )
    assert get_probability("dengue", date="2025-10-01", region="elsewhere") == get_probability(
        "dengue"
    )
    assert get_probability("malaria", region="Odisha") > get_probability("malaria", region="Kerala")
    result = run_query({"name": "rash", "severity": "SEVERITY_MILD"})
    assert result["ignored_inputs"] == ["findings[0].severity"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (make_measurement("temp", 100.4, "°F"), make_measurement("temperature", 38)),
        (
            make_measurement("creatinine", 200, "µmol/L"),
            make_measurement("creatinine", 2.26, "mg/dL"),
        ),
        (make_measurement("plt", 80_000, "/mm3"), make_measurement("platelets", 80, "10^9/L")),
        (make_measurement("plt", 0.8, "lakhs/cu.mm"), make_measurement("platelets", 80, "×10⁹/L")),
        (make_measurement("plt", 80_000, "/mm³"), make_measurement("platelets", 80, "thou/cmm")),
        (
            make_measurement("temp", 102.2, "degrees Fahrenheit"),
            make_measurement("temperature", 39, "℃"),
        ),
        (make_measurement("bilirubin", 5, "mg%"), make_measurement("bilirubin", 85.5, "umol/L")),
        (make_measurement("hb", 6.5, "gm%"), make_measurement("hb", 65, "g/L")),
        (make_measurement("RR", 32, "breaths per minute"), make_measurement("RR", 32)),
        (make_measurement("ESR", 80, "mm/hr"), make_measurement("ESR", 80, "mm/h")),
    ],
)
def test_units_convert(run_query, one, other):
    assert (
        run_query(one)["probabilities_by_name"]
        == run_query(other)["probabilities_by_name"]
        != run_query()["probabilities_by_name"]
    )


def test_danger_signs_come_with_an_abstention_and_allow_for_age(run_query):
    result = run_query("neck stiffness", make_measurement("SpO2", 85))
    assert result["abstention"]["reason"] == "ABSTENTION_REASON_TOO_LITTLE_INFORMATION"
    assert result["danger_signs"] == ["stiff_neck", "low_oxygen"]
    assert "diseases" not in result
    assert "bleeding" in run_query(*DENGUE, "melena")["danger_signs"]
    assert run_query(make_measurement("sbp", 85))["danger_signs"] == ["low_blood_pressure"]
    assert not run_query(make_measurement("sbp", 85), demographics={"age_years": 3})["danger_signs"]


@pytest.mark.parametrize(
    ("finding", "age", "sign"),
    [
        ("non-blanching rash", 30, "petechiae"),
        ("cannot drink", 1, "unable_to_drink"),
        ("anuria", 30, "anuria"),
        ({"name": "dyspnoea", "severity": "severe"}, 30, "severe_breathlessness"),
        (make_measurement("pulse", 150), 30, "very_fast_pulse"),
        (make_measurement("pulse", 150), 0, None),
        (make_measurement("pulse", 32), 30, "very_slow_pulse"),
        (make_measurement("RR", 6), 30, "very_slow_breathing"),
        (make_measurement("RR", 65), 0, "very_fast_breathing"),
        (make_measurement("BP", 82), 9, "low_blood_pressure"),
        (make_measurement("temp", 93, "F"), 70, "hypothermia"),
        (make_measurement("plt", 8000, "/cumm"), 30, "platelets_under_20"),
        ("-stridor", 2, None),
        ("fever", 0, "fever_in_an_infant"),
        (make_measurement("temp", 38.2), 0, "fever_in_an_infant"),
        (make_measurement("temp", 37), 0, None),
        ("fever", 1, None),
        ("fever", None, None),
    ],
)
def test_what_would_alarm_a_clinician_is_reported(run_query, finding, age, sign):
    result = run_query(finding, demographics={"age_years": age})
    assert result["danger_signs"] == ([sign] if sign else [])
    assert not result["ignored_inputs"]


def test_an_alarm_counts_only_as_what_it_implies(run_query):
    assert (
        run_query(*DENGUE, make_measurement("pulse", 170))["probabilities_by_name"]
        == run_query(*DENGUE, "tachycardia")["probabilities_by_name"]
    )
    assert (
        run_query("severe dehydration", "stridor")["probabilities_by_name"]
        == run_query("dehydration")["probabilities_by_name"]
    )


def test_history_alone_is_no_illness(run_query):
    assert "LITTLE" in run_query("smoker", "diabetes", "TB contact")["abstention"]["reason"]


def test_one_finding_in_detail_is_too_little_and_another_illness_fits_nothing(run_query):
    fever = {"name": "fever", "duration_days": 30, "severity": "severe"}
    assert "LITTLE" in run_query(fever)["abstention"]["reason"]
    assert (
        "UNLIKE" in run_query("-fever", "crushing chest pain", "sweating")["abstention"]["reason"]
    )


@pytest.mark.parametrize(
    ("findings", "message"),
    [
        (
            ["fever", "hedache"],
            "findings[1].name: not a finding of this knowledge base; the nearest are headache",
        ),
        (["fever", "-pyrexia"], "findings[0]: contradicts findings[1]"),
        (["-cough", "sputum"], "findings[1]: contradicts findings[0]"),
        (["-fever", make_measurement("temperature", 39.5)], "findings[1]: contradicts findings[0]"),
        (["dry cough", "rusty sputum"], "contradicts"),
        (["pregnant"], "findings[0]: contradicts demographics.sex"),
        (
            [make_measurement("pulse", 80), make_measurement("pulse", 90)],
            "findings[1]: contradicts",
        ),
        ([{"name": "cough", "state": "absent", "duration_days": 2}], "contradicts its state"),
        ([make_measurement("temperature", 102)], "findings[0].value: must be 30 to 44 Cel"),
        ([make_measurement("bilirubin", 17)], "findings[0].unit: a lab needs one"),
        ([make_measurement("bilirubin", 17, "hedache")], "findings[0].unit: can't be converted"),
        (["hypothermia", make_measurement("temp", 37)], "findings[0]: contradicts findings[1]"),
        (["strider"], "the nearest are stridor"),
        (["platelets"], "takes a value"),
        ([{"name": "cough"}], "findings[0].state"),
    ],
)
def test_errors_name_the_field_and_never_the_text(run_query, findings, message):
    with pytest.raises(InvalidInputError, match=re.escape(message)) as error:
        run_query(*findings, demographics={"sex": "SEX_MALE"})
    assert "hedache" not in str(error.value)


@pytest.mark.parametrize("seed", range(3))
def test_an_interview_ends_and_neither_answer_to_a_question_contradicts(run_query, seed):
    random, answers = np.random.default_rng(seed), []
    while question := run_query(*answers, demographics={"sex": "male"}).get("next_question"):
        name = question["name"]
        assert name not in [finding.lstrip("-?") for finding in answers]
        run_query(*answers, name, demographics={"sex": "male"})
        run_query(*answers, f"-{name}")
        answers.append(random.choice(["", "-", "-", "?"]) + name)
    assert len(answers) > 20


def test_copies_of_a_finding_count_once():
    copy = {"question": "?", "usual": 0.2, "chance": {"a": 0.8}, "group": "copies"}
    base = KnowledgeBase(
        title="",
        notice="Made up.",
        settings={"tempering": 1, "correlation": 0, "doubt": 0},
        groups={"copies": 1},
        diseases={name: {"title": name, "prior": 1} for name in "ab"},
        findings=dict.fromkeys("wxyz", copy),
    )
    for names in ("w", "wxyz"):
        query = Query(findings=[{"name": name, "state": "present"} for name in names])
        assert Differential(base)(query)[0] == pytest.approx([0.8, 0.2])


def test_probes_are_answered(step):
    outputs = [
        step({"case": np.array([query.encode()], object)}) for query in build_probe_queries(BASE)
    ]
    assert [output["probabilities"].argmax() for output in outputs[1:]] == [0, 1, 2, 3]


def test_a_base_of_fevers_abstains_without_one_and_still_warns(run_query):
    signs = ["jaundice", "dark urine", "weight loss", "confusion"]
    assert run_query("fever", *signs)["diseases"]
    result = run_query("-fever", *signs)
    assert result["abstention"]["reason"] == "ABSTENTION_REASON_UNLIKE_TRAINING_DATA"
    assert ("diseases" in result, result["danger_signs"]) == (False, ["confusion"])


@pytest.mark.parametrize("fever", [[], ["?fever"]])
def test_an_unmentioned_fever_is_not_assumed(run_query, fever):
    result = run_query(*fever, *DENGUE[1:])
    assert "LITTLE" in result["abstention"]["reason"]
    assert "causes of fever" in result["abstention"]["message"]
    assert run_query(make_measurement("temperature", 39), *DENGUE[1:])["diseases"]


def test_danger_signs_are_asked_about_first_and_then_the_fever(run_query):
    answers = ["headache", "confusion"]
    checklist = [question["name"] for question in run_query(*answers)["danger_questions"]]
    assert {"stiff_neck", "unconsciousness", "low_oxygen", "unable_to_drink"} <= set(checklist)
    assert not {"confusion", "severe_anaemia"} & set(checklist)
    for name in checklist:
        assert run_query(*answers)["next_question"]["name"] == name
        answers.append(f"-{name}")
    assert run_query(*answers)["next_question"]["name"] == "fever"
    assert run_query(*answers, "fever")["next_question"]["information_bits"] > 0


def test_denied_danger_signs_do_not_make_up_for_too_few_findings(run_query):
    assert "LITTLE" in run_query("fever", "headache", "-seizures", "-shock")["abstention"]["reason"]


def test_none_of_these_is_a_hypothesis_with_a_probability_and_reasons(run_query):
    result = run_query(*DENGUE)
    hypotheses = [*result["diseases"], result["none_of_these"]]
    assert sum(item["overall_probability"] for item in hypotheses) == pytest.approx(1)
    unexplained = run_query("fever", "crushing chest pain", "limb weakness")["none_of_these"]
    assert unexplained["overall_probability"] > 5 * result["none_of_these"]["overall_probability"]
    assert "limb_weakness" in [finding["name"] for finding in unexplained["findings_for"]]
