"""Loading documents of every format, in any order, and the resulting history."""

import gzip
import json
import os
import signal
import subprocess
from base64 import b64encode
from datetime import UTC, datetime
from itertools import permutations

import psutil
import pytest

from aida_core.errors import InvalidInputError
from aida_history.database.connections import fetch_scalar
from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_history.formats import native
from aida_history.formats.fhir import bundles
from aida_history.ingest.documents import split_into_chunks
from aida_history.ingest.loader import LoadOptions
from aida_history.patients.timeline import read_undated
from aida_history.records import Site
from aida_preprocess.schema.codes import ICD10, get_system_family
from messages import (
    build_admission_message,
    build_cda_document,
    build_fhir_resource,
    build_result_message,
)
from support import SCRIPTS, build_event_line, wait_until, write_lines

PATIENT = {"resourceType": "Patient", "id": "1", "identifier": [{"system": "H", "value": "p"}]}


def build_bundle(*entries):
    return {"resourceType": "Bundle", "type": "transaction", "entry": list(entries)}


def test_records_keep_the_names_and_digests_that_databases_hold():
    site = Site("local", UTC)
    lab = {"kind": "lab", "occurred_at": "2025-05-01", "code": "k", "value": 4, "unit": "K/uL"}
    condition = build_fhir_resource(
        "Condition", id=None, recordedDate="2025-05-01", effectiveDateTime=None
    )
    records = [
        native.convert({"patient": "p"} | lab, site),
        native.convert({"kind": "patient", "patient": "p", "sex": "f"}, site),
        bundles.convert(condition, site)[0][1],
    ]
    assert [(record.key.hex()[:8], record.digest) for record in records] == [
        ("5b3ae7c2", 6573821427190666149),
        ("0ae336d2", 235500706290361654),
        ("d1674ecf", -3357628344308436034),
    ]


NOTE = {"contentType": "text/plain", "data": "aGk=", "creation": "2024-01-03"}


@pytest.mark.parametrize(
    ("kind", "fields", "digest"),
    [
        (
            "DocumentReference",
            {"context": {"period": {"start": "2024-01-01"}}, "content": [{"attachment": NOTE}]},
            -5982288832262238698,
        ),
        (
            "Observation",
            {
                "valueQuantity": {"value": 4, "unit": " g", "code": " "},
                "referenceRange": [{"low": {"value": 1, "unit": "g "}}],
            },
            -6410577264674937156,
        ),
        (
            "Encounter",
            {"period": {"start": "2024-01-01"}, "reasonCode": [{"text": "a "}, {"text": " b"}]},
            1511385180000895424,
        ),
        (
            "Condition",
            {"code": {"text": " ", "coding": [{"code": "1", "display": "a"}]}},
            3986620481289791388,
        ),
    ],
)
def test_fhirs_rare_forms_keep_their_digests(kind, fields, digest):
    [(_, record)] = bundles.convert(build_fhir_resource(kind, **fields), Site("local", UTC))
    assert record.digest == digest


def test_a_bundles_references_resolve_inside_it(store):
    uuid = "urn:uuid:5f0c2a4e-0000-4000-8000-000000000001"
    drug = {"resourceType": "Medication", "id": "m", "code": {"text": "Aspirin"}}
    order = build_fhir_resource(
        "MedicationRequest", uuid, medicationReference={"reference": "Medication/m"}
    )
    foreign = build_fhir_resource("Condition", "https://other.example/Patient/1")
    document = build_bundle(
        {"resource": order},
        {"fullUrl": uuid, "resource": PATIENT},
        {"resource": drug},
        {"fullUrl": "https://own.example/Condition/r", "resource": foreign},
        {"resource": build_fhir_resource("Observation", uuid, effectiveDateTime="2000-15-31")},
    )
    report = store.load_text(json.dumps(document, indent=2), "a.json")
    assert [event.title for event in store.read_events("p", "H")] == ["Aspirin"]
    assert (report.stored, report.rejected) == (4, 1)
    assert "entry 5: effectiveDateTime" in str(store.rejections[0])


@pytest.mark.parametrize("step", [1, -1])
def test_a_deletion_needs_no_subject_and_holds_in_any_order(store, step):
    deletion = build_bundle({"request": {"method": "DELETE", "url": "Condition/r"}})
    for resource in [
        PATIENT,
        *[build_fhir_resource("Condition"), deletion][::step],
        build_fhir_resource("Condition"),
    ]:
        assert store.load(resource).rejected == 0
    assert store.read_events("p", "H") == []


@pytest.mark.parametrize("step", [1, -1])
def test_an_event_gets_its_visits_time_and_its_drugs_name_from_any_file(store, step):
    period = {"start": "2025-05-01T09:00:00Z", "end": "2025-05-03T09:00:00Z"}
    undated = dict.fromkeys(["effectiveDateTime", "recordedDate"])
    linked_fields = {"encounter": {"reference": "Encounter/r"}, **undated}
    store.load(PATIENT, build_fhir_resource("Condition", id="alone", **undated))
    for resource in [
        build_fhir_resource(
            "MedicationRequest", medicationReference={"reference": "Medication/m"}, **linked_fields
        ),
        build_fhir_resource("Encounter", period=period),
        {"resourceType": "Medication", "id": "m", "code": {"text": "Aspirin"}},
    ][::step]:
        store.load(resource)
    order, _ = store.read_events("p", "H")
    assert (order.title, order.occurred_at.day, order.known_at.day) == ("Aspirin", 1, 3)
    assert len(read_undated(store.connection, store.find_patient("p", "H").subject_ids)) == 1


@pytest.mark.parametrize(
    ("change", "days"),
    [
        ({"status": "entered-in-error"}, []),
        ({"period": {"start": "2025-05-02", "end": "2025-05-03"}}, [2, 2]),
    ],
)
def test_an_event_follows_its_visits_correction(store, change, days):
    visit = build_fhir_resource("Encounter", period={"start": "2025-05-01", "end": "2025-05-03"})
    undated = build_fhir_resource(
        "Condition", encounter={"reference": "Encounter/r"}, recordedDate=None
    )
    store.load(PATIENT, visit, undated)
    store.load(visit | change)
    assert [event.occurred_at.day for event in store.read_events("p", "H")] == days


def test_a_drug_is_stored_once(store):
    drug = {"resourceType": "Medication", "id": "m", "code": {"text": "Aspirin"}}
    assert store.load(drug, drug).stored == 1
    reload_report = store.load(drug)
    assert (reload_report.stored, reload_report.skipped) == (0, {"already stored": 1})


def test_a_resource_that_is_restored_after_its_deletion_stands(store):
    request = {"method": "DELETE", "url": "Condition/r"}
    deletion = build_bundle({"request": request, "response": {"etag": 'W/"2"'}})
    store.load(PATIENT, build_fhir_resource("Condition", meta={"versionId": "3"}), deletion)
    assert len(store.read_events("p", "H")) == 1


@pytest.mark.parametrize("kind", ["observation", "OBSERVATION", "Observation ", None])
def test_a_misspelt_resource_type_is_rejected_not_skipped(store, kind):
    assert store.load(build_fhir_resource(kind)).rejected == 1


def test_a_long_note_is_split_between_words_in_fhir_and_hl7(store):
    text = " ".join(["wheeze"] * 15_000)
    data = b64encode(text.encode()).decode()
    content = [{"attachment": {"contentType": "text/plain", "data": data}}]
    store.load(
        PATIENT, build_fhir_resource("DocumentReference", date="2025-05-01", content=content)
    )
    head = build_admission_message("p").replace("ADT^A08", "MDM^T02")
    store.load_text(f"{head}TXA|1|DS\rOBX|1|TX|||{text}\rOBR|1||o1|CT\rOBX|1|TX|||{text}\r")
    texts = [event.text for event in store.read_events("p", "H")]
    assert (len(texts), " ".join(texts)) == (6, " ".join([text] * 3))


def test_a_code_system_has_one_name_in_every_format(store):
    oid = "2.16.840.1.113883.6.103"
    coding = {"system": f"urn:oid:{oid}", "code": "401.9"}
    store.load(PATIENT, build_fhir_resource("Condition", code={"coding": [coding]}))
    store.load_text(build_admission_message("p") + f"DG1|1||401.9^^{oid}\r")
    assert [(event.code, event.original_code) for event in store.read_events("p", "H")] == [
        ("I10", "401.9")
    ] * 2


def test_an_hl7_time_of_only_an_hour_is_known_when_that_ends(store):
    store.load_text(build_admission_message("p") + "PR1|1||x||2025050108+02\r")
    [event] = store.read_events("p", "H")
    assert (f"{event.occurred_at:%H:%M}", f"{event.known_at:%H:%M}") == ("06:00", "06:59")


def test_every_file_in_a_directory_is_accounted_for(store, tmp_path):
    for name in ("export", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/lab.txt.gz").write_bytes(
        gzip.compress(build_result_message("p", 1).encode())
    )
    (tmp_path / "export/empty.ndjson").touch()
    for name, target in [("linked", "elsewhere"), ("loop", "export"), ("gone.csv", "none")]:
        (tmp_path / "export" / name).symlink_to(tmp_path / target)
    report = store.load_paths(tmp_path / "export")
    assert (report.stored, report.skipped) == (2, {"an empty file or message": 1})
    assert [rejection.file for rejection in store.rejections] == [str(tmp_path / "export/gone.csv")]


def test_a_million_empty_lines_are_skipped(store):
    assert store.load_text(json.dumps(PATIENT) + "\n" * 10**6).stored == 1


def test_a_partial_date_is_known_only_when_it_ends(store):
    condition = build_fhir_resource("Condition", recordedDate="2020-03")
    store.load(PATIENT | {"birthDate": "1980"}, condition)
    [event] = store.read_events("p", "H", window_days=9999)
    assert (event.occurred_at, event.known_at.day) == (datetime(2020, 3, 1, tzinfo=UTC), 31)


def test_an_absent_value_is_not_zero(store):
    store.load(PATIENT, build_fhir_resource("Observation", dataAbsentReason={"text": "haemolysed"}))
    assert [event.value for event in store.read_events("p", "H")] == [None]


def test_fhir_and_hl7_meet_with_one_value_and_one_unit(store):
    quantity = {"value": 5.1, "code": "10*3/uL"}
    store.load(PATIENT, build_fhir_resource("Observation", valueQuantity=quantity))
    store.load_text(build_result_message("p", "5,1", unit="K/uL"))
    assert [(event.value, event.unit) for event in store.read_events("p", "H")] == [
        (5.1, "10*3/uL")
    ] * 2


@pytest.mark.parametrize(("status", "left"), [("C", [2]), ("W", []), ("D", [])])
def test_an_hl7_result_is_corrected_or_withdrawn_in_any_order(store, status, left):
    for patient, order in enumerate(permutations(range(3))):
        first = build_result_message(f"p{patient}", 1)
        sent = [first, build_result_message(f"p{patient}", 2, status=status, day=2), first]
        store.load_text("".join(sent[index] for index in order).replace("\r", "\r\n"))
        assert [event.value for event in store.read_events(f"p{patient}", "H")] == left


def test_another_hospitals_patient_under_the_same_number_is_rejected_whole(store):
    other = build_result_message("p", 2, order="o2", born="20011130", sender="SOUTH")
    report = store.load_text(build_result_message("p", 1) + other + build_result_message("q", 3))
    assert (report.rejected, store.rejections[0].line) == (2, 5)
    assert [event.value for event in store.read_events("p", "H")] == [1]
    store.load_text(
        build_admission_message("p", born="19990909", day=3)
    )  # Its own hospital may correct it.
    assert store.find_patient("p", "H").birth_date == "1999-09-09"


def test_what_two_summaries_repeat_is_seen_once(store):
    for number in (1, 2):
        store.load_text(build_cda_document(number))
    assert fetch_scalar(store.connection, "SELECT count(*) FROM event WHERE kind = 'lab'") == 2
    assert [
        event.value for event in store.read_events("p", "urn:oid:1.2") if event.kind == "lab"
    ] == [13.2]


@pytest.mark.parametrize(
    ("old", "new"), [("401.9", "I10"), ("250.00", "E11.9"), ("813.42", "S52.5"), ("999999", None)]
)
def test_icd9_becomes_no_more_than_it_says_in_icd10(store, old, new):
    store.load(build_event_line("diagnosis", system="icd-9", code=old))
    [event] = store.read_events()
    assert (event.code[: len(new or old)], event.original_code) == (new or old, new and old)


@pytest.mark.parametrize("system", ["icd-10-cm", "ICD10CM", "ICD 10"])
def test_a_diagnosis_is_icd10_however_that_is_named(store, system):
    visit = build_event_line("visit", encounter_id="e", text="cough")
    store.load(visit, build_event_line("diagnosis", encounter_id="e", system=system, code="j069"))
    assert [(event.system, event.code) for event in store.read_events() if event.code] == [
        (ICD10, "J06.9")
    ]
    # As 0.1.0 stored it.
    store.connection.execute("UPDATE event SET system = %s, code = 'j069'", [system])
    [example] = read_stored_examples(store.connection, 730, demo=False)
    assert example.code == (ICD10, "J06.9")
    store.connection.execute("UPDATE event SET code = 'J06.9'")
    store.load(build_event_line("diagnosis", encounter_id="e", system=f"{ICD10}-cm", code="J06.9"))
    [example] = read_stored_examples(store.connection, 730, demo=False)
    assert (get_system_family(example.code.system), example.code.code) == (ICD10, "J06.9")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY e "x">]><ClinicalDocument>&e;</ClinicalDocument>', "DTD"),
        ("[" * 100_000, "not JSON"),
        ('{"resourceType":"Bundle","entry":[{"resource":' * 20 + "{}" + "}]}" * 20, "nested"),
        ("name;age", "not JSON, HL7 v2 or CDA"),
    ],
    ids=range(4),
)
def test_hostile_documents_are_refused_with_the_cause(store, content, cause):
    assert store.load_text(content).rejected == 1
    assert cause in store.rejections[0].reason


@pytest.mark.parametrize(("head", "lines"), [("{", True), ("{", False), ("MSH|^~\\&|", False)])
def test_a_2_gb_line_is_refused_unread(tmp_path, head, lines):
    (tmp_path / "huge").write_text(head)
    os.truncate(tmp_path / "huge", 2**31)
    with (tmp_path / "huge").open("rb") as file:
        *_, last = split_into_chunks("huge", file, Site("local", UTC), lines=lines)
        assert file.tell() < 2**27
    assert "MiB" in last.convert()[0].parts[0][1].reason


def test_a_dry_run_accounts_for_all_and_stores_nothing(store, tmp_path):
    path = write_lines(
        tmp_path / "a.jsonl", [build_event_line("note", text="x"), build_event_line("note")]
    )
    report = store.load_paths(path, options=LoadOptions("local", dry_run=True))
    assert (report.stored, report.rejected) == (1, 1)
    assert fetch_scalar(store.connection, "SELECT count(*) FROM identifier") == 0


def write_large_file(path, count, **fields):
    lines = [
        build_event_line("lab", id=n % 50, code="k", value=n, text="x" * 5000) for n in range(count)
    ]
    return write_lines(path, [event | fields for event in lines])


def test_workers_give_the_result_of_one(store, tmp_path):
    report = store.load_paths(write_large_file(tmp_path / "a.jsonl", 1500), workers=3)
    assert report.stored == 1500
    assert sorted(event.value for event in store.read_events()) == list(range(1450, 1500))


def test_no_worker_stores_a_conflicting_patients_events(store, tmp_path):
    patient = {"kind": "patient", "patient": "p", "sex": "f"}
    store.load(patient)
    path = write_large_file(tmp_path / "a.jsonl", 1500, id=None)
    path.write_text(json.dumps(patient | {"sex": "m"}) + "\n" + path.read_text())
    with pytest.raises(InvalidInputError, match="line 1:"):
        store.load_paths(path, workers=3)
    assert store.read_events() == []


def test_a_killed_load_leaves_no_process_and_resumes(postgres, store, database_url, tmp_path):
    def count_events():
        return fetch_scalar(store.connection, "SELECT count(*) FROM event")

    path = write_large_file(tmp_path / "a.jsonl", 8000, id=None)
    environment = postgres.environment | {"AIDA_DATABASE_URL": database_url}
    with subprocess.Popen(
        [SCRIPTS / "aida", "ingest", path, "--workers=2"], env=environment
    ) as run:
        wait_until(count_events)
        workers = psutil.Process(run.pid).children()
        run.send_signal(signal.SIGKILL)
    wait_until(
        lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers)
    )
    reload_report = postgres("ingest", path, AIDA_DATABASE_URL=database_url)
    assert (count_events(), reload_report["stored"] + reload_report["skipped"]) == (8000, 8000)
    assert reload_report["skipped"] > 0
