from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from aida_client import Client, UnauthenticatedError
from aida_client.tokens import create_metadata_provider, get_local_token_path
from aida_client.v1.release_pb2 import AddReleaseRequest

ELSEWHERE = [
    "gateway.test:1",
    "192.0.2.1:1",
    "127.0.0.1.gateway.test:1",
    "localhost.test:1",
    "dns://192.0.2.1/localhost:1",
    "ipv4:192.0.2.1:1,127.0.0.1:1",
]


@pytest.fixture
def local_token(tmp_path, monkeypatch):
    monkeypatch.setenv("AIDA_HOME", str(tmp_path))
    (tmp_path / "run").mkdir()
    get_local_token_path("1").write_text("local")


@pytest.mark.parametrize("target", ELSEWHERE)
def test_no_token_leaves_this_machine_in_clear(local_token, target):
    for token in ("secret", lambda: "secret"):
        with pytest.raises(ValueError, match="only over TLS"):
            Client(target, token=token)
    assert create_metadata_provider(target, None, encrypted=False)() == ()
    assert create_metadata_provider(target, None, encrypted=True)() == ()


def test_the_local_token_goes_only_to_its_own_port(local_token):
    matching, other = (
        create_metadata_provider(f"127.0.0.1:{port}", None, encrypted=False)() for port in (1, 2)
    )
    assert (matching, other) == ((("authorization", "Bearer local"),), ())


def test_a_token_that_cannot_be_sent_is_not_quoted():
    with pytest.raises(UnauthenticatedError) as refused:
        create_metadata_provider("127.0.0.1:1", "secret\nmore", encrypted=False)()
    assert "secret" not in str(refused.value)


def test_a_pack_is_sent_whole_again_with_a_renewed_token():
    received, tokens = [], iter(["old", "new"])

    def add(parts, context):
        received.append(b"".join(AddReleaseRequest.FromString(chunk).chunk for chunk in parts))
        if ("authorization", "Bearer new") not in context.invocation_metadata():
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "expired")
        return b""

    methods = {"AddRelease": grpc.stream_unary_rpc_method_handler(add)}
    service = grpc.method_handlers_generic_handler("aida.v1.ReleaseService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with Client(f"127.0.0.1:{port}", token=lambda: next(tokens)) as client:
        client.manage(AddReleaseRequest(chunk=b"pack"))
    server.stop(0)
    assert received == [b"pack"] * 2
