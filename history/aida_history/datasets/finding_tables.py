"""Read a table of labelled cases with one finding per column, and report excluded columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from aida_core.errors import InvalidInputError
from aida_core.validation import check_name, translate_validation_errors
from aida_history.datasets import finding_columns as column
from aida_history.datasets.case_columns import get_column_role, parse_age
from aida_history.formats.tabular.date_columns import read_date_column
from aida_history.formats.tabular.rows import normalize_column_name, read_rows
from aida_preprocess.knowledge.evidence import EvidenceReader
from aida_preprocess.knowledge.labelled_cases import LabelledCase
from aida_preprocess.knowledge.names import build_name_key, make_slug
from aida_preprocess.knowledge.query import Answer, Demographics, Query
from aida_preprocess.knowledge.schema import KnowledgeBase
from aida_preprocess.schema.demographics import read_sex
from aida_preprocess.schema.missing_values import is_missing
from aida_preprocess.schema.table_identifiers import parse_table_identifier

_ROLES = {
    **dict.fromkeys(["date", "visitdate", "admissiondate"], "date"),
    **{name: name for name in ("region", "reference", "specificity")},
}
_WITH_UNIT = re.compile(r"(.+?)\s*(?:[(（](.+)[)）]|\[(.+)\])")
_QUALIFIER = re.compile(r"(.+?)[\s_-]*\(?(days|duration\W*days|severity)\)?")
_LABEL_PERCENTAGE = re.compile(r"(.+?)[\s:=]+(\d+(?:\.\d+)?)\s*%?")


@dataclass(frozen=True)
class FindingColumns:
    label: str = "code"
    ignored: Sequence[str] = ()  # Here and in `used`, * is a wildcard.
    used: Sequence[str] = ()  # Included even if unknown to the base or suspected of leakage.
    names: Mapping[str, str] = field(default_factory=dict)  # Column renames.
    labels: Mapping[str, str] = field(default_factory=dict)  # Label renames; "" drops the rows.
    blank_is_absent: bool = False
    patient: str | None = None  # The normalized name of the patient identifier column.


class FindingTable(NamedTuple):
    cases: list[LabelledCase]
    notes: list[str]  # For the user: the columns that were excluded, new or assumed.


class _ExcludedColumnError(Exception):
    pass


def read_finding_table(
    path: Path,
    base: KnowledgeBase,
    columns: FindingColumns,
    *,
    learn_new: bool = False,
    encoding: str | None = None,
) -> FindingTable:
    """Read `path`. With `learn_new`, columns that `base` lacks are added unless they may leak."""
    label_key, lines, labels, rows = normalize_column_name(columns.label), [], [], []
    for line, row in read_rows(
        path, [columns.label, *columns.names, *filter(None, [columns.patient])], encoding
    ):
        label = check_name(" ".join(row.pop(label_key, "").split()), f"{path}, line {line}")
        if is_missing(label) and label.lower() not in ("unknown", "none"):
            raise InvalidInputError(f"{path}, line {line}: {columns.label}: is empty")
        if label := columns.labels.get(label, label):
            lines.append(f"{path}, line {line}")
            labels.append(label)
            rows.append(row)
    if not rows:
        raise InvalidInputError(f"{path}: holds no cases")
    keys = [key for key in dict.fromkeys(key for row in rows for key in row) if key]
    for pattern in (*columns.ignored, *columns.used):
        # A typo in `ignored` would silently include the column.
        if not any(_is_listed(key, [pattern]) for key in keys):
            raise InvalidInputError(f"{path}: no column is named {pattern!r}")
    keys = [key for key in keys if not _is_listed(key, columns.ignored)]
    rows = [{key: row.get(key, "") for key in keys} for row in rows]
    column.reject_mixed_decimals(rows, lines)
    builder = _FindingTableBuilder(base, columns, lines, labels, learn_new)
    for key in keys:
        builder.add_column(key, [row[key] for row in rows])
    return builder.build()


def _is_listed(key: str, patterns: Sequence[str]) -> bool:
    return any(
        fnmatchcase(key, normalize_column_name(pattern).replace("[", "[[]")) for pattern in patterns
    )


class _FindingTableBuilder:
    def __init__(
        self,
        base: KnowledgeBase,
        columns: FindingColumns,
        lines: list[str],
        labels: list[str],
        learn_new: bool,
    ) -> None:
        self.base, self.columns, self.lines, self.labels = base, columns, lines, labels
        self.learn_new, self.reader = learn_new, EvidenceReader(base)
        self.names = {normalize_column_name(key): name for key, name in columns.names.items()}
        self.answers: list[list[Answer]] = [[] for _ in lines]
        self.new: set[str] = set()
        self.roles: dict[str, Sequence[Any]] = {}
        self.notes: dict[str, list[str]] = defaultdict(list)  # Column keys by note text.

    def add_column(self, key: str, cells: list[str]) -> None:
        header = self.names.get(key, key)
        cells = ["" if column.is_blank(cell) else cell.lower() for cell in cells]
        locations = [f"{line}: {key}" for line in self.lines]
        try:
            if not any(cells):
                raise _ExcludedColumnError("it is empty")
            if role := "patient" if key == self.columns.patient else _get_role(header):
                self._add_role(role, key, header, cells, locations)
                return
            answers = self._read_answers(key, header, cells, locations)
        except _ExcludedColumnError as reason:
            self.notes[f"Left out, since {reason}"].append(key)
            return
        for row, answer in zip(self.answers, answers, strict=True):
            row += [answer] if answer else []

    def _add_role(
        self, role: str, key: str, header: str, cells: list[str], locations: list[str]
    ) -> None:
        if role == "patient" and self.columns.patient != key:
            raise _ExcludedColumnError("it identifies the patient")
        values = _read_role(role, header, cells, locations)
        if self.roles.setdefault(role, values) != values:
            raise InvalidInputError(
                f"{key}: is a second {role} column, with other values; see --ignore-column"
            )

    def _read_answers(
        self, key: str, header: str, cells: list[str], locations: list[str]
    ) -> Sequence[Answer | None]:
        find_name = self.base.finding_names.get
        qualified = _QUALIFIER.fullmatch(header.lower())
        if (
            not find_name(header)
            and qualified
            and (name := find_name(qualified[1])) in self.base.findings
        ):
            return list(_read_qualifiers(name or "", qualified[2], cells, locations))
        with_unit = None if find_name(header) else _WITH_UNIT.fullmatch(header)
        title, unit = (with_unit[1], with_unit[2] or with_unit[3]) if with_unit else (header, "")
        name, is_yes_no = find_name(title), set(cells) <= {"", *column.YES_NO}
        if name in self.base.findings and unit and not re.fullmatch(r"\w+/\w+", unit):
            name = None  # "Cough (at night)" is not a cough; "Cough (y/n)" is.
        leaks_label = column.has_label_leakage(cells, self.labels)
        if name is None:
            self._check_new_column(key, leaks_label)
            name = make_slug(header if is_yes_no else title)
            if not name or find_name(name) or build_name_key(name) in self.new:
                raise _ExcludedColumnError("it needs a name of its own")
            self.new.add(build_name_key(name))
        elif leaks_label:
            self.notes["Used, but check that it was known before the diagnosis"].append(key)
        answers = (
            self._read_states(name, cells, locations)
            if name in self.base.findings or (is_yes_no and name not in self.base.measurements)
            else self._read_values(key, name, unit, cells, locations)
        )
        if not find_name(name):
            self.notes["New, so check that it was known before the diagnosis"].append(key)
        return answers

    def _check_new_column(self, key: str, leaks_label: bool) -> None:
        if _is_listed(key, self.columns.used):
            return
        if not self.learn_new:
            raise _ExcludedColumnError("the knowledge base has no such finding")
        if leaks_label:
            raise _ExcludedColumnError("it all but gives the label away")
        if reason := column.check_column_name(key, self.labels):
            raise _ExcludedColumnError(reason)

    def _read_states(
        self, name: str, cells: list[str], locations: list[str]
    ) -> list[Answer | None]:
        present, absent = Answer(name=name, state="present"), Answer(name=name, state="absent")
        states = column.read_yes_no(cells, locations)
        if False not in states and None in states and not self.columns.blank_is_absent:
            raise _ExcludedColumnError("it has only yes and blank, and blank may mean no")
        blank = absent if self.columns.blank_is_absent else None
        return [blank if state is None else present if state else absent for state in states]

    def _read_values(
        self, key: str, name: str, unit: str, cells: list[str], locations: list[str]
    ) -> list[Answer | None]:
        numbers = column.read_numbers(cells, locations)
        if numbers is None:
            raise _ExcludedColumnError("it holds neither yes and no nor numbers")
        if measurement := self.base.measurements.get(name):
            numbers = column.convert_column_to_base_unit(
                numbers, unit, measurement, f"the unit of column {key}"
            )
            if not column.is_mostly_numeric(cells, numbers):
                raise _ExcludedColumnError(column.format_unit_error(measurement))
            if measurement.unit and not unit:
                self.notes["Read in the knowledge base's unit"].append(
                    f"{key} ({measurement.unit})"
                )
            unit = measurement.unit
        if invalid_count := numbers.count(None) - cells.count(""):
            self.notes["Words and implausible values are unknown"].append(
                f"{key} ({invalid_count})"
            )
        return [
            None if number is None else Answer(name=name, value=number, unit=unit)
            for number in numbers
        ]

    def build(self) -> FindingTable:
        notes = [f"{note}: {', '.join(keys)}." for note, keys in self.notes.items()]
        if not any(self.answers):
            raise InvalidInputError(" ".join(["no column could be read as a finding.", *notes]))
        cases, repaired_count = [], 0
        for index, (label, answers) in enumerate(zip(self.labels, self.answers, strict=True)):
            row = {role: values[index] for role, values in self.roles.items()}
            demographics = Demographics(age_years=row.get("age"), sex=row.get("sex"))
            findings = self._remove_contradictions(demographics, answers)
            repaired_count += len(findings) < len(answers)
            query = Query(
                demographics=demographics,
                date=row.get("date"),
                region=row.get("region", ""),
                findings=findings,
            )
            cases.append(
                LabelledCase(
                    query,
                    label,
                    row.get("reference", {}),
                    row.get("specificity", ""),
                    row.get("patient") or "",
                )
            )
        if empty := [line for line, row in zip(self.lines, self.answers, strict=True) if not row]:
            notes.append(f"Rows with no finding: {len(empty)}, the first at {empty[0]}.")
        if repaired_count:
            notes.append(
                f"Rows that contradict themselves, where yes was kept over no: {repaired_count}."
            )
        return FindingTable(cases, notes)

    def _remove_contradictions(
        self, demographics: Demographics, answers: list[Answer]
    ) -> list[Answer]:
        """Drop answers that a query rejects as contradictory, preferring present to absent."""

        def is_consistent(subset: list[Answer]) -> bool:
            findings, alarms = self.base.finding_names.get, self.base.alarm_names.get
            known = [
                answer
                for answer in subset
                if findings(answer.name) or (answer.state and alarms(answer.name))
            ]
            try:
                self.reader.read(Query(demographics=demographics, findings=known))
            except InvalidInputError:
                return False
            return True

        if is_consistent(answers):
            return answers
        retained: list[Answer] = []
        for answer in sorted(
            answers, key=lambda answer: (answer.state == "absent", answer.value is None)
        ):
            retained += [answer] if is_consistent([*retained, answer]) else []
        return retained


def _read_qualifiers(
    name: str, suffix: str, cells: list[str], locations: list[str]
) -> Iterator[Answer | None]:
    for cell, location in zip(cells, locations, strict=True):
        numbers = column.read_numbers([cell], [location])
        days = numbers[0] if numbers else cell
        fields = {"severity": cell} if suffix == "severity" else {"duration_days": days}
        try:
            # 0 days is ambiguous between "since today" and "absent".
            with translate_validation_errors(location):
                answer = Answer.model_validate({"name": name, **fields}) if cell and days else None
        except InvalidInputError as error:
            raise InvalidInputError(f"{location}: {error}") from None
        yield answer


def _get_role(header: str) -> str | None:
    role = get_column_role(header)
    return role if role in ("patient", "age", "sex") else _ROLES.get(normalize_column_name(header))


def _read_role(role: str, header: str, cells: list[str], locations: list[str]) -> Sequence[Any]:
    filled = {location: cell for location, cell in zip(locations, cells, strict=True) if cell}
    values: dict[str, Any]
    if role == "age":
        values = {location: parse_age(cell, header, location) for location, cell in filled.items()}
    elif role == "patient":
        values = {
            location: parse_table_identifier(cell, location) for location, cell in filled.items()
        }
    elif role == "sex":
        if all(cell.replace(".", "").isdigit() for cell in filled.values()):
            raise _ExcludedColumnError("numbers don't say which is female; write F and M")
        values = {location: read_sex(cell, location) for location, cell in filled.items()}
    elif role == "date":
        spans = read_date_column({location: cell.upper() for location, cell in filled.items()}, UTC)
        days: list[date] = [span.first.date() for span in spans]
        values = dict(zip(filled, days, strict=True))
    elif role == "reference":
        return [
            _parse_reference(cell, location)
            for cell, location in zip(cells, locations, strict=True)
        ]
    else:
        return cells
    return [values.get(location) for location in locations]


def _parse_reference(cell: str, location: str) -> dict[str, float]:
    matches = [
        _LABEL_PERCENTAGE.fullmatch(part.strip())
        for part in re.split("[;,|]", cell)
        if part.strip()
    ]
    if not all(matches):
        raise InvalidInputError(f"{location}: must be like 'dengue 60; malaria 30; influenza 10'")
    return {match[1]: float(match[2]) for match in matches if match}
