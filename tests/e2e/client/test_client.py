import asyncio
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from aida_client import AsyncClient, Client, DeadlineExceededError, NotFoundError
from aida_client.v1 import diagnosis_pb2_grpc as rpc
from aida_history.database.connections import fetch_scalar
from support import ROOT, build_visit_request


def test_the_generated_code_is_that_of_the_protos(tmp_path):
    subprocess.run([sys.executable, ROOT / "protos" / "generate.py", tmp_path], check=True)
    committed = ROOT / "client" / "aida_client" / "v1"
    generated = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert generated == {path.name: path.read_text() for path in committed.glob("*_pb2*")}


def test_the_sdk_and_the_commands_help_import_nothing_heavy():
    script = (
        "import sys, aida_client, aida_cli.main, aida_cli.commands.inference.predict;"
        " print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pydantic", "psycopg", "torch", "orjson"} & set(loaded)


def test_the_async_client_answers_as_the_sync_one(demo, client):
    async def generate_requests():
        yield build_visit_request()
        yield build_visit_request("nobody")

    async def send_requests():
        async with demo.open_client(AsyncClient) as other:
            with pytest.raises(NotFoundError):
                await other.predict(build_visit_request("nobody"))
            streamed = [result async for result in other.predict_stream(generate_requests())]
            return await other.predict(build_visit_request()), streamed, await other.list_models()

    single, (streamed, error), models = asyncio.run(send_requests())
    assert single.diagnosis == streamed.diagnosis == client.predict(build_visit_request()).diagnosis
    assert isinstance(error, NotFoundError)
    assert models == client.list_models()


def test_a_stream_answers_before_its_next_request(client):
    requests = queue.SimpleQueue()
    results = client.predict_stream(iter(requests.get, None), timeout=20)
    for _ in range(3):
        requests.put(build_visit_request())
        assert next(results).diagnosis.code == "J45.9"
    requests.put(None)
    assert list(results) == []


def test_a_deadline_is_enforced(client):
    with pytest.raises(DeadlineExceededError):
        client.predict(build_visit_request(), timeout=0.0005)


def test_an_answer_lost_on_its_way_back_is_fetched_again_and_logged_once(client, demo_database):
    seen = []

    class LossyProxy(rpc.DiagnosisServiceServicer):
        def Predict(self, request, context):  # noqa: N802
            seen.append(client.predict(request))
            return (
                seen[-1] if len(seen) == 3 else context.abort(grpc.StatusCode.UNAVAILABLE, "lost")
            )

    proxy = grpc.server(ThreadPoolExecutor(1))
    rpc.add_DiagnosisServiceServicer_to_server(LossyProxy(), proxy)
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    before = fetch_scalar(demo_database, "SELECT count(*) FROM prediction")
    try:
        with Client(f"127.0.0.1:{port}") as proxy_client:
            assert (
                proxy_client.predict(build_visit_request()).prediction_id == seen[0].prediction_id
            )
    finally:
        proxy.stop(0)
    assert fetch_scalar(demo_database, "SELECT count(*) FROM prediction") == before + 1


def test_an_error_in_the_callers_own_requests_is_raised_after_their_results(client):
    def generate_requests():
        yield build_visit_request()
        raise KeyError("the caller's")

    results = client.predict_stream(generate_requests())
    assert next(results).HasField("diagnosis")
    with pytest.raises(KeyError, match="the caller's"):
        next(results)
