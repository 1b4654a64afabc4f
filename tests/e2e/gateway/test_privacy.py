"""Where patient data goes and does not go, in a home whose release reads the history."""

import http.client
import json
import re
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime

import grpc
import pytest
from hl7.client import MLLPClient

from aida_cli.demo.cohort import generate_cohort, generate_example_patient
from aida_cli.local.postgres import _find_bin_directory
from aida_client import (
    AidaClientError,
    Client,
    DifferentialRequest,
    ForecastNextVisitRequest,
    PredictRequest,
    RecordDiagnosisRequest,
)
from aida_client.tokens import get_local_token_path
from aida_core.errors import AidaError
from aida_history.audit.patient_reads import list_patient_reads
from aida_history.database.connections import connect, fetch_scalar
from aida_release.names import ReleaseName
from aida_release.triton.client import Triton
from credentials import allocate_addresses, open_socket, run_server_command
from messages import build_cda_document, build_fhir_resource, build_result_message
from support import Store, build_event_line, build_visit_request, run_home_servers, wait_until

MARKER = "zqmarkerqz"
TODAY = datetime.now(UTC)
RELEASE = "lexical:1"
FORM = f"patient={MARKER}&complaints=Wheezing+{MARKER}"
HOOK = "/cds-services/aida-patient-view"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with run_home_servers() as home:
        with connect(home.get_database_url()) as connection:
            store = Store(connection, tmp_path_factory.mktemp("cohort"))
            store.load(*generate_cohort(300, 0, TODAY))
            for patient in ("demo-asthma", "read", MARKER):
                store.load(*generate_example_patient(patient, "J45.9", TODAY))
        home("train", "lexical", "--target-accuracy", 0.7)  # Only 60 patients calibrate it.
        yield home


@pytest.fixture
def database(home):
    with connect(home.get_database_url()) as connection:
        yield connection


def test_every_read_of_a_patient_is_logged_with_its_caller(home, database):
    home("history", "read")
    home.run("patient", "erase", "read")
    with home.open_client() as client:
        for _ in range(2):
            client.predict(build_visit_request("read", request_id="twice", model=RELEASE))
        with pytest.raises(AidaClientError, match="contradicts"):
            client.predict(
                build_visit_request("read", demographics={"birth_date": "1930"}, model=RELEASE)
            )
        assert client.push_document(
            json.dumps(build_event_line("note", patient="read")).encode()
        ).rejected
    number = fetch_scalar(database, "SELECT max(id) FROM set_aside")
    home("feed", "show", number)

    reads = home("patient", "reads", "read")
    assert [entry["action"] for entry in reads] == [
        "training",
        "history",
        "preview of erasure",
        f"answer by {RELEASE}",
        "repeated answer",
        "refused: INVALID_ARGUMENT",
        f"set-aside message {number}",
    ]
    [caller] = {entry["caller"] for entry in reads}
    assert caller.startswith("user:")
    other = fetch_scalar(database, "SELECT id FROM identifier WHERE value = 'demo-asthma'")
    assert [entry["action"] for entry in list_patient_reads(database, other)] == ["training"]


def test_a_dump_restored_into_a_new_postgres_gives_the_same_predictions(home, database):
    query = "SELECT value FROM identifier ORDER BY id LIMIT 30"
    visits = [
        build_visit_request(patient, model=RELEASE, as_of=TODAY)
        for (patient,) in database.execute(query)
    ]

    def predict_all(client):
        responses = [client.predict(message) for message in visits]
        responses.append(
            client.predict(build_visit_request(request_id="before the dump", model=RELEASE))
        )
        for message in responses:
            message.ClearField("timings")
        for message in responses[:-1]:  # The last is the log's own, under the same id.
            message.ClearField("prediction_id")
        return responses

    with home.open_client() as client:
        before = predict_all(client)
    assert len({message.uncertainty for message in before}) > 15  # The histories decide them.
    programs = _find_bin_directory(home.path / "postgres" / "data" / "PG_VERSION")
    dump = subprocess.check_output([programs / "pg_dump", "-Fc", home.get_database_url()])
    with run_home_servers("--no-restart") as new:
        with connect(new.get_database_url()) as connection:
            connection.execute("CREATE DATABASE r")
        restore = [programs / "pg_restore", "--exit-on-error", "-d", new.get_database_url("r")]
        subprocess.run(restore, input=dump, check=True)
        shutil.copytree(home.path / "models", new.path / "models", dirs_exist_ok=True)
        with run_gateway(new, AIDA_DATABASE_URL=new.get_database_url("r")) as (client, *_):
            assert predict_all(client) == before


@contextmanager
def run_gateway(home, **variables):
    """Run another gateway, and yield its client, HTTP address and token."""
    address, web = allocate_addresses(2)
    token, log = (
        get_local_token_path(address.split(":")[1], home.path),
        home.path / "logs" / "ours.log",
    )
    with run_server_command(
        home, web, log, "serve", "--listen", address, "--http", web, **variables
    ):
        wait_until(token.exists)
        with Client(address, token=token.read_text()) as client:
            yield client, web, token.read_text()


@contextmanager
def run_collector(spans):
    def export(request, _):
        spans.append(request.decode("latin-1"))
        return b""

    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    name = "opentelemetry.proto.collector.trace.v1.TraceService"
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(name, methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(0)


@contextmanager
def reject_writes(database):
    """Postgres refuses every write, with the row in the error's text and detail."""
    tables = ("prediction", "outcome", "event", "set_aside")
    database.execute(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN RAISE '%', NEW USING DETAIL = NEW::text; END $$"
    )
    for table in tables:
        database.execute(
            f"CREATE TRIGGER t BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION refuse()"
        )
    try:
        yield
    finally:
        database.execute("DROP FUNCTION refuse CASCADE")


def generate_marked_messages(message, text):
    """A copy for each text field, however deep, with `text` in that field."""
    for field in message.DESCRIPTOR.fields:
        copy = type(message).FromString(message.SerializeToString())
        if field.type == field.TYPE_STRING:
            setattr(copy, field.name, text)
            yield copy
        elif field.message_type:
            part = getattr(copy, field.name)
            part = (part[0] if part else part.add()) if field.is_repeated else part
            for variant in list(generate_marked_messages(part, text)):
                part.CopyFrom(variant)
                yield type(message).FromString(copy.SerializeToString())


def build_requests():
    patient = {"patient": {"value": MARKER}}
    named = patient | {"encounter_id": MARKER}
    return {
        "predict": PredictRequest(
            **named, complaints=f"Wheezing. {MARKER}", labs=[{"title": MARKER}], model=RELEASE
        ),
        "record_diagnosis": RecordDiagnosisRequest(**named, diagnosis={"code": "J45.9"}),
        "differential": DifferentialRequest(**named, findings=[{"name": MARKER}]),
        "forecast_next_visit": ForecastNextVisitRequest(**patient),
    }


def build_documents(name):
    """One of each format, with the marker as its patient and text."""
    observation = build_fhir_resource(
        "Observation", f"Patient/{MARKER}", id=name, valueString=MARKER
    )
    entries = [{"resourceType": "Patient", "id": MARKER, "gender": "female"}, observation]
    return [
        json.dumps(build_event_line("note", patient=MARKER, text=name, id=name)),
        json.dumps(
            {"resourceType": "Bundle", "entry": [{"resource": resource} for resource in entries]}
        ),
        build_result_message(MARKER, 5, order=name),
        build_cda_document(1).replace('"p"', f'"{MARKER}"').replace('"1"', f'"{name}"'),
    ]


def build_hook_request():
    """A CDS Hooks call about the FHIR patient of `documents`."""
    encounter = build_fhir_resource(
        "Encounter", f"Patient/{MARKER}", id=MARKER, status="in-progress"
    )
    prefetch = {
        "patient": {"resourceType": "Patient", "id": MARKER, "birthDate": "1980-02-03"},
        "encounter": encounter | {"reasonCode": [{"text": f"Wheezing, tight chest. {MARKER}"}]},
        "notes": None,
    }
    context = {"userId": f"Practitioner/{MARKER}", "patientId": MARKER, "encounterId": MARKER}
    head = {"hook": "patient-view", "hookInstance": str(uuid.UUID(int=1))}
    return json.dumps(head | {"context": context, "prefetch": prefetch})


def generate_corruptions(document):
    """Yield `document` with the marker as each value in turn, truncated, and malformed."""
    values = r'(?<=: ")[^"]+|(?<==")[^"]+|(?<=[|^])[^|^\r]+'
    for match in re.finditer(values, document):
        yield document[: match.start()] + MARKER + document[match.end() :]
    yield document[: document.index(MARKER) + len(MARKER) + 1]
    yield document.replace(MARKER, f'"<{MARKER}>&{MARKER};\r{MARKER}|')
    yield document.replace(MARKER, MARKER * 20_000)


def test_a_marker_appears_in_no_log_metric_trace_or_error(home, database, tmp_path):
    outputs, spans, statuses = [], [], set()

    def send(method, request):
        try:
            response = method(request)
            statuses.add("OK")
            outputs.extend(map(str, getattr(response, "rejections", ())))
        except AidaClientError as error:
            statuses.add(error.code.name)
            outputs.append(str(error))

    def run(*arguments):
        process = home.run(*arguments)
        assert process.returncode and "Traceback" not in process.stderr
        outputs.append(process.stdout + process.stderr)

    def write_files(name, texts):
        (directory := tmp_path / name).mkdir()
        for number, text in enumerate(texts):
            (directory / f"{number}.txt").write_text(text)
        return directory.iterdir()

    def send_mllp(text):
        with MLLPClient("127.0.0.1", int(mllp.split(":")[1])) as sender:
            outputs.append(sender.send_message(text).decode())

    def send_http(path, body=None, kind="json"):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{kind}"}
        with closing(http.client.HTTPConnection(web)) as page:
            page.request("POST" if body else "GET", path, body, headers)
            response = page.getresponse()
            text = response.read().decode()
            if path != "/try" and '"cards"' not in text:  # These show the caller their own case.
                outputs.append(text)
            return response.status

    [mllp] = allocate_addresses(1)
    with (
        run_collector(spans) as url,
        run_gateway(home, OTEL_EXPORTER_OTLP_ENDPOINT=url) as (client, web, token),
        run_server_command(
            home, mllp, home.path / "logs" / "mllp.log", "feed", "mllp", "--listen", mllp
        ),
    ):
        for name, request in build_requests().items():
            for text in (MARKER, f"{MARKER}\0", MARKER * 20_000):
                for payload in generate_marked_messages(request, text):
                    send(getattr(client, name), payload)
        send(client.predict, build_visit_request(f"{MARKER}-unknown"))
        send(client.predict, build_visit_request(MARKER, MARKER * 4_000_000))
        outputs.extend(map(str, client.predict_stream([build_visit_request(f"{MARKER}-unknown")])))

        broken = [
            payload
            for document in build_documents(MARKER)
            for payload in generate_corruptions(document)
        ]
        for payload in (*build_documents(MARKER), *broken):
            send(client.push_document, payload.encode())
        run("ingest", *write_files("broken", broken))
        send_mllp(build_result_message(MARKER, 5, at=MARKER))
        assert send_http(HOOK, build_hook_request()) == 200, outputs[-1]
        for payload in generate_corruptions(build_hook_request()):
            send_http(HOOK, payload)
            send_http(f"{HOOK}/feedback", payload)
        for age, status in (("", 200), (MARKER, 400)):
            assert send_http("/try", f"{FORM}&age={age}", "x-www-form-urlencoded") == status
        run("history", f"{MARKER}-unknown")
        outputs.append(json.dumps(home("feed", "set-aside")))

        with reject_writes(database):
            for name, request in build_requests().items():
                send(getattr(client, name), request)
            for payload in build_documents(f"{MARKER}-2"):
                send(client.push_document, payload.encode())
            run("ingest", *write_files("refused", build_documents(f"{MARKER}-3")))
            send_mllp(build_result_message(MARKER, 5, order="refused"))
            assert send_http(HOOK, build_hook_request()) == 500

        with Triton(home.read_state("triton")["address"]) as triton:
            for case in (MARKER, json.dumps({"age": MARKER, "complaints": MARKER})):
                with pytest.raises(AidaError) as failure:
                    triton.score(ReleaseName.parse(RELEASE), case.encode())
                outputs.append(str(failure.value))

        for address in (web, mllp):
            with open_socket(address) as raw, suppress(OSError):
                raw.sendall(f"{MARKER} /{MARKER} {MARKER}\r\n\r\n\x1c\r".encode())
                outputs.append(raw.recv(9999).decode())
        for path in ("/", f"/{MARKER}", f"/metrics?{MARKER}"):
            send_http(path)

    logs = {path.name: path.read_text() for path in (home.path / "logs").iterdir()}
    texts = [*outputs, *spans, *logs.values()]
    assert [text[:300] for text in texts if MARKER in text.lower()] == []

    # Check that the marker was stored, and that each channel produced output.
    assert fetch_scalar(database, "SELECT count(*) FROM event WHERE text = %s", [MARKER])
    assert {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "INTERNAL"} <= statuses
    assert {"postgres.log", "triton.log"} <= set(logs)
    for fragment in ("aida_calls_total", "error.type", "RaiseException", "MSA|AE", "MSA|AR"):
        assert any(fragment in text for text in texts), fragment
