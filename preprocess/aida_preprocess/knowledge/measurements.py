"""Conversion of measured values to the knowledge base's units."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from unicodedata import normalize

from aida_core.errors import InvalidInputError
from aida_preprocess.knowledge.names import build_name_key
from aida_preprocess.knowledge.schema import Measurement
from aida_preprocess.labs.units import Quantity, convert_to_quantity
from aida_preprocess.schema.events import Event, Kind

_PLACEHOLDER_TIME = datetime.fromtimestamp(0, UTC)
_UNIT_SUBSTITUTIONS = {
    r"\bdeg(rees?)?\b": "°",
    r"\b(celsius|centigrade)\b": "C",
    r"\bfahrenheit\b": "F",
    r"\bper ?cent\b": "%",
    r"\bper\b": "/",
    r"\bminute\b": "min",
    r"\b(1st )?(hr|hour)\b": "h",
    r"\bbreaths\b": "",
    r"\bgms?\b": "g",
    r"(?<=g) ?%": "/dL",
    r"\b(cu\.? ?mm|cmm)\b": "uL",
    r"\b(lakh|lac)s?\b": "10*5",
}
"""Regular expressions that normalize the unit notation of wards and Indian lab reports."""


def convert_to_base_unit(measurement: Measurement, value: float, unit: str, field: str) -> float:
    if not unit or unit == measurement.unit:
        return value
    for other_unit, factor in measurement.other_units.items():
        if build_name_key(other_unit) == build_name_key(unit):
            return round(value * factor, 6)
    quantity = _build_quantity(measurement.loinc, _normalize_unit(unit), value)
    zero, one = (
        _build_quantity(measurement.loinc, _normalize_unit(measurement.unit), reference)
        for reference in (0.0, 1.0)
    )
    if (
        quantity.unit != one.unit
        or quantity.value is None
        or zero.value is None
        or one.value is None
    ):
        raise InvalidInputError(f"{field}: can't be converted to {measurement.unit or 'no unit'}")
    # Rounded, or 100.4 °F would fall just short of 38 °C.
    return round((quantity.value - zero.value) / (one.value - zero.value), 6)


def is_plausible(measurement: Measurement, value: float) -> bool:
    return measurement.plausible[0] <= value <= measurement.plausible[1]


def format_plausible_range(measurement: Measurement) -> str:
    low, high = measurement.plausible
    return f"{low:g} to {high:g} {measurement.unit}".strip()


def _normalize_unit(unit: str) -> str:
    unit = normalize("NFKC", re.sub("10(?=[³⁵⁶⁹])", "10*", unit).replace("º", "°"))
    for pattern, replacement in _UNIT_SUBSTITUTIONS.items():
        unit = re.sub(pattern, replacement, unit, flags=re.IGNORECASE)
    return unit


@lru_cache(1024)
def _build_quantity(loinc: str, unit: str, value: float) -> Quantity:
    times = {"occurred_at": _PLACEHOLDER_TIME, "known_at": _PLACEHOLDER_TIME}
    return convert_to_quantity(Event(kind=Kind.LAB, code=loinc, unit=unit, value=value, **times))  # type: ignore[arg-type]
