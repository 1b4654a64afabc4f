"""HL7 v2 as bytes: message boundaries and the MSH header."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from aida_core.errors import InvalidInputError

MAX_MESSAGE_BYTES = 16 * 2**20
MESSAGE_TOO_LONG_ERROR = "message: longer than 16 MiB"
ESCAPES = "FSRET"
"""The escape of each delimiter, in the order in which a header declares them."""

# Latin-1 gives each byte a character, so these are bytes until the character set is known.
_PADDING = "\xef\xbb\xbf\x00\x0b\x1a\x1c\r\n\t "  # A byte order mark, MLLP frames, blanks.
_DELIMITER = r"[!-/:-@\[-`{-~]"
_HEADER = re.compile(rf"MSH({_DELIMITER})(?:(?!\1){_DELIMITER}){{2,5}}\1[^\r\n]*")
_BOUNDARY = re.compile(rf"(MSH|FHS|BHS|BTS|FTS)({_DELIMITER}|$)")


def split_messages(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each message with its first line number. Stray text counts as a message."""
    start_line, buffer = 0, bytearray()
    for line_number, line in _read_lines(stream):
        stripped = line.lstrip(_PADDING)
        boundary = _BOUNDARY.match(stripped)
        if boundary and buffer:
            yield start_line, bytes(buffer)
            buffer.clear()
        if stripped and (not boundary or boundary[1] == "MSH"):
            start_line = start_line if buffer else line_number
            buffer += (stripped if boundary else line).encode("latin-1") + b"\r"
            if len(buffer) > MAX_MESSAGE_BYTES:
                raise InvalidInputError(MESSAGE_TOO_LONG_ERROR)
    if buffer:
        yield start_line, bytes(buffer)


def _read_lines(stream: BinaryIO) -> Iterator[tuple[int, str]]:
    text = io.TextIOWrapper(stream, "latin-1")
    try:
        for line_number, line in enumerate(
            iter(lambda: text.readline(MAX_MESSAGE_BYTES + 1), ""), 1
        ):
            if len(line) > MAX_MESSAGE_BYTES:
                raise InvalidInputError(MESSAGE_TOO_LONG_ERROR)
            for framed in line.removesuffix("\n").split("\x1c"):
                yield line_number, framed
    finally:
        if not stream.closed:
            text.detach()  # Otherwise it closes the caller's stream.


def strip_framing(message: bytes) -> bytes:
    return message.lstrip(_PADDING.encode("latin-1")).rstrip(b"\x00\x1a\x1c\r\n")


def parse_header(message: bytes) -> dict[int, str]:
    """Return MSH's fields by number, decoded as Latin-1. Empty if its delimiters are invalid."""
    match = _HEADER.match(strip_framing(message[:65536]).partition(b"\r")[0].decode("latin-1"))
    if not match:
        return {}
    fields = dict(enumerate([match[1], *match[0].split(match[1])[1:]], 1))
    return fields if len(set(declared := get_delimiters(fields))) == len(declared) else {}


def get_delimiters(fields: dict[int, str]) -> str:
    """Return the field, component, repetition, escape and subcomponent delimiters.

    Those that `fields` omit take their standard values.
    """
    declared = fields.get(1, "") + fields.get(2, "")[:4]
    return declared + "|^~\\&"[len(declared) :]
