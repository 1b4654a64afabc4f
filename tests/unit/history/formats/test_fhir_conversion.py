"""Conversion of FHIR resources and bundles to records."""

import json
from datetime import UTC, datetime

import orjson
import pytest

from aida_history.formats.fhir.bundles import convert
from aida_history.formats.fhir.events import READERS
from aida_history.formats.fhir.resources import convert_line
from aida_history.records import (
    NO_SUBJECT,
    UNKNOWN_TIME,
    Identifier,
    Record,
    RecordStatus,
    Rejected,
    Site,
)
from aida_preprocess.schema.code_systems import ICD10, LOINC, SNOMED
from aida_preprocess.schema.events import Kind

SITE = Site("local", UTC)
NORTH, SOUTH = "https://north.example/fhir", "https://south.example/fhir"
LOCAL_PATIENT = Identifier("fhir:local", "1")
MODIFIER = {"modifierExtension": [{"url": "https://example.org/negated", "valueBoolean": True}]}
ICD10_GM = "http://fhir.de/CodeSystem/bfarm/icd-10-gm"
UUID = "5f0c2a4e-0000-4000-8000-000000000001"


def build_concept(code, system=None, **fields):
    return {"coding": [{"system": system, "code": code, **fields}]}


def build_resource(resource_type, subject="Patient/1", **fields):
    return {
        "resourceType": resource_type,
        "id": "r",
        "subject": {"reference": subject},
        "code": {"text": "x"},
        "medicationCodeableConcept": {"text": "x"},
        "effectiveDateTime": "2025-05-01T10:00:00Z",
        "recordedDate": "2025-05-01T10:00:00Z",
    } | fields


def build_bundle(*entries, **fields):
    """Each entry is a pair of `fullUrl` and resource."""
    entry_list = [{"fullUrl": url, "resource": resource} for url, resource in entries]
    return {"resourceType": "Bundle", "entry": entry_list, **fields}


def convert_all(resource, site=SITE):
    return [converted for _, converted in convert(resource, site)]


def convert_one(resource, site=SITE):
    [converted] = convert_all(resource, site)
    return converted


@pytest.mark.parametrize("path", ["Patient/1", f"Patient/{UUID}", "Patient/1/_history/2"])
def test_an_undeclared_server_is_rejected(path):
    rejected = convert_one(build_resource("Condition", f"{SOUTH}/{path}"))
    assert rejected.subject is None
    assert "AIDA_ISSUER_ALIASES=BASE_URL=local" in rejected.reason
    assert "south" not in rejected.reason


@pytest.mark.parametrize(
    ("site", "issuer"),
    [
        (Site("local", UTC, aliases={NORTH: "local"}), "fhir:local"),
        (Site("local", UTC, aliases={"HTTPS://North.example/fhir/": "north"}), "fhir:north"),
        (Site(NORTH, UTC), f"fhir:{NORTH}"),
    ],
)
def test_a_declared_server_gives_its_issuer(site, issuer):
    record = convert_one(build_resource("Condition", f"{NORTH}/Patient/1"), site)
    assert record.subject == (issuer, "1")


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ("Patient/1", LOCAL_PATIENT),
        (f"{NORTH}/Patient/1", LOCAL_PATIENT),
        (f"{SOUTH}/Patient/1", (f"fhir:{SOUTH}", "1")),
        (f"{SOUTH}/Patient/{UUID}", (SOUTH, UUID)),
    ],
)
def test_a_bundle_from_one_server_is_the_source(subject, expected):
    bundle = build_bundle((f"{NORTH}/Condition/r", build_resource("Condition", subject)))
    assert convert_one(bundle).subject == expected


def test_a_bundle_from_two_servers_keeps_their_patients_and_ids_apart():
    patient, condition = {"resourceType": "Patient", "id": "1"}, build_resource("Condition")
    entries = [
        (f"{base_url}/{path}", resource)
        for base_url in (SOUTH, NORTH)
        for path, resource in (("Patient/1", patient), ("Condition/r", condition))
    ]
    records = convert_all(build_bundle(*entries))
    south, north = (f"fhir:{SOUTH}", "1"), (f"fhir:{NORTH}", "1")
    assert [record.subject for record in records] == [south, south, north, north]
    assert len({record.key for record in records}) == 4
    search = build_bundle(*entries, link=[{"relation": "self", "url": f"{NORTH}/Condition?a=b"}])
    subjects = [record.subject for record in convert_all(search)]
    assert subjects == [south, south, LOCAL_PATIENT, LOCAL_PATIENT]


@pytest.mark.parametrize("patient_url", ["", f"{NORTH}/Patient/1"])
def test_a_relative_reference_stays_on_its_entrys_server(patient_url):
    bundle = build_bundle(
        (patient_url, {"resourceType": "Patient", "id": "1"}),
        (f"{SOUTH}/Condition/r", build_resource("Condition")),
    )
    assert isinstance(convert_all(bundle)[1], Rejected)


def test_another_servers_visit_and_drug_are_not_the_local_ones():
    order = build_resource(
        "MedicationRequest",
        encounter={"reference": f"{SOUTH}/Encounter/e"},
        medicationCodeableConcept=None,
        medicationReference={"reference": f"{SOUTH}/Medication/m"},
    )
    [event] = convert_one(build_bundle((f"{NORTH}/MedicationRequest/r", order))).events
    assert (event.encounter_id, event.code) == (f"{SOUTH}|e", f"{SOUTH}|m")


@pytest.mark.parametrize(
    ("identifier", "is_record_number"),
    [
        ({"system": "s"}, False),
        ({}, False),
        ({"system": "s", "type": build_concept("NIIP")}, False),
        ({"system": "s", "type": build_concept("MR")}, True),
        ({"system": "s", "type": {"text": "MRN"}}, True),
        ({"system": "urn:oid:1.2"}, True),
        ({"system": "aliased"}, True),
        ({"system": "local"}, True),
    ],
)
def test_only_record_numbers_are_verified_aliases(identifier, is_record_number):
    site = Site("local", UTC, aliases={"H": "aliased"}, record_number_systems=("1.2",))
    patient = {"resourceType": "Patient", "id": "1", "identifier": [identifier | {"value": "7"}]}
    record = convert_one(patient, site)
    assert record.unverified_aliases == (() if is_record_number else record.person.aliases)


def test_a_patient_without_an_id_is_stored_under_its_record_number():
    number = {"system": "mrn", "value": "7", "type": build_concept("MR")}
    patient = {"resourceType": "Patient", "identifier": [{"system": "payer", "value": "1"}, number]}
    assert convert_one(patient).subject == ("mrn", "7")


@pytest.mark.parametrize(
    ("resource", "field"),
    [
        (build_resource("Condition", **MODIFIER), "modifierExtension"),
        (build_resource("Condition", implicitRules="https://example.org/r"), "implicitRules"),
        (build_resource("Observation", component=[MODIFIER]), "component.0.modifierExtension"),
        (build_resource("Encounter", diagnosis=[MODIFIER]), "diagnosis.0.modifierExtension"),
        ({"resourceType": "Patient", "id": "1", **MODIFIER}, "modifierExtension"),
        (build_resource("Medication", **MODIFIER), "modifierExtension"),
        (build_bundle(("", build_resource("Condition")), implicitRules="x"), "implicitRules"),
        (
            {
                "resourceType": "Bundle",
                "entry": [{"resource": build_resource("Condition"), **MODIFIER}],
            },
            "modifierExtension",
        ),
        (
            build_resource(
                "DiagnosticReport",
                contained=[build_resource("Observation", **MODIFIER)],
                result=[{"reference": "#r"}],
            ),
            "modifierExtension",
        ),
    ],
)
def test_a_modifier_is_rejected(resource, field):
    assert convert_one(resource).reason.startswith(f"{field}: is not supported")


@pytest.mark.parametrize(
    ("resource_type", "fields"),
    [
        ("Observation", {"focus": [{"reference": "Patient/2"}]}),
        ("Observation", {"focus": [{"display": "Fetus"}]}),
        ("MedicationRequest", {"doNotPerform": True}),
        ("MedicationRequest", {"intent": "proposal"}),
        ("MedicationRequest", {"intent": "plan"}),
        ("MedicationStatement", {"medicationCodeableConcept": build_concept("787481004", SNOMED)}),
        ("Procedure", {"code": build_concept("no-known-procedures")}),
        ("AllergyIntolerance", {"code": {"text": "NKDA"}}),
        ("AllergyIntolerance", {"code": {"coding": [{"code": "7"}, {"code": "716186003"}]}}),
        ("Condition", {"code": build_concept("unknown", "http://hl7.org/data-absent-reason")}),
        ("Condition", {"code": build_concept("I21.9 A", ICD10_GM)}),
    ],
)
def test_a_statement_that_is_no_fact_supersedes_its_earlier_version(resource_type, fields):
    record = convert_one(build_resource(resource_type, **fields))
    assert (record.events, record.key) == ([], convert_one(build_resource(resource_type)).key)
    assert record.skip_reason.startswith(resource_type)


@pytest.mark.parametrize(
    ("resource_type", "fields"),
    [
        ("Observation", {"focus": [{"reference": "Patient/1"}], "modifierExtension": []}),
        ("MedicationRequest", {"intent": "order", "doNotPerform": False}),
        ("MedicationRequest", {"intent": "plan", "reportedBoolean": True}),
    ],
)
def test_a_neutral_modifier_keeps_the_event(resource_type, fields):
    assert len(convert_one(build_resource(resource_type, **fields)).events) == 1


def test_a_superseded_or_replaced_document_is_retracted():
    superseded = convert_one(build_resource("DocumentReference", status="superseded"))
    relations = [
        {"code": code, "target": {"reference": f"DocumentReference/{target}"}}
        for code, target in (("replaces", "r"), ("appends", "other"))
    ]
    new, old = convert_all(build_resource("DocumentReference", id="new", relatesTo=relations))
    assert (len(new.events), old.key) == (1, superseded.key)
    assert old.version.standing is superseded.version.standing is RecordStatus.RETRACTED


@pytest.mark.parametrize(
    ("system", "code", "marker", "expected"),
    [
        ("urn:oid:2.16.840.1.113883.6.90", "i10", None, [("I10", False)]),
        (ICD10_GM, "J18.9 V", None, [("J18.9", True)]),
        (ICD10_GM, "J18.9", "V", [("J18.9", True)]),
        (ICD10_GM, "J18.9", "A", []),
        (ICD10_GM, "E11.30† H36.0*", "G", [("E11.30", False), ("H36.0", False)]),
    ],
)
def test_an_icd10_coding_is_preferred_with_its_markers(system, code, marker, expected):
    url = "http://fhir.de/StructureDefinition/icd-10-gm-diagnosesicherheit"
    extension = [{"url": url, "valueCoding": {"code": marker}}] if marker else []
    codings = [
        {"system": SNOMED, "code": "1"},
        {"system": system, "code": code, "extension": extension},
    ]
    events = convert_one(build_resource("Condition", code={"coding": codings})).events
    assert [(event.code, event.provisional) for event in events] == expected
    assert all(event.system.startswith(ICD10) for event in events)


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([{"low": {"value": 4, "unit": "K/uL"}, "high": {"value": 11, "unit": "cells"}}], (4, 11)),
        ([{"low": {"value": 4, "unit": "g/L"}, "high": {"value": 11}}], (None, 11)),
        ([{"text": "4,5 - 11 K/uL"}], (4.5, 11)),
        ([{"text": "&lt;11"}], (None, 11)),
        ([{"text": "4-11 g/L"}], (None, None)),
        ([{"text": "1-30", "type": build_concept("therapeutic")}], (None, None)),
        ([{"text": "1-30", "type": {"text": "Critical"}}, {"text": "4-11"}], (4, 11)),
        ([{"text": "4-11", "type": {"text": "Normal range"}}], (4, 11)),
        ([{"text": "4-11"}, {"text": "5-15"}], (None, None)),
    ],
)
def test_the_normal_range_is_read_in_the_values_unit(ranges, expected):
    quantity = {"value": 14, "code": "10*3/uL", "unit": "cells"}
    observation = build_resource("Observation", valueQuantity=quantity, referenceRange=ranges)
    [event] = convert_one(observation).events
    assert (event.low, event.high) == expected


def test_a_result_may_be_only_an_interpretation():
    components = [
        {"code": {"text": name}, "interpretation": [build_concept(code)]}
        for name, code in (("Gentamicin", "R"), ("Nitrite", "POS"))
    ]
    events = convert_one(build_resource("Observation", component=components)).events
    assert [(event.title, event.text, event.flag) for event in events] == [
        ("Gentamicin", "resistant", None),
        ("Nitrite", None, "abnormal"),
    ]


def test_html_is_removed_from_results():
    [lab] = convert_one(build_resource("Observation", valueString="<b>&lt;0.01</b>")).events
    [report] = convert_one(build_resource("DiagnosticReport", conclusion="<p>Clear</p>")).events
    assert (lab.comparator, lab.value, report.text) == ("<", 0.01, "Clear")


def test_a_chief_complaint_is_a_note_unless_it_is_a_diagnosis_code():
    complaint = build_resource("Observation", code=build_concept("8661-1", LOINC))
    [event] = convert_one(complaint | {"valueString": "Cough"}).events
    assert (event.kind, event.code, event.text) == (Kind.NOTE, "8661-1", "Cough")
    [event] = convert_one(complaint | {"valueCodeableConcept": build_concept("J18", ICD10)}).events
    assert (event.kind, event.code) == (Kind.NOTE, None)


@pytest.mark.parametrize(
    ("resource_type", "fields", "expected"),
    [
        ("Condition", {}, False),
        ("Condition", {"recordedDate": None}, False),
        ("Condition", {"recordedDate": None, "onsetDateTime": "2020"}, True),
        ("AllergyIntolerance", {"recordedDate": None, "onsetPeriod": {"start": "2020"}}, True),
        ("Observation", {}, True),
        ("Observation", {"issued": "2025-05-01T11:00:00Z"}, False),
        ("DiagnosticReport", {"effectivePeriod": {"end": "2025-05-02"}}, True),
    ],
)
def test_a_missing_known_time_is_left_to_the_store(resource_type, fields, expected):
    assert convert_one(build_resource(resource_type, **fields)).estimate_known_at is expected


def test_a_result_is_known_when_its_report_is_issued():
    issued = datetime(2025, 5, 4, tzinfo=UTC)
    report = build_resource(
        "DiagnosticReport", issued=issued.isoformat(), result=[{"reference": "Observation/r"}]
    )
    _, record = convert_all(build_bundle(("", report), ("", build_resource("Observation"))))
    assert (record.events[0].known_at, record.estimate_known_at) == (issued, False)


def test_an_onset_in_a_document_is_known_at_the_documents_date():
    composition = build_resource("Composition", date="2025-06-01T00:00:00Z")
    condition = build_resource("Condition", recordedDate=None, onsetDateTime="2020")
    _, record = convert_all(build_bundle(("", composition), ("", condition), type="document"))
    assert (record.events[0].occurred_at.year, record.events[0].known_at.month) == (2020, 6)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([("a", None, 2), ("b", None, 1)], {"a": (2, False), "b": (1, False)}),
        ([("a", "AD", 1), ("b", "DD", None)], {"a": (1, True), "b": (None, False)}),
        ([("a", "AD", 1), ("a", "DD", 2)], {"a": (2, False)}),
        ([("a", "CM", 1), ("b", "DD", 1)], {"a": (2, False), "b": (1, False)}),
        ([("a", "CM", None), ("b", "DD", None)], {"a": (2, False), "b": (1, False)}),
    ],
)
def test_an_encounter_links_its_diagnoses_by_rank_and_use(entries, expected):
    diagnoses = [
        {"condition": {"reference": f"Condition/{name}"}, "use": build_concept(use), "rank": rank}
        for name, use, rank in entries
    ]
    procedure = {"condition": {"reference": "Procedure/a"}}
    record = convert_one(build_resource("Encounter", diagnosis=[*diagnoses, procedure]))
    names = {convert_one(build_resource("Condition", id=name)).key: name for name in "ab"}
    assert {names[link.key]: link[1:] for link in record.diagnosis_links} == expected


def test_an_encounter_reads_contained_and_unnamed_conditions():
    condition = build_resource("Condition", recordedDate=None, onsetDateTime="2020")
    encounter = build_resource(
        "Encounter",
        id="e",
        period={"start": "2025-05-01", "end": "2025-05-03"},
        contained=[condition],
        diagnosis=[
            {"condition": {"reference": reference}, "rank": rank}
            for rank, reference in enumerate(["#r", f"urn:uuid:{UUID}"], 1)
        ],
    )
    bundle = build_bundle(("", encounter), (f"urn:uuid:{UUID}", condition | {"id": None}))
    record, unnamed = convert_all(bundle)
    visit, diagnosis = record.events
    assert (diagnosis.encounter_id, diagnosis.rank) == ("e", 1)
    assert (diagnosis.occurred_at.year, diagnosis.known_at) == (2020, visit.known_at)
    assert visit.known_at != UNKNOWN_TIME
    assert record.diagnosis_links == ((unnamed.key, 2, False),)


def test_a_deletion_takes_its_bundles_time():
    deletion = {"request": {"method": "DELETE", "url": "Condition/r"}}
    bundle = {"resourceType": "Bundle", "meta": {"lastUpdated": "2025-06-01"}, "entry": [deletion]}
    record = convert_one(bundle)
    assert isinstance(record, Record)
    assert (record.subject, record.version.updated_at.month) == (NO_SUBJECT, 6)


UNNAMED_RESOURCES = [
    build_resource("Observation", valueString="<b>5</b>", referenceRange=[{"text": "1-2"}]),
    build_resource("Observation", interpretation=[build_concept("R")]),
    build_resource(
        "DiagnosticReport",
        conclusion="<p>Clear</p>",
        issued="2025-05-03",
        contained=[build_resource("Observation", code={"text": "y"}, valueString="5,1")],
        result=[{"reference": "#r"}],
    ),
]
FORMER_KEYS = ["4b882f9d", "70bcf52e", "beca59eb"]  # From release 0.2.0.


@pytest.mark.parametrize(
    ("resource", "key"), list(zip(UNNAMED_RESOURCES, FORMER_KEYS, strict=True))
)
def test_an_unnamed_result_reproduces_the_key_that_databases_hold(resource, key):
    assert convert_one(resource | {"id": None}).former.key.hex()[:8] == key


@pytest.mark.parametrize("resource_type", sorted(READERS))
def test_a_line_converts_as_its_dictionary_does(resource_type):
    resource = build_resource(
        resource_type, vaccineCode={"text": "x"}, valueQuantity={"value": "5"}
    )
    assert convert_line(orjson.dumps(resource), SITE) == convert_one(resource)


@pytest.mark.parametrize(
    "fields",
    [{"contained": [{"id": "a"}]}, {"relatesTo": [{}]}, {"date": "soon"}, {"x": "\xe9"}, MODIFIER],
)
def test_an_unusual_line_is_left_to_the_general_path(fields):
    line = json.dumps(build_resource("DocumentReference", **fields), ensure_ascii=False)
    assert convert_line(line.encode("latin-1"), SITE) is None
