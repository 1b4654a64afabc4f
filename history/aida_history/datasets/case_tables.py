"""Read a table of labelled cases, one per row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, get_args

from aida_core.errors import InvalidInputError
from aida_core.validation import check_name, clean_text
from aida_history.datasets.case_columns import Role, find_column, parse_age
from aida_history.formats.tabular.date_columns import read_date_column
from aida_history.formats.tabular.rows import Row, normalize_column_name, read_rows
from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import MAX_TEXT_LENGTH, Case
from aida_preprocess.schema.code_systems import resolve_code_system
from aida_preprocess.schema.codes import ICD10, Code, normalize_icd10_code, parse_diagnosis
from aida_preprocess.schema.demographics import read_sex
from aida_preprocess.schema.missing_values import is_missing, is_null_marker
from aida_preprocess.schema.table_identifiers import parse_table_identifier

_ROW_PATIENT_PREFIX = "row "
_TEXT_ROLES: tuple[Role, ...] = ("anamnesis", "examination", "specialty", "visit_type")


@dataclass(frozen=True)
class Columns:
    """How to read a table. A release stores these fields in its manifest."""

    text: str = "complaints"
    label: str = "code"
    patient: str | None = None  # If None, found by its header, as `visit`, `age` and `sex` are.
    system: str = "icd-10"  # Of the labels.
    doctor: str | None = None
    date: str | None = None
    ignored: Sequence[str] = ()  # Roles whose columns are not read.
    visit: str | None = None
    age: str | None = None
    sex: str | None = None
    encoding: str | None = None


class CaseTable(NamedTuple):
    examples: list[Example]
    role_columns: dict[Role, str]  # The key of each optional column that was read.
    unread_columns: list[str]


def read_cases(path: Path, columns: Columns) -> list[Example]:
    return read_case_table(path, columns).examples


def read_case_table(path: Path, columns: Columns) -> CaseTable:
    """Read every row, or raise an error that names the first invalid one.

    Without a patient column, each distinct row is a patient.
    """
    named_roles: dict[Role, str | None] = {
        "patient": columns.patient,
        "visit": columns.visit,
        "age": columns.age,
        "sex": columns.sex,
    }
    named_roles = {role: name for role, name in named_roles.items() if role not in columns.ignored}
    names = [columns.text, columns.label, columns.doctor, columns.date, *named_roles.values()]
    required = [name for name in names if name]
    rows = dict(read_rows(path, required, columns.encoding))
    if not rows:
        raise InvalidInputError(f"{path}: holds no cases")
    keys = list(dict.fromkeys(key for row in rows.values() for key in row if key))
    free_keys = [key for key in keys if key not in map(normalize_column_name, required)]
    role_columns: dict[Role, str] = {}
    with _prefix_errors(str(path)):
        for name in required:  # JSON Lines has no header for `read_rows` to check.
            if normalize_column_name(name) not in keys:
                raise InvalidInputError(f"no column is named {name!r}")
        for role in (role for role in get_args(Role) if role not in columns.ignored):
            if header := named_roles.get(role) or find_column(role, free_keys, [*rows.values()]):
                role_columns[role] = normalize_column_name(header)

    parser, examples = _RowParser(columns, role_columns), []
    for line, row in rows.items():
        with _prefix_errors(f"{path}, line {line}"):
            examples.append(parser.parse_example(row))
    if columns.date:
        date_key = normalize_column_name(columns.date)
        dates = {
            f"{path}, line {line}: {columns.date}": row.get(date_key, "")
            for line, row in rows.items()
        }
        examples = [
            replace(example, diagnosed_at=span.first)
            for example, span in zip(examples, read_date_column(dates, UTC), strict=True)
        ]
    if "patient" in role_columns and "visit" in role_columns:
        with _prefix_errors(str(path)):
            examples = _group_by_visit(examples, list(rows.values()), parser)
    unread_columns = [key for key in free_keys if key not in role_columns.values()]
    return CaseTable(examples, role_columns, unread_columns)


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{location}: {error}") from None


class _RowParser:
    def __init__(self, columns: Columns, role_columns: dict[Role, str]) -> None:
        self._columns, self._role_columns = columns, role_columns
        self._system = resolve_code_system(columns.system)

    def parse_example(self, row: Row) -> Example:
        columns = self._columns
        texts = {role: self.get_cell(row, role) for role in _TEXT_ROLES}
        complaints = _require_cell(row, columns.text)
        if any(len(text) > MAX_TEXT_LENGTH for text in (complaints, *texts.values())):
            raise InvalidInputError(f"a text is longer than {MAX_TEXT_LENGTH:,} characters")
        age, age_column = self.get_cell(row, "age"), self._role_columns.get("age", "")
        case = Case(
            complaints=complaints,
            age=parse_age(age, age_column, age_column) if age else None,
            sex=read_sex(self.get_cell(row, "sex"), self._role_columns.get("sex", "")),
            **texts,  # type: ignore[arg-type]
        )
        code = self._parse_code(row, columns.label)
        if patient_column := self._role_columns.get("patient"):
            if not (patient := self.get_identifier(row, "patient")):
                raise InvalidInputError(f"{patient_column}: is empty")
        else:
            # Hash the content, so that a duplicate row cannot be in both training and test data.
            digest = blake2b(case.to_json() + code.code.encode(), digest_size=12)
            patient = _ROW_PATIENT_PREFIX + digest.hexdigest()
        doctor = None
        if columns.doctor and _get_cell(row, normalize_column_name(columns.doctor)):
            doctor = self._parse_code(row, columns.doctor)
        return Example(patient, code, lambda: case, doctor=doctor)

    def get_cell(self, row: Row, role: Role) -> str:
        return _get_cell(row, self._role_columns[role]) if role in self._role_columns else ""

    def get_identifier(self, row: Row, role: Role) -> str:
        return parse_table_identifier(self.get_cell(row, role), self._role_columns.get(role, ""))

    def _parse_code(self, row: Row, column_name: str) -> Code:
        label = check_name(_require_cell(row, column_name), column_name)
        diagnosis = parse_diagnosis(label, self._columns.system)
        if diagnosis.is_excluded or diagnosis.is_provisional:
            raise InvalidInputError(f"{column_name}: is marked as excluded, suspected or past")
        if self._system == ICD10 and not normalize_icd10_code(diagnosis.code):
            raise InvalidInputError(
                f"{column_name}: not an ICD-10 code; name another code system with --code-system"
            )
        return Code(diagnosis.system, diagnosis.code)


def _get_cell(row: Row, key: str) -> str:
    value = row.get(key, "")
    return "" if is_missing(value) else clean_text(value)


def _require_cell(row: Row, column_name: str) -> str:
    if is_null_marker(value := clean_text(row.get(normalize_column_name(column_name), ""))):
        raise InvalidInputError(f"{column_name}: is empty")
    return value


def _group_by_visit(examples: list[Example], rows: list[Row], parser: _RowParser) -> list[Example]:
    """Give the rows of one visit their reference codes: the principal one if ranked, else all."""
    visits: dict[tuple[str, str | int], list[int]] = defaultdict(list)
    for index, (example, row) in enumerate(zip(examples, rows, strict=True)):
        visits[example.patient, parser.get_identifier(row, "visit") or index].append(index)
    grouped: dict[int, Example] = {}
    for indices in visits.values():
        principal = [
            index for index in indices if parser.get_identifier(rows[index], "rank") == "1"
        ]
        codes = tuple(sorted({examples[index].code for index in principal or indices}))
        for index in principal or indices:
            grouped[index] = replace(examples[index], reference_codes=codes)
    return [grouped[index] for index in sorted(grouped)]
