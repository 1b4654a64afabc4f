"""The schema of a mapping file: its tables, and how their columns map to native fields."""

import re
import tomllib
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from aida_core.errors import InvalidInputError, NotFoundError
from aida_core.validation import translate_validation_errors
from aida_history.formats import native
from aida_history.formats.tabular.date_columns import DateOrder
from aida_history.formats.tabular.mapping_fields import Source, read_pattern, read_source
from aida_history.formats.tabular.rows import normalize_column_name
from aida_preprocess.schema.events import Kind
from aida_preprocess.schema.number_parsing import DecimalMark

BUILTIN_MAPPINGS = ("mimic-iv", "meds")
FIELDS = native.FIELDS - {"identifiers"} | {"range"}

# A constant in one of these is a column whose braces were forgotten.
_FROM_COLUMNS = {
    "patient",
    "id",
    "encounter_id",
    "occurred_at",
    "onset_at",
    "known_at",
    "birth_date",
    "value",
}
_SUFFIX = re.compile(r"(\.(csv|tsv|parquet|xls[xm]|jsonl?))?(\.gz)?$")

_Source = Annotated[Source, PlainValidator(read_source)]
_Pattern = Annotated[re.Pattern[str], PlainValidator(read_pattern)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Named(_Strict):
    name: str = ""
    file: str = ""  # A pattern for its name, without the suffix. The default is `name`.

    def match_name(self, name: str) -> bool:
        """Return whether the file or topic `name` matches. A topic may have a dotted prefix."""
        stem = _SUFFIX.sub("", name.lower(), 1)
        pattern = _SUFFIX.sub("", PurePosixPath(self.file).name.lower(), 1)
        return fnmatchcase(stem, pattern) or fnmatchcase(stem.rpartition(".")[2], pattern)


class Dictionary(_Named):
    key: list[str] = Field(min_length=1)


class Rule(_Strict):
    when: dict[str, _Pattern] = {}
    skip: str = ""
    fields: dict[str, _Source] = {}
    identifiers: dict[str, _Source] = {}  # By issuer.
    # Fields that version 0.2.0 of a built-in mapping read differently.
    former: dict[str, _Source] = {}

    @model_validator(mode="before")
    @classmethod
    def _nest_fields(cls, rule: Any) -> Any:
        if not isinstance(rule, dict):
            return rule
        options = {
            key: rule[key] for key in ("when", "skip", "identifiers", "former") if key in rule
        }
        return options | {"fields": {key: rule[key] for key in rule if key not in options}}

    @cached_property
    def conditions(self) -> list[tuple[str, re.Pattern[str]]]:
        return [(normalize_column_name(column), pattern) for column, pattern in self.when.items()]

    def check_fields(self) -> None:
        if unknown := set(self.fields) - FIELDS:
            raise ValueError(f"{min(unknown)} is not a field of a patient or an event")
        if self.skip:
            return
        required_fields = ["kind", "patient"]
        if (kind := self.constant_kind) not in (None, "patient"):
            if kind not in list(Kind):
                raise ValueError(f"kind must be patient, {', '.join(Kind)}, or a {{column}}")
            required_fields += (
                [] if {"retracted", "onset_at"} & self.fields.keys() else ["occurred_at"]
            )
        if missing := [name for name in required_fields if name not in self.fields]:
            raise ValueError(f"{missing[0]} is not mapped")
        variable = {name: self.fields[name] for name in _FROM_COLUMNS & set(self.fields)}
        for name, source in (variable | self.identifiers).items():
            if not source.columns and source.read({}).text:
                raise ValueError(f'{name} must read a column, written in braces: "{{column}}"')

    @property
    def constant_kind(self) -> str | None:
        kind = self.fields.get("kind")
        return kind.read({}).text.lower() if kind and not kind.columns else None


class _CellFormat(_Strict):
    """Cell format options, for the whole mapping or for one table."""

    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    missing: list[str] = []  # Additional null markers.


class Table(_Named, _CellFormat):
    marks: list[str] = []  # Columns that a file must have to match this table.
    optional: list[str] = []
    join: dict[str, list[str]] = {}  # Foreign key columns, by dictionary name.
    clamp_known_at: bool = False
    first_rule_only: bool = False
    unique_ids: bool = False  # Rows that share an id are versions of one event: do not check.
    fields: Rule = Field(default_factory=Rule)  # Defaults for all rules.
    rules: list[Rule] = Field(default_factory=lambda: [Rule()], min_length=1)

    @model_validator(mode="after")
    def _merge_shared_fields(self) -> Self:
        if self.fields.when or self.fields.skip:
            raise ValueError("when and skip belong in rules, not in fields")
        for rule in self.rules:
            if not rule.skip:
                shared = self.fields.fields
                if rule.constant_kind == "patient":
                    shared = {key: shared[key] for key in shared if key in native.PATIENT_FIELDS}
                rule.fields = shared | rule.fields
                rule.identifiers = self.fields.identifiers | rule.identifiers
            rule.check_fields()
        if all(rule.skip for rule in self.rules):
            raise ValueError("every rule skips; add one that makes a record")
        return self

    @cached_property
    def columns(self) -> dict[str, str]:
        """The columns read, by normalized name; a dictionary's as `dictionary.column`."""
        names = [column for columns in self.join.values() for column in columns]
        for rule in self.rules:
            sources = [*rule.fields.values(), *rule.identifiers.values(), *rule.former.values()]
            names += [*rule.when, *(column for source in sources for column in source.columns)]
        return {normalize_column_name(name): name for name in names}

    def list_dictionary_columns(self, dictionary: str) -> list[str]:
        """Return the columns read from `dictionary`, without its prefix."""
        parts = (name.partition(".") for name in self.columns.values())
        return [name for prefix, _, name in parts if name and prefix == dictionary]

    def is_optional(self, column: str) -> bool:
        return normalize_column_name(column) in map(normalize_column_name, self.optional)

    @cached_property
    def required_columns(self) -> list[str]:
        """The columns that its header must have."""
        joined = {
            f"{dictionary}.{name}"
            for dictionary in self.join
            for name in self.list_dictionary_columns(dictionary)
        }
        table_columns = (name for name in self.columns.values() if name not in joined)
        return [name for name in table_columns if not self.is_optional(name)]


class Mapping(_CellFormat):
    dictionaries: dict[str, Dictionary] = {}
    tables: dict[str, Table] = Field(min_length=1)

    @model_validator(mode="after")
    def _apply_defaults(self) -> Self:
        named: list[tuple[str, _Named]] = [*self.dictionaries.items(), *self.tables.items()]
        for name, entry in named:
            entry.name, entry.file = name, entry.file or name
        for table in self.tables.values():
            table.date_order = table.date_order or self.date_order
            table.decimal = table.decimal or self.decimal
            table.missing = self.missing + table.missing
            for name, columns in table.join.items():
                field_path = f"tables.{table.name}.join.{name}"
                if name not in self.dictionaries:
                    raise ValueError(f"{field_path}: there is no [dictionaries.{name}]")
                if len(columns) != len(self.dictionaries[name].key):
                    raise ValueError(
                        f"{field_path}: must have as many columns as the dictionary's key"
                    )
        return self


def load_mapping(name: str, encoding: str | None = None) -> Mapping:
    """Load the built-in mapping `name`, or the file at that path in `encoding` (default: UTF-8)."""
    is_builtin = name.lower() in BUILTIN_MAPPINGS
    path = Path(__file__).parent / "mappings" / f"{name.lower()}.toml" if is_builtin else Path(name)
    try:
        with translate_validation_errors("mapping"):
            text = path.read_text(encoding if encoding and not is_builtin else "utf-8")
            return Mapping.model_validate(tomllib.loads(text.removeprefix("\N{BYTE ORDER MARK}")))
    except OSError as error:
        builtin_names = ", ".join(BUILTIN_MAPPINGS)
        raise NotFoundError(
            f"{name}: {error.strerror}; the ready mappings are {builtin_names}"
        ) from None
    except UnicodeError:
        raise InvalidInputError(
            f"{name}: not {encoding or 'UTF-8'} text; --encoding names the encoding of both the"
            " mapping file and its tables"
        ) from None
    except (InvalidInputError, tomllib.TOMLDecodeError) as error:
        # In the file, a rule's fields are not nested under `fields` as they are in the model.
        cause = re.sub(r"(\.fields|\.\d+)\.fields\.", r"\1.", str(error))
        raise InvalidInputError(f"{name}: {cause}") from None


NATIVE = Table.model_validate(
    {
        "file": "*",
        "marks": ["kind", "patient"],
        "optional": sorted(FIELDS - {"kind", "patient"}),
        "fields": {name: f"{{{name}}}" for name in sorted(FIELDS)},
    }
)
"""The table whose columns are the native fields. It is the only table without a name."""
