"""Validate the per-request JWT of a CDS client, as the specification requires."""

import time
from typing import Any

import jwt

from aida_core.errors import PermissionDeniedError, UnauthenticatedError
from aida_core.validation import MAX_NAME_LENGTH
from aida_gateway.auth.access import Caller, Permission
from aida_gateway.auth.issuers import CLOCK_SKEW_SECONDS, read_unverified_issuer
from aida_gateway.http.cds.settings import Cds, Client
from aida_history.audit.cds_hooks import consume_token
from aida_history.database.connections import Pool

MAX_TOKEN_LIFETIME_SECONDS = 3600
"""Bounds the replay cache, which stores each token until it expires."""


def authenticate_client(cds: Cds, token: str | None, path: str, pool: Pool) -> Caller | None:
    """Authenticate `token`; return None if its issuer is not a configured client."""
    if not token or not cds.clients:
        return None
    issuer_name = read_unverified_issuer(token)
    if not (
        client := next(
            (candidate for candidate in cds.clients if candidate.issuer == issuer_name), None
        )
    ):
        return None
    claims = _verify_claims(client, token, f"{cds.base_url}{path}")
    name = f"cds:{client.issuer}"
    if client.tenants:
        if claims.get("tenant") not in client.tenants:
            raise PermissionDeniedError("the token's tenant is not listed for its issuer")
        name += f" {claims['tenant']}"
    expires = claims["exp"] + CLOCK_SKEW_SECONDS
    with pool.connection() as connection:
        if not consume_token(connection, client.issuer, claims["jti"], expires):
            raise UnauthenticatedError("the token has been used before: each call needs a new jti")
    return Caller(name, frozenset({Permission.PREDICT}), expires)


def _verify_claims(client: Client, token: str, endpoint: str) -> dict[str, Any]:
    claims = client.verify_claims(token, endpoint, ["iat", "jti"])
    header = jwt.get_unverified_header(token)
    if header.get("typ") != "JWT" or not header.get("kid"):
        raise UnauthenticatedError("the token's header needs a kid, and JWT as its typ")
    if header.get("jku") not in (None, client.keys_url, *client.jku):
        raise UnauthenticatedError("the token's jku is not listed for its issuer")
    if claims["exp"] > time.time() + MAX_TOKEN_LIFETIME_SECONDS + CLOCK_SKEW_SECONDS:
        raise UnauthenticatedError(
            f"the token must expire within {MAX_TOKEN_LIFETIME_SECONDS} seconds"
        )
    jti = claims["jti"]
    if not (isinstance(jti, str) and jti.isprintable() and 0 < len(jti) <= MAX_NAME_LENGTH):
        raise UnauthenticatedError(
            f"the token's jti must be 1 to {MAX_NAME_LENGTH} printable characters"
        )
    return claims
