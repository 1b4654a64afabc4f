"""Authentication and authorization of callers, shared by gRPC, HTTP and MLLP."""

import hmac
import ipaddress
import math
import ssl
import time
import tomllib
from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from cryptography import x509
from pydantic import Field

from aida_core.errors import InvalidInputError, PermissionDeniedError, UnauthenticatedError
from aida_core.validation import MAX_NAME_LENGTH, clean_text, translate_validation_errors
from aida_gateway.auth.issuers import CLOCK_SKEW_SECONDS, Issuer, read_unverified_issuer
from aida_gateway.auth.sections import File, Section


class Permission(StrEnum):
    PREDICT = "predict"
    WRITE = "write"
    MONITOR = "monitor"
    ADMIN = "admin"


class Caller(NamedTuple):
    name: str
    permissions: frozenset[Permission]
    expires: float = math.inf

    def require(self, permission: Permission) -> Self:
        if permission not in self.permissions:
            raise PermissionDeniedError(f"this needs the right to {permission}")
        return self


class Tls(Section):
    certificate: File
    key: File
    client_ca: File | None = None

    def create_context(self, verify_mode: ssl.VerifyMode) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
                context.verify_mode = verify_mode
        except ssl.SSLError:
            raise InvalidInputError(
                "tls: needs PEM certificates, and the certificate's own key without a password"
            ) from None
        return context


class TokenIssuer(Issuer):
    audience: str
    rights: frozenset[Permission]  # Upper bound on the permissions that a token's scopes grant.


@lru_cache(1024)
def _parse_certificate(certificate: str) -> tuple[str, float]:
    """Return the common name and expiry timestamp of the PEM `certificate`."""
    parsed = x509.load_pem_x509_certificate(certificate.encode())
    names = parsed.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    if len(names) != 1:
        raise UnauthenticatedError("the certificate must have exactly one common name")
    return str(names[0].value), parsed.not_valid_after_utc.timestamp()


class Access(Section):
    """The configuration file that AIDA_ACCESS names."""

    tls: Tls
    certificates: dict[str, frozenset[Permission]] = Field(default_factory=dict)  # By common name.
    tokens: tuple[TokenIssuer, ...] = ()
    cds: dict[str, Any] = Field(default_factory=dict)  # Parsed by `cds.settings`.

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with translate_validation_errors("file"):
                access = cls.model_validate(
                    tomllib.loads(path.read_text("utf-8-sig")), context=path.parent
                )
            access._validate()
        except (tomllib.TOMLDecodeError, UnicodeError, InvalidInputError) as error:
            raise InvalidInputError(f"{path}: {error}") from None
        return access

    def _validate(self) -> None:
        self.tls.create_context(ssl.CERT_OPTIONAL)
        if bool(self.certificates) != bool(self.tls.client_ca):
            raise InvalidInputError("certificates: go together with tls.client_ca")
        if not self.certificates and not self.tokens and not self.cds.get("clients"):
            raise InvalidInputError("no caller is allowed: add [certificates] or [[tokens]]")
        if len({issuer.issuer for issuer in self.tokens}) < len(self.tokens):
            raise InvalidInputError("tokens: an issuer is named twice")
        for issuer in self.tokens:
            issuer.check("tokens")

    def identify(self, token: str | None, certificate: str | None) -> Caller:
        """Authenticate by `token` if present, else by the TLS-verified PEM `certificate`."""
        if token:
            return self._authenticate_token(token)
        if certificate:
            name, expires = _parse_certificate(certificate)
            if time.time() > expires:  # TLS checks only when a connection begins.
                raise UnauthenticatedError("the certificate has expired")
            return Caller(f"cn:{name}", self.certificates.get(name, frozenset()), expires)
        raise UnauthenticatedError("send a client certificate or a bearer token")

    def _authenticate_token(self, token: str) -> Caller:
        issuer_name = read_unverified_issuer(token)
        if not (
            issuer := next(
                (candidate for candidate in self.tokens if candidate.issuer == issuer_name), None
            )
        ):
            raise UnauthenticatedError("the token's issuer is not one that this gateway trusts")
        claims = issuer.verify_claims(token, issuer.audience, ["sub"])
        scopes = claims.get("scope") or claims.get("scp") or ""
        scopes = scopes if isinstance(scopes, list) else str(scopes).split()
        return Caller(
            clean_text(f"{issuer.issuer} {claims['sub']}")[: 2 * MAX_NAME_LENGTH],
            frozenset(permission for permission in issuer.rights if f"aida.{permission}" in scopes),
            claims["exp"] + CLOCK_SKEW_SECONDS,
        )


class LocalAccess(NamedTuple):
    """Loopback-only authentication by one token, stored in an owner-readable file."""

    token: str
    user: str
    tls: None = None

    def identify(self, token: str | None, certificate: str | None) -> Caller:
        if not token or not hmac.compare_digest(
            token.encode(errors="replace"), self.token.encode()
        ):
            raise UnauthenticatedError("send the bearer token that `aida token` prints")
        return Caller(self.user, frozenset(Permission))


def parse_listen_address(address: str, *, secured: bool) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host := host.strip("[]")) or not port.isdecimal() or int(port) > 65_535:
        raise InvalidInputError(f"{address}: must be HOST:PORT")
    try:
        loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = False
    if not loopback and not secured:
        raise InvalidInputError(
            "to listen beyond loopback, set AIDA_ACCESS to a file that gives TLS and the callers"
        )
    return host, int(port)
