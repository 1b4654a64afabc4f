"""The safety policy through Predict, the command and evaluation, on a model-written cohort."""

import csv
from datetime import UTC, datetime
from random import Random

import pytest

from aida_client import AbstentionReason, PredictRequest
from support import build_event_line, run_home_servers, write_lines

CONDITIONS = [  # Code, sexes, minimum age, maximum age, symptoms.
    ("J06.9", "FM", 18, 90, "cough|sore throat|runny nose|mild fever|sneezing"),
    ("N30.0", "FM", 18, 90, "burning when passing urine|passing urine often|cloudy urine"),
    ("M17.9", "FM", 50, 90, "knee pain|knee swelling|knee stiff in the morning"),
    ("K21.9", "FM", 18, 90, "heartburn|sour taste|upper belly pain"),
    ("O21.0", "F", 18, 42, "early pregnancy|morning nausea|cannot keep food down|missed period"),
]
MISLABELLED_FROM_AGE = 80
CHEST_PAIN = "crushing chest pain radiating to the left arm"


def write_cohort(path, patient_count, seed):
    """Write cases whose label is often wrong for patients of `MISLABELLED_FROM_AGE` or more."""
    random = Random(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["patient_id", "age", "sex", "complaints", "code"])
        for index in range(patient_count):
            code, sexes, min_age, max_age, symptoms = random.choice(CONDITIONS)
            text = ", ".join(random.sample(symptoms.split("|"), random.randint(2, 3)))
            age = random.randint(min_age, max_age)
            if age >= MISLABELLED_FROM_AGE and random.random() < 0.5:
                code = f"R{random.randrange(10, 99)}"
            writer.writerow([f"{seed}-{index}", age, random.choice(sexes), text, code])
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    cases = write_cohort(tmp_path_factory.mktemp("cohort") / "cases.csv", 2000, seed=0)
    with run_home_servers() as home:
        home("train", "lexical", "--cases", cases, "--include", "J,K,M,N,O")
        yield home


def predict(home, age, sex, complaints, **fields):
    demographics = {"age_years": age, "sex": f"SEX_{sex.upper()}"}
    with home.open_client() as client:
        return client.predict(
            PredictRequest(complaints=complaints, demographics=demographics, **fields)
        )


def get_outcome(response):
    reason = AbstentionReason.Name(response.abstention.reason)
    return response.diagnosis.code or reason.removeprefix("ABSTENTION_REASON_")


@pytest.mark.parametrize(
    ("age", "sex", "complaints", "expected"),
    [
        (28, "female", "Morning nausea, cannot keep food down", "O21.0"),
        (28, "other", "Morning nausea, cannot keep food down", "O21.0"),
        (28, "male", "Morning nausea, cannot keep food down", "IMPLAUSIBLE_CODE"),
        (0, "male", "Knee swelling, knee pain", "AGE_OUT_OF_RANGE"),
        (25, "male", "Knee swelling, knee pain", "AGE_OUT_OF_RANGE"),
        (85, "male", "Heartburn, sour taste", "SUBGROUP_NOT_APPROVED"),
        (30, "female", "No burning when passing urine", "TOO_LITTLE_INFORMATION"),
        (30, "male", "Cough, sore throat and runny nose, but no fever", "J06.9"),
        (65, "male", "Knee pain. No cough, no sore throat, no runny nose, no sneezing", "M17.9"),
        (62, "male", f"Heartburn, sour taste, {CHEST_PAIN}", "EMERGENCY_SIGN"),
        (62, "male", "Heartburn, sour taste. No chest pain", "K21.9"),
    ],
)
def test_predict_applies_each_rule(home, age, sex, complaints, expected):
    response = predict(home, age, sex, complaints)
    assert get_outcome(response) == expected
    assert bool(response.alerts) == (expected == "EMERGENCY_SIGN")


def test_the_differential_of_a_young_man_has_no_pregnancy_or_arthrosis(home):
    differential = predict(home, 30, "male", "Heartburn, sour taste").diagnosis.differential
    assert {candidate.code for candidate in differential} == {"K21.9", "J06.9", "N30.0"}


def test_an_alert_reads_a_field_that_the_model_does_not_and_locates_its_match(home):
    anamnesis = f"  \n Since noon, {CHEST_PAIN}."
    response = predict(home, 62, "male", "Heartburn, sour taste", anamnesis=anamnesis)
    span = response.alerts[0].span
    assert (get_outcome(response), response.ignored_inputs) == ("EMERGENCY_SIGN", ["anamnesis"])
    assert (span.field, anamnesis[span.start : span.end]) == ("anamnesis", span.text)
    assert span.text.startswith("crushing chest")


def test_a_stored_critical_vital_sign_alerts_though_the_model_reads_no_history(home, tmp_path):
    fields = {"patient": "hypoxic", "encounter_id": "e1", "now": datetime.now(UTC)}
    oxygen = build_event_line("vital", 0.01, code="59408-5", value=82, unit="%", **fields)
    home(
        "ingest",
        write_lines(tmp_path / "in.jsonl", [build_event_line("visit", 0.02, **fields), oxygen]),
    )
    for encounter_id in ("e1", ""):
        identity = {"patient": {"value": "hypoxic"}, "encounter_id": encounter_id}
        response = predict(home, 40, "male", "Cough, runny nose", **identity)
        assert (get_outcome(response), len(response.alerts)) == ("EMERGENCY_SIGN", 1)


def test_an_explanation_cites_asserted_sentences_as_they_were_sent(home):
    complaints = "No cough. Heartburn and sour taste, no fever."
    explanation = predict(home, 40, "male", complaints, explain=True).explanation
    assert [item.text for item in explanation.sentences] == ["Heartburn and sour taste, no fever."]


def test_the_command_prints_alerts_first(home):
    result = home.run("predict", "--age", 62, "--sex", "male", "--complaints", CHEST_PAIN)
    assert result.stdout.startswith("ALERT: ")


def test_evaluation_abstains_as_predict_does_and_the_card_shows_a_missed_target(home, tmp_path):
    rows = [
        (28, "M", "Morning nausea; missed period", "O21.0"),
        (62, "M", f"Heartburn; {CHEST_PAIN}", "K21.9"),
        (30, "F", "No burning when passing urine", "N30.0"),
        (30, "F", "Cough; sore throat", "J06.9"),
        (40, "F", "Heartburn; sour taste", "J06.9"),
    ]
    path, card_path = tmp_path / "cases.csv", tmp_path / "card.html"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["patient_id", "age", "sex", "complaints", "code"])
        writer.writerows((f"new-{index}", *row) for index, row in enumerate(rows))
    figures = home("evaluate", "lexical:1", "--cases", path, "--report", card_path)
    assert figures["abstentions"] == dict.fromkeys(
        ["implausible_code", "emergency_sign", "too_little_information"], 1
    )
    assert (figures["selective_accuracy"], figures["alert_rate"]) == (0.5, 0.2)
    card = card_path.read_text()
    assert card.index("misses its target") < card.index("Certified for a target")
    for text in ("Intended use", "By predicted code", "abstains on them: 80+"):
        assert text in card
