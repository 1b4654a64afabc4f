"""Convert a FHIR resource with its bundled or contained resources, resolving references."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from aida_core.errors import InvalidInputError
from aida_history.formats.fhir import resources
from aida_history.formats.fhir.events import READERS
from aida_history.formats.fhir.references import (
    LITERAL_REFERENCE,
    Context,
    build_server,
    get_declared_issuer,
    normalize_base_url,
)
from aida_history.formats.fhir.structures import (
    UNSUPPORTED_MODIFIER,
    Element,
    Meta,
    Period,
    Reference,
    parse_element,
)
from aida_history.records import Converted, Drug, FhirServer, Part, Record, Rejected, Site, Skipped

MAX_NESTING = 8
_CONVERTED_TYPES = {*READERS, "Patient", "Medication"}

Json = dict[str, Any]
_Times = tuple[str | None, str | None]


class _Request(Element):
    method: str = ""
    url: str = ""


class _Response(Element):
    last_modified: str | None = None
    etag: str = ""


class _Link(Element):
    relation: str = ""
    url: str = ""


class _Entry(Element):
    modifier_extension: Any = None  # It rejects the entry, not the whole Bundle.
    full_url: str = ""
    resource: Json | None = None
    request: _Request = msgspec.field(default_factory=_Request)
    response: _Response = msgspec.field(default_factory=_Response)


class _Bundle(Element):
    implicit_rules: None = None
    meta: Meta = msgspec.field(default_factory=Meta)
    timestamp: str | None = None
    link: Sequence[_Link] = ()
    entry: Sequence[_Entry] = ()


class _ParentResource(Element):
    """The elements that contained resources and listed results inherit from their parent."""

    contained: Sequence[Json] = ()
    result: Sequence[Reference] = ()
    effective_date_time: str | None = None
    effective_period: Period = msgspec.field(default_factory=Period)
    issued: str | None = None
    date: str | None = None

    @property
    def times(self) -> _Times:
        return self.effective_date_time or self.effective_period.start, self.issued or self.date


def convert(resource: Json, site: Site) -> list[Part]:
    if not (
        "contained" in resource or "relatesTo" in resource or resource["resourceType"] == "Bundle"
    ):
        return [("", resources.convert(resource, Context(site)))]
    return list(_convert_parts(resource, Context(site), "", 0))


def _convert_parts(resource: Json, context: Context, location: str, depth: int) -> Iterator[Part]:
    resource_type = str(resource.get("resourceType"))
    try:
        if resource_type == "Bundle":
            yield from _convert_bundle(resource, context, location, depth)
            return
        if resource_type in READERS and resource.get("contained"):
            context = _with_contained(resource, context)
        converted = resources.convert(resource, context)
        replaced = []
        if resource_type == "DocumentReference" and isinstance(converted, Record):
            replaced = resources.retract_replaced_documents(resource, converted, context)
        yield from ((location, part) for part in (converted, *replaced))
    except InvalidInputError as error:
        yield location, Rejected(str(error))


def _convert_bundle(source: Json, context: Context, location: str, depth: int) -> Iterator[Part]:
    if depth == MAX_NESTING:
        raise InvalidInputError(f"entry: bundles are nested more than {MAX_NESTING} deep")
    bundle = parse_element(_Bundle, source)
    entries = [(entry, _get_resource(entry, bundle)) for entry in bundle.entry]
    context = context._replace(
        local_resources={
            _get_address(entry, resource): resource
            for entry, resource in entries
            if resource and entry.request.method != "DELETE" and not entry.modifier_extension
        },
        source_base_url=context.source_base_url or _find_source_base_url(bundle, context.site),
    )

    inherited_times: dict[int, _Times] = {}
    for entry, resource in entries:
        resource_type = resource and resource.get("resourceType")
        if resource and resource_type in ("DiagnosticReport", "Composition"):
            with suppress(InvalidInputError):  # It is rejected below, and passes on no times.
                parent = parse_element(_ParentResource, resource)
                if resource_type == "Composition" and source.get("type") == "document":
                    context = context._replace(times=parent.times)
                resolve = context._replace(base_url=_get_base_url(entry)).resolve
                inherited_times |= {id(resolve(result)): parent.times for result in parent.result}

    servers = _list_servers(bundle, context)
    if not entries:
        yield location, Skipped("an empty Bundle")
    for number, (entry, resource) in enumerate(entries, 1):
        entry_location = f"{location} entry {number}".strip()
        if entry.modifier_extension:
            yield entry_location, Rejected(f"modifierExtension: {UNSUPPORTED_MODIFIER}")
        elif resource is None and entry.request.method == "DELETE":
            yield (
                entry_location,
                Rejected("request.url: a deletion must name one resource by its id"),
            )
        elif resource is None:
            yield entry_location, Skipped("a Bundle's entry with no resource")
        else:
            entry_context = context._replace(
                base_url=_get_base_url(entry),
                times=inherited_times.get(id(resource), context.times),
            )
            for part_location, converted in _convert_parts(
                resource, entry_context, entry_location, depth + 1
            ):
                yield part_location, _add_servers(converted, servers)


def _list_servers(bundle: _Bundle, context: Context) -> tuple[FhirServer, ...]:
    """Return the source server and the declared ones. Any other's base URL is its own issuer."""
    base_urls = dict.fromkeys([context.source_base_url, *map(_get_base_url, bundle.entry)])
    servers = (build_server(base_url, context.site) for base_url in base_urls if base_url)
    return tuple(
        server
        for server in servers
        if server.is_declared or server.base_url == context.source_base_url
    )


def _add_servers(converted: Converted, servers: tuple[FhirServer, ...]) -> Converted:
    if isinstance(converted, Record):
        converted.servers += servers
    elif isinstance(converted, Drug):
        return converted._replace(servers=converted.servers + servers)
    return converted


def _find_source_base_url(bundle: _Bundle, site: Site) -> str:
    """Return the base URL of the server that sent `bundle`, or "" if that would be a guess."""
    base_urls = set()
    for entry in bundle.entry:
        resource_type = str((entry.resource or {}).get("resourceType"))
        base_url = _get_base_url(entry)
        if resource_type == "Patient" and not entry.full_url:
            base_urls.add("")  # It is the source's, so other entries' servers may not be.
        elif base_url and (resource_type in _CONVERTED_TYPES or entry.request.method == "DELETE"):
            base_urls.add(base_url)
    self_urls = [
        f"{normalize_base_url(link.url)}/" for link in bundle.link if link.relation == "self"
    ]
    for base_url in sorted(base_urls - {""}, reverse=True):
        if get_declared_issuer(base_url, site) == site.issuer or any(
            url.startswith((f"{base_url}/", f"{base_url}?")) for url in self_urls[:1]
        ):
            return base_url
    return base_urls.pop() if len(base_urls) == 1 else ""


def _get_base_url(entry: _Entry) -> str:
    url = entry.full_url or (entry.request.url if entry.request.method == "DELETE" else "")
    literal = LITERAL_REFERENCE.search(url)
    return normalize_base_url(url[: literal.start()]) if literal else ""


def _get_address(entry: _Entry, resource: Json) -> str:
    """Return the key under which `Context.resolve` finds the entry."""
    if literal := LITERAL_REFERENCE.search(entry.full_url):
        return f"{_get_base_url(entry)}/{literal[1]}/{literal[2]}".removeprefix("/")
    return entry.full_url or f"{resource.get('resourceType')}/{resource.get('id')}"


def _get_resource(entry: _Entry, bundle: _Bundle) -> Json | None:
    """Return the resource, with the id that only `entry` gives it. A deletion retracts."""
    literal = LITERAL_REFERENCE.search(entry.request.url) or LITERAL_REFERENCE.search(
        entry.full_url
    )
    if entry.request.method == "DELETE":
        meta = {
            "versionId": entry.response.etag.removeprefix("W/").strip('"'),
            "lastUpdated": entry.response.last_modified
            or bundle.meta.last_updated
            or bundle.timestamp,
        }
        retraction = {"status": "entered-in-error", "meta": meta}
        return retraction | {"resourceType": literal[1], "id": literal[2]} if literal else None
    resource = entry.resource
    if not resource or resource.get("id"):
        return resource
    if literal:
        return resource | {"id": literal[2]}
    # A sender may regenerate UUIDs, so one is used only if there is no id or identifier.
    needs_name = resource.get("resourceType") in ("Patient", "Encounter")
    if needs_name and not resource.get("identifier") and entry.full_url.startswith("urn:uuid:"):
        return resource | {"id": entry.full_url.removeprefix("urn:uuid:")}
    return resource


def _with_contained(resource: Json, context: Context) -> Context:
    # A contained resource's id is local to its parent, and must not be read as a patient id.
    contained = {
        f"#{child.get('id')}": child | {"id": None}
        for child in parse_element(_ParentResource, resource).contained
    }
    return context._replace(local_resources=ChainMap(contained, context.local_resources))  # type: ignore[arg-type]
