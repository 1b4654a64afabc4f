"""Resolution of FHIR references to patients, visits and other resources."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from aida_core.errors import InvalidInputError
from aida_core.validation import check_name
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.record_numbers import is_record_number_source
from aida_history.formats.vocabulary import (
    RECORD_NUMBER_TYPES,
    UNFIT_IDENTIFIER_SYSTEMS,
    UNFIT_IDENTIFIER_TYPES,
    UUID,
)
from aida_history.records import FhirServer, Identifier, Site

LITERAL_REFERENCE = re.compile(r"(?:^|/)([A-Z][A-Za-z]+)/([^/?]+)(?:/_history/[^/]+)?$")
_URL = re.compile(r"((?:[A-Za-z][A-Za-z0-9+.-]*:)?//[^/]*)(.*)", re.DOTALL)


class Target(NamedTuple):
    """A parsed `Reference.reference`."""

    resource_type: str = ""  # Empty if the reference names none, as `urn:uuid:` does.
    resource_id: str | None = None
    is_uuid: bool = False
    base_url: str = ""  # Empty for a relative reference.
    identifier: fhir.Identifier | None = None  # Of a conditional reference.


def normalize_base_url(url: str) -> str:
    """Lowercase the scheme and host of `url`. Return "" if it is not absolute."""
    parts = _URL.fullmatch(url.strip())
    return parts[1].lower() + parts[2].rstrip("/") if parts else ""


@lru_cache(2**14)  # The resources of a visit repeat its references.
def parse_reference(text: str) -> Target:
    text = text.strip()
    if text.startswith("urn:uuid:"):
        resource_id = check_name(text.removeprefix("urn:uuid:"), "reference")
        return Target("", resource_id, bool(UUID.fullmatch(resource_id)))
    path, _, query = text.partition("?")
    if query and (tokens := parse_qs(query).get("identifier")):
        prefix, _, resource_type = path.rpartition("/")
        system, _, value = tokens[0].rpartition("|")
        identifier = fhir.Identifier(system=system or None, value=value)
        return Target(resource_type, None, False, normalize_base_url(prefix), identifier)
    if literal := LITERAL_REFERENCE.search(text):
        resource_id = check_name(literal[2], "reference")
        base_url = normalize_base_url(text[: literal.start()]) if literal.start() else ""
        return Target(literal[1], resource_id, bool(UUID.fullmatch(resource_id)), base_url)
    return Target()


def get_declared_issuer(base_url: str, site: Site) -> str | None:
    """Return the issuer that `--issuer` or an issuer alias assigns to the server at `base_url`."""
    for name, issuer in ((site.issuer, site.issuer), *site.aliases.items()):
        if normalize_base_url(name) == base_url:
            return issuer
    return None


def build_server(base_url: str, site: Site) -> FhirServer:
    """Pair `base_url` with its declared issuer, or else with the issuer of `site`."""
    declared = get_declared_issuer(base_url, site)
    return FhirServer(declared or site.issuer, base_url, bool(declared))


class Context(NamedTuple):
    """The server, bundle and report that a resource came from."""

    site: Site
    local_resources: Mapping[str, dict[str, Any]] = {}  # Bundled or contained, by reference.
    source_base_url: str = ""  # The server that is being loaded, if its URL is known.
    base_url: str = ""  # The resource's own server, from its `fullUrl`.
    times: tuple[str | None, str | None] | None = None  # Of the report or document that holds it.

    def resolve(self, reference: fhir.Reference) -> dict[str, Any] | None:
        """Find the target of `reference` among the bundled and contained resources."""
        if not self.local_resources:
            return None
        text = (reference.reference or "").partition("/_history/")[0]
        target = parse_reference(text)
        if not (target.resource_type and target.resource_id):
            return self.local_resources.get(text)
        path = f"{target.resource_type}/{target.resource_id}"
        base_url = target.base_url or self.base_url or self.source_base_url
        is_local = self.get_issuer(base_url) == self.site.issuer
        return self.local_resources.get(f"{base_url}/{path}") or (
            self.local_resources.get(path) if is_local else None
        )

    def get_issuer(self, base_url: str = "") -> str:
        """Return the issuer of ids at `base_url`, by default the resource's own server."""
        if not (base_url := base_url or self.base_url):
            return self.site.issuer
        if declared := get_declared_issuer(base_url, self.site):
            return declared
        is_source = base_url == self.source_base_url
        return self.site.issuer if is_source else check_name(base_url, "reference")

    def get_record_name(self, resource_type: str, resource_id: str | int | None) -> tuple[str, ...]:
        """Name a resource in the store. A UUID is unique anywhere, other ids on their server."""
        if isinstance(resource_id, str) and UUID.fullmatch(resource_id):
            return resource_type, "", resource_id
        if not (name := fhir.parse_name(resource_id, "id")):
            return ()
        return resource_type, "" if UUID.fullmatch(name) else self.get_issuer(), name

    def get_referenced_name(
        self, reference: fhir.Reference, resource_type: str, field: str
    ) -> tuple[str, ...]:
        """Return the record name of the target, or () unless it is a `resource_type` with an id."""
        target = parse_reference(reference.reference or "")
        if resource := self.resolve(reference):
            if resource.get("resourceType") != resource_type:
                return ()
            resource_id = fhir.parse_element(fhir.Resource, resource).id
            return self._get_target_context(target).get_record_name(resource_type, resource_id)
        if not target.resource_id or target.resource_type not in (resource_type, ""):
            return ()
        scope = "" if target.is_uuid else self._require_issuer(target, field)
        return resource_type, scope, target.resource_id

    def read_identifier(self, identifier: fhir.Identifier) -> Identifier | None:
        """Convert a patient's `identifier`. Return None for a type that patients may share."""
        if (
            not identifier.value
            or (identifier.type and identifier.type.codes & UNFIT_IDENTIFIER_TYPES)
            or UNFIT_IDENTIFIER_SYSTEMS.fullmatch(identifier.system or "")
        ):
            return None
        system = fhir.parse_name(identifier.system, "identifier")
        value = fhir.parse_name(identifier.value, "identifier")
        return self.site.build_identifier(system or self.get_issuer(), value) if value else None

    def is_record_number(self, identifier: fhir.Identifier) -> bool:
        """Test whether its type, or the site's settings, mark `identifier` as a record number."""
        identifier_type = identifier.type or fhir.Concept()
        return bool(identifier_type.codes & RECORD_NUMBER_TYPES) or is_record_number_source(
            (identifier.system or "").strip(), identifier_type.title or "", self.site
        )

    def get_subject(self, patient: fhir.Identified) -> Identifier | None:
        """Return the identifier that a Patient resource is stored under."""
        if resource_id := fhir.parse_name(patient.id, "id"):
            is_uuid = bool(UUID.fullmatch(resource_id))
            return self._build_patient_identifier(resource_id, is_uuid, self.get_issuer())
        identifiers = sorted(patient.identifier, key=self.is_record_number, reverse=True)
        return next(filter(None, map(self.read_identifier, identifiers)), None)

    def resolve_patient(
        self, reference: fhir.Reference, field: str = "subject"
    ) -> Identifier | None:
        """Return None for a group, a location, or a patient who has only a name."""
        target = parse_reference(reference.reference or "")
        if self.local_resources and (resource := self.resolve(reference)):
            if resource.get("resourceType") != "Patient":
                return None
            return self._get_target_context(target).get_subject(
                fhir.parse_element(fhir.Identified, resource)
            )
        if (target.resource_type or (reference.type or "Patient").rpartition("/")[2]) != "Patient":
            return None
        if target.resource_id:
            issuer = self._require_issuer(target, field)
            return self._build_patient_identifier(target.resource_id, target.is_uuid, issuer)
        identifier = target.identifier or reference.identifier
        if identifier and (subject := self._get_target_context(target).read_identifier(identifier)):
            return subject
        if identifier or reference.reference:
            raise InvalidInputError(f"{field}: must refer to a patient by id or by record number")
        return None

    def resolve_encounter(self, reference: fhir.Reference) -> str | None:
        """Return the visit's id or number. Another server's id is prefixed with its issuer."""
        target = parse_reference(reference.reference or "")
        if self.local_resources and (resource := self.resolve(reference)) and resource.get("id"):
            encounter_id = fhir.parse_name(fhir.parse_element(fhir.Resource, resource).id, "id")
        elif target.resource_type not in ("Encounter", ""):
            return None
        elif encounter_id := target.resource_id:
            if target.base_url and self._require_issuer(target, "encounter") != self.get_issuer():
                return check_name(f"{self.get_issuer(target.base_url)}|{encounter_id}", "encounter")
        elif identifier := target.identifier or reference.identifier:
            encounter_id = fhir.parse_name(identifier.value, "encounter")
        return encounter_id

    def _get_target_context(self, target: Target) -> "Context":
        """Return the context of the server that holds `target`."""
        if target.resource_id and not target.resource_type:  # A `urn:uuid:` entry has no server.
            return self._replace(base_url="")
        return self._replace(base_url=target.base_url) if target.base_url else self

    def _require_issuer(self, target: Target, field: str) -> str:
        """Return the issuer of a `target` outside the bundle, unless that would be a guess."""
        if not target.resource_type or not (base_url := target.base_url or self.base_url):
            return self.site.issuer
        if not self.source_base_url and not get_declared_issuer(base_url, self.site):
            raise InvalidInputError(
                f"{field}: refers to a server that is not known to be this source's; declare its"
                f" base URL with AIDA_ISSUER_ALIASES=BASE_URL={self.site.issuer}, or with another"
                " issuer if it is another system"
            )
        return self.get_issuer(base_url)

    def _build_patient_identifier(self, resource_id: str, is_uuid: bool, issuer: str) -> Identifier:
        """Build an identifier under a `fhir:` issuer: `Patient/123` is not record number 123."""
        return self.site.build_identifier(issuer if is_uuid else f"fhir:{issuer}", resource_id)
