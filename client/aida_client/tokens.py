"""The bearer token that a call carries."""

import os
from collections.abc import Callable
from pathlib import Path

from grpc import StatusCode

from aida_client.errors import UnauthenticatedError

Token = str | Callable[[], str]
"""A callable is invoked before each call, so it can renew an expiring token."""

Metadata = tuple[tuple[str, str], ...]


def get_local_token_path(port: str, home: Path | None = None) -> Path:
    """Return the path of the token that a local gateway on `port` generates at startup."""
    home = home or Path(os.environ.get("AIDA_HOME") or "~/.aida").expanduser().absolute()
    return home / "run" / f"gateway-{port}.token"


def create_metadata_provider(
    target: str, token: Token | None, *, encrypted: bool
) -> Callable[[], Metadata]:
    host, _, port = target.rpartition(":")
    is_loopback = host in ("127.0.0.1", "localhost", "[::1]") and port.isdecimal()
    if token and not (encrypted or is_loopback):
        raise ValueError("a token is sent beyond this machine only over TLS: give credentials")
    path = get_local_token_path(port) if is_loopback and not (token or encrypted) else None

    def build_metadata() -> Metadata:
        try:
            value = path.read_text("ascii") if path else token() if callable(token) else token
        except OSError:
            if not path:
                raise
            return ()  # The gateway then reports the missing credential.
        if not (value := (value or "").strip()):  # One from a file ends in a new line.
            return ()
        if not (value.isascii() and value.isprintable()):  # gRPC's own error would quote it.
            raise UnauthenticatedError(StatusCode.UNAUTHENTICATED, "the token is not ASCII text")
        return (("authorization", f"Bearer {value}"),)

    return build_metadata
