"""Match table files and messages to a mapping's tables, and split them into chunks."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from aida_core.errors import AidaError
from aida_history.formats.repeated_ids import RepeatedIdFinder
from aida_history.formats.tabular.mapped_cells import Notation
from aida_history.formats.tabular.mapped_joins import get_path, is_table, join_rows, load_joins
from aida_history.formats.tabular.mapped_rows import ProjectedRow, convert_rows, prescan_rows
from aida_history.formats.tabular.mapping import (
    BUILTIN_MAPPINGS,
    NATIVE,
    Mapping,
    Table,
    load_mapping,
)
from aida_history.formats.tabular.rows import (
    MissingColumnError,
    Row,
    TableSource,
    normalize_column_name,
    scan_rows,
)
from aida_history.formats.tabular.workbooks import Sheet, is_workbook, list_sheets
from aida_history.records import Document, InputChunk, Rejected, Site

__all__ = ["Mapping", "convert_message", "is_table", "list_sources", "load_mapping", "read_tables"]

CHUNK_ROWS = 2000
CHUNK_BYTES = 2**22

_NATIVE_MAPPING = Mapping.model_construct(tables={"": NATIVE})


class _Match(NamedTuple):
    mapping: Mapping
    table: Table


def list_sources(paths: Sequence[Path | Sheet]) -> list[Path | Sheet]:
    """Replace each workbook by its sheets. An unreadable one stays, to be rejected when read."""
    sources: list[Path | Sheet] = []
    for path in paths:
        try:
            sources += list_sheets(path) if isinstance(path, Path) and is_workbook(path) else [path]
        except AidaError:
            sources.append(path)
    return sources


def read_tables(
    paths: Sequence[Path | Sheet], mapping: Mapping | None, site: Site
) -> tuple[Iterator[InputChunk], list[Path | Sheet]]:
    """Return the chunks of every mapped table, patients first, and the unmapped sources."""
    mappings = [mapping] if mapping else list(map(load_mapping, BUILTIN_MAPPINGS))
    sources = list_sources(paths)
    matched = [
        (source, match)
        for source in sources
        if not (isinstance(source, Sheet) and source.is_hidden)
        for match in _match_tables(
            _list_names(source), source, mappings, site, is_explicit=mapping is not None
        )
    ]
    matched.sort(key=lambda pair: not _has_patients(pair[0], pair[1].table, site))
    matched_sources = {source for source, _ in matched}
    dictionaries = [
        dictionary
        for candidate in mappings
        if mapping or any(match.mapping is candidate for _, match in matched)
        for dictionary in candidate.dictionaries.values()
        if all(table.file != dictionary.file for table in candidate.tables.values())
    ]
    unread = [
        source
        for source in sources
        if source not in matched_sources
        and not any(
            dictionary.match_name(name)
            for dictionary in dictionaries
            for name in _list_names(source)
        )
    ]
    chunks = (
        chunk
        for source, match in matched
        for chunk in _split_table(
            str(source), source, match, get_path(source).parent, sources, site
        )
    )
    return chunks, unread


def convert_message(
    name: str, payload: bytes, mapping: Mapping, dictionaries: Path, site: Site
) -> list[Document]:
    """Convert a message's rows. `name` is its topic or file; `dictionaries` is a directory."""
    matches = _match_tables([Path(name).name], payload, [mapping], site, is_explicit=True)
    if not matches:
        reason = f"table: the mapping has none that fits; it has {', '.join(mapping.tables)}"
        return [Document(1, [("", Rejected(reason))])]
    tables = (_split_table(name, payload, match, dictionaries, [], site) for match in matches)
    return [document for chunks in tables for chunk in chunks for document in chunk.convert()]


def _list_names(source: Path | Sheet) -> list[str]:
    return [source.name, source.path.name] if isinstance(source, Sheet) else [source.name]


def _match_tables(
    names: list[str], source: TableSource, mappings: list[Mapping], site: Site, *, is_explicit: bool
) -> list[_Match]:
    """Return the tables that match the first of `names` that matches any.

    Unless `is_explicit`, a mapping must match by all its required columns as well as by name.
    """
    for mapping, name in product([*mappings, _NATIVE_MAPPING], names):
        as_dictionary = {
            dictionary.file
            for dictionary in mapping.dictionaries.values()
            if dictionary.match_name(names[0])
        }
        # A workbook's name says nothing of a sheet that has siblings, such as a cover sheet.
        is_identified = is_explicit and (
            name == names[0] or (isinstance(source, Sheet) and len(list_sheets(source.path)) == 1)
        )
        if matches := [
            _Match(mapping, table)
            for table in mapping.tables.values()
            if table.match_name(name)
            and (not as_dictionary or table.file in as_dictionary)
            and _has_columns(
                source, table.marks + ([] if is_identified else table.required_columns), site
            )
        ]:
            return matches
    return []


def _has_columns(source: TableSource, columns: list[str], site: Site) -> bool:
    if not columns:
        return True
    try:
        row = _read_first_row(source, columns, site)
    except AidaError as error:
        # An unreadable file counts as a match, so that its error is reported.
        return not isinstance(error, MissingColumnError)
    return isinstance(row, str) or all(normalize_column_name(column) in row for column in columns)


def _read_first_row(source: TableSource, columns: list[str], site: Site) -> Row | str:
    with closing(scan_rows(source, columns, encoding=site.encoding)) as rows:
        return next(rows, (0, ""))[1]


def _has_patients(source: TableSource, table: Table, site: Site) -> bool:
    if table is NATIVE:
        return any(
            _has_columns(source, [*table.marks, column], site) for column in ("sex", "birth_date")
        )
    return any(rule.constant_kind == "patient" for rule in table.rules)


def _split_table(
    file: str,
    source: TableSource,
    match: _Match,
    directory: Path,
    sources: Sequence[Path | Sheet],
    site: Site,
) -> Iterator[InputChunk]:
    mapping, table = match
    notation = Notation(table.date_order, table.decimal)
    repeated_id_lines: set[int] = set()
    batch: list[ProjectedRow] = []
    line = size = 0

    def build_chunk() -> InputChunk:
        repeated = repeated_id_lines.intersection(number for number, _ in batch)
        return InputChunk(file, partial(convert_rows, table, notation, site, repeated, batch), size)

    def scan_table() -> Iterator[ProjectedRow]:
        return join_rows(
            table, joins, scan_rows(source, table.required_columns, encoding=site.encoding)
        )

    try:
        _read_first_row(
            source, table.required_columns, site
        )  # Its own error precedes a dictionary's.
        joins = load_joins(mapping, table, directory, sources, site.encoding)
        ids = RepeatedIdFinder()
        with suppress(AidaError):  # It is raised again below, after the rows before it.
            prescan_rows(table, notation, scan_table(), ids)
        repeated_id_lines = ids.find_conflicting_lines()
        del ids
        for line, cells in scan_table():
            batch.append((line, cells))
            size += sum(map(len, cells))
            if len(batch) >= CHUNK_ROWS or size >= CHUNK_BYTES:
                yield build_chunk()
                batch, size = [], 0
    except AidaError as error:
        batch.append((line + 1, f"file: {error}{'; the rest is not read' if line else ''}"))
    if batch:
        yield build_chunk()
