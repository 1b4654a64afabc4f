"""Base types for the sections of the access file."""

import ssl
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo

from aida_core.errors import InvalidInputError


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _resolve_file(path: Path, info: ValidationInfo) -> Path:
    if not (path := (info.context or Path()) / path).is_file():
        raise ValueError(f"there is no file {path}")
    return path


File = Annotated[Path, AfterValidator(_resolve_file)]
"""An existing file, relative to the directory passed as the validation context."""


def create_client_tls_context(ca: Path | None, section: str) -> ssl.SSLContext:
    """Create a client TLS context that trusts `ca`, or the system's CAs if it is None."""
    try:
        return ssl.create_default_context(cafile=ca)
    except ssl.SSLError:
        raise InvalidInputError(f"{section}.ca: needs PEM certificates") from None
