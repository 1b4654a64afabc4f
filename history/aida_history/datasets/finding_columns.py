"""Parse one column of a findings table, and check it for label leakage."""

import re
from collections import Counter
from collections.abc import Sequence

from aida_core.errors import InvalidInputError
from aida_history.formats.tabular.rows import Row, normalize_column_name
from aida_preprocess.knowledge.measurements import (
    convert_to_base_unit,
    format_plausible_range,
    is_plausible,
)
from aida_preprocess.knowledge.schema import Measurement
from aida_preprocess.schema.missing_values import is_missing
from aida_preprocess.schema.number_parsing import parse_result

MAX_INVALID_FRACTION = 0.1
"""Maximum fraction of non-numeric or implausible cells in a numeric column, read as unknown."""

YES_NO = {
    **dict.fromkeys(["1", "1.0", "1,0", "y", "yes", "t", "true", "present", "positive", "+"], True),
    **dict.fromkeys(["0", "0.0", "0,0", "n", "no", "f", "false", "absent", "negative"], False),
}

_DECIMAL_COMMA = re.compile(r"\d+,\d\d?")
_THOUSANDS_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_POST_DIAGNOSIS_NAME = re.compile(
    "diag|^dx|dx$|icd|label|outcome|death|died|discharg|treat|therap|antibio"
    "|pcr|ig[gm]$|ns1|rdt|serolog|antigen|cultur|cul$|^bcx?$|smear|widal"
)
_IDENTIFIER = re.compile(r"(patient|subject|case|record|row|visit|s)?\.?(id|no|number)?|mrn|phone")


def is_blank(cell: str) -> bool:
    """Return whether a finding is unknown. `none` is excluded: it may mean that it is absent."""
    return is_missing(cell.lower()) and cell.lower() != "none"


def read_numbers(cells: Sequence[str], locations: Sequence[str]) -> list[float | None] | None:
    """Parse `cells`, or return None for a text column. `<5` becomes slightly less than 5."""
    numbers: list[float | None] = []
    for cell, location in zip(cells, locations, strict=True):
        value, comparator = parse_result(cell, location) or (None, None)
        relative_offset = {"<": -1e-4, ">": 1e-4}.get(comparator or "", 0)
        numbers.append(None if value is None else value + relative_offset * abs(value))
    return numbers if is_mostly_numeric(cells, numbers) else None


def reject_mixed_decimals(rows: Sequence[Row], locations: Sequence[str]) -> None:
    """Reject `1.250` in a table that also has `39,2`: it may mean 1250 or 1.25."""
    if any(_DECIMAL_COMMA.fullmatch(cell) for row in rows for cell in row.values()):
        for row, location in zip(rows, locations, strict=True):
            for key in (key for key, cell in row.items() if _THOUSANDS_POINT.fullmatch(cell)):
                raise InvalidInputError(
                    f"{location}: {key}: beside decimal commas, a point may mark thousands;"
                    " write a decimal comma, or no separator"
                )


def convert_column_to_base_unit(
    numbers: Sequence[float | None], unit: str, measurement: Measurement, location: str
) -> list[float | None]:
    """Convert `numbers` from `unit` to the measurement's unit. Implausible values become None."""
    values = [
        None if value is None else convert_to_base_unit(measurement, value, unit, location)
        for value in numbers
    ]
    return [
        value if value is not None and is_plausible(measurement, value) else None
        for value in values
    ]


def is_mostly_numeric(cells: Sequence[str], numbers: Sequence[float | None]) -> bool:
    filled_count = sum(map(bool, cells))
    return (
        filled_count - sum(number is not None for number in numbers)
        <= MAX_INVALID_FRACTION * filled_count
    )


def read_yes_no(cells: Sequence[str], locations: Sequence[str]) -> list[bool | None]:
    for cell, location in zip(cells, locations, strict=True):
        if cell and cell not in YES_NO:
            raise InvalidInputError(f"{location}: must be yes, no, 1, 0 or blank")
    return [YES_NO.get(cell) for cell in cells]


def format_unit_error(measurement: Measurement) -> str:
    return f"its values are not numbers from {format_plausible_range(measurement)}; give its unit"


def check_column_name(key: str, labels: Sequence[str]) -> str | None:
    """Return why the column name `key` suggests label leakage or an identifier, or None."""
    first_words = {normalize_column_name(label.split()[0]) for label in labels}
    # Headers abbreviate long words. Short ones, as in "skin infection", are too unspecific.
    stems = (
        *(word[:4] for word in first_words if len(word) > 5),
        *map(normalize_column_name, set(labels)),
    )
    if _POST_DIAGNOSIS_NAME.search(key) or key.startswith(
        tuple(stem for stem in stems if len(stem) > 2)
    ):
        return "its name suggests a diagnosis, a test that confirms one, or what followed"
    return "its name suggests an identifier" if _IDENTIFIER.fullmatch(key) else None


def has_label_leakage(cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether a value, or being non-empty, predicts a label at 90% precision and recall."""
    label_counts = Counter(labels)
    views: list[Sequence[object]] = [cells, [bool(cell) for cell in cells]]
    for view in views:
        totals = Counter(view)
        for (value, label), count in Counter(zip(view, labels, strict=True)).items():
            other_count = len(labels) - totals[value]
            if min(count, other_count) >= 10 and count >= 0.9 * max(
                totals[value], label_counts[label]
            ):
                return True
    return False
