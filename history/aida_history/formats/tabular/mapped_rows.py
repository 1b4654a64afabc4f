"""Convert a table's rows to native-format lines, and those to records."""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace

from aida_core.errors import InvalidInputError
from aida_core.validation import check_name
from aida_history.formats import native
from aida_history.formats.repeated_ids import REPEATED_ID, RepeatedIdFinder
from aida_history.formats.tabular.mapped_cells import DATES, IDENTIFIERS, NUMBERS, TIMES, Notation
from aida_history.formats.tabular.mapping import Rule, Table
from aida_history.formats.tabular.mapping_fields import Cell
from aida_history.formats.tabular.rows import Row
from aida_history.formats.times import read_time
from aida_history.records import Converted, Document, Identifier, Record, Rejected, Site, Skipped
from aida_preprocess.schema.missing_values import is_null_marker
from aida_preprocess.schema.table_identifiers import parse_table_identifier

ProjectedRow = tuple[int, Sequence[str] | str]
"""A line number, with the cells of `Table.columns` or an error message."""

_OBSERVED = DATES | NUMBERS | IDENTIFIERS
_PRESCANNED = _OBSERVED | {"kind", "issuer", "code", "title", "retracted"}
_FALSE = {"", "0", "false", "f", "no", "n", "off"}
_EMPTY_CELL = Cell("", "")


def prescan_rows(
    table: Table, notation: Notation, rows: Iterable[ProjectedRow], ids: RepeatedIdFinder
) -> None:
    """Pass every date, number and identifier to `notation`, and every event id to `ids`.

    Stop as soon as further rows cannot change how the table is read.
    """
    checks_ids = not table.unique_ids and any("id" in rule.fields for rule in table.rules)
    can_stop = notation.order and notation.mark and not checks_ids
    time_columns = {
        source.label
        for rule in table.rules
        for name, source in rule.fields.items()
        if name in TIMES
    }
    for line, raw_cells in rows:
        if isinstance(raw_cells, str):
            continue
        row = _build_row(table, raw_cells)
        for rule in _select_rules(table, row):
            cells = {}
            for name in _PRESCANNED.intersection(rule.fields):
                with suppress(InvalidInputError):
                    if (cell := rule.fields[name].read(row)).text:
                        cells[name] = cell
            test = _get_test(cells)
            for name in _OBSERVED.intersection(cells):
                notation.observe(name, cells[name], test)
            if checks_ids and "id" in cells:
                with suppress(InvalidInputError):
                    _add_id(ids, line, cells, test)
        if can_stop and time_columns <= notation.timed_columns:
            return


def _add_id(ids: RepeatedIdFinder, line: int, cells: dict[str, Cell], test: str) -> None:
    kind, issuer, retracted, occurred_at, updated_at = (
        cells.get(name, _EMPTY_CELL).text.lower()
        for name in ("kind", "issuer", "retracted", "occurred_at", "updated_at")
    )
    if retracted not in _FALSE:
        return
    patient, event_id = (
        parse_table_identifier(cells.get(name, _EMPTY_CELL).text, name, ".")
        for name in ("patient", "id")
    )
    if event_id and kind != "patient":
        ids.add(line, (issuer, patient, kind, event_id, updated_at), (test, occurred_at))
        if updated_at and kind in native.MEASUREMENTS:  # An order's tests have times of their own.
            ids.add(line, (issuer, patient, kind, event_id), test)


def _get_test(cells: dict[str, Cell]) -> str:
    return (cells.get("code") or cells.get("title", _EMPTY_CELL)).text.casefold()


def convert_rows(
    table: Table,
    notation: Notation,
    site: Site,
    repeated_id_lines: Set[int],
    rows: Iterable[ProjectedRow],
) -> Iterator[Document]:
    for line, raw_cells in rows:
        if isinstance(raw_cells, str):
            yield Document(line, [("", Rejected(raw_cells))])
            continue
        row = _build_row(table, raw_cells)
        results: list[Converted] = []
        for rule in _select_rules(table, row):
            if not rule.skip:
                result = _convert_rule(table, rule, row, raw_cells, notation, site)
                results.append(_check_id(result, results, line in repeated_id_lines))
            elif not results:
                results.append(Skipped(rule.skip))
        if not results:
            columns = dict.fromkeys(column for rule in table.rules for column in rule.when)
            results.append(Rejected(f"{', '.join(columns)}: no rule of the mapping fits"))
        labels = (
            [f"event {number}" for number in range(1, len(results) + 1)] if results[1:] else [""]
        )
        yield Document(line, list(zip(labels, results, strict=True)))


def _build_row(table: Table, cells: Sequence[str], keep: str = "") -> Row:
    """Map column keys to `cells`, with every null marker but `keep` as an empty cell."""
    return {
        key: ""
        if not cell or cell in table.missing or (is_null_marker(cell) and cell != keep)
        else cell
        for key, cell in zip(table.columns, cells, strict=True)
    }


def _select_rules(table: Table, row: Row) -> Iterator[Rule]:
    for rule in table.rules:
        if all(pattern.fullmatch(row[key]) for key, pattern in rule.conditions):
            yield rule
            if rule.skip or table.first_rule_only:
                return


def _check_id(result: Converted, previous_results: list[Converted], is_repeated: bool) -> Converted:
    """Reject `result` if its id is also that of another event, in its row or in its file."""
    if not isinstance(result, Record) or not result.name:
        return result
    if any(isinstance(other, Record) and other.name == result.name for other in previous_results):
        return Rejected(
            "id: two events of this row share it; give each rule its own", result.subject
        )
    return Rejected(REPEATED_ID, result.subject) if is_repeated and result.shared_name else result


def _convert_rule(
    table: Table, rule: Rule, row: Row, raw_cells: Sequence[str], notation: Notation, site: Site
) -> Converted:
    line: dict[str, str] = {}
    try:
        cells = {
            name: cell for name, source in rule.fields.items() if (cell := source.read(row)).text
        }
        test = _get_test(cells)
        for name, cell in cells.items():
            line |= notation.read_fields(name, cell, test)
        aliases = [
            {"issuer": issuer, "value": value}
            for issuer, source in rule.identifiers.items()
            if (value := notation.read_identifier(source.read(row)))
        ]
    except InvalidInputError as error:
        return Rejected(str(error), _read_subject(rule, row, notation, site))
    if line.get("kind", "").lower() == "lab" and not {"code", "title"} & line.keys():
        # With nothing else to name the test, NA is sodium.
        row_with_na = _build_row(table, raw_cells, keep="NA")
        line |= {
            name: rule.fields[name].read(row_with_na).text
            for name in ("code", "title")
            if name in rule.fields
        }
    try:
        record = _convert_line(table, line, aliases, site)
    except InvalidInputError as error:
        field_path, _, cause = str(error).partition(": ")
        name = field_path.partition(".")[0]
        if name in ("patient", "occurred_at", "kind") and name not in line:
            cause = "is empty"
        if name in ("low", "high") and name not in cells:
            name, cause = "range", f"{name} {cause}"
        column = rule.fields[name].read(row).column if name in rule.fields else ""
        return Rejected(f"{column or name}: {cause}", _read_subject(rule, row, notation, site))
    if "known_at" not in line and "onset" in cells.get("occurred_at", _EMPTY_CELL).column.lower():
        record.estimate_known_at = True
    changes = {name: source.read(row).text for name, source in rule.former.items()}
    for name in (TIMES | IDENTIFIERS).intersection(line):
        if (text := notation.read_former_text(name, cells[name])) and text != line[name]:
            changes[name] = text
    record = _extend_patient_record_name(record, rule)
    if changes and ("id" not in line or {"id", "patient"} & changes.keys()):
        with suppress(InvalidInputError):
            former = _extend_patient_record_name(
                _convert_line(table, line | changes, aliases, site), rule
            )
            former = former.former or former
            record.former = former if former.key != record.key else None
    return record


def _convert_line(
    table: Table, line: dict[str, str], aliases: list[dict[str, str]], site: Site
) -> Record:
    line = dict(line)
    if table.name and "id" in line:
        line["id"] = f"{table.name}/{line['id']}"  # Each table may count its rows from 1.
    if table.clamp_known_at and "known_at" in line:
        known = read_time(line["known_at"], site.zone, "known_at")
        if known.last < read_time(line.get("occurred_at", ""), site.zone, "occurred_at").first:
            line["known_at"] = line["occurred_at"]
    return native.convert({**line, "identifiers": aliases or None}, site)


def _extend_patient_record_name(record: Record, rule: Rule) -> Record:
    """Make sex and birth date from different rows two records, so neither replaces the other."""
    stated: list[str] = [name for name in ("sex", "birth_date") if name in rule.fields]
    if record.name[:1] == ("patient",) and len(stated) < 2:
        return replace(record, name=(*record.name, *(stated or ["identifiers"])))
    return record


def _read_subject(rule: Rule, row: Row, notation: Notation, site: Site) -> Identifier | None:
    with suppress(InvalidInputError):
        issuer = rule.fields["issuer"].read(row).text if "issuer" in rule.fields else ""
        if patient := notation.read_identifier(rule.fields["patient"].read(row)):
            return site.build_identifier(check_name(issuer, ""), check_name(patient, ""))
    return None
