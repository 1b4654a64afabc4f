"""Crashes, stalls and a stop, on real servers."""

import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from urllib.error import HTTPError

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.grpc import InferenceServerClient

from aida_client import (
    DeadlineExceededError,
    PredictRequest,
    ResourceExhaustedError,
    UnavailableError,
)
from aida_core.settings import load_settings
from aida_gateway.http.app import MAX_HTTP_CALLS
from aida_history.database.connections import connect, fetch_scalar
from support import find_home_processes, wait_until

RASH = PredictRequest(complaints="Itchy rash, cracked skin")
HOOK = "/cds-services/aida-patient-view"
BLOCKED_LOCKS_QUERY = "SELECT count(*) FROM pg_locks WHERE NOT granted"


@pytest.fixture
def client(served):
    with served.open_client() as client:
        yield client
        wait_until(lambda: try_predict(client))


@pytest.fixture
def database(served):
    with connect(served.get_database_url()) as connection:
        yield connection


def try_predict(client):
    with suppress(UnavailableError, FileNotFoundError):
        return client.predict(RASH)


def probe(home, path, *request):
    url = f"http://{home.read_state('gateway')['http']}/{path}"
    try:
        return urllib.request.urlopen(urllib.request.Request(url, *request), timeout=20).status
    except HTTPError as error:
        return error.code


def find_stub_process(home, step):
    """For a moment after a reload there are two."""

    def find_single_stub():
        stubs = [
            process
            for process in find_home_processes(home)
            if step in " ".join(process.info["cmdline"] or [])
        ]
        return len(stubs) == 1 and stubs[0]

    return wait_until(find_single_stub)


@contextmanager
def suspend_processes(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def lock_prediction_log(home):
    with connect(home.get_database_url()) as holder, holder.transaction():
        holder.execute("LOCK prediction")
        yield


@pytest.mark.parametrize("service", ["postgres", "triton"])
def test_a_dead_server_is_named_and_recovers_automatically(served, client, service):
    before, gateway = client.predict(RASH), served.read_state("gateway")["pid"]
    with suspend_processes(psutil.Process(served.read_state("supervisor")["pid"])):
        stop = signal.SIGQUIT if service == "postgres" else signal.SIGKILL
        os.kill(served.read_state(service)["pid"], stop)
        wait_until(lambda: probe(served, "readyz") == 503)
        assert probe(served, "livez") == 200
        with pytest.raises(UnavailableError, match=service.capitalize()):
            client.predict(RASH)
    assert wait_until(lambda: try_predict(client)).uncertainty == before.uncertainty
    assert served.read_state("gateway")["pid"] == gateway
    wait_until(lambda: probe(served, "readyz") == 200)


def test_a_dead_step_recovers_automatically(served, client):
    before = client.predict(RASH)
    find_stub_process(served, "lexical_1_score").kill()
    assert wait_until(lambda: try_predict(client)).uncertainty == before.uncertainty


def test_stuck_http_calls_do_not_block_health_probes(served):
    headers = {"Authorization": f"Bearer {served.read_token()}", "Content-Type": "application/json"}
    with ExitStack() as stack:
        for _ in range(MAX_HTTP_CALLS + 8):  # Each stops before its body.
            web = stack.enter_context(closing(HTTPConnection(served.read_state("gateway")["http"])))
            web.request("POST", HOOK, headers=headers | {"Content-Length": "2"})
        wait_until(lambda: probe(served, "cds-services", None, headers) == 429, seconds=8)
        assert probe(served, "livez") == 200
    wait_until(lambda: probe(served, "cds-services", None, headers) == 200)


def test_timed_out_calls_leave_no_queue_in_triton(served, client):
    stub = find_stub_process(served, "lexical_1_prepare")
    with InferenceServerClient(served.read_state("triton")["address"]) as triton:

        def count_executions():
            return (
                triton.get_inference_statistics("lexical_1_prepare").model_stats[0].execution_count
            )

        before = count_executions()
        with suspend_processes(stub):
            for _ in range(8):
                with pytest.raises((DeadlineExceededError, ResourceExhaustedError)):
                    client.predict(RASH, timeout=0.1)
        client.predict(RASH)
        assert count_executions() - before <= load_settings().triton_slots + 1


def test_a_deadline_ends_the_query_in_postgres(served, client, database):
    with lock_prediction_log(served):
        with pytest.raises(DeadlineExceededError):
            client.predict(RASH, timeout=0.5)
        wait_until(lambda: not fetch_scalar(database, BLOCKED_LOCKS_QUERY), seconds=4)


def test_sigterm_lets_a_call_in_flight_finish(served, client, database):
    gateway = served.read_state("gateway")["pid"]
    channel = grpc.insecure_channel(served.read_state("gateway")["address"])
    watched = HealthStub(channel).Watch(HealthCheckRequest(), timeout=60)
    assert next(watched).status == HealthCheckResponse.SERVING
    with channel, ThreadPoolExecutor() as threads:
        with lock_prediction_log(served):
            call = threads.submit(client.predict, RASH)
            wait_until(lambda: fetch_scalar(database, BLOCKED_LOCKS_QUERY))
            os.kill(gateway, signal.SIGTERM)
            assert next(watched).status == HealthCheckResponse.NOT_SERVING
            wait_until(lambda: not served("status")["gateway"])
            assert watched.exception(timeout=20)  # Or the stop would wait for it.
        logged = "SELECT count(*) FROM prediction WHERE id = %s"
        assert fetch_scalar(database, logged, [call.result().prediction_id]) == 1
    wait_until(lambda: served.read_state("gateway")["pid"] != gateway and try_predict(client))


def test_no_answer_leaves_without_its_log_entry(client, database):
    database.execute("ALTER TABLE prediction ADD CONSTRAINT never CHECK (false) NOT VALID")
    try:
        [failure] = client.predict_stream([RASH])
    finally:
        database.execute("ALTER TABLE prediction DROP CONSTRAINT never")
    assert failure.code.name == "INTERNAL"
