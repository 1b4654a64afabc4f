"""HL7 v2 acknowledgements, in original and enhanced mode."""

from datetime import UTC, datetime
from enum import Enum, auto
from secrets import token_hex

from aida_core.validation import clean_text
from aida_history.formats.hl7.wire import ESCAPES, get_delimiters, parse_header

# The values of MSH-15 and MSH-16 (table 0155): always, on success, on error, never.
_ON_SUCCESS, _ON_ERROR = {"AL", "SU"}, {"AL", "ER"}
_CONDITIONS = {*_ON_SUCCESS, *_ON_ERROR, "NE"}


class Disposition(Enum):
    STORED = auto()
    PARTLY_REJECTED = auto()
    REJECTED = auto()  # Resending does not help.
    FAILED = auto()  # Not stored, for a transient cause.


_ACCEPT_CODES = {Disposition.STORED: "CA", Disposition.FAILED: "CE"}  # Otherwise CR.
_APPLICATION_CODES = {Disposition.STORED: "AA", Disposition.FAILED: "AR"}  # Otherwise AE.


def build_acknowledgements(message: bytes, disposition: Disposition, text: str) -> list[bytes]:
    """Build the unframed acknowledgements that `message` requests, with `text` as MSA-3."""
    fields = parse_header(message)
    accept_condition, application_condition = (fields.get(n, "").strip().upper() for n in (15, 16))
    application_code = _APPLICATION_CODES.get(disposition, "AE")
    is_enhanced = not _CONDITIONS.isdisjoint([accept_condition, application_condition])
    if not is_enhanced:
        is_acknowledgement = fields.get(9, "").upper().startswith("ACK")
        return [] if is_acknowledgement else [_build_message(fields, application_code, text)]

    accept_code = _ACCEPT_CODES.get(disposition, "CR")
    sends_application = _is_requested(application_condition, application_code)
    if disposition is Disposition.PARTLY_REJECTED and sends_application:
        accept_code = "CA"  # It is in safe storage, and AE reports the error.
    codes = [accept_code] if _is_requested(accept_condition, accept_code) else []
    if sends_application and codes in ([], ["CA"]):  # CE and CR end the exchange.
        codes.append(application_code)
    return [_build_message(fields, code, text, is_enhanced=True) for code in codes]


def _is_requested(condition: str, code: str) -> bool:
    return condition in (_ON_SUCCESS if code in ("AA", "CA") else _ON_ERROR)


def _build_message(
    fields: dict[int, str], code: str, text: str, *, is_enhanced: bool = False
) -> bytes:
    """Build one ACK in the delimiters of the received MSH `fields`."""
    separators = get_delimiters(fields)
    field_separator, component_separator, escape = separators[0], separators[1], separators[3]
    escapes = {
        ord(separator): escape + name + escape
        for separator, name in zip(separators, ESCAPES, strict=True)
    }
    ascii_text = " ".join(clean_text(text).split()).encode("ascii", "replace").decode()
    trigger = "".join(fields.get(9, "").split(component_separator)[1:2])
    condition = "NE" if is_enhanced else ""  # The sender must not acknowledge this one.
    msh = [
        "MSH",
        separators[1:],
        *(fields.get(number, "") for number in (5, 6, 3, 4)),
        datetime.now(UTC).strftime("%Y%m%d%H%M%S%z").translate(escapes),
        "",
        component_separator.join(["ACK", trigger, "ACK"]) if trigger else "ACK",
        token_hex(10),
        fields.get(11) or "P",
        fields.get(12) or "2.5".translate(escapes),
        *("", "", condition, condition, "", fields.get(18, "")),
    ]
    msa = ["MSA", code, fields.get(10, ""), *([ascii_text.translate(escapes)] if text else [])]
    header_line = field_separator.join(msh).rstrip(field_separator)
    return f"{header_line}\r{field_separator.join(msa)}\r".encode("latin-1")
