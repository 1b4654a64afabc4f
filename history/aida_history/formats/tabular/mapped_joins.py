"""Locate a table's dictionaries, and join their columns to its rows."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

from aida_core.errors import InvalidInputError
from aida_history.formats.tabular.mapped_rows import ProjectedRow
from aida_history.formats.tabular.mapping import NATIVE, Dictionary, Mapping, Table
from aida_history.formats.tabular.rows import Row, ScannedRow, normalize_column_name, read_rows
from aida_history.formats.tabular.workbooks import Sheet, is_workbook
from aida_preprocess.schema.missing_values import is_missing

_SUFFIXES = (".csv", ".tsv", ".parquet")

_Entries = dict[tuple[str, ...], tuple[str, ...] | None]
"""Cells by key; None if rows with the same key conflict."""


class Join(NamedTuple):
    dictionary: str
    key_columns: list[str]
    added_columns: list[str]
    entries: _Entries


def is_table(path: Path) -> bool:
    return is_workbook(path) or path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def load_joins(
    mapping: Mapping,
    table: Table,
    directory: Path,
    sources: Sequence[Path | Sheet],
    encoding: str | None,
) -> list[Join]:
    """Load each dictionary from the source nearest to `directory`: in it, or among `sources`."""
    joins = []
    for name, join_columns in table.join.items():
        dictionary, columns = mapping.dictionaries[name], table.list_dictionary_columns(name)
        required_columns = [
            column for column in columns if not table.is_optional(f"{name}.{column}")
        ]
        entries = _load_dictionary(
            tuple(
                (source, get_path(source).stat().st_mtime_ns)
                for source in _find_sources(dictionary, directory, sources)
            ),
            tuple(dictionary.key),
            tuple(columns),
            tuple(required_columns),
            tuple(table.missing),
            encoding,
        )
        added_keys = [normalize_column_name(f"{name}.{column}") for column in columns]
        joins.append(
            Join(name, list(map(normalize_column_name, join_columns)), added_keys, entries)
        )
    return joins


def get_path(source: Path | Sheet) -> Path:
    return source.path if isinstance(source, Sheet) else source


def _find_sources(
    dictionary: Dictionary, directory: Path, sources: Sequence[Path | Sheet]
) -> list[Path | Sheet]:
    directory, subdirectory = directory.absolute(), Path(dictionary.file).parent
    directories = [directory]
    if subdirectory.name:  # As in MEDS, it lies beside the table's directory or one above it.
        directories += [parent / subdirectory for parent in (directory, *directory.parents[:2])]
    paths = [
        *map(get_path, sources),
        *(path for parent in directories for path in parent.glob("*")),
    ]
    candidates: set[Path | Sheet] = {
        source
        for source in sources
        if isinstance(source, Sheet) and dictionary.match_name(source.name)
    }
    candidates |= {
        path.absolute()
        for path in paths
        if is_table(path) and dictionary.match_name(path.name) and path.is_file()
    }
    if not candidates:
        raise InvalidInputError(
            f"the dictionary {dictionary.file} (.csv, .tsv, .xlsx, .parquet or a sheet) is missing"
        )
    prefix_lengths = {
        source: len(commonpath([directory, get_path(source).absolute()])) for source in candidates
    }
    return sorted(
        (source for source in candidates if prefix_lengths[source] == max(prefix_lengths.values())),
        key=str,
    )


@lru_cache(16)
def _load_dictionary(
    files: tuple[tuple[Path | Sheet, int], ...],  # With mtimes, which invalidate the cache.
    key: tuple[str, ...],
    columns: tuple[str, ...],
    required_columns: tuple[str, ...],
    missing: tuple[str, ...],
    encoding: str | None,
) -> _Entries:
    entries: _Entries = {}
    keys, value_keys = (
        list(map(normalize_column_name, key)),
        list(map(normalize_column_name, columns)),
    )
    for path, _ in files:
        for _, row in read_rows(path, [*key, *required_columns], encoding):
            key_cells, cells = _select_cells(row, keys), _select_cells(row, value_keys)
            # Missing keys never match each other.
            has_key = not any(cell in missing or is_missing(cell) for cell in key_cells)
            if has_key and entries.setdefault(key_cells, cells) != cells:
                entries[key_cells] = None
    return entries


def _select_cells(row: Row, keys: Iterable[str]) -> tuple[str, ...]:
    return tuple([row.get(key, "") for key in keys])


def join_rows(
    table: Table, joins: list[Join], rows: Iterable[ScannedRow]
) -> Iterator[ProjectedRow]:
    """Join `rows`, and project them to `table.columns` to reduce the data sent to workers."""
    keys = list(table.columns)
    # JSON may omit empty fields, but a misspelt `known_at` would make an event visible too early.
    known_at_sources = (
        rule.fields["known_at"] for rule in table.rules if "known_at" in rule.fields
    )
    required_keys = {
        normalize_column_name(column)
        for source in known_at_sources
        for column in source.columns
        if column in table.required_columns
    }
    for line, row in rows:
        if isinstance(row, str):
            yield line, f"row: {row}"
        elif absent := required_keys and required_keys.difference(row):
            yield line, f"{table.columns[min(absent)]}: is absent; send null where it is not known"
        elif table is NATIVE and (unknown := row.keys() - table.columns.keys() - {""}):
            raise InvalidInputError(
                f"the column {min(unknown)[:40]!r} is not a native field; rename or remove it,"
                " or use a mapping"
            )
        else:
            yield line, _apply_joins(table, joins, row) or _select_cells(row, keys)


def _apply_joins(table: Table, joins: list[Join], row: Row) -> str | None:
    """Add the dictionaries' cells to `row`. Return an error message if entries conflict."""
    for join in joins:
        cells = join.entries.get(_select_cells(row, join.key_columns), ())
        if cells is None:
            columns = ", ".join(table.join[join.dictionary])
            return f"{columns}: the dictionary {join.dictionary} has rows for it that disagree"
        row.update(zip(join.added_columns, cells, strict=False))
    return None
