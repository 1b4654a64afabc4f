"""An issuer holds the resources of one FHIR server."""

import json
from datetime import UTC

import pytest

from aida_core.errors import InvalidInputError
from aida_history.ingest.files import ingest_paths
from aida_history.ingest.loader import LoadOptions
from aida_history.records import Site
from support import write_lines

NORTH, SOUTH = "https://north.example/fhir", "https://south.example/fhir"


def build_bundle(base_url, title):
    condition = {"resourceType": "Condition", "id": title, "code": {"text": title}}
    condition |= {"subject": {"reference": "Patient/1"}, "recordedDate": "2025-05-01"}
    drug = {"resourceType": "Medication", "id": "m", "code": {"text": title}}
    entries = [
        {"fullUrl": f"{base_url}/{resource['resourceType']}/{resource['id']}", "resource": resource}
        for resource in ({"resourceType": "Patient", "id": "1"}, condition, drug)
    ]
    return {"resourceType": "Bundle", "type": "collection", "entry": entries}


BUNDLES = [build_bundle(NORTH, "Asthma"), build_bundle(SOUTH, "HIV")]


def read_titles(store, issuer="local"):
    return sorted(event.title for event in store.read_events("1", f"fhir:{issuer}"))


def write_manifest(directory, base_url, name="manifest.json"):
    return write_lines(directory / name, [{"request": f"{base_url}/$export", "output": []}])


@pytest.mark.parametrize(
    "loads",
    [
        [BUNDLES],
        [BUNDLES[:1], BUNDLES[1:]],
        [[{"resourceType": "Bundle", "entry": [{"resource": bundle} for bundle in BUNDLES]}]],
    ],
    ids=["one load", "separate loads", "nested"],
)
def test_a_second_server_is_rejected_until_it_has_its_own_issuer(store, loads):
    assert sum(store.load(*bundles).rejected for bundles in loads) == 3
    assert all("--issuer" in rejection.reason for rejection in store.rejections)
    assert store.connection.execute("SELECT title FROM drug").fetchall() == [("Asthma",)]
    assert store.load(BUNDLES[1], issuer="south").rejected == 0
    assert store.load(BUNDLES[0]).rejected == 0
    assert (read_titles(store), read_titles(store, "south")) == (["Asthma"], ["HIV"])


def test_a_feed_rejects_a_second_server(store):
    assert len(store.feed(*map(json.dumps, BUNDLES)).faults) == 3
    assert read_titles(store) == ["Asthma"]


def test_a_declared_url_is_the_same_server(store, tmp_path):
    store.load(BUNDLES[0])
    site = Site("local", UTC, aliases={SOUTH: "local"})
    path = write_lines(tmp_path / "moved.jsonl", BUNDLES[1:])
    assert ingest_paths(store.connection, [path], site, store.rejections.append).rejected == 0
    assert read_titles(store) == ["Asthma", "HIV"]


def test_a_dry_run_registers_no_server(store, tmp_path):
    paths = write_lines(tmp_path / "a.jsonl", BUNDLES[1:]), write_manifest(tmp_path, SOUTH)
    store.load_paths(*paths, options=LoadOptions("local", dry_run=True))
    assert store.load(BUNDLES[0]).rejected == 0


def test_a_second_servers_manifest_is_refused(store, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"resourceType": "Patient", "id": "1"}])
    north, south = (
        write_manifest(tmp_path, NORTH),
        write_manifest(tmp_path, SOUTH, "manifest2.json"),
    )
    with pytest.raises(InvalidInputError, match="--issuer"):
        store.load_paths(path, south, north)
    assert store.load_paths(path, north).stored == 1
    with pytest.raises(InvalidInputError, match="--issuer"):
        store.load_paths(path, south)
