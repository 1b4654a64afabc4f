"""Public samples of every format, through `ingest` into Postgres."""

import csv
import gzip
import json
import shutil
from base64 import b64decode
from datetime import UTC, datetime

from aida_history.database.connections import fetch_scalar
from aida_history.ingest.files import ingest_paths
from aida_history.patients.timeline import read_undated
from aida_history.records import Site
from support import require_public_data

EVER = {"as_of": datetime(2400, 1, 1, tzinfo=UTC), "window_days": 200_000}
EXAMPLE_BASE_URLS = [
    "http://hl7.org/fhir",
    "https://example.com/base",
    "http://fhir.healthintersections.com.au/open",
]


def test_hl7s_fhir_examples_load(store):
    directory = require_public_data("formats/fhir-r4")
    site = Site("local", UTC, aliases=dict.fromkeys(EXAMPLE_BASE_URLS, "local"))
    report = ingest_paths(store.connection, [directory], site, store.rejections.append)
    assert store.rejections == []
    assert all(
        reason.split()[0] not in ("Condition", "Encounter", "Patient") for reason in report.skipped
    )
    glucose = json.loads((directory / "observation-example-f001-glucose.json").read_bytes())
    [event] = (
        event
        for event in store.read_events("f001", "fhir:local", **EVER)
        if event.code == "15074-8"
    )
    assert (event.value, event.flag) == (glucose["valueQuantity"]["value"], "high")
    # Results with no time of their own take their report's; a contained patient has a number.
    assert "35200-5" in {event.code for event in store.read_events("pat2", "fhir:local", **EVER)}
    assert len(store.read_events("12345", "http://acmehealthcare/org/mrns", **EVER)) == 12
    undated = read_undated(
        store.connection, store.find_patient("example", "fhir:local").subject_ids
    )
    assert "Asthma" in [row["title"] for row in undated]
    assert ingest_paths(store.connection, [directory], site, store.rejections.append).stored == 0


def test_hl7_messages_and_cda_documents_load(store):
    directories = [require_public_data("formats/hl7v2"), require_public_data("formats/ccda")]
    assert store.load_paths(*directories).stored > 50
    assert store.rejections == []
    assert (
        store.find_patient("56789", "BCBS").subject_ids
        == store.find_patient("12345", "BCBS").subject_ids
    )
    assert 182 in [event.value for event in store.read_events("555-44-4444", "ELAB-3", **EVER)]
    assert store.find_patient("98765432", "urn:oid:1.3.6.1.4.1.16517.1").birth_date == "1950-12-19"
    assert store.load_paths(*directories).stored == 0


def test_synthea_bundles_hold_what_its_ndjson_holds(store):
    directory = require_public_data("synthea-r4/bundles")
    store.load_paths(directory)
    assert store.rejections == []
    for path in directory.iterdir():
        resources = [entry["resource"] for entry in json.loads(path.read_bytes())["entry"]]
        events = store.read_events(resources[0]["id"], **EVER)
        for kind, name in (("visit", "Encounter"), ("diagnosis", "Condition")):
            expected = sum(resource["resourceType"] == name for resource in resources)
            assert sum(event.kind == kind for event in events) == expected


def test_a_bulk_exports_notes_are_decoded(store):
    directory = require_public_data("synthea-bulk-notes")
    lines = {
        path.name.split(".")[0]: gzip.decompress(path.read_bytes()).splitlines()
        for path in directory.iterdir()
    }
    # Synthea marks every note but a patient's latest as superseded.
    notes = [json.loads(line) for line in lines["DocumentReference"]]
    superseded_count = sum(note["status"] == "superseded" for note in notes)
    report = store.load_paths(directory)
    assert (report.rejected, report.skipped.total()) == (0, superseded_count)
    assert report.stored == sum(map(len, lines.values())) - superseded_count
    source = next(note for note in notes if note["status"] == "current")
    text = b64decode(source["content"][0]["attachment"]["data"]).decode().strip()
    patient = source["subject"]["reference"].removeprefix("Patient/")
    assert text in [event.text for event in store.read_events(patient, **EVER)]


def test_mimic_loads_with_icd9_mapped_and_kept(store, tmp_path):
    directory = require_public_data("mimic-iv-demo") / "hosp"
    # Without the two long tables, which the converter's own tests cover.
    ignore_patterns = shutil.ignore_patterns("labevents*", "prescriptions*")
    report = store.load_paths(shutil.copytree(directory, tmp_path / "hosp", ignore=ignore_patterns))
    assert (report.stored, report.rejected) == (100 + 275 + 4506 + 722, 0)
    with gzip.open(directory / "diagnoses_icd.csv.gz", "rt") as file:
        expected = sum(row["icd_code"] == "4019" for row in csv.DictReader(file))
    query = "SELECT count(*) FROM event WHERE code = 'I10' AND original_code = '4019'"
    assert fetch_scalar(store.connection, query) == expected > 0
