"""The expressions with which a mapping computes one field's text from a row."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from aida_core.errors import InvalidInputError
from aida_history.formats.tabular.rows import Row, normalize_column_name

_COLUMN = re.compile(r"\{([^{}]+)\}")


class Cell(NamedTuple):
    text: str
    column: str  # The source column, for error messages.


@dataclass
class Source:
    columns: list[str]  # As written in the mapping, not normalized.

    def __post_init__(self) -> None:
        self.label = ", ".join(dict.fromkeys(self.columns))

    def read(self, row: Row) -> Cell:
        raise NotImplementedError


class _Template(Source):
    """A format string. It is empty if any of its columns is, since a partial id is not unique."""

    def __init__(self, text: str) -> None:
        super().__init__(_COLUMN.findall(text))
        self.keys, self.form = (
            list(map(normalize_column_name, self.columns)),
            _COLUMN.sub("{}", text),
        )
        if {"{", "}"} & set(_COLUMN.sub("", text)):
            raise ValueError("a brace is not closed, or holds no column")

    def read(self, row: Row) -> Cell:
        cells = [row[key] for key in self.keys]
        return Cell(self.form.format(*cells) if all(cells) else "", self.label)


class _Combination(Source):
    """The first non-empty source or, with a `separator`, all non-empty sources joined."""

    def __init__(self, sources: list[Any], separator: str | None = None) -> None:
        self.sources, self.separator = list(map(read_source, sources)), separator
        super().__init__([column for source in self.sources for column in source.columns])

    def read(self, row: Row) -> Cell:
        cells = (cell for source in self.sources if (cell := source.read(row)).text)
        if self.separator is None:
            return next(cells, Cell("", self.label))
        return Cell(self.separator.join(cell.text for cell in cells), self.label)


class _Lookup(Source):
    def __init__(self, source: Any, values: dict[str, Any], default: Any) -> None:
        self.source = read_source(source)
        self.values = {key.casefold(): read_source(value) for key, value in values.items()}
        self.default = None if default is None else read_source(default)
        sources = filter(None, [self.source, *self.values.values(), self.default])
        super().__init__([column for source in sources for column in source.columns])

    def read(self, row: Row) -> Cell:
        cell = self.source.read(row)
        if replacement := self.values.get(cell.text.casefold(), self.default):
            return Cell(replacement.read(row).text, cell.column)
        if cell.text:
            raise InvalidInputError(f"{cell.column}: is not among the mapping's values")
        return cell


class _Extract(Source):
    def __init__(self, source: Any, pattern: str) -> None:
        self.source, self.pattern = read_source(source), read_pattern(pattern)
        super().__init__(self.source.columns)

    def read(self, row: Row) -> Cell:
        cell = self.source.read(row)
        match = self.pattern.fullmatch(cell.text)
        return Cell((match and match[min(1, self.pattern.groups)]) or "", cell.column)


class _Difference(Source):
    def __init__(self, *sources: Any) -> None:
        self.sources = list(map(read_source, sources))
        super().__init__([column for source in self.sources for column in source.columns])

    def read(self, row: Row) -> Cell:
        minuend, subtrahend = (source.read(row).text.removesuffix(".0") for source in self.sources)
        try:
            return Cell(minuend and subtrahend and str(int(minuend) - int(subtrahend)), self.label)
        except ValueError:
            raise InvalidInputError(f"{self.label}: must be whole numbers") from None


def read_pattern(text: Any) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE | re.DOTALL)
    except (re.error, TypeError) as error:
        raise ValueError(f"not a regular expression: {error}") from None


def read_source(definition: Any) -> Source:
    match definition:
        case str() | int() | float():
            return _Template(str(definition))
        case list():
            return _Combination(definition)
        case {"join": list(sources), "with": str(separator), **rest} if not rest:
            return _Combination(sources, separator)
        case {"from": source, "values": dict(values), **rest} if set(rest) <= {"default"}:
            return _Lookup(source, values, rest.get("default"))
        case {"from": source, "pattern": pattern, **rest} if not rest:
            return _Extract(source, pattern)
        case {"from": source, "minus": other, **rest} if not rest:
            return _Difference(source, other)
    raise ValueError(
        'must be a text such as "{column}", a list, `join` and `with`,'
        " or `from` and one of `values`, `pattern` and `minus`"
    )
