"""Lists of codes, typed on the command line or saved from a spreadsheet."""

import re
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path

from aida_core.errors import InvalidInputError
from aida_history.formats.tabular.rows import read_line_groups
from aida_preprocess.schema.codes import normalize_diagnosis_code

_CODE_PREFIX = r"[A-Za-z](?:\d[\dA-Za-z]?(?:\.?[\dA-Za-z]{1,4})?)?"
_PATTERN = re.compile(rf"{_CODE_PREFIX}(?:-{_CODE_PREFIX})?|\d+")


def read_code_list(
    option: str, arguments: list[str], known_codes: Set[str], encoding: str | None = None
) -> list[str]:
    """Parse `arguments` as codes, code prefixes and ranges. `@FILE` reads them from a file."""
    patterns = []
    for text in arguments:
        if text.startswith("@"):
            lines = _read_code_lines(Path(text[1:]), known_codes, encoding)
            patterns += [code for _, codes in lines for code in codes]
            continue
        for cell in _split_cells(text):
            if not (codes := _parse_codes(cell, known_codes)):
                raise InvalidInputError(
                    f"{option}: {cell!r} is no code of these cases, nor a range"
                )
            patterns += codes
    return patterns


def read_synonyms(
    path: Path | None, known_codes: Set[str], encoding: str | None = None
) -> list[list[str]]:
    """Read one group of synonymous codes from each line of `path`."""
    groups = []
    for line_number, codes in _read_code_lines(path, known_codes, encoding) if path else ():
        groups.append(
            sorted(
                {
                    code if code in known_codes else normalize_diagnosis_code(code).code
                    for code in codes
                }
            )
        )
        if len(groups[-1]) < 2 or any("-" in code and code not in known_codes for code in codes):
            raise InvalidInputError(
                f"{path}, line {line_number}: a group is two or more whole codes"
            )
    for code, count in Counter(code for group in groups for code in group).items():
        if count > 1:
            raise InvalidInputError(f"{path}: {code} is in two groups; join them in one line")
    return groups


def _read_code_lines(
    path: Path, known_codes: Set[str], encoding: str | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and codes, skipping headings, titles and # comments."""
    has_codes = False
    for lines in read_line_groups(path, encoding):
        is_below_headings = False
        for line_number, line in lines:
            cells = _split_cells(line.rstrip("\r\n").partition("#")[0])
            if codes := [code for cell in cells for code in _parse_codes(cell, known_codes)]:
                has_codes = is_below_headings = True
                yield line_number, codes
            elif cells and is_below_headings:
                raise InvalidInputError(
                    f"{path}, line {line_number}: holds no code in a cell of its own"
                )
    if not has_codes:
        raise InvalidInputError(f"{path}: holds no code in a cell of its own")


def _split_cells(line: str) -> list[str]:
    return [cell for part in re.split("[,;|/\t]", line) if (cell := part.strip("\"' \xa0"))]


def _parse_codes(cell: str, known_codes: Set[str]) -> list[str]:
    """Return the codes in `cell`, or none if it holds any other text."""
    if cell in known_codes:
        return [cell]
    words = re.sub("\\s*[-\N{EN DASH}]\\s*", "-", cell).split()
    return words if all(word in known_codes or _PATTERN.fullmatch(word) for word in words) else []
