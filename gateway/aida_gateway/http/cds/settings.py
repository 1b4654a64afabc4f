"""The `[cds]` section of the file that AIDA_ACCESS names."""

import re
import ssl
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from aida_core.errors import InvalidInputError, PermissionDeniedError
from aida_core.validation import translate_validation_errors
from aida_gateway.auth.access import Access
from aida_gateway.auth.issuers import Issuer
from aida_gateway.auth.sections import File, Section, create_client_tls_context
from aida_history.formats.values import Name

_ORIGIN = r"^https?://([a-z0-9.-]+|\[[0-9a-f:]+\])(:\d{1,5})?"
_SECURE_URL = re.compile(r"https://|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)")


def _validate_base_url(url: str) -> str:
    if not re.fullmatch(rf"{_ORIGIN}(/[\w.~%-]+)*/?", url, re.ASCII | re.IGNORECASE):
        raise ValueError("must be an http(s) URL with no user, query or fragment")
    return url.rstrip("/")


_Base = Annotated[str, AfterValidator(_validate_base_url)]


class FhirServer(Section):
    url: _Base
    issuer: Name | None = None  # As in `aida ingest --issuer`.
    fetch: bool = False
    ca: File | None = None

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return create_client_tls_context(self.ca, "fhir_servers")


class Client(Issuer):
    """An EHR. Its tokens name the endpoint as their audience, and have no scopes."""

    jku: tuple[str, ...] = ()  # Accepted `jku` headers besides `keys_url`; never fetched.
    tenants: tuple[Name, ...] = ()


class Cds(Section):
    base_url: _Base | None = None
    origins: tuple[Annotated[str, Field(pattern=f"{_ORIGIN}$")], ...] = ()
    explain: bool = False
    clients: tuple[Client, ...] = ()
    fhir_servers: tuple[FhirServer, ...] = ()

    @classmethod
    def read(cls, access: Access, path: Path) -> Self:
        try:
            with translate_validation_errors("section"):
                cds = cls.model_validate(access.cds, context=path.parent)
            cds._validate(access)
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}: cds.{error}") from None
        return cds

    def _validate(self, access: Access) -> None:
        if self.clients and not (self.base_url or "").startswith("https://"):
            raise InvalidInputError("base_url: clients need the https:// URL that they call")
        issuers = [entry.issuer for entry in (*self.clients, *access.tokens)]
        for client in self.clients:
            client.check("clients")
            if issuers.count(client.issuer) > 1:
                raise InvalidInputError("clients: an issuer is listed twice, or in [[tokens]] too")
        if sum(len(client.tenants) or 1 for client in self.clients) > 1 and not self.fhir_servers:
            raise InvalidInputError(
                "fhir_servers: list them, as Patient/1 is someone else for each client or tenant"
            )
        if len({server.url for server in self.fhir_servers}) < len(self.fhir_servers):
            raise InvalidInputError("fhir_servers: a url is listed twice")
        for server in self.fhir_servers:
            if server.fetch and not _SECURE_URL.match(server.url):
                raise InvalidInputError("fhir_servers.url: to be fetched from, it must be https://")
            _ = server.fetch and server.tls

    def find_server(self, url: str | None) -> FhirServer | None:
        """Return the server at `url`, which scopes resource ids; None if none is configured."""
        if not self.fhir_servers:
            return None
        if url is None:
            if len(self.fhir_servers) > 1:
                raise InvalidInputError("fhirServer: is needed, as this site has several")
            return self.fhir_servers[0]
        for server in self.fhir_servers:
            if server.url == url.rstrip("/"):
                return server
        raise PermissionDeniedError("fhirServer: is not listed in [[cds.fhir_servers]]")
