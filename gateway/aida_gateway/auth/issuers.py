"""Trusted JWT issuers and their signing keys."""

import logging
import ssl
import time
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import jwt
from pydantic import Field

from aida_core.errors import InvalidInputError, UnauthenticatedError, UnavailableError
from aida_gateway.auth.sections import File, Section, create_client_tls_context

CLOCK_SKEW_SECONDS = 10
MAX_TOKEN = 16_384
FETCH_TIMEOUT_SECONDS = 5.0
RETRY_SECONDS = 10.0
_MAX_TIMESTAMP = 2**40
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
"""Asymmetric only: with a shared secret, any verifier could also sign tokens."""

_MALFORMED_TOKEN_ERRORS = (jwt.PyJWTError, TypeError, ValueError, OverflowError)
_KEY_LOAD_ERRORS = (jwt.PyJWTError, OSError, ValueError, AttributeError)


def read_unverified_issuer(token: str) -> object:
    """Return the unverified `iss` claim of `token`."""
    if len(token) > MAX_TOKEN:
        raise UnauthenticatedError(f"the token is longer than {MAX_TOKEN:,} characters")
    try:
        return jwt.decode(token, options={"verify_signature": False}).get("iss")
    except _MALFORMED_TOKEN_ERRORS as error:
        raise UnauthenticatedError(f"the token is not valid ({type(error).__name__})") from None


class Issuer(Section):
    issuer: str
    keys: File | None = None  # A JWK set.
    keys_url: str | None = Field(default=None, pattern="^https://")
    ca: File | None = None  # For `keys_url`.

    def check(self, section: str) -> None:
        if bool(self.keys) == bool(self.keys_url):
            raise InvalidInputError(f"{section}: each needs either keys or keys_url")
        if self.ca:
            create_client_tls_context(self.ca, section)
        try:
            if self.keys:
                _load_key_set(self.keys)
        except UnavailableError:
            raise InvalidInputError(f"{section}.keys: {self.keys} is not a JWK set") from None

    def verify_claims(self, token: str, audience: str, required: Iterable[str]) -> dict[str, Any]:
        try:
            kid = str(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                self._get_signing_key(kid).key,
                _ALGORITHMS,
                {"require": ["exp", *required]},
                audience=audience,
                issuer=self.issuer,
                leeway=CLOCK_SKEW_SECONDS,
            )
        except jwt.ExpiredSignatureError:
            raise UnauthenticatedError("the token has expired") from None
        except jwt.InvalidAudienceError:
            raise UnauthenticatedError(f"the token's aud must be {audience}") from None
        except (KeyError, jwt.PyJWKClientError):
            raise UnauthenticatedError("the token's kid names none of its issuer's keys") from None
        except _MALFORMED_TOKEN_ERRORS as error:
            raise UnauthenticatedError(f"the token is not valid ({type(error).__name__})") from None
        for time_claim in (claims["exp"], claims.get("iat", 0)):
            if type(time_claim) not in (int, float) or time_claim > _MAX_TIMESTAMP:
                raise UnauthenticatedError("the token's exp and iat must be seconds since 1970")
        return claims

    def _get_signing_key(self, kid: str) -> jwt.PyJWK:
        return (
            _load_key_set(self.keys)[kid] if self.keys else self._jwks_client.get_signing_key(kid)
        )

    @cached_property
    def _jwks_client(self) -> "_JwksClient":
        return _JwksClient(self.keys_url or "", create_client_tls_context(self.ca, "keys_url"))


class _JwksClient(jwt.PyJWKClient):
    """Caches fetch failures; PyJWT fetches under a lock, so timeouts would accumulate."""

    def __init__(self, url: str, tls: ssl.SSLContext) -> None:
        super().__init__(url, timeout=FETCH_TIMEOUT_SECONDS, ssl_context=tls)
        self._retry_at = 0.0

    def fetch_data(self) -> Any:
        if time.monotonic() >= self._retry_at:
            try:
                return super().fetch_data()
            except _KEY_LOAD_ERRORS as error:
                self._retry_at = time.monotonic() + RETRY_SECONDS
                logging.getLogger("aida.gateway").error("no keys from %s: %s", self.uri, error)
        raise UnavailableError("the token issuer's keys can't be fetched")


def _load_key_set(path: Path) -> jwt.PyJWKSet:
    try:
        return _parse_key_set(path, path.stat().st_mtime_ns)
    except _KEY_LOAD_ERRORS:
        raise UnavailableError("the token issuer's file of keys can't be read") from None


@lru_cache(16)
def _parse_key_set(path: Path, mtime_ns: int) -> jwt.PyJWKSet:
    return jwt.PyJWKSet.from_json(path.read_text("utf-8"))
