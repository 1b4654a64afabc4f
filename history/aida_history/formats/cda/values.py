"""CDA's data types: times, identifiers, codes and results."""

import re
from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import NamedTuple

from aida_core.errors import InvalidInputError
from aida_core.validation import check_name, clean_text
from aida_history.formats.cda.narrative import Narrative
from aida_history.formats.cda.xml import (
    ABSENT,
    Element,
    find_child,
    find_children,
    get_attribute,
    get_code,
)
from aida_history.formats.markup import strip_html
from aida_history.formats.times import Span, extract_stamp_date, read_stamp
from aida_history.formats.values import Fields, normalize_title, read_range, read_result
from aida_history.formats.vocabulary import SUSCEPTIBILITY_RESULTS, UUID
from aida_preprocess.labs.units import normalize_to_ucum
from aida_preprocess.schema.code_systems import SYSTEMS_BY_OID, resolve_code_system
from aida_preprocess.schema.events import read_flag
from aida_preprocess.schema.number_parsing import parse_number

_WRONG_LENGTH_STAMP = re.compile(r"\d{9}(\d\d){0,2}([+-]\d{4})?", re.ASCII)
# With these null flavors a concept exists but has no code, so its text still names it.
_UNCODED_FLAVORS = ("", "OTH", "UNC")


def read_instant(element: Element, zone: tzinfo, field: str) -> Span | None:
    stamp = get_non_null_attribute(element, "value")
    # A wrong digit count, as in HL7's own examples, is treated as a null.
    if not stamp or _WRONG_LENGTH_STAMP.fullmatch(stamp):
        return None
    return read_stamp(stamp, zone, field)


class Period(NamedTuple):
    start: Span
    end: Span | None

    @property
    def last(self) -> datetime:
        return max(self.start.last, (self.end or self.start).last)


def read_period(act: Element, zone: tzinfo, *, with_end: bool = True) -> Period | None:
    """Read `act`'s time. A drug's additional `effectiveTime`, its frequency, is ignored."""
    for time in find_children(act, "effectiveTime"):
        if time.get("nullFlavor"):
            continue
        start = (
            read_instant(time, zone, "effectiveTime")
            or read_instant(find_child(time, "low"), zone, "effectiveTime/low")
            or read_instant(find_child(time, "center"), zone, "effectiveTime/center")
        )
        needs_end = with_end or not start
        end = (
            read_instant(find_child(time, "high"), zone, "effectiveTime/high")
            if needs_end
            else None
        )
        if start := start or end:
            return Period(start, end)
    return None


def read_author_time(element: Element, zone: tzinfo) -> datetime | None:
    """Return the latest author time, or None if any is invalid."""
    try:
        spans = [
            read_instant(element, zone, "author/time")
            for element in find_children(element, "author/time")
        ]
    except InvalidInputError:
        return None
    return max((span.last for span in spans if span), default=None)


def get_non_null_attribute(element: Element, name: str) -> str:
    """Return attribute `name`, or "" if `element` has a `nullFlavor`."""
    return "" if element.get("nullFlavor") else get_attribute(element, name)


def format_root_uri(root: str) -> str:
    return f"urn:uuid:{root.lower()}" if UUID.fullmatch(root) else root and f"urn:oid:{root}"


def read_ids(parent: Element, path: str = "id") -> Iterator[tuple[str, str]]:
    """Yield each identifier's root, as a URI, and extension. One of the two may be empty."""
    for element in find_children(parent, path):
        root, extension = (
            check_name(get_non_null_attribute(element, name), path)
            for name in ("root", "extension")
        )
        if root or extension:
            yield format_root_uri(root), extension


def read_codings(concept: Element) -> list[Fields]:
    """Return the coding of `concept`, then its translations."""
    entries = []
    for element in (concept, *find_children(concept, "translation")):
        if code := get_non_null_attribute(element, "code"):
            system = format_root_uri(check_name(get_attribute(element, "codeSystem"), "codeSystem"))
            entries.append(
                {
                    "system": SYSTEMS_BY_OID.get(system, system) or None,
                    "code": check_name(code, "code"),
                    "title": normalize_title(get_attribute(element, "displayName")),
                }
            )
    return entries


def read_concept(concept: Element, narrative: Narrative, preferred: str = "") -> Fields:
    """Return `system`, `code` and `title` of `concept`, each None if absent."""
    entries = read_codings(concept)
    best = min(
        entries,
        key=lambda coding: (
            not (resolve_code_system(coding["system"] or "") or "").startswith(preferred)
        ),
        default={"system": None, "code": None, "title": None},
    )
    name = (
        best["title"]
        or (None if is_null(concept) else normalize_title(get_attribute(concept, "displayName")))
        or _read_original_text(concept, narrative)
        or next((coding["title"] for coding in entries if coding["title"]), None)
    )
    return best | {"title": name}


def is_null(concept: Element) -> bool:
    """Test whether a `nullFlavor` says that `concept` is unknown or absent, not just uncoded."""
    return get_attribute(concept, "nullFlavor").upper() not in _UNCODED_FLAVORS


def _read_original_text(concept: Element, narrative: Narrative) -> str | None:
    # Senders also write UNK for a concept whose code, not whose meaning, is unknown.
    if is_null(concept) and get_attribute(concept, "nullFlavor").upper() != "UNK":
        return None
    return normalize_title(narrative.resolve_text(find_child(concept, "originalText")))


def read_value(value: Element, narrative: Narrative) -> Fields:
    """Read `value` by its structure, since senders often state the wrong `xsi:type`."""
    if raw_value := get_non_null_attribute(value, "value"):
        if raw_value in ("true", "false"):
            return {"text": "yes" if raw_value == "true" else "no"}
        if value.get("{http://www.w3.org/2001/XMLSchema-instance}type", "").endswith("TS"):
            return {"text": normalize_title(extract_stamp_date(raw_value))}
        number = _read_number(value)
        fields = (
            read_result(clean_text(raw_value), "value") if number is None else {"value": number}
        )
        return fields | {"unit": _read_unit(value)}
    translation = find_child(value, "translation")
    if (number := _read_number(translation)) is not None:  # A quantity whose unit is not in UCUM.
        unit = narrative.resolve_text(find_child(translation, "originalText")) or get_attribute(
            translation, "code"
        )
        return {"value": number, "unit": normalize_title(unit)}
    if is_null(value):
        concept = read_concept(value, narrative)
        is_trace = get_attribute(value, "nullFlavor").upper() == "TRC"
        text = "trace" if is_trace else concept["title"] or concept["code"]
        return {"text": text} if text else {}
    low, high = find_child(value, "low"), find_child(value, "high")
    if _read_number(low) is not None and _read_number(high) is not None:
        return {"text": f"{_format_quantity(low)} to {_format_quantity(high)}"}
    for bound, sign in ((low, ">"), (high, "<")):
        if (number := _read_number(bound)) is not None:
            comparator = sign if get_attribute(bound, "inclusive") == "false" else f"{sign}="
            return {
                "value": number,
                "comparator": comparator,
                "unit": _read_unit(bound) or _read_unit(value),
            }
    if _read_number(numerator := find_child(value, "numerator")) is not None:
        return {
            "text": ":".join(map(_format_quantity, [numerator, find_child(value, "denominator")]))
        }
    concept = read_concept(value, narrative)
    if label := concept["title"] or concept["code"]:
        return {"text": strip_html(label)}
    if value.get("nullFlavor") or get_attribute(value, "representation") == "B64":
        return {}
    return read_result(narrative.resolve_text(value), "value")


def read_interpretation(observation: Element, *, has_value: bool) -> Fields:
    """Return the flag. Without a value, a susceptibility code is the result."""
    codes = [
        get_non_null_attribute(element, "code")
        for element in find_children(observation, "interpretationCode")
    ]
    texts = (SUSCEPTIBILITY_RESULTS.get(code.upper()) for code in codes if not has_value)
    flag = next(filter(None, map(read_flag, codes)), None)
    return {"flag": flag, "text": next(filter(None, texts), None)}


def read_reference_range(observation: Element, unit: str | None, narrative: Narrative) -> Fields:
    """Return the bounds of the normal range, if there is exactly one, in the value's `unit`."""
    ranges = find_children(observation, "referenceRange/observationRange")
    normal = [entry for entry in ranges if get_code(entry, "interpretationCode") in ("", "N")]
    if len(normal) != 1:
        return {}
    value = find_child(normal[0], "value")
    bounds = {name: find_child(value, name) for name in ("low", "high")}
    if all(bound is ABSENT for bound in bounds.values()):
        return read_range(
            narrative.resolve_text(value) or narrative.resolve_text(find_child(normal[0], "text")),
            unit,
        )
    units = ("", normalize_to_ucum(unit or ""))
    return {
        name: _read_number(bound)
        for name, bound in bounds.items()
        if normalize_to_ucum(_read_unit(bound) or "") in units
    }


def _read_number(quantity: Element) -> float | None:
    """Parse the value of `quantity`. One with a comma is left to `read_result`."""
    raw_value = get_non_null_attribute(quantity, "value")
    return None if "," in raw_value else parse_number(raw_value.removesuffix("."), "value")


def _read_unit(quantity: Element) -> str | None:
    return normalize_title(get_attribute(quantity, "unit"))


def _format_quantity(quantity: Element) -> str:
    number = _read_number(quantity)
    return "?" if number is None else f"{number:g} {_read_unit(quantity) or ''}".strip()
