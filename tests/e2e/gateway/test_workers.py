"""A gateway with several processes."""

import re
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest

from aida_cli.local.processes import find_free_address
from aida_client import PredictRequest
from aida_client.tokens import get_local_token_path
from aida_client.v1.diagnosis_pb2_grpc import DiagnosisServiceStub
from support import SCRIPTS, wait_until

REQUEST = PredictRequest(complaints="Itchy rash, cracked skin")
CALL_COUNT = 24


@contextmanager
def run_gateway(home, address, http_address):
    command = [SCRIPTS / "aida", "serve", "--listen", address, "--http", http_address]
    environment = home.environment | {"AIDA_GATEWAY_PROCESSES": "2"}
    with subprocess.Popen(command, env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def find_worker(primary):
    children = psutil.Process(primary.pid).children()
    [worker] = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
    return worker


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("signalled", ["primary", "worker"])
def test_processes_share_the_port_token_and_metrics_and_exit_together(served, signalled):
    address, http_address = find_free_address(), find_free_address()
    token_path = get_local_token_path(address.rpartition(":")[2], served.path)
    with run_gateway(served, address, http_address) as primary:
        wait_until(token_path.exists)
        authorization = f"Bearer {token_path.read_text()}"

        def count_calls():
            url, headers = f"http://{http_address}/metrics", {"Authorization": authorization}
            with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as response:
                pattern = r'aida_calls_total\{method="Predict",status="OK"\} (\S+)'
                return list(map(float, re.findall(pattern, response.read().decode())))

        assert count_calls() == []  # HTTP is served only once every process is ready.
        for _ in range(CALL_COUNT):  # Each opens a connection, which goes to either process.
            with grpc.insecure_channel(address) as channel:
                predict = DiagnosisServiceStub(channel).Predict
                assert predict(REQUEST, metadata=[("authorization", authorization)]).prediction_id
        wait_until(lambda: count_calls() == [CALL_COUNT])

        worker = find_worker(primary)
        if signalled == "primary":
            second = served.run("serve", "--listen", address, AIDA_GATEWAY_PROCESSES="2")
            assert (second.returncode, "in use" in second.stderr) == (5, True)
            assert authorization.endswith(token_path.read_text())
            primary.terminate()
        else:
            worker.kill()
        assert primary.wait(60) == (0 if signalled == "primary" else 5)
        assert not is_running(worker) and not token_path.exists()
