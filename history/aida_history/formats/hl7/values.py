"""The value of one OBX segment: numbers, codes or lines of text."""

from base64 import b64decode
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat

from aida_core.errors import InvalidInputError
from aida_history.formats.hl7.segments import Segment, Value, check_text_length
from aida_history.formats.markup import strip_html
from aida_history.formats.values import Fields, read_range, read_result
from aida_history.formats.vocabulary import SUSCEPTIBILITY_RESULTS
from aida_preprocess.schema.code_systems import resolve_code_system
from aida_preprocess.schema.codes import ICD9, ICD10
from aida_preprocess.schema.events import read_flag
from aida_preprocess.schema.number_parsing import MAX_RANGE_LENGTH

CODED = {"CE", "CWE", "CNE", "CF"}
# Names, addresses, phone numbers and identifiers; pointers, waveforms and arrays.
_UNSUPPORTED_TYPES = {
    "AD",
    "XAD",
    "PN",
    "XPN",
    "CN",
    "XCN",
    "TN",
    "XTN",
    "CX",
    "CK",
    "RP",
    "NA",
    "MA",
    "CD",
}

_read_range = lru_cache(1024)(read_range)  # A laboratory has few ranges.


def is_readable(obx: Segment) -> bool:
    if obx[2].keyword != "ED":
        return obx[2].keyword not in _UNSUPPORTED_TYPES
    return any(map(_is_plain_text, obx.split_repetitions(5))) or not obx[5].read_unsplit()


def _is_plain_text(data: Value) -> bool:
    media_type = f"{data.get(2)}/{data.get(3)}".lower().strip("/")
    return media_type in ("text", "tx", "ft", "text/plain", "text/txt", "text/text", "tx/plain")


def _decode_attachment(data: Value) -> str:
    if not _is_plain_text(data):
        return ""
    text, encoding = data.get(5), data.get(4).upper()
    if encoding in ("A", ""):
        return data.read_component(5)
    try:
        stripped = "".join(text.split())
        padded = stripped + "=" * (-len(stripped) % 4)
        decoded = bytes.fromhex(stripped) if encoding == "HEX" else b64decode(padded, validate=True)
    except ValueError:
        raise InvalidInputError("OBX-5: the data is not in its stated encoding") from None
    return data.syntax.decode(decoded, data.field)


def _format_structured_number(value: Value) -> str:
    return "".join(value.get(component) for component in range(1, 5)).removeprefix("=")


_FORMATTERS: dict[str, Callable[[Value], str]] = {
    **dict.fromkeys(CODED, Value.read_label),
    "SN": _format_structured_number,
    "ED": _decode_attachment,
}


def format_obx_values(obx: Segment) -> list[str]:
    """Format each repetition of OBX-5 as text."""
    return list(map(_FORMATTERS.get(obx[2].keyword, Value.read_unsplit), obx.split_repetitions(5)))


def has_icd_code(obx: Segment) -> bool:
    return obx[2].keyword in CODED and any(
        (resolve_code_system(value.get(component)) or "").startswith((ICD9, ICD10))
        for value in obx.split_repetitions(5)
        for component in (3, 6)
    )


def read_obx_results(obx: Segment) -> list[Fields]:
    """Return the event fields of each value, with its unit, reference range and flag."""
    value_type = obx[2].keyword
    texts = list(filter(None, map(check_text_length, format_obx_values(obx), repeat("OBX-5"))))
    if value_type in ("NM", "SN") or (len(texts) == 1 and value_type in ("ST", "TX", "")):
        values = [read_result(text, "OBX-5") for text in texts]
    else:
        values = (
            [{"text": strip_html(check_text_length("; ".join(texts), "OBX-5")) or None}]
            if texts
            else []
        )
    flag, susceptibility = None, None
    for interpretation in obx.split_repetitions(8):
        flag = flag or read_flag(interpretation.first)
        susceptibility = susceptibility or SUSCEPTIBILITY_RESULTS.get(interpretation.keyword)
    if not values and (flag or obx[8].first):  # The interpretation is the whole result.
        values = [{} if flag or susceptibility else {"text": obx[8].read_label()}]
    unit = obx[6].read_name() or obx[6].read_name(2) or None
    if unit and unit.lower() in ("10", "x10") and obx[6].get(2)[:1].isdigit():
        unit = f"10*{obx[6].read_name(2)}"  # 10^9/L, whose "^" was not escaped.
    reference_range = obx[7].read_unsplit()
    bounds = _read_range(reference_range, unit) if len(reference_range) <= MAX_RANGE_LENGTH else {}
    return [
        {"unit": unit, "flag": flag, **bounds, **value, "text": value.get("text") or susceptibility}
        for value in values
    ]
