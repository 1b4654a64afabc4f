"""Every RPC and route against each kind of caller, over real TLS."""

import base64
import http.client
import pkgutil
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from types import SimpleNamespace

import grpc
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flask import Blueprint
from hl7.client import MLLPClient

from aida_client import Client, v1
from aida_client import errors as client_errors
from aida_client.tokens import get_local_token_path
from aida_core.errors import InvalidInputError, UnauthenticatedError, UnavailableError
from aida_gateway import server
from aida_gateway.auth import issuers
from aida_gateway.auth.access import Access, LocalAccess, parse_listen_address
from aida_gateway.grpc.interceptors import MAX_PUBLIC_STREAMS, AuthInterceptor
from aida_gateway.http.app import Gateway, create_app
from aida_gateway.inference.admission import AdmissionController
from aida_history.database.connections import connect, fetch_scalar
from credentials import (
    ISSUER,
    PERMISSIONS,
    Authority,
    allocate_addresses,
    open_socket,
    run_server_command,
)
from messages import build_result_message
from support import build_visit_request, wait_until

# Each RPC's permission, and the status of an empty request from a caller who has it.
RPCS = {
    "Predict": ("predict", "INVALID_ARGUMENT"),
    "PredictStream": ("predict", "OK"),
    "ListModels": ("predict", "OK"),
    "RecordDiagnosis": ("predict", "INVALID_ARGUMENT"),
    "Differential": ("predict", "INVALID_ARGUMENT"),
    "ForecastNextVisit": ("predict", "INVALID_ARGUMENT"),
    "PushDocument": ("write", "INVALID_ARGUMENT"),
    "ListReleases": ("monitor", "OK"),
    "ListReleaseEvents": ("monitor", "OK"),
    "AddRelease": ("admin", "INVALID_ARGUMENT"),
    "VerifyRelease": ("admin", "INVALID_ARGUMENT"),
    "ShadowRelease": ("admin", "INVALID_ARGUMENT"),
    "CanaryRelease": ("admin", "INVALID_ARGUMENT"),
    "PromoteRelease": ("admin", "INVALID_ARGUMENT"),
    "RollBackRelease": ("admin", "INVALID_ARGUMENT"),
    "StopRelease": ("admin", "INVALID_ARGUMENT"),
    "RetireRelease": ("admin", "INVALID_ARGUMENT"),
}
# An empty one of these would depend on the shared home's releases.
REQUESTS = {"RollBackRelease": {"kind": "\0"}, "Differential": {"date": "never"}}

HOOK = "/cds-services/aida-patient-view"
# Each route's permission, or None if it is public. One with a <variable> adds a path to call.
ROUTES = {
    "GET /livez": [None],
    "GET /readyz": [None],
    "GET /metrics": ["monitor"],
    "GET /": ["monitor"],
    "GET /console.css": [None],
    "GET /try": ["predict"],
    "POST /try": ["predict"],
    "GET /cds-services": ["predict"],
    "POST /cds-services/<service>": ["predict", HOOK],
    "POST /cds-services/<service>/feedback": ["predict", f"{HOOK}/feedback"],
}

PROTOS = [
    module.name for module in pkgutil.iter_modules(v1.__path__) if module.name.endswith("_pb2")
]
METHODS = {
    method.name: method
    for name in PROTOS
    for service in import_module(f"{v1.__name__}.{name}").DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def untrusted_authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("untrusted_authority"))


@pytest.fixture(scope="module")
def gateway(served, authority):
    main, tokens, web = allocate_addresses(3)
    log = authority.directory / "gateway.log"
    command = ("serve", "--listen", main, "--listen-tokens", tokens, "--http", web)
    with run_server_command(served, web, log, *command, AIDA_ACCESS=authority.access):
        endpoints = SimpleNamespace(main=main, tokens=tokens, web=web, authority=authority)
        wait_until(lambda: fetch(endpoints, "GET /readyz") == 200)
        yield endpoints
    assert "ERROR aida." not in log.read_text()  # No refusal was taken for a bug.


def call_method(channel, name, token=None):
    method = METHODS[name]
    request = method.input_type._concrete_class(**REQUESTS.get(name, {})).SerializeToString()
    return get_rpc_status(
        channel, f"/{method.containing_service.full_name}/{name}", [request], token
    )


def get_rpc_status(channel, path, requests, token=None):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    try:
        list(channel.stream_stream(path)(iter(requests), metadata=metadata, timeout=30))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def call(gateway, name, token=None, certificate=None, port=None):
    address = port or (gateway.main if certificate else gateway.tokens)
    with grpc.secure_channel(
        address, gateway.authority.create_grpc_credentials(certificate)
    ) as channel:
        return call_method(channel, name, token)


def fetch(gateway, route, token=None, certificate=None, timeout=30, **headers):
    """Return the HTTP status, or None if the TLS handshake failed."""
    context = gateway.authority.create_ssl_context(certificate)
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    with closing(http.client.HTTPSConnection(gateway.web, context=context, timeout=timeout)) as web:
        try:
            web.request(*route.split(), headers=headers)
            return web.getresponse().status
        except OSError:
            return None


def collect_statuses(send_request, authority, untrusted_authority, permission):
    others = [name for name in PERMISSIONS if name != permission]
    return {
        "nothing": send_request(),
        "expired token": send_request(token=authority.issue_token(permission, seconds=-60)),
        "untrusted token": send_request(token=untrusted_authority.issue_token(permission)),
        "expired certificate": send_request(
            certificate=authority.issue_certificate(f"only-{permission}", seconds=-60)
        ),
        "untrusted certificate": send_request(
            certificate=untrusted_authority.issue_certificate(f"only-{permission}")
        ),
        "token with other permissions": send_request(token=authority.issue_token(*others)),
        "certificate with other permissions": send_request(
            certificate=authority.issue_certificate(f"not-{permission}")
        ),
        "unlisted certificate": send_request(certificate=authority.issue_certificate("printer")),
        "token": send_request(token=authority.issue_token(permission)),
        "certificate": send_request(certificate=authority.issue_certificate(f"only-{permission}")),
    }


def build_expected_statuses(unknown, no_tls, forbidden, allowed):
    return [unknown] * 3 + [no_tls] * 2 + [forbidden] * 3 + [allowed] * 2


def test_every_rpc_and_route_has_a_row():
    assert set(RPCS) == set(METHODS)
    app = server._create_http_server(SimpleNamespace(access=LocalAccess("", "")), "127.0.0.1:0")
    app.stop()
    rules = app.wsgi_app.url_map.iter_rules()
    assert set(ROUTES) == {
        f"{method} {rule.rule}" for rule in rules for method in rule.methods - {"HEAD", "OPTIONS"}
    }


@pytest.mark.parametrize("name", RPCS)
def test_an_rpc_requires_its_permission(gateway, authority, untrusted_authority, name):
    permission, allowed = RPCS[name]
    actual = collect_statuses(
        lambda **payload: call(gateway, name, **payload), authority, untrusted_authority, permission
    )
    expected_statuses = build_expected_statuses(
        "UNAUTHENTICATED", "UNAVAILABLE", "PERMISSION_DENIED", allowed
    )
    assert actual == dict(zip(actual, expected_statuses, strict=True))
    assert (
        call(gateway, name, authority.issue_token(permission), port=gateway.main) == "UNAVAILABLE"
    )


@pytest.mark.parametrize("row", ROUTES)
def test_a_route_requires_its_permission(gateway, authority, untrusted_authority, row):
    permission, *path = ROUTES[row]
    route = " ".join([row.split()[0], *path]) if path else row
    if permission is None:
        assert fetch(gateway, route) == 200
        return
    actual = collect_statuses(
        lambda **payload: fetch(gateway, route, **payload),
        authority,
        untrusted_authority,
        permission,
    )
    assert (allowed := actual["token"]) in ((200,) if route.startswith("GET") else (200, 400, 415))
    assert actual == dict(
        zip(actual, build_expected_statuses(401, None, 403, allowed), strict=True)
    )

    token = authority.issue_token(permission)
    assert fetch(gateway, route, token, Origin=f"https://{gateway.web}") == allowed
    for origin in ("https://evil.test", "null", "http://[", f"http://{gateway.web}"):
        assert fetch(gateway, route, token, Origin=origin) == 403


def test_the_local_gateway_needs_its_token_for_all(served):
    state = served.read_state("gateway")
    with grpc.insecure_channel(state["address"]) as channel:
        actual = {call_method(channel, name, token) for name in RPCS for token in (None, "guess")}
        assert actual == {"UNAUTHENTICATED"}

    def get(**headers):
        with closing(http.client.HTTPConnection(state["http"])) as web:
            web.request("GET", "/metrics", headers=headers)
            return web.getresponse().status

    password = "Basic " + base64.b64encode(f":{served.read_token()}".encode()).decode()
    assert [get(), get(Authorization="Basic !"), get(Authorization="Bearer é")] == [401] * 3
    assert get(Authorization=password) == 200
    assert get(Authorization=password, Origin="http://127.0.0.1:1") == 403
    file = get_local_token_path(state["address"].rpartition(":")[2], served.path)
    assert [path.stat().st_mode & 0o777 for path in (file, file.parent)] == [0o600, 0o700]


def test_a_new_rpc_or_route_with_no_rule_is_denied():
    access, reached = LocalAccess("secret", "me"), []
    handler = grpc.unary_unary_rpc_method_handler(lambda *_: reached.append("rpc"))
    service = grpc.method_handlers_generic_handler("aida.v1.DiagnosisService", {"New": handler})
    rpcs = grpc.server(
        ThreadPoolExecutor(1),
        [service],
        [AuthInterceptor(access, AdmissionController(lambda: 1, 1))],
    )
    port = rpcs.add_insecure_port("127.0.0.1:0")
    rpcs.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        actual = get_rpc_status(channel, "/aida.v1.DiagnosisService/New", [b""], "secret")
    rpcs.stop(0)

    routes = Blueprint("new", __name__)
    routes.add_url_rule("/new", "new", lambda: reached.append("route"))
    web = create_app(Gateway(None, access, None, None), routes).test_client()
    status = web.get("/new", headers={"Authorization": "Bearer secret"}).status_code
    assert (actual, status, reached) == ("PERMISSION_DENIED", 403, [])


def test_an_unauthenticated_client_is_rejected_before_its_request_is_read(gateway, authority):
    path, finished = "/aida.v1.DiagnosisService/Predict", threading.Event()
    with grpc.secure_channel(gateway.tokens, authority.create_grpc_credentials()) as channel:
        silent = get_rpc_status(channel, path, iter(finished.wait, True))
        finished.set()
        token = authority.issue_token("predict")
        broken = [get_rpc_status(channel, path, payload, token) for payload in ([b'"\x01\xff'], [])]
    assert (silent, broken) == ("UNAUTHENTICATED", ["INVALID_ARGUMENT"] * 2)


def test_unauthenticated_health_watchers_do_not_exhaust_the_threads(gateway, authority):
    with grpc.secure_channel(gateway.tokens, authority.create_grpc_credentials()) as channel:
        streams = []

        def watch():
            streams.append(channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=60))
            with suppress(grpc.RpcError):
                return next(streams[-1])

        assert sum(bool(watch()) for _ in range(server.DEFAULT_MAX_CALLS)) == MAX_PUBLIC_STREAMS
        assert streams[-1].code().name == "RESOURCE_EXHAUSTED"
        assert call_method(channel, "ListModels", authority.issue_token("predict")) == "OK"
        streams[0].cancel()
        assert wait_until(watch)


def test_an_unauthenticated_oversized_body_is_not_waited_for(gateway):
    assert fetch(gateway, f"POST {HOOK}", timeout=9, **{"Content-Length": str(2**32)}) == 413


def test_a_silent_connection_or_plain_http_blocks_no_other_client(gateway):
    with open_socket(gateway.web), open_socket(gateway.web), open_socket(gateway.web) as plain:
        plain.sendall(b"GET /livez HTTP/1.0\r\n\r\n")
        assert fetch(gateway, "GET /livez", timeout=9) == 200  # A silent one is given 10 seconds.


def test_a_certificate_expires_on_an_open_connection(gateway, authority):
    credentials = authority.create_grpc_credentials(
        authority.issue_certificate("only-predict", seconds=3)
    )
    with Client(gateway.main, credentials=credentials) as client:
        assert client.list_models()

        def generate_late_request():
            time.sleep(3)
            yield build_visit_request(None)

        assert isinstance(
            next(client.predict_stream(generate_late_request())), client_errors.UnauthenticatedError
        )
        with pytest.raises(client_errors.UnauthenticatedError, match="certificate has expired"):
            client.list_models()


def test_a_certificate_with_two_names_is_unauthenticated(gateway, authority):
    both = authority.issue_certificate("only-monitor", "only-predict")
    assert call(gateway, "ListReleases", certificate=both) == "UNAUTHENTICATED"
    assert fetch(gateway, "GET /metrics", certificate=both) == 401


def test_the_command_calls_with_either_credential_and_is_logged_by_it(served, gateway, authority):
    certificate_path = str(authority.issue_certificate("only-predict"))
    credentials_by_caller = {
        "cn:only-predict": (
            gateway.main,
            {"AIDA_TLS_KEY": certificate_path, "AIDA_TLS_CERTIFICATE": certificate_path},
        ),
        f"{ISSUER} dr-who": (
            gateway.tokens,
            {"AIDA_TOKEN": authority.issue_token("predict") + "\n"},
        ),
    }
    with connect(served.get_database_url()) as connection:
        for caller, (address, variables) in credentials_by_caller.items():
            variables |= {"AIDA_GATEWAY_URL": address, "AIDA_TLS_CA": str(authority.ca)}
            answer = served("predict", "--complaints", "Itchy rash", **variables)
            query = "SELECT caller FROM prediction WHERE id = %s"
            assert fetch_scalar(connection, query, [answer["prediction_id"]]) == caller


def test_mllp_takes_messages_only_from_those_who_may_write(site, store, database_url, authority):
    [address] = allocate_addresses(1)

    def send(patient, certificate):
        context = authority.create_ssl_context(certificate)
        with MLLPClient("127.0.0.1", int(address.split(":")[1])) as sender:
            try:
                sender.socket = context.wrap_socket(sender.socket, server_hostname="127.0.0.1")
                return b"MSA|AA" in sender.send_message(build_result_message(patient, 1))
            except OSError:
                return False

    variables = {"AIDA_ACCESS": authority.access, "AIDA_DATABASE_URL": database_url}
    log = authority.directory / "mllp.log"
    with run_server_command(site, address, log, "feed", "mllp", "--listen", address, **variables):
        assert not send("a", None)
        assert not send("b", authority.issue_certificate("only-write", seconds=-60))
        assert not send("c", authority.issue_certificate("not-write"))
        assert send("d", authority.issue_certificate("only-write"))
    assert store.connection.execute("SELECT value FROM identifier").fetchall() == [("d",)]
    assert "needs the right to write" in log.read_text()


@pytest.mark.parametrize(
    "changes",
    [
        {"aud": "another"},
        {"aud": None},
        {"iss": "https://evil.test"},
        {"sub": None},
        {"exp": None},
        *({"exp": exp} for exp in (float("inf"), float("nan"), 10**400, str(2**35))),
        {"nbf": 2**40},
        {"kid": "2"},
        {"algorithm": "none"},
        {"algorithm": "HS256", "key": "x" * 32},
        {"key": ec.generate_private_key(ec.SECP256R1())},
        {"padding": "x" * 20_000},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_faulty_token_is_unauthenticated(authority, changes):
    with pytest.raises(UnauthenticatedError):
        Access.read(authority.access).identify(authority.issue_token("admin", **changes), None)


@pytest.mark.parametrize("header", [b"", b"[" * 9000, b"[]", b"\xff", b'{"alg":[]}'], ids=len)
def test_a_malformed_token_is_unauthenticated(authority, header):
    part = base64.urlsafe_b64encode(header).decode().rstrip("=")
    for token in (f"{part}.e30.", f"e30.{part}.", f"{part}é"):
        with pytest.raises(UnauthenticatedError):
            Access.read(authority.access).identify(token, None)


def load_modified_access(authority, old, new):
    text, path = authority.access.read_text(), authority.directory / "changed.toml"
    assert old in text
    path.write_text(text.replace(old, new))
    return Access.read(path)


def test_a_token_grants_no_permission_that_its_issuer_may_not(authority):
    access = load_modified_access(
        authority, f"rights = {list(PERMISSIONS)}", "rights = ['predict']"
    )
    listed = authority.issue_token(scope=None, scp=["aida.predict", "aida.admin"])
    assert access.identify(listed, None).permissions == {"predict"}


@pytest.fixture
def published(authority):
    """The issuer's keys over TLS. `page` is what it sends, and None makes it stall."""

    class Keys(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.asked += 1
            if keys.page is None:
                self.rfile.read()
            else:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + keys.page)

    with ThreadingHTTPServer(("127.0.0.1", 0), Keys) as keys:
        tls = Access.read(authority.access).tls.create_context(ssl.CERT_NONE)
        keys.socket = tls.wrap_socket(keys.socket, server_side=True)
        keys.asked, keys.page = 0, (authority.directory / "keys.json").read_bytes()
        url = f"keys_url = 'https://127.0.0.1:{keys.server_port}'\n"
        keys.access = lambda ca="ca = 'ca.pem'": load_modified_access(
            authority, "keys = 'keys.json'", url + ca
        )
        threading.Thread(target=keys.serve_forever, args=[0.01], daemon=True).start()
        yield keys
        keys.shutdown()


def test_published_keys_are_fetched_once_and_only_from_a_trusted_server(
    authority, published, caplog
):
    access, token = published.access(), authority.issue_token("predict")
    assert access.identify(token, None).permissions == {"predict"}
    with pytest.raises(UnauthenticatedError, match="kid"):
        access.identify(authority.issue_token("predict", kid="2"), None)
    with pytest.raises(UnavailableError):
        published.access(ca="").identify(token, None)
    assert (published.asked, "CERTIFICATE_VERIFY_FAILED" in caplog.text) == (1, True)


@pytest.mark.parametrize("page", [None, b"<p>Back soon</p>", b"{}"])
def test_missing_keys_are_an_outage_that_is_waited_for_once(
    authority, published, monkeypatch, page
):
    monkeypatch.setattr(issuers, "FETCH_TIMEOUT_SECONDS", 0.5)
    access, published.page = published.access(), page
    for _ in range(5):
        with pytest.raises(UnavailableError):
            access.identify(authority.issue_token("predict"), None)
    assert published.asked == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("key = 'gateway.pem'", "key = 'ca.pem'", "own key"),
        ("key = 'gateway.pem'", "key = 'gone.pem'", "no file"),
        ("client_ca = 'ca.pem'", "", "client_ca"),
        ("['write']", "['everything']", "only-write"),
        ("keys = 'keys.json'", "keys = 'ca.pem'", "JWK set"),
        ("keys = 'keys.json'", "keys_url = 'http://login.hospital.test'", "https"),
        ("keys = 'keys.json'", "", "either"),
        ("[tls]", "[ssl]", "tls"),
        ("[tls]", "[tls", "line 1"),
    ],
)
def test_a_faulty_access_file_is_refused_with_the_cause(authority, old, new, cause):
    with pytest.raises(InvalidInputError, match=cause):
        load_modified_access(authority, old, new)


def test_beyond_loopback_needs_tls_and_callers(authority, site):
    for address in ("0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.test:1", "unix:1", ":1"):
        with pytest.raises(InvalidInputError):
            parse_listen_address(address, secured=False)
    assert parse_listen_address("[::1]:1", secured=False) == ("::1", 1)
    assert parse_listen_address("0.0.0.0:1", secured=True) == ("0.0.0.0", 1)
    with pytest.raises(InvalidInputError, match="no caller"):
        load_modified_access(
            authority, "client_ca" + authority.access.read_text().split("client_ca")[1], ""
        )
    # No machine has this address, so nothing would listen even if the check failed.
    for command in (("serve", "--http"), ("feed", "mllp", "--listen")):
        refused = site.run(*command, "192.0.2.1:1")
        assert (refused.returncode, "beyond loopback" in refused.stderr) == (2, True)
