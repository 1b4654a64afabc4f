"""Property tests: any request or document is parsed or rejected, with no internal error."""

import json
import shutil
from contextlib import closing, suppress
from datetime import UTC
from io import BufferedReader, BytesIO

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aida_client import (
    AidaClientError,
    DifferentialRequest,
    ForecastNextVisitRequest,
    PredictRequest,
    RecordDiagnosisRequest,
)
from aida_client.v1.history_pb2 import PushDocumentRequest
from aida_core.errors import InvalidInputError, NotFoundError
from aida_gateway.grpc.history_service import HistoryService
from aida_gateway.inference.tasks import FORECAST
from aida_gateway.inference.tasks import Differential as DifferentialTask
from aida_gateway.monitoring.outcomes import record_diagnosis
from aida_gateway.request_context import RequestContext
from aida_history.database.connections import Pool
from aida_history.ingest.documents import split_into_chunks
from aida_history.ingest.loader import convert_chunks
from aida_history.records import Site, SourceConfig
from aida_preprocess.knowledge.files import SHIPPED_BASE_PATH
from aida_preprocess.safety.rules import load_rules
from aida_release.bayesian.differential import KNOWLEDGE_FILE, open_differential
from messages import (
    build_cda_document,
    build_fhir_resource,
    build_merge_message,
    build_result_message,
)
from support import build_event_line

DIFFERENTIAL = DifferentialTask(load_rules())
SITE = Site("local", UTC)
WORDS = st.sampled_from(
    [
        *("", " ", "\0", "\u0085", "%s", "x" * 257, "٢٠٢٠", "²", "1e999", "NaN", "<", "J45.9"),
        *("0000", "0001-01-01", "9999-12-31", "2024-02-30", "1980", "2025-05-01T24:00:00+14:00"),
        *("icd-9", "401.9", "lexical", "lexical:0", "lexical:" + "9" * 30, "urn:uuid:" + "0" * 32),
        *("fever", "platelets", "temperature", "mg/dL", "10*999/uL", "F", "Patient/", "#", "final"),
    ]
)
TEXT = WORDS | st.text(max_size=12)
FUZZ_SETTINGS = settings(max_examples=200, suppress_health_check=list(HealthCheck))


def generate_values(field):
    if field.message_type:
        strategy = generate_fields(field.message_type)
    elif field.type in (field.TYPE_ENUM, field.TYPE_INT32, field.TYPE_INT64):
        bits = 63 if field.type == field.TYPE_INT64 else 31
        strategy = st.integers(-1, 5) | st.integers(-(2**bits), 2**bits - 1)
    else:
        strategy = {field.TYPE_STRING: TEXT, field.TYPE_BOOL: st.booleans()}.get(
            field.type, st.floats()
        )
    return st.lists(strategy, max_size=3) if field.is_repeated else strategy


def generate_fields(descriptor):
    """Generate up to three fields, since the first invalid one hides the others."""
    pairs = st.one_of(
        [st.tuples(st.just(field.name), generate_values(field)) for field in descriptor.fields]
    )
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def generate_mutations(valid_request):
    """Generate `valid_request` with arbitrary values in some fields, also in repeated ones."""

    def mutate(fields):
        request, changes = (
            type(valid_request).FromString(valid_request.SerializeToString()),
            type(valid_request)(**fields),
        )
        request.MergeFrom(changes)
        for field, parts in request.ListFields():
            for part in parts[1:] if field.is_repeated else ():
                part.ParseFromString(parts[0].SerializeToString() + part.SerializeToString())
        return request

    return generate_fields(valid_request.DESCRIPTOR).map(mutate)


def test_predict(served):
    statuses = set()

    @FUZZ_SETTINGS
    @given(
        generate_mutations(
            PredictRequest(complaints="Itchy rash", labs=[{"title": "Hb", "value": 1}])
        )
    )
    def check(request):
        request.ClearField("patient")  # The shared home stays without patients.
        try:
            client.predict(request)
            statuses.add("OK")
        except AidaClientError as error:
            statuses.add(error.code.name)
            assert error.code.name in ("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS")

    with served.open_client() as client:
        check()
    assert {"OK", "INVALID_ARGUMENT"} <= statuses


@FUZZ_SETTINGS
@given(generate_mutations(ForecastNextVisitRequest(patient={"value": "p"})))
def test_forecast(request_):
    with suppress(InvalidInputError):
        assert FORECAST.parse_request(request_, SITE).case.to_json()


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    shutil.copy(
        SHIPPED_BASE_PATH, (directory := tmp_path_factory.mktemp("release")) / KNOWLEDGE_FILE
    )
    return open_differential(directory)


@FUZZ_SETTINGS
@given(
    generate_mutations(DifferentialRequest(findings=[{"name": "fever", "state": 1}]))
    | generate_mutations(DifferentialRequest(findings=[{"name": "temperature", "value": 39}]))
)
def test_differential(step, request_):
    with suppress(InvalidInputError):
        parsed = DIFFERENTIAL.parse_request(request_, SITE)
        evidence = DIFFERENTIAL.gather_evidence(None, parsed, None, None, None)
        outputs = step({"case": np.array([evidence.inputs["case"]], object)})
        assert outputs["probabilities"].sum() == pytest.approx(1)
        assert DIFFERENTIAL.build_response(parsed, None, evidence, outputs).notice


@FUZZ_SETTINGS
@given(generate_mutations(RecordDiagnosisRequest(encounter_id="e", diagnosis={"code": "J45.9"})))
def test_record_diagnosis(store, request_):
    with suppress(InvalidInputError, NotFoundError):
        record_diagnosis(store.connection, request_, SITE, "me")
        assert request_.diagnosis.code.strip()


CODED = {"coding": [{"system": "http://loinc.org", "code": "718-7", "display": "Hb"}]}
PERIOD = {"start": "2025-05-01T10:00:00Z", "end": "2025-05-02"}
QUANTITY = {"value": 5.1, "code": "g/dL", "comparator": "<"}
PATIENT = {
    "resourceType": "Patient",
    "id": "1",
    "identifier": [{"system": "H", "value": "p"}],
    "gender": "female",
    "birthDate": "1980",
    "link": [{"type": "replaces", "other": {"reference": "Patient/2"}}],
    "meta": {"versionId": "1", "lastUpdated": "2025-05-01T10:00:00Z"},
}
RESOURCES = [
    PATIENT,
    build_fhir_resource(
        "Observation", code=CODED, valueQuantity=QUANTITY, referenceRange=[{"low": QUANTITY}]
    ),
    build_fhir_resource(
        "Observation", component=[{"code": CODED, "valueString": "x"}], status="final"
    ),
    build_fhir_resource(
        "Condition", onsetPeriod=PERIOD, verificationStatus=CODED, encounter={"reference": "E/1"}
    ),
    build_fhir_resource(
        "Encounter", period=PERIOD, reasonCode=[CODED], identifier=[{"value": "e"}], type=[CODED]
    ),
    build_fhir_resource(
        "MedicationRequest", medicationCodeableConcept=CODED, authoredOn="2025-05-01"
    ),
    build_fhir_resource(
        "DocumentReference", date="2025-05-01", content=[{"attachment": {"data": "eA=="}}]
    ),
]
JSON = [
    *RESOURCES,
    {
        "resourceType": "Bundle",
        "entry": [{"fullUrl": "u", "resource": resource} for resource in RESOURCES[:2]],
    },
    build_event_line(
        "lab", id="a", code="k", value=1, unit="g/dL", low=0, known_at="2025-05-30", flag="H"
    ),
    build_event_line(
        "diagnosis", system="icd-9", code="401.9", encounter_id="e", updated_at="2025-05-30"
    ),
    {"kind": "patient", "patient": "p", "birth_date": "1980", "identifiers": [{"value": "q"}]},
]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def generate_mutated_json(draw):
    def mutate(node):
        keys = list(node if isinstance(node, dict) else range(len(node)))
        key = draw(st.sampled_from(keys))
        deeper = isinstance(node[key], dict | list) and draw(st.integers(0, 3))
        node[key] = mutate(node[key]) if deeper else draw(TEXT | ANY_JSON)
        return node

    return json.dumps(mutate(json.loads(json.dumps(draw(st.sampled_from(JSON)))))).encode()


@st.composite
def generate_mutated_bytes(draw):
    document = draw(
        st.sampled_from(
            [
                build_result_message("p", 1),
                build_merge_message("q", "p"),
                build_cda_document(1),
                json.dumps(PATIENT),
            ]
        )
    )
    start = draw(st.integers(0, len(document)))
    noise = draw(st.binary(max_size=4) | TEXT.map(str.encode))
    return document[:start].encode() + noise + document[start + draw(st.integers(0, 12)) :].encode()


def test_a_pushed_document(store, database_url):
    totals = np.zeros(2)

    @settings(FUZZ_SETTINGS, max_examples=400)
    @given(generate_mutated_json() | generate_mutated_bytes())
    def check(content):
        # The service would take a converter's bug for a bad document.
        parts = convert_chunks(list(split_into_chunks("", BufferedReader(BytesIO(content)), SITE)))
        assert "could not be read" not in repr(parts)
        response = service.PushDocument(PushDocumentRequest(content=content), RequestContext("me"))
        totals[:] += response.stored + response.skipped, response.rejected

    with closing(Pool(database_url, 1, reads=False)) as pool:
        service = HistoryService(pool, SourceConfig("local", "UTC", False, {}))
        check()
    assert totals.min() > 50
