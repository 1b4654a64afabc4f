"""A hospital's certificate authority and token issuer, and a gateway that trusts them."""

import json
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import grpc
import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support import SCRIPTS, wait_until

PERMISSIONS = ("predict", "write", "monitor", "admin")
ISSUER, AUDIENCE = "https://login.hospital.test", "aida"


class Authority:
    """A test CA. Common name `only-X` has permission X, and `not-X` has all the others."""

    def __init__(self, directory):
        self.directory, self.key = directory, ec.generate_private_key(ec.SECP256R1())
        self.ca, self.access = directory / "ca.pem", directory / "access.toml"
        self._sign(self.ca, ["ca"], self.key, 3600, x509.BasicConstraints(True, 0))
        self.issue_certificate("gateway").rename(directory / "gateway.pem")
        self.token_key = ec.generate_private_key(ec.SECP256R1())
        public = jwt.algorithms.ECAlgorithm.to_jwk(self.token_key.public_key(), as_dict=True)
        (directory / "keys.json").write_text(json.dumps({"keys": [public | {"kid": "1"}]}))
        callers = "".join(
            f"only-{permission} = {[permission]}\n"
            f"not-{permission} = {[other for other in PERMISSIONS if other != permission]}\n"
            for permission in PERMISSIONS
        )
        self.access.write_text(
            "[tls]\ncertificate = 'gateway.pem'\nkey = 'gateway.pem'\nclient_ca = 'ca.pem'\n"
            f"[certificates]\n{callers}"
            f"[[tokens]]\nissuer = '{ISSUER}'\naudience = '{AUDIENCE}'\n"
            f"rights = {list(PERMISSIONS)}\n"
            "keys = 'keys.json'\n"
        )

    def issue_certificate(self, *names, seconds=3600):
        """Write a certificate and its key to one PEM file, and return its path."""
        path, key = (
            self.directory / f"{time.time_ns()}.pem",
            ec.generate_private_key(ec.SECP256R1()),
        )
        host = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        self._sign(path, names, key, seconds, host)
        key_format = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
        path.write_bytes(
            path.read_bytes() + key.private_bytes(*key_format, serialization.NoEncryption())
        )
        return path

    def issue_token(
        self, *permissions, seconds=3600, key=None, algorithm="ES256", kid="1", **changes
    ):
        claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": "dr-who", "exp": time.time() + seconds}
        claims |= {"scope": " ".join(f"aida.{permission}" for permission in permissions), **changes}
        key = None if algorithm == "none" else key or self.token_key
        present_claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(present_claims, key, algorithm, {"kid": kid})

    def create_grpc_credentials(self, certificate=None):
        pem = certificate and certificate.read_bytes()
        return grpc.ssl_channel_credentials(self.ca.read_bytes(), pem, pem)

    def create_ssl_context(self, certificate=None):
        context = ssl.create_default_context(cafile=self.ca)
        if certificate:
            context.load_cert_chain(certificate)
        return context

    def _sign(self, path, names, key, seconds, extension):
        def build_name(names):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name) for name in names])

        now = datetime.now(UTC)
        times = (now - timedelta(days=1), now + timedelta(seconds=seconds))
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            build_name(["ca"]), build_name(names), key.public_key(), serial, *times
        )
        signed = builder.add_extension(extension, False).sign(self.key, hashes.SHA256())
        path.write_bytes(signed.public_bytes(serialization.Encoding.PEM))


def allocate_addresses(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def open_socket(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=30)


@contextmanager
def run_server_command(home, address, log, *arguments, **variables):
    """Run a serving `aida` command; yield its process once it listens at `address`."""

    def is_listening():
        assert process.poll() is None, log.read_text()
        try:
            open_socket(address).close()
        except OSError:
            return False
        return True

    environment = home.environment | {name: str(value) for name, value in variables.items()}
    with log.open("w") as file:
        command = [SCRIPTS / "aida", *arguments]
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        wait_until(is_listening)
        yield process
    finally:
        process.terminate()
        process.wait()
