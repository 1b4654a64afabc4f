"""The FHIR resources of one call: prefetched, or read from a server that the operator allows."""

import asyncio
import re
import time
from collections.abc import Iterator
from typing import Any

import aiohttp

from aida_core.errors import InvalidInputError, PrefetchError
from aida_gateway.http.cds import messages
from aida_gateway.http.cds.messages import ID, MAX_ENTRIES, Hook, Json, parse_json_object
from aida_gateway.http.cds.settings import FhirServer
from aida_history.formats.fhir import structures as fhir

PREFETCH = {
    "patient": "Patient/{{context.patientId}}",
    "encounter": "Encounter/{{context.encounterId}}",
    "notes": "DocumentReference?patient={{context.patientId}}&encounter={{context.encounterId}}",
}
# Totals across all fetches of one request.
FETCH_TIMEOUT_SECONDS = 5.0
MAX_BYTES = 8 * 2**20
MAX_FETCHES = 25

# Excludes `..`, percent-escapes and `;`, which allow path traversal out of the base URL.
_BELOW_BASE = re.compile(rf"(/{ID})*/?(\?[!\"$-~]*)?")


class ResourceLoader:
    """Loads a hook's resources; raises PrefetchError (HTTP 412) if one is unavailable."""

    def __init__(self, hook: Hook, server: FhirServer | None) -> None:
        self._hook = hook
        self._server = server if server and server.fetch and hook.fhir_authorization else None
        self._deadline = time.monotonic() + FETCH_TIMEOUT_SECONDS
        self._bytes_left, self._fetches_left = MAX_BYTES, MAX_FETCHES

    def load_resource(self, key: str, resource_type: str) -> Json:
        if (resource := self._get_or_fetch(key)) is None:
            raise PrefetchError(f"prefetch.{key}: the EHR has no such resource")
        return _require_resource_type(resource, resource_type, key)

    def search(self, key: str, resource_type: str) -> Iterator[Json]:
        page, entry_count = self._get_or_fetch(key), 0
        while page is not None:
            bundle = fhir.parse_element(
                messages.Bundle, _require_resource_type(page, "Bundle", key)
            )
            if (entry_count := entry_count + len(bundle.entry)) > MAX_ENTRIES:
                raise InvalidInputError(f"prefetch.{key}: more than {MAX_ENTRIES} entries")
            for resource in (entry.resource for entry in bundle.entry):
                if not _is_warning_outcome(resource):
                    yield _require_resource_type(resource, resource_type, key)
            next_url = next((link.url for link in bundle.link if link.relation == "next"), None)
            page = None if next_url is None else self._fetch(next_url, f"{key}'s next page")

    def load_attachment(self, attachment: messages.Attachment) -> fhir.Attachment:
        """Fetch the content of `attachment` if it is a text Binary on the allowed server."""
        is_text = (attachment.content_type or "").lower().startswith(("text/plain", "text/html"))
        if self._server and attachment.url and is_text and not attachment.data:
            path = attachment.url.removeprefix(f"{self._server.url}/")
            if re.fullmatch(f"Binary/{ID}(/_history/{ID})?", path):
                binary = self._fetch(f"{self._server.url}/{path}", "notes")
                return fhir.parse_element(
                    fhir.Attachment, _require_resource_type(binary, "Binary", "notes")
                )
        return attachment

    def _get_or_fetch(self, key: str) -> Any:
        """Return `prefetch[key]`, which may be null; fetch it if `key` is absent."""
        if key in (prefetch := self._hook.prefetch or {}):
            return prefetch[key]
        context = self._hook.context
        path = PREFETCH[key].replace("{{context.patientId}}", context.patient_id)
        path = path.replace("{{context.encounterId}}", context.encounter_id or "")
        return self._fetch(f"{self._server and self._server.url}/{path}", key)

    def _fetch(self, url: str, key: str) -> Json:
        if not (server := self._server):
            raise PrefetchError(
                f"prefetch.{key}: is missing. To fetch it takes fhirAuthorization, and"
                " `fetch = true` for this server in [[cds.fhir_servers]]"
            )
        if not url.startswith(server.url) or not _BELOW_BASE.fullmatch(url[len(server.url) :]):
            cause = "it lies outside the server's base URL"
        elif not self._fetches_left:
            cause = f"it takes more than {MAX_FETCHES} requests"
        else:
            self._fetches_left -= 1
            try:
                return parse_json_object(asyncio.run(self._get(server, url)), "the answer")
            except InvalidInputError as error:
                cause = str(error)
            except TimeoutError:
                cause = f"it takes more than {FETCH_TIMEOUT_SECONDS:g} seconds"
            except (aiohttp.ClientError, OSError, ValueError) as error:
                cause = type(error).__name__  # Its text would quote the URL, with the patient's id.
        raise PrefetchError(f"prefetch.{key}: can't be fetched: {cause}")

    async def _get(self, server: FhirServer, url: str) -> bytes:
        """GET `url`. Async, so that the deadline also bounds a slowly streamed response."""
        assert self._hook.fhir_authorization
        headers = {
            "Authorization": f"Bearer {self._hook.fhir_authorization.access_token}",
            "Accept": "application/fhir+json",
            "Accept-Encoding": "identity",
        }
        body = bytearray()
        async with (
            asyncio.timeout(self._deadline - time.monotonic()),
            aiohttp.ClientSession(auto_decompress=False) as session,
            session.get(url, headers=headers, allow_redirects=False, ssl=server.tls) as response,
        ):
            if response.status != 200:
                raise InvalidInputError(f"the server answered with status {response.status}")
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > self._bytes_left:
                    raise InvalidInputError(f"it takes more than {MAX_BYTES >> 20} MiB")
        self._bytes_left -= len(body)
        return bytes(body)


def _is_warning_outcome(resource: Json) -> bool:
    """Return whether `resource` is a non-error OperationOutcome among search results."""
    return resource.get("resourceType") == "OperationOutcome" and all(
        issue.severity in ("warning", "information")
        for issue in fhir.parse_element(messages.OperationOutcome, resource).issue
    )


def _require_resource_type(resource: Any, resource_type: str, key: str) -> Json:
    actual_type = resource.get("resourceType") if isinstance(resource, dict) else None
    if actual_type == "OperationOutcome":
        raise PrefetchError(f"prefetch.{key}: the EHR reports that it could not get it")
    if actual_type != resource_type:
        raise InvalidInputError(f"prefetch.{key}: expected a resource of the type {resource_type}")
    return dict(resource)
