"""CDS Hooks through two gateways with TLS, and a FHIR server on loopback."""

import copy
import http.client
import json
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from http.server import ThreadingHTTPServer
from random import Random

import pytest

from aida_cli.local.processes import find_free_address
from aida_core.errors import PrefetchError
from aida_gateway.http.cds import resources
from aida_gateway.http.cds.messages import Hook
from aida_gateway.http.cds.settings import FhirServer
from aida_history.audit.outcomes import read_logged_calls
from aida_history.database.connections import connect, fetch_scalar
from aida_history.formats.fhir import structures
from aida_history.patients.erasure import erase_patient
from aida_history.patients.pruning import prune_history
from aida_history.records import Identifier
from support import SCRIPTS, Store, build_event_line, require_public_data, wait_until
from synthetic_ehr import (
    ACCESS,
    BASE,
    CYSTITIS,
    EHR,
    ICD,
    MRN,
    ORDER,
    PAGE,
    RSA_KEY,
    SOUTH,
    TODAY,
    UNTRUSTED_KEY,
    VIEW,
    Ehr,
    FhirHandler,
    encode_base64,
    make_bundle,
    make_encounter,
    make_note,
    make_patient,
    sign_staff_token,
    sign_token,
    write_keys,
)


@pytest.fixture(scope="module")
def ehr(served, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cds")
    write_keys(directory)
    with ExitStack() as stack:
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), FhirHandler))
        server.requests, server.pages = [], {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        ehr = Ehr(served, directory, server, [find_free_address(), find_free_address()])
        (directory / "access.toml").write_text(ACCESS.replace("NORTH", ehr.north))
        log = stack.enter_context((directory / "gateway.log").open("w"))
        for address in ehr.addresses:
            command = [
                SCRIPTS / "aida",
                "serve",
                "--listen",
                find_free_address(),
                "--http",
                address,
            ]
            variables = served.environment | {"AIDA_ACCESS": str(directory / "access.toml")}
            gateway = stack.enter_context(subprocess.Popen(command, env=variables, stderr=log))
            stack.callback(gateway.kill)
        ehr.database = stack.enter_context(connect(served.get_database_url()))
        ehr.store = Store(ehr.database, directory)
        assert ehr.store.load(make_patient(), make_patient("2"), issuer="north").stored == 2

        def is_ready(number):
            log_lines = (directory / "gateway.log").read_text().splitlines()
            assert [line for line in log_lines if " INFO aida." not in line] == []
            with suppress(OSError):
                return ehr.send("/cds-services", gateway=number).status == 200

        wait_until(lambda: is_ready(0) and is_ready(1))
        yield ehr


def load_example(name):
    return json.loads((require_public_data("formats/cds-hooks") / name).read_text())


def collect_keys(documents):
    return {key for document in documents for key in document}


def walk_json(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk_json(child, (*path, key))


def test_a_card_gives_predicts_own_answer(ehr):
    card = ehr.request_card(ehr.make_hook())
    logged = ehr.fetch_logged_request(card)
    assert (logged.patient.issuer, logged.patient.value) == ("fhir:north", "1")
    assert (logged.complaints, logged.encounter_id, logged.first_visit) == (CYSTITIS, "e1", False)
    with ehr.home.open_client() as client:
        direct = client.predict(logged).diagnosis
    assert direct.code == "N30.0"
    assert card["summary"].startswith(f"Second opinion: N30.0 {direct.title}, ")
    assert all(
        candidate.code in card["detail"].replace("\\", "") for candidate in direct.differential
    )
    assert all(value not in (None, "", [], {}) for _, value in walk_json(card))


def test_the_suggestion_comes_back_as_a_provisional_diagnosis(ehr):
    [action] = ehr.request_card(ehr.make_hook("2"))["suggestions"][0]["actions"]
    ehr.store.load(action["resource"] | {"recordedDate": "2025-05-01"}, issuer="north")
    [event] = ehr.store.read_events("mrn-2", MRN)
    assert (event.code, event.provisional, event.encounter_id) == ("N30.0", True, "e1")


def test_no_card_for_an_abstention_or_without_an_open_visit(ehr):
    def get_counts():
        query = "SELECT count(code), count(abstention) FROM prediction WHERE caller LIKE 'cds:%'"
        return ehr.database.execute(query).fetchone()

    answered, abstained = get_counts()
    coded = [{"coding": [{"system": ICD, "code": "N30.0"}], "text": CYSTITIS}]
    hooks = [
        ehr.make_hook(encounter=make_encounter(reason="qwzx vbnk jhgf")),
        ehr.make_hook(encounter=make_encounter(reasonCode=coded)),
        *(
            ehr.make_hook(encounter=make_encounter(status=status))
            for status in ("finished", "planned", "cancelled")
        ),
        ehr.make_hook() | {"context": {"userId": "Practitioner/1", "patientId": "1"}},
    ]
    assert [ehr.send(VIEW, hook).cards for hook in hooks] == [[]] * len(hooks)
    assert get_counts() == (answered, abstained + 1)


def test_an_emergency_sign_gives_a_warning_card_and_no_opinion(ehr):
    sign = "slurred speech and a facial droop"
    for hook in (
        ehr.make_hook(encounter=make_encounter(reason=f"{CYSTITIS}, {sign}")),
        ehr.make_hook(
            encounter=make_encounter(reason=""),
            notes=make_bundle(make_note(f"Examination: {sign}")),
        ),
    ):
        card = ehr.request_card(hook)
        assert (card["indicator"], "suggestions" in card) == ("warning", False)
        assert "stroke" in card["summary"] and "facial droop" in card["detail"]


def test_notes_give_the_visit_and_never_its_diagnosis(ehr):
    page = f"<h2>Chief complaint</h2><p>{CYSTITIS}</p><h2>Assessment</h2><p>Cystitis</p>"
    notes = make_bundle(
        make_note(page, "text/html"),
        make_note("HPI: Two days.\nExam: Tender.\nImpression: cystitis"),
        make_note("Complaints: headache", status="entered-in-error"),
        make_note("Complaints: rash", status="superseded"),
        make_note("%PDF", "application/pdf"),
        {"resourceType": "OperationOutcome", "issue": [{"severity": "warning"}]},
    )
    card = ehr.request_card(ehr.make_hook(encounter=make_encounter(reason=None), notes=notes))
    logged = ehr.fetch_logged_request(card)
    assert (logged.complaints, logged.anamnesis, logged.examination) == (
        CYSTITIS,
        "Two days.",
        "Tender.",
    )
    assert "not read: 1." in card["detail"]


def test_order_select_returns_a_card_only_if_the_order_disagrees(ehr):
    assert ehr.send(ORDER, ehr.make_order_hook("N30.00")).cards == []
    card = ehr.request_card(ehr.make_order_hook("M54.5"), ORDER)
    assert "another reason: M54" in card["detail"]
    assert b"M54" not in ehr.fetch_logged_request(card).SerializeToString()
    assert ehr.send(ORDER, ehr.make_order_hook("M54.5", "Patient/2")).status == 400
    assert ehr.send(VIEW, ehr.make_order_hook("M54.5")).status == 400


def test_anything_of_another_patient_or_encounter_is_refused(ehr):
    elsewhere = {"encounter": [{"reference": "Encounter/e2"}]}
    wrong = [
        ("prefetch.patient", {"patient": make_patient("2")}),
        ("prefetch.patient", {"patient": make_encounter()}),
        ("prefetch.encounter", {"encounter": make_encounter("2")}),
        ("prefetch.encounter", {"encounter": make_encounter(id="e2")}),
        ("prefetch.encounter", {"encounter": make_encounter(subject=None)}),
        (
            "prefetch.encounter",
            {"encounter": make_encounter(subject={"reference": f"{SOUTH}/Patient/1"})},
        ),
        ("prefetch.notes", {"notes": make_bundle(make_note(subject={"reference": "Patient/2"}))}),
        ("prefetch.notes", {"notes": make_bundle(make_note(context=elsewhere))}),
        ("prefetch.notes", {"notes": make_bundle(make_note(context=None))}),
        ("demographics.sex", {"patient": make_patient(gender="male")}),
        ("demographics.birth_date", {"patient": make_patient(birthDate="1981")}),
    ]
    for field, prefetch in wrong:
        reply = ehr.send(VIEW, ehr.make_hook(**prefetch))
        assert (reply.status, reply.error.partition(":")[0]) == (400, field)
    granted = {"fhirAuthorization": {"access_token": "t", "patient": "2"}}
    assert ehr.send(VIEW, ehr.make_hook() | granted).status == 400
    for number in ("mrn-2", "mrn-unheard-of"):
        assert ehr.send(VIEW, ehr.make_hook(patient=make_patient(number=number))).status == 409


def test_an_id_means_its_own_servers_patient_and_an_unknown_one_is_an_error(ehr):
    hook = ehr.make_hook(patient=make_patient(identifier=[]))
    assert ehr.request_card(hook)
    assert ehr.send(VIEW, hook | {"fhirServer": SOUTH}).status == 404
    assert ehr.send(VIEW, hook | {"fhirServer": f"{SOUTH}2"}).status == 403
    assert ehr.send(VIEW, hook | {"fhirServer": None}).status == 400
    assert ehr.send(VIEW, ehr.make_hook("new")).status == 404


def test_a_history_from_another_feed_is_matched_by_record_and_visit_number(ehr):
    identity = {"patient": "mrn-fed", "issuer": MRN}
    visit = build_event_line("visit", 0.04, now=TODAY, encounter_id="V7", **identity)
    old = build_event_line("visit", 400, now=TODAY, encounter_id="V1", **identity)
    assert ehr.store.load({"kind": "patient", **identity}, visit, old).stored == 3
    numbered = make_encounter("fed", identifier=[{"value": "V1"}, {"value": "V7"}])
    logged = ehr.fetch_logged_request(ehr.request_card(ehr.make_hook("fed", encounter=numbered)))
    assert (logged.patient.value, logged.encounter_id) == ("mrn-fed", "V7")


def test_what_is_not_prefetched_is_fetched_with_its_pages_and_attachments(ehr):
    binary = {"resourceType": "Binary", "contentType": "text/plain"}
    outside = ehr.north.replace("/fhir", "/other/Binary/b")
    hook = ehr.make_unprefetched_hook(
        **{
            "/fhir/DocumentReference?patient=1&encounter=e1": make_bundle(
                make_note(url=outside),
                make_note(url="Binary/../../x"),
                next_url=f"{ehr.north}?page=2",
            ),
            "/fhir?page=2": make_bundle(make_note(url="Binary/b")),
            "/fhir/Binary/b": binary | {"data": encode_base64(f"CC: {CYSTITIS}")},
        }
    )
    card = ehr.request_card(hook)
    assert ehr.fetch_logged_request(card).complaints == CYSTITIS
    assert "not read: 2." in card["detail"]
    assert ehr.server.requests == [(path, "Bearer granted") for path in ehr.server.pages]


def test_nothing_is_fetched_unless_allowed(ehr):
    hook, failed = ehr.make_unprefetched_hook(), {"resourceType": "OperationOutcome"}
    beyond = ["2/x", "/../x", "/%2e%2e/x", "/..;/x", "/.", "@127.0.0.1/", "/a\\..\\..", "/a/..?b"]
    refused = [
        hook | {"fhirAuthorization": None},
        hook | {"fhirServer": SOUTH},
        hook | {"prefetch": {"patient": None}},
        hook | {"prefetch": {"patient": failed}},
        hook | ehr.make_hook(notes=make_bundle(failed | {"issue": [{"severity": "error"}]})),
        *(
            hook | ehr.make_hook(notes=make_bundle(next_url=ehr.north + suffix))
            for suffix in beyond
        ),
    ]
    assert [ehr.send(VIEW, body).status for body in refused] == [412] * len(refused)
    assert ehr.send(VIEW, hook | {"fhirServer": f"{ehr.north}2"}).status == 403
    for name in ("..", "1/../2", "1?x", "1&patient=2"):
        assert (
            ehr.send(VIEW, hook | {"context": hook["context"] | {"patientId": name}}).status == 400
        )
    assert ehr.server.requests == []


def test_a_fetch_is_bounded(ehr, monkeypatch):
    def redirect(handler):
        handler.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: /fhir/Patient/2\r\n\r\n")

    def send_oversized(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + b" " * (resources.MAX_BYTES + 1))

    def send_slowly(handler):
        for byte in b"HTTP/1.0 200 OK\r\n" + b"X: y\r\n" * 20:
            handler.wfile.write(bytes([byte]))
            time.sleep(0.02)

    for page, cause in (
        (redirect, "status 302"),
        (send_oversized, "8 MiB"),
        ("text", "JSON"),
        (None, "404"),
    ):
        reply = ehr.send(VIEW, ehr.make_unprefetched_hook(**{"/fhir/Patient/1": page}))
        assert (reply.status, cause in reply.error, len(ehr.server.requests)) == (412, True, 1)
    endless = make_bundle(next_url=f"{ehr.north}/more")
    hook = ehr.make_unprefetched_hook(**{"/fhir/more": endless}) | ehr.make_hook(notes=endless)
    assert "25 requests" in ehr.send(VIEW, hook).error

    monkeypatch.setattr(resources, "FETCH_TIMEOUT_SECONDS", 0.2)
    hook = structures.parse_element(
        Hook, ehr.make_unprefetched_hook(**{"/fhir/Patient/1": send_slowly})
    )
    with pytest.raises(PrefetchError, match="seconds"):
        resources.ResourceLoader(hook, FhirServer(url=ehr.north, fetch=True)).load_resource(
            "patient", "Patient"
        )


def test_feedback_marks_a_card_as_shown_once_and_is_no_outcome(ehr):
    def get_monitored_state():
        [logged] = [entry for entry in read_logged_calls(ehr.database, began) if entry.code]
        return logged.shown, logged.final

    def get_counts(*feedback, token=None):
        reply = ehr.send(f"{VIEW}/feedback", {"feedback": list(feedback)}, token)
        return reply.status, *(
            getattr(reply, key, None) for key in ("recorded", "repeated", "unknown")
        )

    ehr.store.load(make_patient("leaves"), issuer="north")
    began = fetch_scalar(ehr.database, "SELECT now()")
    card = ehr.request_card(ehr.make_hook("leaves"))
    head = {"card": card["uuid"], "outcomeTimestamp": "2026-01-01T10:00:00Z"}
    accepted = head | {"outcome": "accepted"}
    accepted["acceptedSuggestions"] = [{"id": card["suggestions"][0]["uuid"]}]
    reason = {"reason": card["overrideReasons"][0], "userComment": "Seen with her sister"}
    overridden = head | {"outcome": "overridden", "overrideReason": reason}

    assert get_counts(accepted, token=sign_staff_token("aida.predict")) == (200, 0, 0, 1)
    for bad in ({"outcome": "ignored"}, {"acceptedSuggestions": []}, {"outcomeTimestamp": "now"}):
        assert get_counts(overridden, accepted | bad)[0] == 400
    assert get_monitored_state() == (None, ())
    assert get_counts(accepted, overridden | {"card": str(uuid.uuid4())}) == (200, 1, 0, 1)
    assert get_counts(accepted, overridden) == (200, 1, 1, 0)
    assert get_monitored_state() == (True, ())

    def fetch_feedback():
        query = "SELECT outcome, reason FROM cds_feedback WHERE prediction_id = %s ORDER BY 1"
        return ehr.database.execute(query, [card["uuid"]]).fetchall()

    assert fetch_feedback() == [("accepted", None), ("overridden", "disagree")]
    with ehr.database.transaction(force_rollback=True):
        prune_history(ehr.database, TODAY + timedelta(1), log=True)
        assert fetch_feedback() == []
    assert len(fetch_feedback()) == 2
    erase_patient(ehr.database, Identifier("fhir:north", "leaves"))
    assert fetch_feedback() == []
    assert ehr.send(VIEW, ehr.make_hook("leaves")).status == 404


def test_the_specifications_rules_for_tokens(ehr):
    path, now = "/cds-services", int(time.time())
    ehr.server.requests.clear()
    good = [
        {},
        {"key": RSA_KEY, "alg": "RS384", "header": {"kid": "rsa"}},
        {"aud": [BASE + path]},
        {"header": {"jku": f"{EHR}keys"}},
        {"iss": "cloud", "tenant": "ours"},
    ]
    bad = [
        {"key": UNTRUSTED_KEY},
        {"key": None, "alg": "none"},
        {"key": "s" * 48, "alg": "HS384"},
        *({"header": {"kid": kid}} for kid in ("", "other", "rsa")),
        *({"header": {"typ": typ}} for typ in (None, "at+jwt")),
        *({"header": {"jku": jku}} for jku in (f"{ehr.north}/keys", [], 1)),
        *({name: None} for name in ("iss", "aud", "exp", "iat", "jti")),
        {"iss": "https://other.example/"},
        *({"aud": aud} for aud in (BASE, BASE + VIEW, f"https://{ehr.addresses[0]}{path}", "aida")),
        *({"exp": exp} for exp in (now - 60, now + 86_400, str(now + 60), float("inf"), [])),
        *({"iat": iat} for iat in (now + 120, "1", float("nan"))),
        *({"jti": jti} for jti in ("", 7, "\ud800", "j" * 300)),
    ]
    for status, cases in ((200, good), (401, bad), (403, [{"iss": "cloud", "tenant": "theirs"}])):
        for case in cases:
            assert ehr.send(path, token=sign_token(path, **case)).status == status, case
    spoofed = sign_token(path, aud=f"https://other.example{path}")
    assert ehr.send(path, token=spoofed, Host="other.example").status == 401
    assert ehr.send("/metrics").status == 401
    assert ehr.server.requests == []


def test_a_token_works_once_among_all_gateways_and_expires_from_the_replay_cache(ehr):
    ehr.database.execute("INSERT INTO cds_token VALUES ('old', now() - interval '2 hours')")
    token = sign_token(VIEW)
    replies = [ehr.send(VIEW, ehr.make_hook(), token, gateway) for gateway in (1, 0, 1)]
    assert [reply.status for reply in replies] == [200, 401, 401]
    assert not fetch_scalar(ehr.database, "SELECT count(*) FROM cds_token WHERE digest = 'old'")


def test_ordinary_credentials_need_the_predict_permission(ehr):
    calls = (
        ("/cds-services", None),
        (VIEW, ehr.make_hook()),
        (f"{VIEW}/feedback", {"feedback": []}),
    )
    for path, body in calls:
        tokens = (sign_staff_token("aida.predict"), sign_staff_token("aida.monitor"), "")
        assert [ehr.send(path, body, token).status for token in tokens] == [200, 403, 401]
    with closing(http.client.HTTPConnection(ehr.home.read_state("gateway")["http"])) as local:
        headers = {"Authorization": f"Bearer {ehr.home.read_token()}"}
        body = json.dumps(ehr.make_hook())
        local.request("POST", VIEW, body, headers | {"Content-Type": "application/json"})
        assert "N30.0" in json.load(local.getresponse())["cards"][0]["summary"]


def test_only_listed_origins_may_call(ehr):
    for origin, allowed in ((PAGE, PAGE), (f"{PAGE}.other.example", None), ("null", None)):
        before = ehr.send(VIEW, token="", method="OPTIONS", Origin=origin)
        call = ehr.send(VIEW, ehr.make_hook(), Origin=origin)
        assert (before.status, call.status) == (204, 200 if allowed else 403)
        for reply in (before, call):
            assert reply.headers["Access-Control-Allow-Origin"] == allowed
            assert reply.headers["Access-Control-Allow-Credentials"] is None
    assert (
        ehr.send(VIEW, ehr.make_hook(), Origin=PAGE, **{"Content-Type": "text/plain"}).status == 415
    )
    assert "Access-Control-Allow-Origin" not in ehr.send("/metrics", Origin=PAGE).headers


def test_the_specifications_examples(ehr):
    names = sorted(path.name for path in require_public_data("formats/cds-hooks").iterdir())
    requests = [load_example(name) for name in names if name.startswith("request")]
    # They prefetch for other services, name no patient, or are of a hook that we don't serve.
    paths = [ORDER if request["hook"] == "order-select" else VIEW for request in requests]
    assert [ehr.send(*pair).status for pair in zip(paths, requests, strict=True)] == [
        412,
        400,
        400,
        412,
    ]
    for path, request in zip(paths[::3], requests[::3], strict=True):
        name = request["context"]["patientId"]
        person = request.get("prefetch", {}).get("patientToGreet") or make_patient(name)
        ehr.store.load(person)
        prefetch = {"patient": person, "encounter": make_encounter(name, id="89284"), "notes": None}
        card = ehr.request_card(request | {"prefetch": prefetch}, path)
    assert "S83" in card["detail"]

    services = [
        service
        for name in names
        if name.startswith("discovery")
        for service in load_example(name)["services"]
    ]
    for service in ehr.send("/cds-services").services:
        assert set.intersection(*map(set, services)) <= set(service) <= collect_keys(services)
    cards = [
        item
        for name in names
        if name.startswith("response")
        for item in load_example(name)["cards"]
    ]
    assert set(card) - collect_keys(cards) == {"suggestions", "selectionBehavior"}
    assert set.intersection(*map(set, cards)) <= set(card)
    assert collect_keys(card["overrideReasons"]) == collect_keys(cards[1]["overrideReasons"])


def test_mutated_requests_get_an_answer_or_a_clear_refusal(ehr):
    random, marker = Random(0), "Zq7marker"
    mutations = [
        None,
        True,
        0,
        -1,
        1e308,
        2**70,
        "",
        " ",
        "\0",
        "\ud800",
        [],
        {},
        [None],
        [{}],
        [[]],
    ]
    mutations += [marker, f"{marker}\0", marker * 9000, "9999-12-31", "0001", {"reference": marker}]
    order = ehr.make_order_hook("M54.5")
    order["prefetch"]["notes"] = make_bundle(
        make_note("<p>HPI: two days</p>", "text/html", date="2025")
    )
    order["prefetch"]["encounter"] |= {"identifier": [{"value": "V"}], "type": [{"text": "Visit"}]}
    feedback = {"card": ehr.request_card(ehr.make_hook())["uuid"], "outcome": "overridden"}
    feedback |= {
        "outcomeTimestamp": "2026-01-01T00:00:00Z",
        "overrideReason": {"reason": {"code": "a"}},
    }
    statuses = set()
    for path, valid_body, times in (
        (ORDER, order, 120),
        (f"{VIEW}/feedback", {"feedback": [feedback]}, 30),
    ):
        field_paths = [field_path for field_path, _ in walk_json(valid_body) if field_path]
        for _ in range(times):
            inner = body = copy.deepcopy(valid_body)
            *above, last = field_path = random.choice(field_paths)
            for key in above:
                inner = inner[key]
            if random.random() < 0.15:
                del inner[last]
            else:
                inner[last] = random.choice(mutations)
            reply = ehr.send(path, body)
            assert reply.status < 500, (field_path, reply.error)
            assert marker not in getattr(reply, "error", ""), field_path
            statuses.add(reply.status)
    assert {200, 400} <= statuses
    for body in (b"", b"[]", b"\xff", b"[" * 100_000, b'{"hook": NaN}'):
        assert ehr.send(VIEW, body).status == 400
    assert marker not in (ehr.directory / "gateway.log").read_text()
