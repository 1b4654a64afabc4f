"""An HL7 v2 message as segments, whose fields read as text, names, codes and times.

Fields are split on first access, since a converter reads few of them. Short values are interned,
since messages repeat their codes, units and statuses.
"""

import codecs
import re
from collections.abc import Callable, Iterable
from datetime import tzinfo
from functools import lru_cache
from operator import getitem, itemgetter
from typing import Any

from aida_core.errors import InvalidInputError
from aida_core.validation import check_name, clean_text
from aida_history.formats.hl7.wire import (
    ESCAPES,
    MAX_MESSAGE_BYTES,
    MESSAGE_TOO_LONG_ERROR,
    get_delimiters,
    parse_header,
    strip_framing,
)
from aida_history.formats.times import Span, read_stamp
from aida_preprocess.schema.cases import MAX_TEXT_LENGTH
from aida_preprocess.schema.code_systems import normalize_name, resolve_code_system

INVALID_SEGMENT = "line"
"""The segment name given to a line that is not a segment."""

_MAX_DELIMITERS = 300_000  # Each may cost an object of several hundred bytes.
_TOO_MANY_DELIMITERS_ERROR = f"message: more than {_MAX_DELIMITERS:,} lines, fields or components"
_MAX_INTERNED_LENGTH, _MAX_INTERNED_COUNT = 200, 2048  # The count is for each field.
_FIELD_COUNT = 51  # PV1-50 is the last field that is read.
_EMPTY_FIELDS = [""] * _FIELD_COUNT
# Looking these up together is faster than one at a time. Any other is read on first access.
_PREFETCHED_FIELDS = {
    "MSH": (4, 7, 9),
    "PID": (2, 3, 4, 7, 8),
    "PV1": (2, 10, 19, 44, 45, 50),
    "DG1": (2, 3, 4, 5, 6, 15, 20, 21),
    "OBR": (3, 4, 7, 22, 25),
    "OBX": (2, 3, 4, 5, 6, 7, 8, 11, 14, 19),
}
_NULL = '""'
_DEFAULT_CHARACTER_SETS = {"", "ASCII", "ISOIR6"}
_CODECS = {
    **dict.fromkeys([*_DEFAULT_CHARACTER_SETS, "UNICODE", "UNICODEUTF8", "UTF8"], "utf-8"),
    **{f"{iso}8859{n}": f"iso8859-{n}" for iso in ("", "ISO") for n in (*range(1, 10), 15)},
    **{f"{name}{n}": f"cp{n}" for name in ("CP", "WINDOWS") for n in range(1250, 1259)},
    "GB180302000": "gb18030",
    "KSX1001": "euc-kr",
    "BIG5": "big5",
    "KOI8R": "koi8-r",
}
_SUPERSETS = {"iso8859-1": "cp1252", "iso8859-9": "cp1254"}
# ISO 8859 assigns no characters to these bytes, but Python decodes them as control codes.
_UNASSIGNED_ISO_8859_BYTE = re.compile(rb"[\x80-\x9f]")
_LINE_BREAK = re.compile("[\r\n]+")
_REGULAR_MESSAGE = re.compile(r"(?:(?!ADD)[A-Z][A-Z0-9]{2}\|[^\r\n]*+[\r\n]*+)++")
_SEGMENT_NAME = re.compile(r"[\s\ufeff]*([A-Z][A-Z0-9]{2})")


def check_text_length(text: str, field: str) -> str:
    if len(text) > MAX_TEXT_LENGTH:
        raise InvalidInputError(f"{field}: longer than {MAX_TEXT_LENGTH:,} characters")
    return clean_text(text)


class MessageSyntax:
    """The delimiters and the character encoding of a message."""

    def __init__(self, separators: str, codec: str) -> None:
        self.codec = codec
        self.field, self.component, self.repetition, self.escape, self.subcomponent = tuple(
            separators
        )
        self._delimiters_by_escape = dict(zip(ESCAPES, separators, strict=True))
        escape_pattern = r"[FSRETHN]|X(?:[0-9A-Fa-f]{2})+|\.(?:br|sp|ce|fi|nf|in|ti|sk) ?[+-]?\d*"
        self._pattern = re.compile(
            f"{re.escape(separators[3])}({escape_pattern}){re.escape(separators[3])}"
        )

    def decode(self, data: bytes, field: str) -> str:
        try:
            if self.codec.startswith("iso8859") and _UNASSIGNED_ISO_8859_BYTE.search(data):
                raise UnicodeError
            return data.decode(self.codec)
        except UnicodeError:
            raise InvalidInputError(
                f"{field}: the bytes are not valid {self.codec}; name the character set in MSH-18"
                f" or with --encoding, such as {_SUPERSETS.get(self.codec, 'cp1252')}"
            ) from None

    def read_text(self, raw: str, field: str) -> str:
        """Return `raw` with its escape sequences replaced. The null value is empty."""
        if _NULL in raw and raw.strip() == _NULL:
            return ""
        if self.escape not in raw:
            return raw
        return self._pattern.sub(lambda match: self._expand_escape(match[1], field), raw)

    def _expand_escape(self, name: str, field: str) -> str:
        if name[0] == "X":
            return self.decode(bytes.fromhex(name[1:]), field)
        if name[0] == ".":
            return "\n" if name[1:3] in ("br", "sp", "ce") else " " * (name[1:3] == "sk")
        return self._delimiters_by_escape.get(name, "")


class Value:
    """One repetition of a field. Components count from 1; one that is absent or null is empty."""

    __slots__ = ("_codings", "_components", "field", "first", "keyword", "null", "raw", "syntax")

    first: str  # The first subcomponent of the first component.
    keyword: str  # `first` in upper case, for fields that hold an entry of an HL7 table.

    def __init__(self, raw: str, field: str, syntax: MessageSyntax) -> None:
        self.raw, self.field, self.syntax = raw, field, syntax
        self._components = raw.split(syntax.component) if raw else ()
        # The null value deletes the stored value; an empty field leaves it unchanged.
        self.null = raw.strip() == _NULL
        self._codings: dict[tuple[str, ...], dict[str, Any]] = {}
        self.first = self.get() if raw else ""
        self.keyword = self.first.upper()

    def read_unsplit(self) -> str:
        """Return the unsplit text, including any delimiter that the sender did not escape."""
        return self.raw and self.syntax.read_text(self.raw, self.field)

    def get(self, component: int = 1, part: int = 1) -> str:
        if component > len(self._components):
            return ""
        raw, syntax = self._components[component - 1], self.syntax
        if part > 1 or syntax.subcomponent in raw:
            parts = raw.split(syntax.subcomponent)
            raw = parts[part - 1] if part <= len(parts) else ""
        if _NULL in raw or syntax.escape in raw:
            raw = syntax.read_text(raw, self.field)
        return raw.strip()

    def read_name(self, component: int = 1, part: int = 1) -> str:
        if component > len(self._components):
            return ""
        text = self.first if component == part == 1 else self.get(component, part)
        return text and check_name(text, self.field)

    def read_component(self, component: int = 1) -> str:
        if component > len(self._components):
            return ""
        return self.syntax.read_text(self._components[component - 1], self.field)

    def read_clean_text(self, component: int = 1) -> str:
        text = self.read_component(component)
        return text and check_text_length(text, self.field)

    def select_coding(self, *preferred: str) -> int:
        """Return where a CE's or CWE's coding starts: 1, unless the one at 4 is `preferred`."""
        if not self.get(4):
            return 1
        return min(
            (start for start in (1, 4) if self.get(start)),
            key=lambda start: (
                not (resolve_code_system(self.read_name(start + 2)) or "").startswith(preferred)
            ),
        )

    def read_coding(self, *preferred: str) -> dict[str, Any]:
        """Return the event fields of the coding that `select_coding` chooses."""
        if preferred not in self._codings:
            start = self.select_coding(*preferred)
            code = self.read_name(start) or None
            title = (
                self.read_clean_text(start + 1)
                or self.read_clean_text(2)
                or self.read_clean_text(5)
                or self.read_clean_text(9)
            )
            system = code and resolve_code_system(self.read_name(start + 2))
            self._codings[preferred] = {"system": system, "code": code, "title": title or None}
        return self._codings[preferred].copy()

    def read_label(self) -> str:
        return (
            self.read_clean_text(2)
            or self.read_clean_text(9)
            or self.read_clean_text(5)
            or self.read_clean_text(1)
        )

    def parse_time(self, zone: tzinfo, fold: int = 0) -> Span | None:
        stamp = self.first
        return read_stamp(stamp, zone, self.field, fold) if stamp.strip("0-+T:.") else None


class _FieldCache(dict[str, Value]):
    """Maps the text of one field, such as OBX-3, to its first repetition."""

    def __init__(self, field: str, syntax: MessageSyntax) -> None:
        self._field, self._syntax = field, syntax

    def __missing__(self, raw: str) -> Value:
        value = Value(raw.partition(self._syntax.repetition)[0], self._field, self._syntax)
        if len(raw) <= _MAX_INTERNED_LENGTH:
            if len(self) >= _MAX_INTERNED_COUNT:
                self.clear()
            self[raw] = value
        return value


@lru_cache(64)
def _get_field_caches(segment_name: str, syntax: MessageSyntax) -> list[_FieldCache]:
    return [_FieldCache(f"{segment_name}-{number}", syntax) for number in range(_FIELD_COUNT)]


@lru_cache(64)
def _build_prefetcher(
    segment_name: str, syntax: MessageSyntax
) -> Callable[[list[str]], Iterable[tuple[int, Value]]]:
    """Return a function from a segment's fields to the values that are nearly always read."""
    numbers = _PREFETCHED_FIELDS[segment_name]
    select = itemgetter(*numbers)
    caches = select(_get_field_caches(segment_name, syntax))
    return lambda fields: zip(numbers, map(getitem, caches, select(fields)), strict=False)


class Segment(dict[int, Value]):
    """Maps a field's number to its first repetition. It is a dict for the speed of lookups."""

    __slots__ = ("_fields", "_syntax", "comments", "location", "name")

    def __init__(self, name: str, number: int, fields: list[str], syntax: MessageSyntax) -> None:
        self.name, self.location = name, f"{name} {number}"
        self._fields, self._syntax = fields, syntax
        self.comments: list[Segment] = []  # The NTE segments that follow it.
        if fields and name in _PREFETCHED_FIELDS:
            self.update(_build_prefetcher(name, syntax)(fields + _EMPTY_FIELDS))

    def __missing__(self, number: int) -> Value:
        raw = self._fields[number] if number < len(self._fields) else ""
        self[number] = value = _get_field_caches(self.name, self._syntax)[number][raw]
        return value

    def __bool__(self) -> bool:
        """False for a segment that the message lacks."""
        return bool(self._fields)

    def split_repetitions(self, number: int) -> list[Value]:
        first = self[number]
        if number >= len(self._fields) or first.raw == self._fields[number]:
            return [first]
        repetitions = self._fields[number].split(self._syntax.repetition)
        return [Value(raw, first.field, self._syntax) for raw in repetitions]

    def join_repetitions(self, number: int) -> str:
        return "\n".join(map(Value.read_unsplit, self.split_repetitions(number)))

    def build_empty(self, name: str) -> "Segment":
        """Build an empty placeholder for the absent segment `name`."""
        return Segment(name, 0, [], self._syntax)


def parse(message: bytes, parsed_names: frozenset[str], encoding: str | None) -> list[Segment]:
    """Return the segments in order, MSH first. Only those in `parsed_names` have fields.

    `encoding` is the operator's `--encoding`.
    """
    if len(message) > MAX_MESSAGE_BYTES:
        raise InvalidInputError(MESSAGE_TOO_LONG_ERROR)
    if not (msh_fields := parse_header(message)):
        raise InvalidInputError("MSH: a message must start with MSH and its distinct delimiters")
    separators, message = get_delimiters(msh_fields), strip_framing(message)
    syntax = _build_syntax(separators, msh_fields.get(18, "").split(separators[2])[0], encoding)
    if b"\x1b$" in message and not syntax.codec.startswith("iso2022"):
        raise InvalidInputError("MSH-18: ISO 2022 is not read; send UNICODE UTF-8")
    if message.count(b"\r") + message.count(b"\n") > _MAX_DELIMITERS:
        raise InvalidInputError(_TOO_MANY_DELIMITERS_ERROR)
    lines = _split_segments(syntax.decode(message, "MSH-18"), syntax.field)
    if len(message) > _MAX_DELIMITERS:
        text = "".join(line for name, line in lines if name in parsed_names)
        if sum(map(text.count, separators)) > _MAX_DELIMITERS:
            raise InvalidInputError(_TOO_MANY_DELIMITERS_ERROR)
    counts: dict[str, int] = {}
    segments: list[Segment] = []
    for position, (name, line) in enumerate(lines, 1):
        counts[name] = count = counts.get(name, 0) + 1
        fields = line.split(syntax.field) if name in parsed_names else []
        if name == "MSH":
            if count > 1:
                raise InvalidInputError("MSH: there is more than one in this message")
            fields.insert(1, syntax.field)  # MSH-1 is the field separator itself.
        segments.append(
            Segment(name, position if name == INVALID_SEGMENT else count, fields, syntax)
        )
    return segments


@lru_cache(64)
def _build_syntax(separators: str, character_set: str, encoding: str | None) -> MessageSyntax:
    """A `character_set` (MSH-18) outranks `encoding`, unless that is its Windows superset."""
    name = normalize_name(character_set)
    codec = _CODECS.get(name)
    if encoding:
        encoding = codecs.lookup(encoding).name
        if not codec or name in _DEFAULT_CHARACTER_SETS or _SUPERSETS.get(codec) == encoding:
            codec = encoding
    return MessageSyntax(separators, codec or "ascii")


def _split_segments(text: str, field_separator: str) -> list[tuple[str, str]]:
    """Return each segment's name and text, with its continuation lines joined."""
    if field_separator == "|" and _REGULAR_MESSAGE.fullmatch(text):
        return [(line[:3], line) for line in text.replace("\n", "\r").split("\r") if line]
    segments: list[tuple[str, list[str]]] = []
    separator_count = 0  # In the segment so far.
    for line in _LINE_BREAK.split(text):
        match = _SEGMENT_NAME.match(line)
        separator = line[match.end() : match.end() + 1] if match else None
        in_text = bool(segments) and (segments[-1][0], separator_count) in (("OBX", 5), ("NTE", 3))
        if match and separator == field_separator and match[1] == "ADD":
            segments[-1][1].append(line := line[match.end() + 1 :])
        elif match and (separator == field_separator or (separator == "" and not in_text)):
            segments.append((match[1], [match[1], field_separator, line[match.end() + 1 :]]))
            separator_count = 0
        elif f"PID{field_separator}" in line[:8] or line.lower().startswith(
            f"pid{field_separator}"
        ):
            # A malformed PID still starts a group, or its segments would go to the previous one.
            segments.append(("PID", ["PID", field_separator]))
        elif in_text:
            segments[-1][1].append(f"\n{line}")  # A line break that was not escaped.
        elif line.strip():
            segments.append((INVALID_SEGMENT, []))
        separator_count += line.count(field_separator)
    return [(name, "".join(chunks)) for name, chunks in segments]
