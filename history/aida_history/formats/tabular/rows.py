"""Read the rows of a CSV, TSV, .xlsx, JSON Lines or Parquet table."""

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Self, TextIO, TypeVar

import orjson

from aida_core.errors import InvalidInputError, NotFoundError
from aida_history.formats.tabular.csv_records import split_records
from aida_history.formats.tabular.workbooks import (
    MAX_SHEET_ROWS,
    Sheet,
    is_workbook,
    list_sheets,
    read_sheet,
)
from aida_preprocess.schema.number_parsing import format_number

MAX_LINE_LENGTH = 2**20
MAX_HEADER_SEARCH_LINES = 30
"""Maximum number of leading lines that are searched for the header."""

SEPARATORS = ",;\t|"
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")

_Key = TypeVar("_Key")
TableSource = Path | Sheet | bytes
Row = dict[str, str]
ScannedRow = tuple[int, Row | str]
"""A row's first line number, with the row or an error message."""


class MissingColumnError(InvalidInputError):
    """The file is readable, but its header lacks a required column."""


class _SheetLine(int):
    """A line number that is unique within a workbook, and is formatted as a row of its sheet."""

    label = ""

    @classmethod
    def create(cls, row_number: int, sheet: Sheet) -> Self:
        line = cls(sheet.position * MAX_SHEET_ROWS + row_number)
        line.label = f"{row_number} of sheet {sheet.name!r}"
        return line

    def __str__(self) -> str:
        return self.label


def normalize_column_name(name: str) -> str:
    """Normalize `name`, so that `Patient ID`, `patient_id` and `PatientId` are equal."""
    return re.sub(r"[\s_-]", "", name).casefold()


def read_rows(
    path: Path | Sheet, required_columns: Collection[str], encoding: str | None = None
) -> Iterator[tuple[int, Row]]:
    """Yield each non-empty row with its line number. Raise at the first invalid row.

    Rows are keyed by `normalize_column_name`. The header is the first line that has all
    `required_columns`. In a workbook, every visible sheet with such a header is read. `encoding`
    applies to text files; the default is UTF-8.
    """
    with _prefix_errors(path):
        for line, row in scan_rows(path, required_columns, pad=True, encoding=encoding):
            if isinstance(row, str):
                break
            yield line, row
        else:
            return
    raise InvalidInputError(f"{path}, line {line}: {row}")


def read_line_groups(path: Path, encoding: str | None = None) -> list[list[tuple[int, str]]]:
    """Return the numbered lines of a text file, or of each visible sheet as tab-separated text."""
    with _prefix_errors(path), _translate_errors(encoding):
        if not is_workbook(path):
            with _decode(_open_source(path), encoding) as file:
                return [list(enumerate(_iter_bounded_lines(file), 1))]
        groups: list[list[tuple[int, str]]] = []
        for sheet in (sheet for sheet in list_sheets(path) if not sheet.is_hidden):
            groups.append([])
            for row_number, cells in read_sheet(sheet):
                line = _SheetLine.create(row_number, sheet)
                if isinstance(cells, str):
                    raise InvalidInputError(f"line {line}: {cells}")
                groups[-1].append((line, "\t".join(cells)))
        return groups


def scan_rows(
    source: TableSource,
    required_columns: Collection[str],
    *,
    pad: bool = False,
    encoding: str | None = None,
) -> Generator[ScannedRow, None, None]:
    """Yield rows as `read_rows` does, but continue after an invalid one.

    Without `pad`, a CSV row with fewer cells than the header is invalid.
    """
    with _translate_errors(encoding):
        for line, row in _scan_source(source, required_columns, pad, encoding):
            if isinstance(row, str) or any(row.values()):
                yield line, row


@contextmanager
def _prefix_errors(path: Path | Sheet) -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, NotFoundError) as error:
        raise type(error)(f"{path}: {error}") from None


@contextmanager
def _translate_errors(encoding: str | None) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFoundError("no such file") from None
    except UnicodeError:
        raise InvalidInputError(
            f"not {encoding or 'UTF-8'} text; name its encoding with --encoding,"
            " such as cp1252 or utf-16"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInputError(getattr(error, "strerror", None) or "damaged gzip data") from None


def _scan_source(
    source: TableSource, required_columns: Collection[str], pad: bool, encoding: str | None
) -> Iterator[ScannedRow]:
    if isinstance(source, Sheet):
        yield from _scan_sheet(source, required_columns)
    elif isinstance(source, Path) and is_workbook(source):
        yield from _scan_workbook(source, required_columns)
    else:
        with _open_source(source) as file:
            is_parquet = file.read(4) == b"PAR1"
            file.seek(0)
            if is_parquet:
                yield from _scan_parquet(file, required_columns)
            elif (
                isinstance(source, bytes) and (objects := _parse_json_document(source)) is not None
            ):
                yield from enumerate(map(_convert_json_row, objects), 1)
            else:
                yield from _scan_text(_decode(file, encoding), required_columns, pad)


def _open_source(source: Path | bytes) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if source.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise InvalidInputError(f"{source.suffix} is not read; save the sheet as .xlsx or CSV")
    opener: Any = gzip.open if source.suffix.lower() == ".gz" else open
    file: IO[bytes] = opener(source, "rb")
    return file


def _decode(file: IO[bytes], encoding: str | None) -> TextIO:
    return io.TextIOWrapper(file, encoding or "utf-8", newline="")


def _scan_workbook(path: Path, required_columns: Collection[str]) -> Iterator[ScannedRow]:
    sheets = [sheet for sheet in list_sheets(path) if not sheet.is_hidden]
    errors = []
    for sheet in sheets:
        try:
            for row_number, row in _scan_sheet(sheet, required_columns):
                yield _SheetLine.create(row_number, sheet), row
        except MissingColumnError as error:
            errors.append(str(error))
    if len(errors) == len(sheets):
        raise MissingColumnError(min(errors, key=len, default="the workbook has no visible sheet"))


def _scan_sheet(sheet: Sheet, required_columns: Collection[str]) -> Iterator[ScannedRow]:
    head = read_sheet(sheet, MAX_HEADER_SEARCH_LINES)
    rows = {number: cells for number, cells in head if isinstance(cells, list) and any(cells)}
    header_number = _select_header(rows.items(), required_columns)
    columns = _normalize_header(rows[header_number])
    for row_number, cells in read_sheet(sheet, max_columns=len(columns)):
        if row_number <= header_number:
            continue
        if isinstance(cells, str):
            yield row_number, cells
        elif not _is_repeated_header(cells, columns):
            yield row_number, dict(zip(columns, cells, strict=True))


def _scan_text(file: TextIO, required_columns: Collection[str], pad: bool) -> Iterator[ScannedRow]:
    with file:
        lines = _iter_bounded_lines(file)
        head = list(islice(lines, MAX_HEADER_SEARCH_LINES))
        if next(filter(str.strip, head), "").lstrip().startswith(("{", "[")):
            yield from enumerate(map(_parse_json_line, chain(head, lines)), 1)
        else:
            yield from _scan_csv(head, lines, required_columns, pad)


def _iter_bounded_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InvalidInputError(f"a line is longer than {MAX_LINE_LENGTH:,} characters")
        yield line.removeprefix("\ufeff") or "\n"  # Joined files repeat the byte order mark.


def _parse_json_document(payload: bytes) -> list[Any] | None:
    with suppress(orjson.JSONDecodeError):
        document = orjson.loads(payload)
        return document if isinstance(document, list) else [document]
    return None


def _parse_json_line(line: str) -> Row | str:
    try:
        return _convert_json_row(orjson.loads(line)) if line.strip() else {}
    except orjson.JSONDecodeError:
        return _convert_json_row(None)


def _convert_json_row(row: Any) -> Row | str:
    if not isinstance(row, dict):
        return "not one JSON object a line"
    return {normalize_column_name(key): _format_cell(value) for key, value in row.items()}


def _format_cell(value: Any) -> str:
    if isinstance(value, float | Decimal):
        return format_number(value)
    return "" if value is None else str(value).strip()


def _scan_parquet(file: IO[bytes], required_columns: Collection[str]) -> Iterator[ScannedRow]:
    import pyarrow as pa  # Slow to import, and large.
    import pyarrow.parquet as pq

    def format_column(column: Any) -> list[str]:
        if pa.types.is_floating(column.type):  # Through text, or a 32-bit 5.1 is 5.0999999.
            column = column.cast(pa.string()).cast(pa.float64())
        elif pa.types.is_timestamp(column.type) or pa.types.is_binary(column.type):
            column = column.cast(pa.string())
        return list(map(_format_cell, column.to_pylist()))

    try:
        table = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        columns = _normalize_header(table.schema_arrow.names)
        _require_columns(required_columns, columns)
        batches = table.iter_batches(2000, use_threads=False)
        rows = chain.from_iterable(
            zip(*map(format_column, batch.columns), strict=True) for batch in batches
        )
        yield from enumerate((dict(zip(columns, row, strict=True)) for row in rows), 1)
    except (pa.ArrowException, OSError, ValueError, OverflowError):
        raise InvalidInputError("damaged Parquet data") from None


def _scan_csv(
    head: list[str], rest: Iterator[str], required_columns: Collection[str], pad: bool
) -> Iterator[ScannedRow]:
    start, separator, columns = _find_header(head, required_columns)
    width = len(columns)
    named_count = max((index for index, name in enumerate(columns, 1) if name), default=0)
    for line_index, record in split_records(chain(head[start:], rest), separator, width):
        number = start + line_index + 1
        if isinstance(record, str):
            yield number, record
            continue
        cells = [cell.strip() for cell in record]
        if not any(cells) or _is_repeated_header(cells, columns):
            continue
        if any(cells[width:]):
            yield (
                number,
                f"more cells than the header has; a text that holds {separator!r} needs quotes",
            )
        elif len(cells) < named_count and not pad:
            yield number, "fewer cells than the header has, so they may be in the wrong columns"
        else:
            yield number, dict(zip(columns, cells + [""] * (width - len(cells)), strict=False))


def _is_repeated_header(cells: list[str], columns: list[str]) -> bool:
    return (
        normalize_column_name(cells[0]) == columns[0]
        and list(map(normalize_column_name, cells)) == columns
    )


def _find_header(head: list[str], required_columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's line index, the separator and the column keys."""

    def split_line(lines: list[str], separator: str) -> list[str]:
        with suppress(csv.Error):
            return next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
        raise InvalidInputError("the header can't be read")

    candidates = (
        ((index, separator), split_line([line[:100_000]], separator))
        for index, line in enumerate(head)
        for separator in SEPARATORS
    )
    index, separator = _select_header(candidates, required_columns)
    # Read again, since a quoted name may continue on the next line.
    return index, separator, _normalize_header(split_line(head[index:], separator))


def _select_header(
    candidates: Iterable[tuple[_Key, list[str]]], required_columns: Collection[str]
) -> _Key:
    """Return the key of the first candidate whose cells include all `required_columns`."""
    required_keys = {normalize_column_name(name) for name in required_columns}
    best_match: set[str] = set()
    for key, cells in candidates:
        if (
            present := required_keys.intersection(map(normalize_column_name, cells))
        ) == required_keys:
            return key
        best_match = max(best_match, present, key=len)
    _require_columns(required_columns, best_match)
    raise MissingColumnError("the table has no header")


def _normalize_header(names: list[str]) -> list[str]:
    columns = [normalize_column_name(name) for name in names]
    if repeated := {name for name, count in Counter(columns).items() if name and count > 1}:
        raise InvalidInputError(f"the header has two columns named {min(repeated)}")
    return columns


def _require_columns(required_columns: Collection[str], columns: Collection[str]) -> None:
    if missing := [
        repr(name) for name in required_columns if normalize_column_name(name) not in columns
    ]:
        raise MissingColumnError(f"no column is named {' or '.join(missing)}")
