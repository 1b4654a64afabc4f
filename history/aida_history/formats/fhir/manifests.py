"""The manifest of a Bulk Data export, which states the base URL of its server."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import msgspec

from aida_history.formats.fhir.references import build_server, normalize_base_url
from aida_history.records import FhirServer, Site

_MAX_MANIFEST_BYTES = 16 * 2**20
_EXPORT_OPERATION = re.compile(r"(?:/Patient(?:/[^/]+)?|/Group/[^/]+)?/\$export\b")


class _Manifest(msgspec.Struct):
    request: str  # The URL that started the export.
    output: list[msgspec.Raw]


def apply_manifests(files: list[Path], site: Site) -> tuple[list[Path], Site, list[FhirServer]]:
    """Return `files` without manifests, `site` with their servers as aliases, and those servers.

    The caller must register the servers, which refuses a second undeclared one.
    """
    base_urls = {file: url for file in files if (url := _read_base_url(file))}
    servers = [build_server(url, site) for url in base_urls.values()]
    inferred = {server.base_url: server.issuer for server in servers if not server.is_declared}
    site = replace(site, aliases={**site.aliases, **inferred})
    return [file for file in files if file not in base_urls], site, servers


def _read_base_url(path: Path) -> str:
    """Return the base URL in the manifest at `path`, or "" if the file is no manifest."""
    if "manifest" not in path.name.lower() or not path.is_file():
        return ""
    with (
        suppress(OSError, ValueError, msgspec.DecodeError, RecursionError),
        path.open("rb") as file,
    ):
        url = unquote(msgspec.json.decode(file.read(_MAX_MANIFEST_BYTES), type=_Manifest).request)
        if operation := _EXPORT_OPERATION.search(url):
            return normalize_base_url(url[: operation.start()])
    return ""
