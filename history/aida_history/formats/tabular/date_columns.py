"""Parse a column of dates in the single day/month order that fits all of its cells."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import Literal, get_args

from aida_core.errors import InvalidInputError
from aida_history.formats.times import Span, read_time

DateOrder = Literal["day-first", "month-first", "year-first"]
DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
AMBIGUOUS_DATE_ERROR = (
    "could be day first or month first, and no other row resolves it; write YYYY-MM-DD"
)

_ISO = re.compile(r"\d{4}(-\d\d(-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-][\d:]+)?)?)?)?")
_DATE_WITH_TIME = re.compile(
    r"(.+?)[\sT,]+(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*([AP]M)?\s*(Z|UTC|GMT|[+-][\d:]+)?", re.I
)
_COMPACT = re.compile(r"(\d{4})(\d\d)(\d\d)(?:T?(\d\d)(\d\d)(\d\d)?)?")
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_FORMATS_BY_ORDER: dict[DateOrder, str] = {"day-first": "%d %m %Y", "month-first": "%m %d %Y"}


def parse_date_candidates(text: str) -> dict[DateOrder, str]:
    """Map each order that fits `text` to ISO 8601 text, which `read_time` must still validate."""
    if _ISO.fullmatch(text):
        return dict.fromkeys(DATE_ORDERS, text)
    if match := _COMPACT.fullmatch(text):
        day, time_text = "-".join(match.groups()[:3]), ":".join(filter(None, match.groups()[3:]))
        return dict.fromkeys(DATE_ORDERS, f"{day} {time_text}".strip())
    time_text = ""
    if len(text) > 60:
        return {}
    if match := _DATE_WITH_TIME.fullmatch(text):
        text, hours, minutes_and_seconds, meridiem, zone = match.groups("")
        hour = int(hours)
        if meridiem:
            if hour > 12:
                return {}
            hour = hour % 12 + 12 * (meridiem.upper() == "PM")
        time_text = f" {hour:02}{minutes_and_seconds}{'Z' if zone.isalpha() else zone}"
    return {order: day + time_text for order, day in _parse_day_candidates(text).items()}


@lru_cache(2**15)
def _parse_day_candidates(text: str) -> dict[DateOrder, str]:
    normalized = " ".join(re.split(r"[\s/.,-]+", text)).strip()

    def parse_date(date_format: str) -> str:
        with suppress(ValueError):
            return datetime.strptime(normalized, date_format).date().isoformat()  # noqa: DTZ007
        return ""

    if days := {
        order: day
        for order, date_format in _FORMATS_BY_ORDER.items()
        if (day := parse_date(date_format))
    }:
        return days
    day = next(filter(None, map(parse_date, _UNAMBIGUOUS_FORMATS)), "")
    return dict.fromkeys(DATE_ORDERS, day) if day else {}


def read_date_column(cells: Mapping[str, str], zone: tzinfo) -> list[Span]:
    """Parse `cells`, which maps each cell's location in error messages to its text."""
    spans_by_order: dict[DateOrder, list[Span]] = {order: [] for order in DATE_ORDERS}
    for field, text in cells.items():
        candidates = parse_date_candidates(text.strip())
        for order in list(spans_by_order):
            try:
                spans_by_order[order].append(read_time(candidates.get(order, ""), zone, field))
            except InvalidInputError:
                del spans_by_order[order]
        if not spans_by_order:
            raise InvalidInputError(
                f"{field}: not a real date with a four-digit year, in the format of earlier rows;"
                " use YYYY-MM-DD"
            )
    first, *others = spans_by_order.values()
    for other in others:
        for field, first_span, other_span in zip(cells, first, other, strict=True):
            if first_span != other_span:
                raise InvalidInputError(f"{field}: {AMBIGUOUS_DATE_ERROR}")
    return first
