"""Validation of external text and documents. Errors never quote the input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from aida_core.errors import InvalidInputError

MAX_NAME_LENGTH = 256
"""Characters in an identifier, a code or a unit."""

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff\u200b\ufeff]")


@contextmanager
def translate_validation_errors(document_name: str) -> Iterator[None]:
    """Raise pydantic's errors as `InvalidInputError`, with the field and cause but no value."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        field_path = ".".join(str(part)[:40] for part in first_error["loc"]) or document_name
        raise InvalidInputError(
            f"{field_path}: {first_error['msg'].removeprefix('Value error, ')}"
        ) from None


def clean_text(text: str) -> str:
    """Replace control characters with spaces, so that Postgres and the tokenizer accept `text`."""
    return (text if text.isprintable() else _CONTROL.sub(" ", text)).strip()


def check_name(value: str, field: str) -> str:
    """Strip an identifier or code. Raise if it is too long or has a control character."""
    if len(value) > MAX_NAME_LENGTH:
        raise InvalidInputError(f"{field}: longer than {MAX_NAME_LENGTH} characters")
    if not value.isprintable() and _CONTROL.search(value):
        raise InvalidInputError(f"{field}: holds a control character")
    return value.strip()
