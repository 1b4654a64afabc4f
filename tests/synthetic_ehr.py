"""An EHR that calls CDS Hooks: its resources, keys and tokens, and its FHIR server."""

import base64
import http.client
import json
import ssl
import time
import uuid
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address
from types import SimpleNamespace

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from aida_client import PredictRequest
from aida_history.database.connections import fetch_scalar

BASE, EHR, PAGE = "https://cds.example/aida", "https://ehr.example/", "https://chart.example"
VIEW, ORDER = "/cds-services/aida-patient-view", "/cds-services/aida-order-select"
SOUTH, EXAMPLES = "https://south.example/fhir", "http://hooks.smarthealthit.org:9080"
MRN, ICD = "urn:oid:1.2.3", "http://hl7.org/fhir/sid/icd-10"
CYSTITIS = "Burning when passing urine, passing urine often and cloudy urine"
KEY, UNTRUSTED_KEY = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
RSA_KEY = rsa.generate_private_key(65537, 2048)
TODAY = datetime.now(UTC)

ACCESS = f"""
tls = {{ certificate = "tls.pem", key = "tls.pem" }}
[[tokens]]
issuer = "staff"
audience = "aida"
rights = ["predict", "monitor"]
keys = "keys.json"

[cds]
base_url = "{BASE}/"
origins = ["{PAGE}"]
explain = true
[[cds.clients]]
issuer = "{EHR}"
keys = "keys.json"
jku = ["{EHR}keys"]
[[cds.clients]]
issuer = "cloud"
keys = "keys.json"
tenants = ["ours"]
[[cds.fhir_servers]]
url = "{SOUTH}"
issuer = "south"
[[cds.fhir_servers]]
url = "{EXAMPLES}"
[[cds.fhir_servers]]
url = "NORTH"
issuer = "north"
fetch = true
"""


def make_patient(name="1", number=None, **fields):
    numbers = [
        {"type": {"coding": [{"code": "MR"}]}, "system": MRN, "value": number or f"mrn-{name}"}
    ]
    person = {"gender": "female", "birthDate": "1980-02-03"}
    return {"resourceType": "Patient", "id": name, "identifier": numbers} | person | fields


def make_encounter(name="1", reason=CYSTITIS, **fields):
    return {
        "resourceType": "Encounter",
        "id": "e1",
        "status": "in-progress",
        "subject": {"reference": f"Patient/{name}"},
        "period": {"start": (TODAY - timedelta(hours=1)).isoformat()},
        "reasonCode": [{"text": reason}] if reason else [],
    } | fields


def encode_base64(text):
    return base64.b64encode(text.encode()).decode()


def make_note(text="", kind="text/plain", url=None, **fields):
    attachment = {"contentType": kind} | ({"url": url} if url else {"data": encode_base64(text)})
    return {
        "resourceType": "DocumentReference",
        "status": "current",
        "subject": {"reference": "Patient/1"},
        "context": {"encounter": [{"reference": "Encounter/e1"}]},
        "content": [{"attachment": attachment}],
    } | fields


def make_bundle(*entries, next_url=None):
    links = [{"relation": "next", "url": next_url}] if next_url else []
    return {
        "resourceType": "Bundle",
        "entry": [{"resource": entry} for entry in entries],
        "link": links,
    }


class FhirHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        page = self.server.pages.get(self.path)
        with suppress(OSError):
            if callable(page):
                return page(self)
            self.send_response(200 if page else 404)
            self.end_headers()
            self.wfile.write(json.dumps(page).encode())
        return None

    def log_message(self, *_):
        pass


class Ehr:
    def __init__(self, home, directory, server, addresses):
        self.home, self.directory, self.server, self.addresses = home, directory, server, addresses
        self.north = f"http://127.0.0.1:{server.server_port}/fhir"
        self.tls = ssl.create_default_context(cafile=directory / "tls.pem")

    def send(self, path, body=None, token=None, gateway=0, method=None, **headers):
        token = sign_token(path) if token is None else token
        headers = {"Content-Type": "application/json"} | headers
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection = http.client.HTTPSConnection(
            self.addresses[gateway], context=self.tls, timeout=60
        )
        with closing(connection):
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
            reply = connection.getresponse()
            payload = json.loads(reply.read() or "{}")
        return SimpleNamespace(status=reply.status, headers=reply.headers, **payload)

    def make_hook(self, name="1", **prefetch):
        return {
            "hook": "patient-view",
            "hookInstance": str(uuid.uuid4()),
            "fhirServer": self.north,
            "context": {"userId": "Practitioner/1", "patientId": name, "encounterId": "e1"},
            "prefetch": {
                "patient": make_patient(name),
                "encounter": make_encounter(name),
                "notes": None,
            }
            | prefetch,
        }

    def make_order_hook(self, code, subject="Patient/1"):
        hook = self.make_hook() | {"hook": "order-select"}
        draft = {"resourceType": "ServiceRequest", "id": "o", "subject": {"reference": subject}}
        draft["reasonCode"] = [{"coding": [{"system": ICD, "code": code}]}]
        hook["context"] |= {"selections": ["ServiceRequest/o"], "draftOrders": make_bundle(draft)}
        return hook

    def make_unprefetched_hook(self, **pages):
        self.server.requests.clear()
        self.server.pages = {
            "/fhir/Patient/1": make_patient(),
            "/fhir/Encounter/e1": make_encounter(reason=None),
            "/fhir/DocumentReference?patient=1&encounter=e1": make_bundle(),
        } | pages
        return self.make_hook() | {"prefetch": {}, "fhirAuthorization": {"access_token": "granted"}}

    def request_card(self, hook, path=VIEW):
        reply = self.send(path, hook)
        assert reply.status == 200, reply.error
        [card] = reply.cards
        return card

    def fetch_logged_request(self, card):
        query = "SELECT request FROM prediction WHERE id = %s"
        return PredictRequest.FromString(fetch_scalar(self.database, query, [card["uuid"]]))


def sign_token(path, key=KEY, alg="ES384", header=(), **overrides):
    now = int(time.time())
    claims = {"iss": EHR, "aud": BASE + path, "iat": now, "exp": now + 300, "jti": uuid.uuid4().hex}
    claims = {name: value for name, value in (claims | overrides).items() if value is not None}
    header = {name: value for name, value in ({"kid": "ec"} | dict(header)).items() if value != ""}
    return jwt.api_jws.encode(json.dumps(claims).encode(), key, alg, header)


def sign_staff_token(scope):
    return sign_token("", iss="staff", aud="aida", sub="someone", scope=scope)


def write_keys(directory):
    name = x509.Name.from_rfc4514_string("CN=aida")
    certificate = (
        x509.CertificateBuilder(name, name, KEY.public_key(), 1)
        .not_valid_before(TODAY - timedelta(1))
        .not_valid_after(TODAY + timedelta(1))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(KEY, hashes.SHA256())
    )
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private_key = KEY.private_bytes(pem, key_format, serialization.NoEncryption())
    (directory / "tls.pem").write_bytes(certificate.public_bytes(pem) + private_key)
    keys = [
        jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "ec"},
        jwt.algorithms.RSAAlgorithm.to_jwk(RSA_KEY.public_key(), as_dict=True) | {"kid": "rsa"},
    ]
    (directory / "keys.json").write_text(json.dumps({"keys": keys}))
