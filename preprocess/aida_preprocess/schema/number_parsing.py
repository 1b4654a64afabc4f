"""The parser for numbers, results and reference ranges that every format shares."""

import re
from decimal import Decimal
from typing import Literal, NamedTuple

from aida_core.errors import InvalidInputError
from aida_preprocess.schema.events import Comparator

DecimalMark = Literal[".", ","]

MAX_NUMBER_LENGTH = 40
MAX_RANGE_LENGTH = 120

# Not NFKC, which would convert 10³ to 103.
_TO_ASCII = str.maketrans("０１２３４５６７８９．，＋－−＜＞＝", "0123456789.,+--<>=")
_COMPARATORS: dict[str, Comparator] = {
    "<": "<",
    ">": ">",
    **dict.fromkeys(["<=", "=<", "≤"], "<="),
    **dict.fromkeys([">=", "=>", "≥"], ">="),
}
_COMPARATOR = r"<=?|>=?|=[<>]|≤|≥"
_GROUP_SEPARATOR = r"[ '’\xa0\u2009\u202f]"
_NUMBER = (
    rf"[+-]?[.,]?[0-9](?:[0-9.,]|{_GROUP_SEPARATOR}(?=[0-9]{{3}}))*+(?:[eE][+-]?[0-9]{{1,2}})?"
)
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,19})?")
_THREE_DECIMALS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_ANY_NUMBER = re.compile(_NUMBER)
# Laboratories write 10E5 for 10 to the 5th, which is a tenth of its value as a float literal.
_POWER_OF_TEN = re.compile(r"10[eE][0-9]+")
_RESULT = re.compile(rf"({_COMPARATOR})?\s*({_NUMBER})")
_RANGE = re.compile(rf"(?:({_NUMBER})\s*(?:-|–|—|_|to)|({_COMPARATOR}))\s*({_NUMBER})\s*(.*)")
_FORMATS: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}((,|{_GROUP_SEPARATOR})\d{{3}})+)(\.\d+)?([eE].+)?"),
    ",": re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}((\.|{_GROUP_SEPARATOR})\d{{3}})+)(,\d+)?([eE].+)?"),
}


class NumericResult(NamedTuple):
    value: float
    comparator: Comparator | None = None


class ReferenceRange(NamedTuple):
    low: float | None
    high: float | None
    suffix: str  # The text after the range, usually a unit.


def list_interpretations(text: str) -> dict[DecimalMark, str]:
    """Return the plain decimal form of `text` under each decimal mark that fits it.

    The result is empty if `text` is not a number. Its values differ if `text` is ambiguous.
    """
    text = text.strip().translate(_TO_ASCII)
    if len(text) > MAX_NUMBER_LENGTH or not _ANY_NUMBER.fullmatch(text):
        return {}
    return {
        mark: format(Decimal(re.sub(rf"[^\deE{mark}-]", "", text).replace(",", ".")), "f")
        for mark, number_format in _FORMATS.items()
        if number_format.fullmatch(text) and not _POWER_OF_TEN.fullmatch(text)
    }


def parse_number(text: str, field: str, decimal_mark: DecimalMark | None = None) -> float | None:
    """Parse `5.1`, `5,1`, `1 234,5` or `1e-3`. Return None if `text` is not a number.

    Without `decimal_mark`, `1.234` is a decimal and `1,234` raises an error that names `field`.
    """
    if decimal_mark != "," and _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    interpretations = list_interpretations(text)
    if len(values := set(interpretations.values())) < 2:
        return float(values.pop()) if values else None
    if not decimal_mark and "." not in text:
        raise InvalidInputError(
            f"{field}: a comma before three digits may mark decimals or thousands;"
            " write a decimal point, or no separator"
        )
    return float(interpretations[decimal_mark or "."])


def split_result(text: str) -> tuple[Comparator | None, str] | None:
    """Split `<0,01` into its comparator and its number text. Return None for other text."""
    if len(text := text.strip()) > MAX_NUMBER_LENGTH:
        return None
    match = _RESULT.fullmatch(text.translate(_TO_ASCII))
    return match and (_COMPARATORS.get(match[1]), match[2])


def parse_result(text: str, field: str) -> NumericResult | None:
    """Parse a number with an optional comparator, as `parse_number` does."""
    if _PLAIN_NUMBER.fullmatch(text):
        return NumericResult(float(text))
    comparator, number = split_result(text) or (None, "")
    value = parse_number(number, field)
    return None if value is None else NumericResult(value, comparator)


def split_range(text: str) -> tuple[str, str, str] | None:
    """Split `3,5 - 5,1 mmol/L`, `<5` or `>=60` into the texts of low, high and the suffix."""
    if len(text := text.strip()) > MAX_RANGE_LENGTH:
        return None
    if not (match := _RANGE.fullmatch(text.translate(_TO_ASCII))):
        return None
    low, comparator, bound, suffix = match.groups("")
    is_lower_bound = _COMPARATORS.get(comparator) in (">", ">=")
    return (bound, "", suffix) if is_lower_bound else (low, bound, suffix)


def parse_range(text: str) -> ReferenceRange | None:
    """Parse a free-text reference range. Return None if it is not one, or is ambiguous.

    The caller must check that `suffix` is empty or is the unit of the result.
    """
    if not (parts := split_range(text)):
        return None
    try:
        bounds = [parse_number(bound, "range") for bound in parts[:2]]
    except InvalidInputError:
        return None
    if any(part and bound is None for part, bound in zip(parts, bounds, strict=False)):
        return None
    return ReferenceRange(bounds[0], bounds[1], parts[2])


def format_number(value: float | Decimal) -> str:
    """Format a typed number as text that has one value under either decimal mark."""
    text = format(Decimal(str(value)), "f").removesuffix(".0")
    return text + "0" if _THREE_DECIMALS.fullmatch(text) else text
