"""Merges, erasure and pruning."""

import json
from datetime import UTC, datetime, timedelta
from itertools import permutations

import pytest

from aida_core.errors import PatientConflictError
from aida_history.database.connections import fetch_scalar
from aida_history.feeds import dead_letter as set_aside
from aida_history.feeds.receiver import receive, replay
from aida_history.patients.erasure import erase_patient, readmit_patient
from aida_history.patients.merging import unmerge_patient
from aida_history.patients.pruning import prune_history
from aida_history.records import Identifier, SourceConfig
from messages import (
    build_cda_document,
    build_fhir_resource,
    build_merge_message,
    build_result_message,
)
from support import NOW, build_event_line, write_lines


def dump_all_tables(connection):
    """Return every row of every table as text."""
    tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    rows = (connection.execute(f"SELECT t::text FROM {name} t") for (name,) in tables.fetchall())
    return "\n".join(text for cursor in rows for (text,) in cursor)


def test_merges_back_and_forth_give_the_joint_history_in_any_order(store):
    for number, order in enumerate(permutations(range(4))):
        a, b = f"a{number}", f"b{number}"
        messages = [
            build_result_message(b, 2, order="o2"),
            build_merge_message(a, b, day=2),
            build_result_message(a, 1, day=3),
            build_merge_message(b, a, day=4),
        ]
        store.feed(*(messages[index] for index in order))
        assert store.read_values(a) == store.read_values(b) == [1, 2]


def test_the_survivors_birth_date_holds_and_an_unmerge_outlives_a_replay(store):
    messages = [
        build_result_message("a", 1, born="19010101"),
        build_result_message("b", 2),
        build_merge_message("a", "b", day=3),
    ]
    store.feed(*messages)
    assert store.find_patient("a", "H").birth_date == "1980-01-02"
    assert unmerge_patient(store.connection, Identifier("H", "a")) == 1
    store.feed(*messages, build_merge_message("a", "b", day=2))
    assert (store.read_values("a"), store.read_values("b")) == ([1], [2])
    assert store.find_patient("a", "H").birth_date == "1901-01-01"


def test_fhir_patients_that_replace_each_other_are_one_until_the_link_is_removed(store):
    def build_patient(patient_id, other=None, version=1):
        link = [{"type": "replaced-by", "other": {"reference": f"Patient/{other}"}}]
        number = {
            "identifier": [{"system": "H", "value": patient_id}],
            "link": link if other else [],
        }
        return {
            "resourceType": "Patient",
            "id": patient_id,
            "meta": {"versionId": version},
        } | number

    labs = [
        build_fhir_resource("Observation", f"Patient/{n}", id=n, valueInteger=n) for n in (1, 2)
    ]
    store.load(build_patient("1", "2"), *labs, build_patient("2", "1"))
    assert store.read_values("1") == store.read_values("2") == [1, 2]
    store.load(build_patient("1", version=2), build_patient("2", version=2))
    assert store.read_values("1") == [1]

    store.load(build_patient("1", "2", version=3), build_patient("2", "1", version=3))
    unmerge_patient(store.connection, Identifier("H", "1"))
    assert store.read_values("1") == [1]


def test_a_prior_number_with_no_authority_has_the_survivors(store):
    store.feed(
        build_result_message("a", 1), build_merge_message("a", "b").replace("MRG|a^^^H^MR", "MRG|a")
    )
    assert store.read_values("b") == [1]


@pytest.mark.parametrize("filler", ["UNKNOWN", "000-00-0000", "n/a"])
def test_a_filler_alias_propagates_no_link_or_erasure(store, filler):
    def build_patient(patient_id):
        aliases = [{"issuer": "lab", "value": filler}]
        return {"kind": "patient", "patient": patient_id, "identifiers": aliases}

    store.load(
        build_patient("p"), build_patient("q"), build_event_line("note", patient="q", text="x")
    )
    assert store.read_events("p") == []
    erase_patient(store.connection, Identifier("local", "p"))
    assert store.load(build_patient("p"), build_patient("r")).stored == 1


NUMBERED = {"system": "H", "value": "MARKER"}


@pytest.mark.parametrize(
    "bad",
    [
        build_fhir_resource(
            "Observation", subject={"identifier": NUMBERED}, effectiveDateTime="2000-15-31"
        ),
        {"resourceType": "Patient", "id": "1", "identifier": [NUMBERED], "birthDate": "x"},
        build_event_line("lab", patient="MARKER", issuer="H", misspelt=1),
        build_result_message("MARKER", 1).replace("ORU^R01", "ORM^O01"),
        build_result_message("1^^^L^MR~MARKER", 1, born="19801501").partition("OBR")[0],
        build_cda_document(1)
        .replace('<id root="1.2"', '<id root="1.1" extension="1"/><id root="1.2"')
        .replace('"p"', '"MARKER"')
        .replace("20250501", "20251501"),
    ],
    ids=range(6),
)
def test_an_erased_patients_bad_message_is_deleted_and_not_stored_again(store, bad):
    bad = bad if isinstance(bad, str) else json.dumps(bad)
    assert store.feed(bad).faults
    issuer = "urn:oid:1.2" if bad.startswith("<") else "H"
    assert erase_patient(store.connection, Identifier(issuer, "MARKER"))["set_aside"] == 1
    store.feed(bad + "\n")  # Not the same bytes.
    assert set_aside.list_dead_letters(store.connection) == []


def test_erasure_keeps_a_bad_message_of_another_patient_that_holds_the_same_word(store):
    store.feed(
        json.dumps(build_fhir_resource("Observation", "Patient/2", valueInteger=7, issued="x"))
    )
    assert erase_patient(store.connection, Identifier("local", "7"))["set_aside"] == 0


def test_erasure_leaves_no_trace_and_a_replay_undoes_nothing(store):
    messages = [
        build_result_message("MARKER1", 1),
        build_merge_message("MARKER1", "MARKER2"),
        build_result_message("MARKER2", 2, at="20001531"),
        '{"patient": "MARKER1", ',
    ]
    others = [build_result_message("MARKER10", 3), '{"patient": "MARKER10", ']
    store.feed(*messages, *others)
    counts = erase_patient(store.connection, Identifier("H", "MARKER2"))
    assert (counts["event"], counts["identifier"], counts["set_aside"]) == (1, 2, 2)

    store.feed(*messages, build_result_message("MARKER1", 4, order="new", at="20001532"))
    aliased_patient = {
        "resourceType": "Patient",
        "id": "1",
        "identifier": [{"system": "H", "value": "MARKER1"}],
    }
    store.load(build_fhir_resource("Observation", valueInteger=5))
    store.load(aliased_patient, build_fhir_resource("Observation", id="later", valueInteger=6))
    remaining_text = (
        dump_all_tables(store.connection).replace("MARKER10", "").replace(b"MARKER10".hex(), "")
    )
    assert "MARKER" not in remaining_text
    assert b"MARKER".hex() not in remaining_text
    assert fetch_scalar(store.connection, "SELECT array_agg(value) FROM event") == [3]
    assert len(set_aside.list_dead_letters(store.connection)) == 1

    assert readmit_patient(store.connection, Identifier("H", "MARKER1"))
    store.feed(messages[0])
    store.load(
        aliased_patient
    )  # Its alias is readmitted too, or this would erase the patient again.
    assert store.read_values("MARKER1") == [1]
    assert fetch_scalar(store.connection, "SELECT count(*) FROM erased") == 0


def test_pruned_events_stay_gone_until_the_period_is_longer(store):
    lines = [build_event_line("note", days, id=days, text=str(days)) for days in (10, 400)]
    store.load(*lines)
    assert prune_history(store.connection, NOW - timedelta(100), dry_run=True)["event"] == 1
    assert len(store.read_events()) == 2
    prune_history(store.connection, NOW - timedelta(100))
    assert store.load(*lines).skipped["older than the retention period"] == 1
    assert [event.text for event in store.read_events()] == ["10"]
    prune_history(store.connection, NOW - timedelta(500))
    assert store.load(*lines).stored == 1


def test_a_feed_identity_conflict_blocks_the_patient_until_resolved(store):
    patient = {"kind": "patient", "patient": "p", "sex": "f"}
    store.feed(json.dumps(patient), json.dumps(patient | {"sex": "m"}))
    with pytest.raises(PatientConflictError, match="set-aside"):
        store.find_patient()
    [dead_letter] = set_aside.list_dead_letters(store.connection)
    assert replay(store.connection, dead_letter["id"], {}).faults
    assert replay(store.connection, dead_letter["id"], {}, same_people=True).stored == 1
    assert (store.find_patient().sex, set_aside.list_dead_letters(store.connection)) == ("male", [])


def test_the_commands_merge_unmerge_prune_and_erase(postgres, database_url, tmp_path):
    def run_aida(*arguments):
        return postgres(*arguments, AIDA_DATABASE_URL=database_url)

    now = datetime.now(UTC)
    lines = [
        build_event_line("note", days, patient, now, text="x")
        for days in (5, 50)
        for patient in "ab"
    ]
    run_aida("ingest", write_lines(tmp_path / "a.jsonl", lines))
    assert run_aida("prune", "--keep-days", 30)["rows"]["event"] == 2
    run_aida("patient", "merge", "a", "--into", "b")
    assert len(run_aida("history", "b")["events"]) == 2
    run_aida("patient", "unmerge", "a")
    assert postgres.run("patient", "erase", "a", AIDA_DATABASE_URL=database_url).returncode == 2
    erased = run_aida("patient", "erase", "a", "--yes")
    assert erased["rows"]["event"] == 1
    assert erased["identifiers"] == [{"issuer": "local", "value": "a"}]
    assert len(run_aida("history", "b")["events"]) == 1


def test_erasing_an_unknown_identifier_reports_that_it_is_blocked(postgres, database_url):
    process = postgres.run("patient", "erase", "mistyped", "--yes", AIDA_DATABASE_URL=database_url)
    assert process.returncode == 3 and "aida patient readmit" in process.stdout
    assert postgres("patient", "readmit", "mistyped", AIDA_DATABASE_URL=database_url)["readmitted"]


def test_history_shows_times_in_the_site_time_zone(postgres, database_url, tmp_path):
    variables = {"AIDA_DATABASE_URL": database_url, "AIDA_TIMEZONE": "Europe/Berlin"}
    note = {"kind": "note", "patient": "a", "occurred_at": "2026-06-15", "text": "x"}
    postgres("ingest", write_lines(tmp_path / "a.jsonl", [note]), **variables)
    output = postgres.run("history", "a", "--as-of", "2026-07-01", **variables).stdout
    assert "2026-06-15 00:00" in output


def test_an_empty_message_is_skipped_with_a_mapping_too(store):
    source_config = SourceConfig("local", "UTC", mapping="meds")
    load_result = receive(
        store.connection, "feed", source_config, [set_aside.Message("t", "0", b"")]
    )
    assert (load_result.faults, load_result.skipped) == ([], {"an empty file or message": 1})
