"""Detect the format of a file or message from its first bytes, and split it into chunks."""

import codecs
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader
from typing import Any

import orjson

from aida_core.errors import InvalidInputError
from aida_history.formats import native
from aida_history.formats.cda import documents as cda
from aida_history.formats.fhir import bundles, resources
from aida_history.formats.hl7 import messages
from aida_history.formats.repeated_ids import reject_repeated_test_ids
from aida_history.records import Document, InputChunk, Part, Rejected, Site, Skipped

CHUNK_BYTES = 2**20
MAX_LINE_BYTES = 16 * 2**20
MAX_DOCUMENT_BYTES = 64 * 2**20

_HL7 = re.compile(rb"(\xef\xbb\xbf)?[\s\x0b]*(MSH|FHS|BHS)[^\w\s]{4}")
_XML = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*<")
_TWO_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*\{[^\n]*\}[^\S\n]*+\n\s*+\{")


def is_hl7(head: bytes) -> bool:
    return bool(_HL7.match(head))


def split_into_chunks(
    name: str, stream: "BufferedReader[Any]", site: Site, *, lines: bool = False
) -> Iterator[InputChunk]:
    """Split `stream` into chunks; `lines` forces JSON Lines. A read error yields a rejection."""
    line_number = 1
    try:
        for line_number, data, reader, self_contained in _split_stream(stream, lines):
            convert = partial(reader, line_number, data, site)
            yield InputChunk(name, convert, len(data), self_contained)
            line_number += data.count(b"\n")
    except InvalidInputError as error:
        yield build_rejected_chunk(name, line_number, f"{error}; the rest was not read")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "damaged gzip data"
        yield build_rejected_chunk(
            name, line_number, f"the rest of the file can't be read: {cause}"
        )


def build_rejected_chunk(name: str, line: int, reason: str) -> InputChunk:
    return InputChunk(name, partial(list, [Document(line, [("", Rejected(reason))])]), 0)


_Reader = Callable[[int, bytes, Site], list[Document]]


def _split_stream(
    stream: "BufferedReader[Any]", is_json_lines: bool
) -> Iterator[tuple[int, bytes, _Reader, bool]]:
    if not is_json_lines and is_hl7(stream.peek(64)):
        yield from (
            (line, message, _convert_hl7, True) for line, message in messages.split_messages(stream)
        )
        return
    data = stream.read(CHUNK_BYTES)
    if not data or (data.isspace() and len(data) < CHUNK_BYTES):
        yield 1, data, _convert_empty, False
        return
    if not is_json_lines and not _TWO_LINES.match(data):
        data += stream.read(MAX_DOCUMENT_BYTES) if len(data) == CHUNK_BYTES else b""
        if not _TWO_LINES.match(data):
            if len(data) > MAX_DOCUMENT_BYTES:
                raise InvalidInputError("a document is longer than 64 MiB")
            is_xml = bool(_XML.match(data))
            yield 1, data, _convert_xml if is_xml else _convert_json_document, is_xml
            return
    line = 1
    while data:
        complete_length = data.rfind(b"\n") + 1
        data += stream.readline(MAX_LINE_BYTES + 1)
        if len(data) - complete_length > MAX_LINE_BYTES:
            yield line, data[:complete_length], _convert_json_lines, False
            raise InvalidInputError("a line is longer than 16 MiB")
        yield line, data, _convert_json_lines, False
        line += data.count(b"\n")
        data = stream.read(CHUNK_BYTES)


def _convert_empty(line: int, *_: object) -> list[Document]:
    return [Document(line, [("", Skipped("an empty file or message"))])]


def _convert_hl7(line: int, message: bytes, site: Site) -> list[Document]:
    return [Document(line, messages.convert(message, site))]


def _convert_xml(line: int, data: bytes, site: Site) -> list[Document]:
    return [Document(line, cda.convert(data, site))]


def _convert_json_lines(first_line: int, data: bytes, site: Site) -> list[Document]:
    numbered = enumerate(data.split(b"\n"), first_line)
    documents = [
        _convert_json(number, text, site, is_json_line=True)
        for number, text in numbered
        if text.strip()
    ]
    return reject_repeated_test_ids(documents)


def _convert_json_document(line: int, data: bytes, site: Site) -> list[Document]:
    return [_convert_json(line, data, site, is_json_line=False)]


def _convert_json(line: int, data: bytes, site: Site, *, is_json_line: bool) -> Document:
    if is_json_line and (converted := resources.convert_line(data, site)):
        return Document(line, [("", converted)])
    error_message = "not one JSON object a line" if is_json_line else "not JSON, HL7 v2 or CDA"
    try:
        value = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if "UTF-8" in error.msg:
            return Document(line, [("", Rejected("not UTF-8 text; save the file as UTF-8"))])
        return Document(line + error.lineno - 1, [("", Rejected(f"{error_message}: {error.msg}"))])
    if isinstance(value, list) and not is_json_line:
        parts = [
            (f"item {number} {location}".strip(), converted)
            for number, item in enumerate(value, 1)
            for location, converted in _convert_json_object(item, site, "not a JSON object")
        ]
        return Document(line, parts)
    return Document(line, _convert_json_object(value, site, error_message))


def _convert_json_object(value: Any, site: Site, error_message: str) -> list[Part]:
    if not isinstance(value, dict):
        return [("", Rejected(error_message))]
    if "resourceType" in value:
        return bundles.convert(value, site)
    try:
        return [("", native.convert(value, site))]
    except InvalidInputError as error:
        return [("", native.build_rejection(str(error), value, site))]
