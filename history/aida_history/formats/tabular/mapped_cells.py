"""Convert a table's dates, numbers and identifiers to the notation of the native format."""

import re
from dataclasses import dataclass, field

from aida_core.errors import InvalidInputError
from aida_history.formats.tabular.date_columns import (
    AMBIGUOUS_DATE_ERROR,
    DateOrder,
    parse_date_candidates,
)
from aida_history.formats.tabular.mapping_fields import Cell
from aida_preprocess.schema.missing_values import is_missing
from aida_preprocess.schema.number_parsing import (
    DecimalMark,
    list_interpretations,
    split_range,
    split_result,
)
from aida_preprocess.schema.table_identifiers import parse_table_identifier

TIMES = {"occurred_at", "onset_at", "known_at", "updated_at"}
DATES = TIMES | {"birth_date"}
NUMBERS = {"value", "low", "high", "range"}
IDENTIFIERS = {"patient", "id", "encounter_id"}

MAX_TRACKED_TESTS = 20_000
"""Maximum number of tests whose decimal commas are tracked to resolve ambiguous numbers."""

_TEXTS = {"value", "title", "text", "complaints", "anamnesis", "examination", "protocol"}
_MIDNIGHT = re.compile(r"[T ]00:00(:00([.,]0+)?)?(Z|[+-][\d:]+)?")
_DATE_LENGTH = len("YYYY-MM-DD")
_COMMA_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})*,(?!000)\d{3}|[1-9]\d{0,2}(,\d{3}){2,}")
_POINT_OR_SPACE_GROUPED = re.compile(r"[1-9]\d{0,2}([. ]\d{3})+")
_ZERO_FRACTION = re.compile(r"\d+[.,]0+")


@dataclass
class Notation:
    """The formats that the mapping states, and those that each column's unambiguous cells show."""

    order: DateOrder | None
    mark: DecimalMark | None
    orders: dict[str, set[DateOrder]] = field(default_factory=dict)
    marks: dict[str, set[DecimalMark]] = field(default_factory=dict)
    decimal_comma_tests: set[tuple[str, str]] = field(default_factory=set)  # Column and test.
    timed_columns: set[str] = field(default_factory=set)  # Have a time other than midnight.
    plain_id_columns: set[str] = field(default_factory=set)  # Have ungrouped ids of 4+ digits.
    comma_id_columns: set[str] = field(default_factory=set)  # Have ids such as 1,001.

    def observe(self, name: str, cell: Cell, test: str) -> None:
        """Learn from `cell`, which fills the field `name` of an event about `test`."""
        if name in DATES:
            candidates = parse_date_candidates(cell.text)
            if len(candidates) == 1:
                self.orders.setdefault(cell.column, set()).update(candidates)
            time_text = next(iter(candidates.values()), "")[_DATE_LENGTH:]
            if time_text and not _MIDNIGHT.fullmatch(time_text):
                self.timed_columns.add(cell.column)
        elif name in NUMBERS:
            self._observe_numbers(cell, test)
        elif cell.text.isdigit() and len(cell.text) > 3:
            self.plain_id_columns.add(cell.column)
        elif _COMMA_GROUPED.fullmatch(cell.text):
            self.comma_id_columns.add(cell.column)

    def _observe_numbers(self, cell: Cell, test: str) -> None:
        result = split_result(cell.text)
        for number in result[1:] if result else _split_bare_range(cell.text):
            if len(marks := list_interpretations(number)) == 1:
                self.marks.setdefault(cell.column, set()).update(marks)
                if "," in marks and len(self.decimal_comma_tests) < MAX_TRACKED_TESTS:
                    self.decimal_comma_tests.add((cell.column, test))

    def read_fields(self, name: str, cell: Cell, test: str) -> dict[str, str]:
        """Return what a non-empty `cell` gives: the field `name`, or the two ends of a range."""
        if name not in _TEXTS and is_missing(cell.text):
            return {}
        if name in DATES:
            is_date = name == "birth_date" or cell.column not in self.timed_columns
            return {name: self._read_time(cell)[: _DATE_LENGTH if is_date else None]}
        if name in NUMBERS:
            return self._read_numbers(name, cell, test)
        is_integer = name in IDENTIFIERS or name == "rank"
        return {name: self.read_identifier(cell) if is_integer else cell.text}

    def read_former_text(self, name: str, cell: Cell) -> str | None:
        """Return the field as version 0.2.0 read it, for the cells where that may differ."""
        if name in TIMES and cell.column not in self.timed_columns:
            return self._read_time(cell)
        if name in IDENTIFIERS and not _ZERO_FRACTION.fullmatch(cell.text):
            return cell.text
        return None

    def read_identifier(self, cell: Cell) -> str:
        if cell.column in self.plain_id_columns and _POINT_OR_SPACE_GROUPED.fullmatch(cell.text):
            raise InvalidInputError(
                f"{cell.column}: has a thousands separator that other rows lack;"
                " export the column as text"
            )
        mark = "." if cell.column in self.comma_id_columns else self.mark
        # A point in an identifier is never removed, since issuers print their own with points.
        is_undecided = mark == "," and "." in cell.text
        return parse_table_identifier(cell.text, cell.column, None if is_undecided else mark)

    def _read_time(self, cell: Cell) -> str:
        candidates = parse_date_candidates(cell.text)
        orders = {self.order} if self.order else self.orders.get(cell.column, candidates)
        times = {time for order, time in candidates.items() if order in orders}
        if len(times) > 1:
            raise InvalidInputError(
                f"{cell.column}: {AMBIGUOUS_DATE_ERROR}, or set the mapping's date_order"
            )
        if not times:
            raise InvalidInputError(
                f"{cell.column}: not a real {f'{self.order} ' if self.order else ''}date with a"
                " four-digit year; YYYY-MM-DD always works"
            )
        return times.pop()

    def _read_numbers(self, name: str, cell: Cell, test: str) -> dict[str, str]:
        if name == "range":
            bounds = zip(("low", "high"), _split_bare_range(cell.text), strict=False)
            return {end: self._read_number(text, cell, test) for end, text in bounds if text}
        comparator, number = split_result(cell.text) or (None, "")
        bound = "high" if comparator in ("<", "<=") else "low"
        if not list_interpretations(number) or (comparator and name not in ("value", bound)):
            return {name: cell.text}
        prefix = comparator if comparator and name == "value" else ""
        return {name: prefix + self._read_number(number, cell, test)}

    def _read_number(self, text: str, cell: Cell, test: str) -> str:
        interpretations = list_interpretations(text)
        if len(set(interpretations.values())) == 1:
            return interpretations.popitem()[1]
        mark = self.mark or self._infer_mark(text, cell.column, test)
        if mark is None or mark not in interpretations:
            cause = "may mark decimals or thousands" if interpretations else "is misplaced"
            raise InvalidInputError(
                f"{cell.column}: a comma or point {cause}; set the mapping's decimal,"
                " or write plain numbers with a decimal point"
            )
        return interpretations[mark]

    def _infer_mark(self, text: str, column: str, test: str) -> DecimalMark | None:
        marks = self.marks.get(column, set())
        if "," not in marks:
            return "." if marks or "." in text else None
        # Each instrument has its own convention: 1.020 or 250,000 may occur with 4,2. So only
        # the same test's decimal commas disambiguate a comma, and a point stays ambiguous.
        is_resolved = marks == {","} and (column, test) in self.decimal_comma_tests
        return "," if is_resolved and "." not in text else None


def _split_bare_range(text: str) -> tuple[str, ...]:
    """Return the texts of a range's low and high, or nothing if other text follows them."""
    parts = split_range(text)
    return parts[:2] if parts and not parts[2] else ()
