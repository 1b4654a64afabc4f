"""ISO 8601 times and HL7's time stamps, of any precision."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from aida_core.errors import InvalidInputError

_ISO_FORMAT = re.compile(r"\d{4}(-\d\d(-\d\d([T ]\d\d:\d\d.*)?)?)?", re.ASCII)
_STAMP = re.compile(
    r"(\d{4})(\d\d)?(\d\d)?(\d\d)?(\d\d)?(\d\d(?:\.\d+)?)?"
    r"(Z|[+-]\d\d:?\d\d|(?<!^\d{4})[+-]\d\d)?",  # 2024-03 is a month, not a year with a zone.
    re.ASCII,
)
_LOCAL_STAMP = re.compile(r"\d{12}(\d\d)?", re.ASCII)
_MICROSECOND = timedelta(microseconds=1)
YEARS = range(1850, 2500)
"""Outside these, a year is a typing error or a placeholder such as 0001 or 9999."""


class Span(NamedTuple):
    """The first and last instant that a written time can mean, in UTC.

    An event happened from `first`, but is certainly known only by `last`.
    """

    first: datetime
    last: datetime


@lru_cache(4096)  # The records of one visit repeat its times.
def read_time(text: str, zone: tzinfo, field: str, fold: int = 0) -> Span:
    """Parse `text`, in `zone` if it has no offset.

    With `fold` 1, a time in the repeated hour of daylight saving is its second occurrence.
    """
    text = text.strip()
    try:
        if not _ISO_FORMAT.fullmatch(text) or int(text[:4]) not in YEARS:
            raise ValueError
        first = datetime.fromisoformat(text + {4: "-01-01", 7: "-01"}.get(len(text), ""))
    except ValueError:
        raise InvalidInputError(
            f"{field}: must be a real ISO 8601 time, such as 2024-03-31T14:05:00+01:00,"
            " 2024-03-31 or 2024-03"
        ) from None
    first = first if first.tzinfo else first.replace(tzinfo=zone, fold=fold)
    match len(text):
        case 4:
            last = first.replace(year=first.year + 1) - _MICROSECOND
        case 7:
            last = (first + timedelta(days=31)).replace(day=1) - _MICROSECOND
        case 10:
            last = first + timedelta(days=1) - _MICROSECOND
        case _:
            return Span(instant := first.astimezone(UTC), instant)
    return Span(first.astimezone(UTC), last.astimezone(UTC))


@lru_cache(4096)
def is_repeated_time(instant: datetime, zone: tzinfo) -> bool:
    """Return whether the wall-clock time of `instant` recurs in `zone` as daylight saving ends."""
    local = instant.astimezone(zone)
    return local.utcoffset() != local.replace(fold=1).utcoffset()


def extract_stamp_date(stamp: str) -> str:
    """Return the date of `stamp` with dashes, ignoring its zone. It is not validated."""
    match = _STAMP.fullmatch(stamp)
    return "-".join(filter(None, match.groups()[:3])) if match else stamp.partition("T")[0]


@lru_cache(256)
def _parse_offset(offset: str) -> tzinfo | None:
    return datetime.fromisoformat(f"2000-01-01T00:00{offset}").tzinfo


def read_stamp_offset(stamp: str) -> tzinfo | None:
    """Return the UTC offset of a valid time `stamp`, or None if it states none."""
    if match := _STAMP.fullmatch(stamp):
        return _parse_offset(match[7] or "")
    return datetime.fromisoformat(stamp).tzinfo if len(stamp) > 10 else None


@lru_cache(4096)
def read_stamp(stamp: str, zone: tzinfo, field: str, fold: int = 0) -> Span:
    """Parse an HL7 v2 or CDA time stamp. ISO 8601 is accepted too."""
    try:
        if _LOCAL_STAMP.fullmatch(stamp) and int(stamp[:4]) in YEARS:  # The common case.
            local = datetime.fromisoformat(f"{stamp[:8]}T{stamp[8:]}")
            instant = local.replace(tzinfo=zone, fold=fold).astimezone(UTC)
            return Span(instant, instant)
        if not (match := _STAMP.fullmatch(stamp)):
            return read_time(stamp, zone, field, fold)
        hour, minute, second, offset = match.groups("")[3:]
        if offset:
            zone = _parse_offset(offset) or zone
        clock = hour and f"T{hour}:{minute or '00'}:{second or '00'}"
        first, last = read_time(extract_stamp_date(stamp) + clock, zone, field, fold)
    except (InvalidInputError, ValueError):
        raise InvalidInputError(
            f"{field}: must be a real time, such as 20240331140500+0100, 20240331 or 202403"
        ) from None
    return Span(first, last + timedelta(seconds=3599) if hour and not minute else last)
