"""The database that version 0.2.0 stored opens whole after its migrations."""

import json

import psycopg
import pytest

from aida_history.database.connections import connect
from in_process import run_command, run_json_command
from postgres_cluster import create_database
from stored_data import FIXTURES, read_recording, restore_database, select_recorded_fields
from support import write_lines

VERSION = "0.2.0"
SOURCES = FIXTURES / VERSION / "sources"
HISTORIES = read_recording(VERSION, "histories.json")
MID_STAY, AFTER_STAY = "2025-04-02T16:00:00Z", "2025-06-01T00:00:00Z"
NULL_EVENT = {
    field: None
    for recording in HISTORIES
    for event in recording.get("output", {}).get("events", [])
    for field in event
}
DEAD_LETTER_FILES = {
    1: "partly-rejected.hl7",
    2: "unreadable.json",
    3: "conflicting-patient.jsonl",
    4: "unmapped-table.csv",
}


@pytest.fixture(scope="module")
def upgraded_template(postgres):
    with create_database(postgres, name="upgraded_template") as url:
        restore_database(VERSION, url)
        run_json_command("migrate", AIDA_DATABASE_URL=url)
        yield "upgraded_template"


@pytest.fixture(autouse=True)
def upgraded_url(postgres, upgraded_template, monkeypatch):
    with create_database(postgres, template=upgraded_template) as url:
        monkeypatch.setenv("AIDA_DATABASE_URL", url)
        monkeypatch.chdir(SOURCES)
        yield url


def read_values(patient):
    history = run_json_command("history", patient, "--as-of", "2025-06-01")
    return sorted(event["value"] for event in history["events"] if event["value"] is not None)


def read_hl7_history(as_of):
    history = run_json_command("history", "h-plain", "--issuer", "H", "--as-of", as_of)
    return sorted((event["kind"], event["code"] or "") for event in history["events"])


def assert_histories_match_recording(skipped_patient=None):
    for recording in HISTORIES:
        arguments = recording["arguments"]
        if skipped_patient in arguments:
            continue
        result = run_command("history", *arguments, "--json")
        assert result.returncode == recording.get("exit_code", 0), (arguments, result.stderr)
        if expected := recording.get("output"):
            actual = json.loads(result.stdout)
            expected = expected | {"events": [NULL_EVENT | event for event in expected["events"]]}
            assert select_recorded_fields(actual, expected) == expected, arguments


def test_every_history_is_unchanged():
    assert_histories_match_recording()


@pytest.mark.parametrize("step", [1, -1], ids=["original order", "reverse order"])
def test_reloading_the_sources_changes_no_history(step):
    """No event is duplicated, and no correction, retraction, unmerge or erasure is undone."""
    recorded_mid_stay, recorded_after_stay = map(read_hl7_history, (MID_STAY, AFTER_STAY))
    for arguments in read_recording(VERSION, "loads.json")[::step]:
        assert run_json_command("ingest", *arguments, "--workers", 1)["rejected"] == 0
    assert_histories_match_recording(skipped_patient="h-plain")
    # The admission, which 0.2.0 replaced with the discharge, is known mid-stay. The discharge's
    # list of diagnoses replaces the admitting one, which 0.2.0 kept.
    assert read_hl7_history(MID_STAY) == sorted([*recorded_mid_stay, ("visit", "")])
    assert sorted([*read_hl7_history(AFTER_STAY), ("diagnosis", "R05")]) == recorded_after_stay
    assert run_command("history", "n-erased").returncode == 3


def test_reloading_stores_only_what_was_deleted():
    """That is one result, which 0.2.0 deleted when it was corrected across a merge."""
    names = ["hl7/first.hl7", "hl7/second.hl7", "native/first.jsonl", "hl7/first.hl7"]
    assert [run_json_command("ingest", name)["stored"] for name in names] == [1, 0, 0, 0]


def test_reloading_a_timed_series_restores_lost_results_and_duplicates_none(postgres, monkeypatch):
    with create_database(postgres) as url:
        restore_database(VERSION, url)
        with psycopg.connect(url) as connection:
            for table, rows in read_recording(VERSION, "timed-series/rows.json").items():
                connection.execute(
                    f"INSERT INTO {table} OVERRIDING SYSTEM VALUE"
                    f" SELECT * FROM json_populate_recordset(NULL::public.{table}, %s)",
                    [json.dumps(rows)],
                )
            connection.execute(
                "SELECT setval(pg_get_serial_sequence('identifier', 'id'), max(id)) FROM identifier"
            )
        monkeypatch.setenv("AIDA_DATABASE_URL", url)
        monkeypatch.setenv("AIDA_TIMEZONE", "UTC")
        run_json_command("migrate")
        assert read_values("three-messages") == [160]
        for _ in range(2):
            report = run_json_command("ingest", FIXTURES / VERSION / "timed-series/source.hl7")
            assert read_values("one-message") == read_values("three-messages") == [92, 160, 215]
        assert report["stored"] == 0


def test_a_stored_record_can_be_corrected_and_retracted(tmp_path):
    lab = {"kind": "lab", "patient": "n-corrected", "occurred_at": "2025-02-01T09:00:00Z"}
    lines = [
        lab | {"id": "by-time", "title": "Glucose", "value": 6, "updated_at": "2025-03-01"},
        lab | {"id": "by-arrival", "retracted": True},
    ]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert read_values("n-corrected") == [5, 140]
    run_json_command("ingest", tmp_path / "new.jsonl")
    assert read_values("n-corrected") == [6]


def test_a_stored_record_is_corrected_across_a_merge_until_the_unmerge(tmp_path):
    survivor = {"kind": "patient", "patient": "new"}
    lab = {"kind": "lab", "patient": "new", "id": "by-time", "title": "Glucose", "value": 6}
    lab |= {"occurred_at": "2025-02-01T09:00:00Z", "updated_at": "2025-03-01"}
    run_json_command("ingest", write_lines(tmp_path / "patient.jsonl", [survivor]))
    run_json_command("patient", "merge", "n-corrected", "--into", "new")
    run_json_command("ingest", write_lines(tmp_path / "lab.jsonl", [lab]))
    assert read_values("new") == [6, 140]
    run_json_command("patient", "unmerge", "n-corrected")
    assert (read_values("n-corrected"), read_values("new")) == ([5, 140], [6])


def test_a_stored_merge_can_be_undone():
    run_json_command("patient", "unmerge", "n-duplicate")
    for patient, expected_code in (("n-duplicate", "H10.9"), ("n-survivor", "J06.9")):
        events = run_json_command("history", patient, "--as-of", "2025-06-01")["events"]
        assert [event["code"] for event in events if event["code"]] == [expected_code]


def test_an_erased_patient_can_be_readmitted():
    run_json_command("patient", "readmit", "n-erased")
    run_json_command("ingest", "native/first.jsonl")
    assert len(run_json_command("history", "n-erased", "--as-of", "2025-06-01")["events"]) == 3


def test_dead_letters_are_listed_and_hold_their_messages():
    expected = read_recording(VERSION, "dead-letters.json")
    assert select_recorded_fields(run_json_command("feed", "set-aside"), expected) == expected
    for message_id, name in DEAD_LETTER_FILES.items():
        content = run_json_command("feed", "show", message_id)["content"]
        assert content.encode() == (SOURCES / "feed" / name).read_bytes()


def test_dead_letters_can_be_replayed():
    assert json.loads(run_command("feed", "replay", "--json").stdout)["still_set_aside"] == 4
    assert_histories_match_recording()

    run_json_command("feed", "replay", 3, "--same-people")
    assert run_json_command("history", "n-disputed")["birth_date"] == "1990-09-09"
    run_json_command("feed", "replay", 4, "--mapping", "mimic-iv")
    assert run_json_command("history", "602")["birth_date"] == "1980"
    assert [row["id"] for row in run_json_command("feed", "set-aside")] == [1, 2]


def test_the_log_and_its_outcomes_give_the_recorded_monitoring_totals(upgraded_url):
    recorded = read_recording(VERSION, "monitor.json")
    actual = run_json_command("monitor", "--days", 50_000)
    for key in ("visits", "abstention_rate", "judged", "agreement_rate"):
        assert actual[key] == recorded[key], key
    with connect(upgraded_url) as connection:
        logged = connection.execute("SELECT request_id, release FROM prediction").fetchall()
    assert dict(logged) == {
        call["request"]["request_id"]: call["response"]["release"]
        for call in read_recording(VERSION, "calls.json")
    }
