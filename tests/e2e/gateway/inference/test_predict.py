import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from random import Random

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from aida_cli.commands.demo import load_lines
from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS
from aida_client import AbstentionReason, AlreadyExistsError, InvalidArgumentError, NotFoundError
from aida_client.v1.diagnosis_pb2 import PredictRequest
from aida_history.database.connections import fetch_scalar
from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.safety.screening import remove_unasserted_findings
from aida_preprocess.state import load_preprocessor_state
from aida_preprocess.text.tokenization import CaseTokenizer
from aida_release.names import ReleaseName
from aida_release.steps.runtimes import open_network
from aida_release.triton.client import Triton
from support import build_event_line, build_visit_request

ADULT = {"age_years": 40, "sex": "SEX_MALE"}


def test_an_answer_names_its_release_and_is_in_the_log(client, demo_database):
    response = client.predict(build_visit_request(doctor_diagnosis={"code": "j459"}))
    diagnosis = response.diagnosis
    assert (response.release, diagnosis.code, response.synthetic) == ("longformer:1", "J45.9", True)
    assert (diagnosis.system, diagnosis.title) == (
        "http://hl7.org/fhir/sid/icd-10",
        "Asthma, unspecified",
    )
    ranked = [candidate.probability for candidate in diagnosis.differential]
    assert (
        len(ranked) == 3
        and ranked == sorted(ranked, reverse=True)
        and ranked[0] == diagnosis.probability
    )
    assert (response.history.events_used, response.history.truncated) == (2, False)
    assert response.timings.total.ToNanoseconds() > response.timings.inference.ToNanoseconds() > 0
    query = "SELECT ARRAY[release, code, doctor_code, sex] FROM prediction WHERE id = %s"
    logged = fetch_scalar(demo_database, query, [response.prediction_id])
    assert logged == ["longformer:1", "J45.9", "J45.9", "female"]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"complaints": ""}, "complaints"),
        ({"complaints": " \n\x00"}, "complaints"),
        ({"complaints": "", "anamnesis": "Wheezing"}, "complaints"),
        ({"complaints": "x" * 10_000_000}, "complaints"),
        ({"anamnesis": "x" * 65_537}, "anamnesis"),
        ({"labs": [{"title": "CRP"}] * 501}, "labs"),
        ({"labs": [{"title": "CRP", "value": float("nan")}]}, "labs[0].value"),
        ({"labs": [{"value": 1}]}, "labs[0]"),
        ({"patient": None, "demographics": ADULT | {"age_years": 126}}, "demographics.age_years"),
        ({"patient": None, "demographics": ADULT | {"age_years": -1}}, "demographics.age_years"),
        ({"patient": None}, "demographics.age_years"),
        ({"demographics": {"sex": "SEX_MALE"}}, "demographics.sex"),
        ({"demographics": {"age_years": 20}}, "demographics.age_years"),
        ({"demographics": {"birth_date": "1990-01-01"}}, "demographics.birth_date"),
        ({"demographics": {"birth_date": "2000-15-31"}}, "demographics.birth_date"),
        ({"as_of": {"seconds": -2_000_000_000}}, "as_of"),
        ({"as_of": {"seconds": 2**62}}, "as_of"),
        ({"patient": "a\x00b"}, "patient.value"),
        ({"request_id": "x" * 257}, "request_id"),
        ({"model": "gpt"}, "model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_its_field(client, fields, field):
    with pytest.raises(InvalidArgumentError) as refusal:
        client.predict(build_visit_request(**fields))
    assert refusal.value.message.startswith(f"{field}:")


def test_an_explanation_names_what_carried_the_answer_and_changes_nothing(client):
    arguments = ("demo-heart", "Shortness of breath and a cough at night. It began on Monday.")
    plain, explained = (
        client.predict(build_visit_request(*arguments, explain=explain))
        for explain in (False, True)
    )
    assert (plain.HasField("explanation"), plain.diagnosis) == (False, explained.diagnosis)
    explanation = explained.explanation
    assert explanation.events and all(
        sentence.text in arguments[1] for sentence in explanation.sentences
    )
    # Before the first event that it names, the record does not carry that answer.
    first = min(event.occurred_at.seconds for event in explanation.events)
    before = client.predict(build_visit_request(*arguments, as_of={"seconds": first - 1})).diagnosis
    assert before.code != plain.diagnosis.code or before.probability < plain.diagnosis.probability


def test_an_unknown_patient_is_an_error_unless_it_is_a_first_visit(client):
    assert (
        client.predict(
            build_visit_request("new", first_visit=True, demographics=ADULT)
        ).history.events_found
        == 0
    )
    with pytest.raises(NotFoundError):  # The logged first visit has not made them known.
        client.predict(build_visit_request("new", demographics=ADULT))


def test_another_issuers_patient_is_someone_else(client):
    request = PredictRequest(patient={"issuer": "other", "value": "demo-heart"}, complaints="Cough")
    with pytest.raises(NotFoundError, match="another issuer"):
        client.predict(request)


def test_a_repeated_request_gets_the_first_answer_and_is_logged_once(client, demo_database):
    request = build_visit_request(request_id=str(uuid.uuid4()))
    with ThreadPoolExecutor(8) as callers:
        answers = [*callers.map(client.predict, [request] * 8), client.predict(request)]
    for answer in answers:
        answer.ClearField("timings")
    assert all(answer == answers[0] for answer in answers)
    query = "SELECT count(*) FROM prediction WHERE request_id = %s"
    assert fetch_scalar(demo_database, query, [request.request_id]) == 1
    with pytest.raises(AlreadyExistsError):
        client.predict(build_visit_request(complaints="Cough", request_id=request.request_id))


@pytest.mark.parametrize(
    "text", ["咳嗽和发烧", "سعال وحمى", "🤒🤧", "[CLS] [PAD] </s>", "a" * 65_536], ids=range(5)
)
def test_any_script_passes_and_is_abstained_on(client, text):
    assert (
        client.predict(build_visit_request(complaints=text)).WhichOneof("outcome") == "abstention"
    )


def test_nul_reads_as_a_space_and_the_command_works_under_lang_c(demo, client):
    plain = demo("predict", "--patient", "demo-asthma", "--complaints", "Wheezing at night")
    emoji = demo.run(
        "predict", "--patient", "demo-asthma", "--complaints", "Кашель 🤒", LC_ALL="C", LANG="C"
    )
    assert (emoji.returncode, emoji.stdout[:10]) == (0, "No answer:")
    response = client.predict(build_visit_request(complaints="Wheezing\x00at night"))
    assert response.uncertainty == plain["uncertainty"]


def test_a_visit_too_long_to_read_is_abstained_on_not_cut(client):
    response = client.predict(
        build_visit_request(complaints="Wheezing and a cough at night. " * 100)
    )
    assert response.abstention.reason == AbstentionReason.ABSTENTION_REASON_VISIT_TOO_LONG
    assert not response.HasField("diagnosis")


def test_a_long_history_is_cut_and_the_response_says_so(demo_database, client):
    notes = (
        build_event_line("note", n + 1, "long", datetime.now(UTC), text=f"Note {n}")
        for n in range(300)
    )
    load_lines(demo_database, notes)
    history = client.predict(build_visit_request("long", demographics=ADULT)).history
    assert history.truncated and 50 < history.events_used < history.events_found == 300


def test_an_input_that_the_release_does_not_read_is_named_and_changes_nothing(client):
    plain, more = (
        client.predict(build_visit_request()),
        client.predict(build_visit_request(specialty="Cardiology")),
    )
    assert (more.ignored_inputs, more.uncertainty) == (["specialty"], plain.uncertainty)


def test_an_answer_in_a_mixed_stream_equals_the_answer_alone(client):
    random = Random(0)
    requests = [
        build_visit_request(f"demo-{n:04}", generate_complaints(random.choice(CONDITIONS), random))
        for n in range(1, 41)
    ]
    alone = [client.predict(request).uncertainty for request in requests]
    first, error, *rest = client.predict_stream(
        [requests[0], build_visit_request("nobody"), *requests[1:]]
    )
    assert isinstance(error, NotFoundError)
    assert [response.uncertainty for response in (first, *rest)] == alone


def test_training_and_predict_give_the_network_the_same_tensors(demo, client, demo_database):
    """Training's token ids give Triton's very logits, and a request the same score."""
    directory = demo.get_release_directory("longformer:1") / "prepare"
    fitted, tokenizer = load_preprocessor_state(directory), CaseTokenizer.load(directory)
    backend = demo("status")["runtimes"]["longformer:1"]
    network = open_network(directory.parent / "network" / "model.onnx", backend)
    visits = demo_database.execute(
        "SELECT known_at, identifier.value, encounter_id FROM event, identifier"
        " WHERE id = subject_id AND kind = 'diagnosis' AND encounter_id IS NOT NULL"
    )
    encounters = {(when, f"local|{patient}"): encounter for when, patient, encounter in visits}
    with Triton(demo("status")["triton"]) as triton:
        for example in list(read_stored_examples(demo_database, 730, demo=True))[::100]:
            visit = example.read()
            case = remove_unasserted_findings(visit, load_rules())
            ids = tokenizer.encode(case.restrict_to_inputs(fitted.inputs), fitted.bins).ids
            served = triton.score(ReleaseName("longformer", 1), case.to_json())
            request = build_visit_request(
                example.patient.removeprefix("local|"),
                visit.complaints,
                examination=visit.examination,
                encounter_id=encounters[case.as_of, example.patient],
                as_of=case.as_of,
            )
            np.testing.assert_array_equal(
                served.tensors["logits"], network(tokenizer.pad([ids]))["logits"]
            )
            assert client.predict(request).uncertainty == served.uncertainty


def test_list_models_describes_the_live_release(client):
    [model] = [item for item in client.list_models() if item.kind == "longformer"]
    assert (model.release, model.certified, model.target_accuracy) == ("longformer:1", True, 0.85)
    assert (model.required_inputs, len(model.classes)) == (["age", "complaints", "sex"], 30)


def test_health_and_reflection(demo):
    service = "aida.v1.DiagnosisService"
    with grpc.insecure_channel(demo("status")["gateway"]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        assert (
            health_pb2_grpc.HealthStub(channel).Check(request).status
            == health_pb2.HealthCheckResponse.SERVING
        )
        described = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(service)
    assert [method.name for method in described.service[0].method] == [
        "Predict",
        "PredictStream",
        "RecordDiagnosis",
        "ListModels",
    ]
