"""Normalization of lab results to comparable units: glucose 90 mg/dL is 5.0 mmol/L."""

import re
from functools import lru_cache
from typing import NamedTuple

from aida_preprocess.schema.events import Event

# Model-written, and not clinically reviewed. Grams a mole, the ion's charge, and the LOINC codes
# of the mass and molar forms of the test in blood.
_SUBSTANCES = {
    "glucose": (180.16, 0, "2345-7 2339-0 14749-6 15074-8"),
    "creatinine": (113.12, 0, "2160-0 38483-4 14682-9 59826-8"),
    "urea nitrogen": (28.014, 0, "3094-0 6299-2 14937-7 59570-2"),
    "urea": (60.06, 0, "3091-6 22664-7"),
    "urate": (168.11, 0, "3084-1 14933-6"),
    "cholesterol": (386.65, 0, "2093-3 14647-2"),
    "hdl cholesterol": (386.65, 0, "2085-9 14646-4"),
    "ldl cholesterol": (386.65, 0, "2089-1 13457-7 18262-6 22748-8 39469-2"),
    "triglycerides": (885.7, 0, "2571-8 14927-8"),
    "bilirubin": (584.66, 0, "1975-2 14631-6"),
    "hemoglobin": (16114.5, 0, "718-7 59260-0"),
    "iron": (55.845, 0, "2498-4 14798-3"),
    "lactate": (90.08, 1, "14118-4 2524-7"),
    "calcium": (40.078, 2, "17861-6 49765-1 2000-8"),
    "magnesium": (24.305, 2, "19123-9 2601-3"),
    "sodium": (22.99, 1, "2951-2 2947-0"),
    "potassium": (39.098, 1, "2823-3 6298-4"),
    "chloride": (35.45, 1, "2075-0 2069-3"),
    "bicarbonate": (61.02, 1, "1963-8 1959-6"),
}
_BY_LOINC = {code: name for name, (*_, codes) in _SUBSTANCES.items() for code in codes.split()}

_PREFIXES = {"": 1.0, "k": 1e3, "d": 0.1, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15}
_AMOUNT = re.compile(r"([kdmunpf]?)(g|mol|eq|iu|u|l)")
_COUNT = re.compile(r"x?10[*^e](\d\d?)")
_COUNTS = {"": 1.0, "#": 1.0, "cells": 1.0, "k": 1e3, "thou": 1e3, "m": 1e6, "mil": 1e6}
_CHARACTER_MAP = str.maketrans(
    {"\N{MICRO SIGN}": "u", "\N{GREEK SMALL LETTER MU}": "u", "\N{MULTIPLICATION SIGN}": "x"}
    | dict.fromkeys(" []°")
)
_SPECIAL_CONVERSIONS = {
    **dict.fromkeys(["cel", "c", "degc"], ("cel", 1.0, 0.0)),
    **dict.fromkeys(["degf", "f"], ("cel", 5 / 9, -160 / 9)),
    **dict.fromkeys(["lb", "lbs", "lb_av"], ("g", 453.592, 0.0)),
    **dict.fromkeys(["in", "in_i"], ("cm", 2.54, 0.0)),
    **dict.fromkeys(["bpm", "beats/min"], ("/min", 1.0, 0.0)),
    "m": ("cm", 100.0, 0.0),
    "mm": ("cm", 0.1, 0.0),
}
_UCUM = {
    alias: ucum
    for ucum, aliases in {
        "10*3/uL": "k/ul thou/ul 10*3/ul 10^3/ul 10e3/ul x10*3/ul x10^3/ul x10e3/ul",
        "10*6/uL": "m/ul mil/ul 10*6/ul 10^6/ul 10e6/ul x10*6/ul x10^6/ul x10e6/ul",
        "10*9/L": "10*9/l 10^9/l 10e9/l x10*9/l x10^9/l x10e9/l",
        "10*12/L": "10*12/l 10^12/l 10e12/l x10*12/l x10^12/l x10e12/l",
        "mm[Hg]": "mmhg",
        "Cel": "cel degc",
        "[degF]": "degf",
        **{unit: unit.lower() for unit in ("mg/dL", "g/dL", "ug/dL", "ng/mL", "pg/mL", "meq/L")},
        **{unit: unit.lower() for unit in ("mmol/L", "umol/L", "ug/L", "mg/L", "U/L", "fL")},
    }.items()
    for alias in aliases.split()
}


def _normalize_unit(raw_unit: str) -> str:
    unit = re.sub(r"\{.*?\}", "", raw_unit.translate(_CHARACTER_MAP)).lower()
    return unit.replace("mc", "u").replace("mm3", "ul")


@lru_cache(4096)
def normalize_to_ucum(raw_unit: str) -> str:
    """Rewrite a unit in UCUM at equal scale: `K/uL` as `10*3/uL`. Keep an unknown unit."""
    return raw_unit if "{" in raw_unit else _UCUM.get(_normalize_unit(raw_unit), raw_unit)


class Quantity(NamedTuple):
    analyte: str
    unit: str
    value: float | None  # In `unit`.

    @property
    def scale(self) -> str:
        """Values of one scale can be compared."""
        return f"{self.analyte} in {self.unit}"


def convert_to_quantity(event: Event) -> Quantity:
    """Convert `event` to its canonical unit. An unknown unit forms a scale of its own."""
    analyte = _BY_LOINC.get(event.code or "") or event.code or (event.title or "").lower()
    unit, factor, offset = _find_conversion(analyte, event.unit or "")
    value = None if event.value is None else event.value * factor + offset
    return Quantity(analyte, unit, value)


@lru_cache(4096)
def _find_conversion(analyte: str, raw_unit: str) -> tuple[str, float, float]:
    if multiplier := {"G/L": 1e9, "T/L": 1e12}.get(
        raw_unit if analyte in _CELL_COUNT_CODES else ""
    ):
        return "1/l", multiplier, 0.0
    unit = _normalize_unit(raw_unit)
    if unit in _SPECIAL_CONVERSIONS:
        return _SPECIAL_CONVERSIONS[unit]
    numerator, slash, denominator = unit.partition("/")
    amount, volume = _parse_amount(numerator), _AMOUNT.fullmatch(denominator)
    if not unit or amount is None or (slash and not (volume and volume[2] == "l")):
        return unit, 1.0, 0.0
    base, factor = amount
    molar_mass, charge, _ = _SUBSTANCES.get(analyte, (0, 0, ""))
    if divisor := {"g": molar_mass, "eq": charge}.get(base):
        base, factor = "mol", factor / divisor
    return (f"{base}/l", factor / _PREFIXES[volume[1]], 0.0) if volume else (base, factor, 0.0)


_CELL_COUNT_CODES = {"6690-2", "26464-8", "777-3", "26515-7", "789-8", "26453-1"}
"""In these cell counts, G/L and T/L are giga and tera a litre. Elsewhere G is grams."""


def _parse_amount(text: str) -> tuple[str, float] | None:
    if count := _COUNT.fullmatch(text):
        return "1", 10.0 ** int(count[1])
    if text in _COUNTS:
        return "1", _COUNTS[text]
    match = _AMOUNT.fullmatch(text)
    return (match[2].removeprefix("i"), _PREFIXES[match[1]]) if match else None
