"""Bind each issuer to one FHIR server, since a resource id is unique only on its own server."""

from collections.abc import Sequence

from aida_history.database.connections import Connection
from aida_history.records import FhirServer


def register_servers(
    connection: Connection, servers: Sequence[FhirServer]
) -> dict[FhirServer, str]:
    """Bind each unbound issuer to its first server in `servers`, in the caller's transaction.

    Return the rejection reason for each undeclared server whose issuer is bound to another.
    """
    if not servers:
        return {}
    first_urls = {server.issuer: server.base_url for server in reversed(servers)}
    issuers = sorted(first_urls)  # A consistent lock order prevents deadlocks between writers.
    connection.execute(
        "INSERT INTO fhir_server SELECT * FROM unnest(%s::text[], %s::text[])"
        " ON CONFLICT DO NOTHING",
        [issuers, [first_urls[issuer] for issuer in issuers]],
    )
    rows = connection.execute(
        "SELECT issuer, base_url FROM fhir_server WHERE issuer = ANY(%s)", [issuers]
    )
    stored_urls: dict[str, str] = dict(rows.fetchall())
    return {
        server: (
            f"the issuer {server.issuer} holds the resources of another FHIR server, whose ids can"
            " belong to other patients; load this server's under another --issuer, or, if it is"
            f" the same server at a new URL, set AIDA_ISSUER_ALIASES=BASE_URL={server.issuer}"
        )
        for server in servers
        if not server.is_declared and server.base_url != stored_urls[server.issuer]
    }
