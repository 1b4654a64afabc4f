import gzip
import json
from base64 import b64encode
from contextlib import nullcontext
from datetime import UTC, datetime
from itertools import permutations

import pytest

from aida_core.errors import NotFoundError
from aida_gateway.http.cds.matching import match_stored_patient
from aida_history.database.connections import fetch_scalar
from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_history.formats.fhir import bundles
from aida_history.records import Site
from aida_preprocess.schema.code_systems import ICD10
from messages import build_cda_document
from support import require_public_data, write_lines

PATIENT = {"resourceType": "Patient", "id": "1", "identifier": [{"system": "mrn", "value": "p"}]}


def build_resource(kind, reference="Patient/1", **fields):
    head = {"resourceType": kind, "id": "r", "subject": {"reference": reference}}
    times = dict.fromkeys(["effectiveDateTime", "recordedDate", "date"], "2025-05-01T10:00:00Z")
    return head | times | {"code": {"text": "x"}} | fields


def build_verification_status(code):
    return {"verificationStatus": {"coding": [{"code": code}]}}


@pytest.mark.parametrize(
    "reference",
    ["Patient/1", "Patient/1/_history/2", "Patient?identifier=mrn%7Cp"],
)
def test_a_result_before_its_patient_reaches_them(store, reference):
    store.load(
        build_resource("Observation", reference, valueQuantity={"value": 0.01, "comparator": "<"})
    )
    store.load(PATIENT)
    assert [(event.value, event.comparator) for event in store.read_events("p", "mrn")] == [
        (0.01, "<")
    ]


def test_a_resource_id_is_not_a_record_number(store):
    store.load(PATIENT)
    assert store.find_patient("1") is None
    assert store.find_patient("1", "fhir:local") is not None


def test_a_shared_social_security_number_joins_nobody(store):
    number = {"system": "http://hl7.org/fhir/sid/us-ssn", "value": "999-99-9999"}
    store.load(*({"resourceType": "Patient", "id": i, "identifier": [number]} for i in "12"))
    assert len(store.find_patient("1", "fhir:local").subject_ids) == 1


@pytest.mark.parametrize("withdrawn", ["entered-in-error", "refuted"])
def test_a_withdrawn_condition_stays_out_after_a_replay(store, withdrawn):
    confirmed = build_resource("Condition", **build_verification_status("confirmed"))
    store.load(
        PATIENT,
        confirmed,
        build_resource("Condition", **build_verification_status(withdrawn)),
        confirmed,
    )
    assert store.read_events("p", "mrn") == []


def test_an_id_that_another_patient_has_is_rejected_unless_it_is_a_later_version(store):
    store.load(PATIENT, build_resource("Condition", meta={"versionId": "1"}))
    assert store.load(build_resource("Condition", "Patient/2")).rejected == 1
    assert len(store.read_events("p", "mrn")) == 1
    store.load(build_resource("Condition", "Patient/2", meta={"versionId": "2"}))
    assert (len(store.read_events("p", "mrn")), len(store.read_events("2", "fhir:local"))) == (0, 1)


def test_ranges_flags_specialty_and_notes_are_kept(store):
    note = {
        "contentType": "text/plain; charset=cp1251",
        "data": b64encode("кашель".encode("cp1251")).decode(),
    }
    store.load(
        PATIENT,
        build_resource(
            "Observation",
            valueQuantity={"value": 9, "unit": "g/dL"},
            referenceRange=[
                {"low": {"value": 12, "unit": "g/dL"}, "high": {"value": 160, "unit": "g/L"}}
            ],
            interpretation=[{"coding": [{"code": "LL"}]}],
        ),
        build_resource("DocumentReference", content=[{"attachment": note}]),
        build_resource("DiagnosticReport", conclusion="Normal ECG"),
        build_resource(
            "Encounter",
            period={"start": "2025-05-01T10:00:00Z"},
            serviceType={"text": "Cardiology"},
        ),
    )
    lab, document, report, visit = store.read_events("p", "mrn")
    assert (lab.low, lab.high, lab.flag) == (12, None, "low")
    assert (document.text, report.text, visit.specialty) == ("кашель", "Normal ECG", "Cardiology")


def test_synthea_loads_whole_and_no_case_sees_its_own_diagnosis(store):
    directory = require_public_data("synthea-r4")
    sources = {
        path.name.split(".")[0]: gzip.decompress(path.read_bytes()).splitlines()
        for path in directory.glob("*.ndjson.gz")
    }
    report = store.load_paths(*directory.glob("*.ndjson.gz"))
    assert (report.rejected, report.skipped.total()) == (0, len(sources["DiagnosticReport"]))
    assert report.stored + report.skipped.total() == sum(map(len, sources.values()))
    people = fetch_scalar(
        store.connection, "SELECT count(DISTINCT linked(subject_id)) FROM demographics"
    )
    assert people == len(sources["Patient"])

    source = next(
        observation
        for observation in map(json.loads, sources["Observation"])
        if "valueQuantity" in observation
    )
    patient = source["subject"]["reference"].removeprefix("urn:uuid:")
    events = store.read_events(patient, as_of=datetime(2030, 1, 1, tzinfo=UTC), window_days=40_000)
    assert source["valueQuantity"]["value"] in [event.value for event in events]

    examples = list(read_stored_examples(store.connection, 730, demo=False))
    assert len(examples) > 4000
    for example in examples[::10]:
        case = example.read()
        assert all(event.known_at <= case.as_of for event in case.history)
        assert {event.kind for event in case.history if event.present} <= {"vital", "lab"}


@pytest.mark.parametrize("encounter_id", ["e", "V100"])
def test_no_resource_leaks_a_visits_own_diagnosis(store, encounter_id):
    def build_concept(code, system=None):
        return {"coding": [{"code": code, "system": system}]}

    by_id = {"encounter": {"reference": "Encounter/e"}}
    by_number = {"encounter": {"reference": "Encounter?identifier=urn:v|V100"}}
    icd = build_concept("J18.9", "http://hl7.org/fhir/sid/icd-10")
    store.load(
        PATIENT,
        build_resource(
            "Encounter",
            id="e",
            identifier=[{"value": "V100"}],
            period={"start": "2025-05-01T09:00:00Z"},
        ),
        build_resource("Observation", id="crp", valueInteger=90, **by_number),
        build_resource("Observation", valueCodeableConcept=icd, **by_id),
        build_resource(
            "DiagnosticReport",
            id="a",
            category=[build_concept("18842-5")],
            conclusion="J18.9",
            **by_id,
        ),
        build_resource(
            "DiagnosticReport", id="b", code=build_concept("34117-2"), conclusion="J18.9", **by_id
        ),
        build_resource(
            "Condition", code=icd, recordedDate=None, onsetDateTime="2025-04-20", **by_number
        ),
    )
    assert [
        (event.value, event.present)
        for event in store.read_events("p", "mrn", encounter_id=encounter_id)
    ] == [(90, True)]
    assert [
        example.code.code for example in read_stored_examples(store.connection, 730, demo=False)
    ] == ["J18.9"]


def build_patient(patient_id, *identifiers):
    return {"resourceType": "Patient", "id": patient_id, "identifier": list(identifiers)}


def build_condition(condition_id, code, reference="Patient/1", **fields):
    concept = {"coding": [{"system": ICD10, "code": code}]}
    return build_resource("Condition", reference, id=condition_id, code=concept, **fields)


def read_codes(store, value="1", issuer="fhir:local", **options):
    return sorted(event.code for event in store.read_events(value, issuer, **options) if event.code)


@pytest.mark.parametrize(
    ("identifier_type", "expected"), [(None, ["J45"]), ({"text": "MRN"}, ["C50", "J45"])]
)
@pytest.mark.parametrize("step", [1, -1])
def test_only_a_record_number_joins_two_patients(store, identifier_type, expected, step):
    shared = {"system": "s", "value": "7", "type": identifier_type}
    for patient_id, code in [("1", "J45"), ("2", "C50")][::step]:
        condition = build_condition(code, code, f"Patient/{patient_id}")
        store.load(build_patient(patient_id, shared), condition)
    assert read_codes(store) == expected


@pytest.mark.parametrize("step", [1, -1])
def test_a_second_cda_identifier_joins_no_patients(store, step):
    for number in "12"[::step]:
        ids = f'<id root="1.2" extension="{number}"/><id root="1.3" extension="family"/>'
        document = build_cda_document(number).replace('<id root="1.2" extension="p"/>', ids)
        assert store.load_text(document).rejected == 0
    assert len(store.find_patient("1", "urn:oid:1.2").subject_ids) == 1


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_an_encounters_principal_diagnosis_is_its_label_in_any_order(store, order):
    undated = {"recordedDate": None, "onsetDateTime": "2025-04-20"}
    resources = [
        build_resource(
            "Encounter",
            id="e",
            period={"start": "2025-05-01T09:00:00Z", "end": "2025-05-01T11:00:00Z"},
            reasonCode=[{"text": "Abdominal pain"}],
            diagnosis=[
                {"condition": {"reference": "Condition/b"}, "rank": 2},
                {"condition": {"reference": "Condition/a"}, "rank": 1},
            ],
        ),
        build_condition("a", "K35.8", **undated),
        build_condition("b", "I10", **undated),
    ]
    store.load(PATIENT)
    for index in order:
        store.load(resources[index])
    [example] = read_stored_examples(store.connection, 730, demo=False)
    assert (example.code.code, example.read().history) == ("K35.8", [])
    diagnoses = [event for event in store.read_events("p", "mrn") if event.code]
    assert {(event.encounter_id, event.known_at.hour) for event in diagnoses} == {("e", 11)}


@pytest.mark.parametrize("step", [1, -1])
def test_a_chief_complaint_becomes_its_visits_complaints(store, step):
    encounter = {"encounter": {"reference": "Encounter/e"}}
    complaint = {"code": {"coding": [{"code": "8661-1"}]}, "valueString": "Wheeze", **encounter}
    store.load(PATIENT, build_condition("c", "J45", **encounter))
    for line in [
        build_resource("Encounter", id="e", period={"start": "2025-05-01T09:00:00Z"}),
        build_resource("Observation", **complaint),
    ][::step]:
        store.load(line)
    [example] = read_stored_examples(store.connection, 730, demo=False)
    assert example.read().complaints == "Wheeze"


def test_an_onset_is_not_a_known_time_and_a_lab_is_known_a_day_later(store):
    onset = {"recordedDate": None, "onsetDateTime": "2025-01-01"}
    store.load(
        PATIENT,
        build_condition("a", "C34", meta={"lastUpdated": "2025-04-01"}, **onset),
        build_condition("b", "C50", **onset),
        build_resource("Observation", code={"coding": [{"code": "lab"}]}),
    )
    as_of = [datetime(2025, month, day, tzinfo=UTC) for month, day in ((3, 1), (5, 2), (5, 3))]
    assert [read_codes(store, as_of=time) for time in as_of] == [[], ["C34"], ["C34", "lab"]]


@pytest.mark.parametrize("step", [1, -1])
def test_the_later_update_wins_whatever_its_version_id(store, step):
    store.load(PATIENT)
    for code, version_id, updated in [("J18", "9", "2025-05-01"), ("J20", "2", "2025-05-02")][
        ::step
    ]:
        meta = {"versionId": version_id, "lastUpdated": updated}
        store.load(build_condition("c", code, meta=meta))
    assert read_codes(store) == ["J20"]


def test_a_resource_returns_after_a_bulk_deletion_but_a_replay_does_not(store):
    entry = {"request": {"method": "DELETE", "url": "Condition/c"}}
    deletion = {"resourceType": "Bundle", "type": "transaction", "entry": [entry]}
    first, second = (
        build_condition("c", "J18", meta={"lastUpdated": f"2025-05-0{day}"}) for day in "12"
    )
    codes = []
    for line in (first, deletion, first, second, deletion):
        store.load(PATIENT, line)
        codes.append(read_codes(store))
    assert codes == [["J18"], [], [], ["J18"], ["J18"]]


def test_a_placeholder_supersedes_the_diagnosis_with_its_id(store):
    store.load(PATIENT, build_condition("r", "J18"))
    report = store.load(build_resource("Condition", code={"text": "No known problems"}))
    assert report.skipped == {"Condition that states that none is known": 1}
    assert store.read_events("p", "mrn") == []


@pytest.mark.parametrize("systems", [(), ("s",)])
def test_a_hook_finds_its_patient_only_by_a_record_number(store, systems):
    identifier = {"system": "s", "value": "7"}
    store.load(build_patient("1", identifier))
    site = Site("local", UTC, record_number_systems=systems)
    [(_, sent)] = bundles.convert(build_patient("2", identifier), site)
    with nullcontext() if systems else pytest.raises(NotFoundError):
        assert match_stored_patient(store.connection, sent, "test")[0] == ("s", "7")


def test_a_correction_crosses_a_merge(store):
    link = {"type": "replaced-by", "other": {"reference": "Patient/2"}}
    store.load(PATIENT, build_condition("c", "J18", meta={"lastUpdated": "2025-05-01"}))
    store.load(build_patient("2"), PATIENT | {"link": [link]})
    store.load(build_condition("c", "J20", "Patient/2", meta={"lastUpdated": "2025-05-02"}))
    assert (store.rejections, read_codes(store)) == ([], ["J20"])


@pytest.mark.parametrize("step", [1, -1])
def test_a_cda_replacement_retracts_its_parent_in_any_order(store, step):
    parent = '<parentDocument><id root="1.3" extension="1"/></parentDocument>'
    header = f'<relatedDocument typeCode="RPLC">{parent}</relatedDocument>'
    for document in [
        build_cda_document(1),
        build_cda_document(2, header=header).replace("13.2", "14.2"),
    ][::step]:
        store.load_text(document)
    assert [event.value for event in store.read_events("p", "urn:oid:1.2")] == [14.2]


@pytest.mark.parametrize(
    ("request_url", "expected"),
    [
        ("https://EHR.example/fhir/$export?_type=Condition", ["I10"]),
        ("https://ehr.example/fhir/Group/7/%24export", ["I10"]),
        ("https://other.example/fhir/Patient/$export", []),
    ],
)
def test_a_bulk_manifest_declares_the_base_url_of_its_server(store, request_url, expected):
    manifest = store.directory / "manifest.json"
    manifest.write_text(json.dumps({"request": request_url, "output": []}))
    condition = build_condition("c", "I10", "https://ehr.example/fhir/Patient/1")
    export = write_lines(store.directory / "export.ndjson", [build_patient("1"), condition])
    report = store.load_paths(export, manifest)
    assert (read_codes(store), report.rejected) == (expected, 1 - len(expected))


@pytest.mark.parametrize(
    ("system", "expected"),
    [("http://h.example/sid/mrn", ["B20", "I10"]), ("http://mrn.example/member", ["I10"])],
)
def test_a_system_that_is_named_mrn_holds_record_numbers(store, system, expected):
    for patient_id, code in (("1", "I10"), ("2", "B20")):
        patient = build_patient(patient_id) | {"identifier": [{"system": system, "value": "7"}]}
        store.load(patient, build_condition(code, code, f"Patient/{patient_id}"))
    assert sorted(read_codes(store)) == expected


def test_a_superseded_document_is_retracted_and_reported_as_skipped(store):
    content = [{"attachment": {"contentType": "text/plain", "data": b64encode(b"Seen").decode()}}]
    document = build_resource("DocumentReference", date="2025-05-01", content=content)
    store.load(document | {"status": "current"})
    assert len(store.read_events("1", "fhir:local")) == 1
    report = store.load(document | {"status": "superseded"})
    assert report.skipped == {"DocumentReference with the status superseded": 1}
    assert not store.read_events("1", "fhir:local")
