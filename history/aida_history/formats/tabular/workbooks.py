"""The sheets of an .xlsx workbook, as rows of the text that a CSV export would hold."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from aida_core.errors import AidaError, InvalidInputError, NotFoundError
from aida_preprocess.schema.number_parsing import format_number

SUFFIXES = (".xlsx", ".xlsm")
MAX_WORKBOOK_BYTES = 256 * 2**20
"""Uncompressed. About 500,000 rows of ten columns."""

MAX_SHEET_ROWS = 2**20  # Excel's own limit.

_EXCEL_DIGITS = 15
_FIXED_FORMAT = re.compile(r"(0+)(?:\.(0+))?")
_FORMAT_LITERAL = re.compile(r'"[^"]*"|\\.|\[[^]]*]')


class Sheet(NamedTuple):
    path: Path
    name: str
    position: int  # Zero-based.
    is_hidden: bool

    def __str__(self) -> str:
        return f"{self.path}[{self.name}]"


def is_workbook(path: Path) -> bool:
    """Return whether `path` is named like a workbook, and not like Excel's lock file."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith("~$")


def list_sheets(path: Path) -> list[Sheet]:
    with _translate_errors():
        sheets = _load_workbook(path, cached_values=False).worksheets
        return [
            Sheet(path, sheet.title, index, sheet.sheet_state != "visible")
            for index, sheet in enumerate(sheets)
        ]


def read_sheet(
    sheet: Sheet, max_rows: int = MAX_SHEET_ROWS, max_columns: int | None = None
) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each row's number with its cells, or with the reason why they cannot be read."""

    def iter_rows(*, cached_values: bool) -> Iterator[tuple[int, Any]]:
        worksheet = _load_workbook(sheet.path, cached_values=cached_values)[sheet.name]
        worksheet.reset_dimensions()  # Some programs store a wrong size, which would drop rows.
        yield from enumerate(worksheet.iter_rows(max_row=max_rows, max_col=max_columns), 1)

    # openpyxl gives either formulas or their results. The second pass starts at the first formula.
    result_rows = iter_rows(cached_values=True)
    with _translate_errors():
        for row_number, cells in iter_rows(cached_values=False):
            formulas = [index for index, cell in enumerate(cells) if cell.data_type == "f"]
            if formulas:
                cells = next(row for number, row in result_rows if number == row_number)
            if stale := [index for index in formulas if _is_uncalculated(cells[index], sheet.path)]:
                yield (
                    row_number,
                    f"the formula in column {stale[0] + 1} has no saved result;"
                    " open the workbook in a spreadsheet program and save it",
                )
            else:
                yield row_number, [_format_cell(cell) for cell in cells]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except AidaError:
        raise
    except FileNotFoundError:
        raise NotFoundError("no such file") from None
    except Exception as error:  # openpyxl has no error type of its own, and its texts quote cells.
        cause = getattr(error, "strerror", None)
        raise InvalidInputError(cause or "damaged or password-protected .xlsx data") from None


def _load_workbook(path: Path, *, cached_values: bool) -> Any:
    return _parse_workbook(path, path.stat().st_mtime_ns, cached_values)


@lru_cache(4)  # Matching a table opens it several times, and each parses every shared string.
def _parse_workbook(path: Path, modified_ns: int, cached_values: bool) -> Any:
    import openpyxl  # Slow to import.

    with zipfile.ZipFile(path) as archive:
        byte_count = max(sum(part.file_size for part in archive.infolist()), path.stat().st_size)
    if byte_count > MAX_WORKBOOK_BYTES:
        raise InvalidInputError(
            f"the workbook holds {byte_count / 2**20:,.0f} MiB uncompressed, limit"
            f" {MAX_WORKBOOK_BYTES // 2**20} MiB; save its sheets as CSV"
        )
    # openpyxl's warnings concern styles and extensions, or quote a cell's value.
    warnings.filterwarnings("ignore", module="openpyxl")
    data = io.BytesIO(path.read_bytes())
    return openpyxl.load_workbook(data, read_only=True, data_only=cached_values, keep_links=False)


def _is_uncalculated(cell: Any, path: Path) -> bool:
    if cell.value is None:
        return bool(cell.data_type != "str")  # That type marks a result of empty text.
    # Some libraries store 0 for every formula, and leave the calculation to Excel.
    return bool(cell.value == 0) and _is_recalculation_pending(path, path.stat().st_mtime_ns)


@lru_cache(4)
def _is_recalculation_pending(path: Path, modified_ns: int) -> bool:
    # openpyxl reports this attribute as true when it is absent.
    with zipfile.ZipFile(path) as archive:
        return bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))


def _format_cell(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case bool() | str():
            return str(cell.value).strip()
        case int() | float():
            return _format_numeric_cell(cell.value, cell.number_format)
        case datetime() if cell.value.time() == time.min:
            has_time = "h" in _FORMAT_LITERAL.sub("", cell.number_format).lower()
            return str(cell.value if has_time else cell.value.date())
    return str(cell.value)


def _format_numeric_cell(value: float, number_format: str) -> str:
    """Keep the zeros and the percent sign that `number_format` shows, but never round to it."""
    if abs(value) >= 10**_EXCEL_DIGITS:
        return f"{value:.{_EXCEL_DIGITS - 1}E}"  # Excel has dropped the further digits.
    number = Decimal(f"{value:.{_EXCEL_DIGITS}g}")
    if "%" in number_format and "%" in _FORMAT_LITERAL.sub("", number_format):
        return f"{(number * 100).normalize():f}%"
    if value >= 0 and (fixed := _FIXED_FORMAT.fullmatch(number_format)):
        integer, _, fraction = f"{number:f}".partition(".")
        fraction = fraction.ljust(min(len(fixed[2] or ""), 2), "0")
        if len(fraction) != 3:
            return f"{integer.zfill(len(fixed[1]))}.{fraction}".rstrip(".")
    return format_number(number)
