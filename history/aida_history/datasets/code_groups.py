"""A site's table of code groups, such as drugs by class."""

import re
from pathlib import Path

from aida_core.errors import InvalidInputError
from aida_core.validation import clean_text
from aida_history.formats.tabular.rows import read_rows
from aida_preprocess.next_visit.concepts import Grouping, build_group_key
from aida_preprocess.schema.code_systems import resolve_code_system
from aida_preprocess.schema.codes import resolve_system_alias

CATEGORIES = "icd10-category"

_NUMBER_FORMATTED_CODE = re.compile(
    r"\d[.,]\d+E\+\d+|\d{4,}[.,]0+|\d{1,3}([, ]\d{3})+", re.IGNORECASE
)


def read_grouping(choices: list[str], encoding: str | None = None) -> Grouping:
    """Read `choices`: `icd10-category`, or tables with `code`, `group` and optional `system`."""
    table: dict[str, str] = {}
    names: dict[str, str] = {}
    for path in (Path(choice) for choice in choices if choice != CATEGORIES):
        rows = list(read_rows(path, ["code", "group"], encoding))
        if not rows:
            raise InvalidInputError(f"{path}: holds no code")
        for line, row in rows:
            code, group = (
                " ".join(clean_text(row.get(column, "")).split()) for column in ("code", "group")
            )
            location = f"{path}, line {line}"
            if not code or not group:
                raise InvalidInputError(f"{location}: needs both a code and a group")
            if _NUMBER_FORMATTED_CODE.fullmatch(code):
                raise InvalidInputError(
                    f"{location}: {code} was saved as a number; save it as text"
                )
            group = names.setdefault(group.casefold(), group)
            stated_system = resolve_system_alias(row.get("system", ""))
            for system in (
                stated_system,
                resolve_code_system(stated_system) or "",
            ):  # Events may hold either.
                if (
                    existing_group := table.setdefault(build_group_key(system, code), group)
                ) != group:
                    raise InvalidInputError(
                        f"{location}: {code} is already in the group {existing_group}"
                    )
    return Grouping(CATEGORIES in choices, table)
