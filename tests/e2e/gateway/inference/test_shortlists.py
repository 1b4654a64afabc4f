"""Shortlists and recurrence, from stored visits whose complaints each fit three codes."""

from datetime import UTC, datetime
from random import Random

import pytest

from aida_client import AbstentionReason, RecordDiagnosisRequest
from aida_gateway.http.cds.cards import build_opinion_card
from aida_gateway.http.cds.messages import HookContext
from support import build_event_line, build_visit_request, run_home_servers, write_lines

CODES_BY_COMPLAINT = {
    "Upper belly pain after meals": ["K21", "K25", "K29"],
    "Cough with a sore throat": ["J02", "J06", "J20"],
    "Aching and stiff joints": ["M06", "M15", "M19"],
}
COUGH = "Cough with a sore throat"
TODAY = datetime.now(UTC)


def write_visits(path, prefix, patient_count):
    """Write two visits for every other patient, both with the same diagnosis."""
    random, lines = Random(prefix), []
    for index in range(patient_count):
        complaints = random.choice(list(CODES_BY_COMPLAINT))
        code = random.choice(CODES_BY_COMPLAINT[complaints])
        for days_ago in (60, 20)[: 1 + index % 2]:
            fields = {"patient": f"{prefix}{index}", "encounter_id": f"v{days_ago}", "now": TODAY}
            lines.append(build_event_line("visit", days_ago, complaints=complaints, **fields))
            lines.append(
                build_event_line("diagnosis", days_ago - 0.1, code=code, system="icd-10", **fields)
            )
    return write_lines(path, lines)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    directory = tmp_path_factory.mktemp("visits")
    with run_home_servers() as home:
        home("ingest", write_visits(directory / "old.jsonl", "old", 800))
        home.trained = home("train", "lexical")
        home("ingest", write_visits(directory / "new.jsonl", "new", 100))
        yield home


def test_an_uncertain_visit_gets_a_shortlist_and_its_outcome_is_monitored(home):
    with home.open_client() as client:
        responses = [client.predict(build_visit_request(None, COUGH)) for _ in range(4)]
        for response, code in zip(responses, ["J02", "J06.9", "J20", "K21"], strict=True):
            request = {"prediction_id": response.prediction_id, "diagnosis": {"code": code}}
            client.record_diagnosis(RecordDiagnosisRequest(**request))
    assert responses[0].abstention.reason == AbstentionReason.ABSTENTION_REASON_UNCERTAIN
    assert sorted(item.code for item in responses[0].shortlist) == CODES_BY_COMPLAINT[COUGH]
    report = home("monitor")
    assert (report["shortlists"], report["shortlist_hit_rate"]) == (4, 0.75)
    assert "Shortlist:\n  J" in home.run("predict", "--complaints", COUGH).stdout

    shown = build_opinion_card(
        responses[0], COUGH, HookContext(user_id="u", patient_id="1", encounter_id="e1")
    )
    assert "suggestions" not in shown
    assert all(code in shown["summary"] for code in CODES_BY_COMPLAINT[COUGH])


def test_listed_patients_are_scored_and_history_singles_out_a_code(home, tmp_path):
    (path := tmp_path / "patients.txt").write_text("".join(f"new{n}\r\n\r\n" for n in range(100)))
    figures = home("evaluate", "lexical:1", "--patients", path, "--report", tmp_path / "card.html")
    assert (figures["returning"]["cases"], figures["first_visit"]["cases"]) == (50, 100)
    assert figures["returning"]["hit1"] == figures["first_visit"]["hit3"] == 1
    assert figures["first_visit"]["hit1"] < 0.5
    assert figures["shortlist_coverage"] == figures["shortlist_accuracy"] == 1
    assert "Certified to hold a right code" in (tmp_path / "card.html").read_text()


def test_leaving_a_patient_out_does_not_reveal_their_label(home):
    # A third of the visits are returns, and the others have three equally likely codes.
    assert home.trained["training"]["tuning_hit1"] < 1 / 3 + 2 / 9 + 0.04


def test_a_default_run_leaves_patients_to_evaluate_on(home):
    assert 40 <= home("evaluate", "lexical:1")["cases"] <= 80
    assert home.trained["training"]["cases"]["train"] > 0.73 * 1200


@pytest.mark.parametrize(
    ("patients", "exit_status", "message"),
    [
        (["new1", *(f"old{index}" for index in range(20))], 2, "trained or calibrated on"),
        (["new1", "nobody"], 3, "line 2: no record has this identifier"),
    ],
)
def test_seen_and_unknown_patients_are_refused(home, tmp_path, patients, exit_status, message):
    (path := tmp_path / "patients.txt").write_text("\n".join(patients))
    result = home.run("evaluate", "lexical:1", "--patients", path)
    assert (result.returncode, message in result.stderr) == (exit_status, True)
