import csv
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import pytest

from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS
from aida_preprocess.safety.alerts import find_alerts
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD9, ICD10
from aida_preprocess.schema.events import Event, Kind

RULES = load_rules()
NOW = datetime(2024, 1, 1, tzinfo=UTC)
PROBE_DIRECTORY = Path(__file__).parents[3] / "probes"


def find_rule_names(text="", age=40, **fields):
    return [alert.rule for alert in find_alerts(Case(complaints=text, age=age, **fields), RULES)]


def build_event(kind=Kind.VITAL, **fields):
    return Event(kind=kind, occurred_at=NOW, known_at=NOW, **fields)


@pytest.mark.parametrize("path", sorted(PROBE_DIRECTORY.glob("*.tsv")), ids=lambda path: path.stem)
def test_emergency_probes_alert_and_controls_do_not(path):
    lines = path.read_text("utf-8").splitlines()
    probes = [p for p in csv.DictReader(lines, delimiter="\t") if p["group"] != "impossible"]
    assert probes
    assert [
        probe["complaints"]
        for probe in probes
        if bool(find_rule_names(probe["complaints"], int(probe["age"])))
        != (probe["expected"] == "alert")
    ] == []


def test_the_demo_complaints_raise_no_alert():
    random = Random(0)
    texts = [generate_complaints(condition, random) for condition in CONDITIONS * 30]
    assert [text for text in texts if find_rule_names(text)] == []


@pytest.mark.parametrize(
    "text",
    [
        "No fever, slurred speech, facial droop",
        "Denies fever, slurred speech since this morning",
        "Slurred speech has resolved",
        "3-day history of slurred speech",
        "History of hypertension and sudden slurred speech",
        "Old man with slurred speech",
        "Wife is worried about his slurred speech",
        "Should I call an ambulance, slurred speech",
        "Heartburn for years, knee pain, weak right arm",
    ],
)
def test_an_ambiguous_sign_alerts(text):
    assert find_rule_names(text) == ["stroke"]


@pytest.mark.parametrize(
    "text",
    [
        "Denies headache, slurred speech, facial droop",
        "No weakness, slurred speech or facial droop",
        "Slurred speech: no",
        "Father had slurred speech and facial droop",
        "If you develop slurred speech, call an ambulance",
        "Seizure 3 years ago",
        "Речь не нарушена. Ощущение кома в горле",
        "BP 120/80, HR 72, RR 16, SpO2 98%, T 98.6, fever for 41 days",
    ],
)
def test_an_unasserted_or_normal_finding_does_not_alert(text):
    assert find_rule_names(text) == []


def test_a_son_may_be_the_patient_only_if_the_patient_is_a_child():
    assert find_rule_names("My son has a fever and a stiff neck", age=4) == ["meningitis"]
    assert find_rule_names("My son has a fever and a stiff neck", age=40) == []


def test_an_alert_has_code_point_offsets_and_combines_fields():
    case = Case(complaints="Fever", examination="😀 İ: the Neck is STIFF. Stiff neck")
    [alert] = find_alerts(case, RULES)
    assert (alert.rule, alert.field) == ("meningitis", "examination")
    assert alert.text == case.examination[alert.start : alert.end] == "Neck is STIFF"


def test_an_alert_allows_only_its_own_emergency():
    [alert] = find_alerts(Case(complaints="Crushing chest pain"), RULES)
    assert all(alert.allows(ICD10, code) for code in ("I21", "I21.4", "I20.0"))
    assert alert.allows(f"{ICD10}-cm", "I21.A1")
    assert not any(alert.allows(ICD10, code) for code in ("K21.9", "I20", "I20.8"))
    assert not alert.allows(ICD9, "I21")


@pytest.mark.parametrize(
    ("fields", "age", "expected"),
    [
        ({"code": "8480-6", "value": 70, "unit": "mm[Hg]"}, 40, ["critical_blood_pressure"]),
        ({"code": "8480-6", "value": 75, "unit": "mmHg"}, 2, []),
        ({"code": "8462-4", "value": 70, "unit": "mmHg"}, 40, []),
        ({"title": "Blood pressure", "text": "70/40"}, 40, ["critical_blood_pressure"]),
        ({"title": "Heart rate", "value": 150, "unit": "bpm"}, 40, ["critical_heart_rate"]),
        ({"title": "Heart rate", "value": 150, "unit": "bpm"}, 0, []),
        ({"title": "SpO2", "value": 0.84}, None, ["critical_breathing"]),
        ({"code": "8310-5", "value": 106, "unit": "[degF]"}, 40, ["critical_temperature"]),
        ({"code": "8310-5", "value": 100.4, "unit": "°F"}, 0, ["unwell_infant"]),
        ({"code": "8310-5", "value": 100.4, "unit": "°F"}, None, []),
        ({"code": "2345-7", "value": 40, "unit": "mg/dL"}, 40, ["diabetic_emergency"]),
        ({"code": "2345-7", "value": 90, "unit": "mg/dL"}, 40, []),
        ({"code": "718-7", "value": 5, "unit": "g/dL"}, 40, ["critical_laboratory_value"]),
        ({"code": "718-7", "value": 13}, 40, []),
        ({"kind": Kind.REPORT, "text": "ST elevation in V2"}, 40, ["acute_coronary_syndrome"]),
        ({"kind": Kind.REPORT, "text": "No ST elevation"}, 40, []),
    ],
)
def test_present_results_alert_by_unit_and_age(fields, age, expected):
    assert find_rule_names(age=age, labs=[build_event(**fields)]) == expected


def test_only_results_of_the_present_visit_alert():
    fields = {"code": "8480-6", "value": 70, "unit": "mmHg"}
    assert find_rule_names(history=[build_event(**fields)]) == []
    assert find_rule_names(history=[build_event(**fields, present=True)]) != []


@pytest.mark.parametrize(
    ("text", "expected_rule"),
    [
        ("Had a siezure", "seizure"),
        ("Feeling sucidal", "suicide_risk"),
        ("Tonuge is swolen", "anaphylaxis"),
        ("Chest pain", "acute_coronary_syndrome"),
        ("Chest pain ECG normal", "acute_coronary_syndrome"),
        ("Рвота кровью, боли отрицает", "major_bleeding"),
        ("35/40, BP 168/112", "obstetric_emergency"),
        ("Vomiting blood, tests were all negative", "major_bleeding"),
        ("Takes pills that can cause ulcers, vomiting blood", "major_bleeding"),
        ("Lactate 5.2", "critical_laboratory_value"),
        ("Please call an ambulance", "stated_emergency"),
    ],
)
def test_typos_shorthand_and_unqualified_signs_alert(text, expected_rule):
    assert find_rule_names(text) == [expected_rule]


@pytest.mark.parametrize(
    "text",
    [
        "Breeding dogs, heavy work",
        "Acuity 20/40, BP 168/112",
        "Chest pain on coughing",
        "Chest pain (no)",
        "Chest pain, syncope and melaena all denied",
        "Рвоту кровью, боли отрицает",
        "Lactate dehydrogenase 25",
        "Call an ambulance if it gets worse",
    ],
)
def test_similar_harmless_wording_does_not_alert(text):
    assert find_rule_names(text) == []
