"""CSV records, split so that a stray quote affects only its own line."""

import csv
import re
from collections import deque
from collections.abc import Iterator

from aida_core.errors import InvalidInputError

MAX_RECORD_LENGTH = 2**20
MAX_REREAD_FACTOR = 20
"""Maximum re-parsing to recover from stray quotes, as a multiple of the file's length."""


def split_records(
    lines: Iterator[str], separator: str, column_count: int
) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each record's zero-based line index with its cells, or the reason for rejecting it.

    `column_count` is the header's. After a quoting error, parsing resumes on the next line.
    """
    pending: deque[str] = deque()
    consumed: list[str] = []
    record_length = 0
    reread_budget = 4 * MAX_RECORD_LENGTH

    def iter_lines() -> Iterator[str]:
        nonlocal record_length
        while record_length <= MAX_RECORD_LENGTH:
            if not (line := pending.popleft() if pending else next(lines, "")):
                return
            consumed.append(line)
            record_length += len(line)
            yield line

    line_index = 0
    while True:
        try:
            for cells in csv.reader(
                iter_lines(), delimiter=separator, skipinitialspace=True, strict=True
            ):
                if len(consumed) > 1 and _is_merged_rows(consumed, cells, separator, column_count):
                    raise csv.Error("a quoted cell runs into the next row")
                yield line_index, cells
                line_index += len(consumed)
                reread_budget += MAX_REREAD_FACTOR * record_length
                record_length = 0
                consumed.clear()
            return
        except csv.Error as error:
            yield line_index, f"{error}; check the quotes on this line"
        reread_budget += MAX_REREAD_FACTOR * len(consumed[0]) - record_length
        if reread_budget < 0:
            raise InvalidInputError("too many quotes are not closed")
        pending.extendleft(reversed(consumed[1:]))
        line_index += 1
        record_length = 0
        consumed.clear()


def _is_merged_rows(lines: list[str], cells: list[str], separator: str, column_count: int) -> bool:
    """Return whether a multi-line record is several rows between two stray quotes.

    Such a record is valid CSV, so the test is heuristic: its first and last lines each have
    `column_count` cells, and some line repeats the formats of its identifiers, dates or codes.
    """
    rows = [line.strip("\r\n").split(separator) for line in lines if line.strip()]
    if min(len(rows[0]), len(rows[-1])) < column_count:
        return False
    if len(cells) != column_count:
        return True
    multiline = [index for index, cell in enumerate(cells) if "\n" in cell or "\r" in cell]
    # Cells before the quote come from the first line, and cells after it from the last. They are
    # compared with the other lines, aligned from the left and from the right.
    leading = {index: cells[index] for index in range(multiline[0])}
    trailing = {
        index - column_count: cells[index] for index in range(multiline[-1] + 1, column_count)
    }
    for reference, candidates in ((leading, rows[1:]), (trailing, rows[:-1])):
        if any(
            len(row) >= column_count and _has_similar_formats(row, reference) for row in candidates
        ):
            return True
    return min(len(rows), column_count) > 3 and all(len(row) == column_count for row in rows)


def _has_similar_formats(row: list[str], reference: dict[int, str]) -> bool:
    """Return whether `row` has most of the formats of the `reference` cells, by column index.

    If those are all words, `row` must repeat one of them.
    """
    formats = {
        index: cell_format
        for index, cell in reference.items()
        if (cell_format := _get_format(cell))
    }
    if not formats:
        return any(cell and row[index].strip() == cell.strip() for index, cell in reference.items())
    match_count = sum(
        _get_format(row[index]) == cell_format for index, cell_format in formats.items()
    )
    return 2 * match_count > len(formats)


def _get_format(cell: str) -> str:
    """Return the start of a cell's pattern, `9-9` for a date or `a9` for a code; "" for words."""
    pattern = re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", cell.strip('" ')[:40]))
    return "" if "9" not in pattern[:3] or " " in pattern[:3] else pattern.partition(".")[0][:3]
