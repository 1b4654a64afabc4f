"""Field types, and parsing of results and text, shared by all converters."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from aida_core.errors import InvalidInputError
from aida_core.validation import MAX_NAME_LENGTH, check_name, clean_text
from aida_history.formats.markup import strip_html
from aida_preprocess.labs.units import normalize_to_ucum
from aida_preprocess.schema.cases import MAX_TEXT_LENGTH
from aida_preprocess.schema.number_parsing import parse_number, parse_range, parse_result

Fields = dict[str, Any]
"""Keyword arguments for `Event`."""


def _coerce_number(value: Any) -> Any:
    number = parse_number(value, "value") if isinstance(value, str) and "," not in value else None
    return value if number is None else number


def _coerce_name(value: Any) -> Any:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    try:
        return check_name(value, "") if isinstance(value, str) else value
    except InvalidInputError as error:
        raise ValueError(str(error).removeprefix(": ")) from None


Name = Annotated[str, StringConstraints(max_length=MAX_NAME_LENGTH), BeforeValidator(_coerce_name)]
Text = Annotated[str, StringConstraints(max_length=MAX_TEXT_LENGTH), AfterValidator(clean_text)]
Number = Annotated[float, Field(allow_inf_nan=False, strict=True), BeforeValidator(_coerce_number)]


def read_result(text: str, field: str) -> Fields:
    """Return the event fields for `5.1`, `5,1`, `<0.01` or `positive`, without HTML markup."""
    result = parse_result(text, field)
    if result is None and (plain_text := strip_html(text)) != text:
        text, result = plain_text, parse_result(plain_text, field)
    if result is None:
        return {"text": text or None}
    return {"value": result.value, "comparator": result.comparator}


def read_range(text: str, unit: str | None) -> Fields:
    """Return `low` and `high` for a free-text reference range, unless it has a different `unit`."""
    bounds = parse_range(text)
    if not bounds or normalize_to_ucum(bounds.suffix).lower() not in (
        "",
        normalize_to_ucum(unit or "").lower(),
    ):
        return {}
    return {
        name: bound
        for name, bound in (("low", bounds.low), ("high", bounds.high))
        if bound is not None
    }


def split_text(text: str) -> list[str]:
    """Split `text` into chunks of up to `MAX_TEXT_LENGTH` characters, at whitespace if possible."""
    chunks, start = [], 0
    while len(text) - start > MAX_TEXT_LENGTH:
        end = start + MAX_TEXT_LENGTH
        space_index = max(text.rfind(space, end - 1000, end) for space in " \n")
        chunks.append(text[start : (start := space_index + 1 if space_index > 0 else end)])
    return [chunk.strip() for chunk in (*chunks, text[start:]) if chunk.strip()]


def normalize_title(text: str) -> str | None:
    """Collapse `text` to one line of at most `MAX_NAME_LENGTH` characters."""
    return " ".join(clean_text(text).split())[:MAX_NAME_LENGTH] or None


def parse_version_number(text: str) -> int | None:
    """Parse a version number. None if it is not decimal or could overflow a bigint."""
    return int(text) if text.isdecimal() and len(text) < 19 else None
