import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from aida_cli.local.processes import find_free_address
from aida_client import PredictRequest
from aida_client.tokens import get_local_token_path
from aida_client.v1.diagnosis_pb2_grpc import DiagnosisServiceStub
from support import SCRIPTS

TRACE, PARENT = "ab" * 16, "cd" * 8


class Receiver:
    def __init__(self):
        self.exports = []

    def Export(self, request, context):  # noqa: N802
        self.exports.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def receiver():
    server, receiver = grpc.server(ThreadPoolExecutor(1)), Receiver()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield receiver
    server.stop(None).wait()


@contextmanager
def run_gateway_with_two_calls(home, log=None, **variables):
    """One is answered and one refused. On stopping, a gateway sends the spans that it holds."""
    address = find_free_address(None)
    environment = {k: v for k, v in home.environment.items() if not k.startswith("OTEL_")}
    command = [SCRIPTS / "aida", "serve", "--listen", address]
    options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    with (
        subprocess.Popen(command, env=environment | variables, stderr=log) as process,
        grpc.insecure_channel(address, options) as channel,
    ):
        try:
            grpc.channel_ready_future(channel).result(60)
            token = get_local_token_path(address.rpartition(":")[2], home.path).read_text()
            metadata = [
                ("authorization", f"Bearer {token}"),
                ("traceparent", f"00-{TRACE}-{PARENT}-01"),
            ]
            predict = DiagnosisServiceStub(channel).Predict
            predict(PredictRequest(complaints="secret earache"), metadata=metadata)
            with pytest.raises(grpc.RpcError):
                predict(
                    PredictRequest(complaints="a", patient={"value": "secret"}), metadata=metadata
                )
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def test_spans_reach_the_collector_under_the_callers_trace_with_no_patient_data(served, receiver):
    with run_gateway_with_two_calls(served, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url):
        pass
    scopes = (
        scope
        for export in receiver.exports
        for resource in export.resource_spans
        for scope in resource.scope_spans
    )
    *stages, answered, refused = [span for scope in scopes for span in scope.spans]
    assert [span.name for span in stages] == ["history", "inference", "log"]
    for span in stages:
        assert span.parent_span_id == answered.span_id
        assert answered.start_time_unix_nano <= span.start_time_unix_nano < span.end_time_unix_nano
    assert (answered.trace_id.hex(), answered.parent_span_id.hex()) == (TRACE, PARENT)
    attributes = [
        (attribute.key, attribute.value.string_value)
        for root in (answered, refused)
        for attribute in root.attributes
    ]
    assert attributes == [("aida.release", "lexical:1"), ("error.type", "NOT_FOUND")]
    assert not any(b"secret" in export.SerializeToString() for export in receiver.exports)


def test_without_a_collector_no_exporter_is_loaded_and_no_port_is_called(served, tmp_path):
    with (
        (tmp_path / "imports").open("w") as log,
        run_gateway_with_two_calls(served, log, PYTHONPROFILEIMPORTTIME="1") as process,
    ):
        sockets = process.net_connections("inet")
    listening_ports = {
        connection.laddr.port for connection in sockets if connection.status == psutil.CONN_LISTEN
    }
    called = {
        connection.raddr.port
        for connection in sockets
        if connection.laddr.port not in listening_ports
    }
    assert called == set()  # Postgres and Triton are on private sockets.
    imports = (tmp_path / "imports").read_text()
    assert "aida_gateway.monitoring.tracing" in imports and "opentelemetry" not in imports
