"""The units of a forecast: diagnoses, drugs, procedures and visit types."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from aida_preprocess.schema.codes import ICD10, get_system_family, normalize_icd10_code
from aida_preprocess.schema.events import Event, Kind

ConceptType = Literal["diagnosis", "drug", "procedure", "visit"]
FORECAST_CONCEPT_TYPES: tuple[ConceptType, ...] = ("diagnosis", "drug")
GROUP_SYSTEM = "urn:aida:group"
"""The code system of a site's own groups."""

CONCEPT_TYPES_BY_KIND: dict[Kind, ConceptType] = {
    Kind.DIAGNOSIS: "diagnosis",
    Kind.REASON: "diagnosis",
    Kind.MEDICATION: "drug",
    Kind.PROCEDURE: "procedure",
    Kind.VISIT: "visit",
}
"""The only kinds of event that a forecast reads."""


class Concept(NamedTuple):
    sort: ConceptType
    system: str
    code: str  # Its title in lower case, where the source gave no code.


def build_group_key(system: str, code: str) -> str:
    """Return the normalized key of a group table row. An empty `system` matches any system."""
    normalized_code = normalize_icd10_code(code) or _normalize_title(code)
    return f"{get_system_family(system)}|{normalized_code}"


def _normalize_title(title: str) -> str:
    return " ".join(title.casefold().split())


@dataclass(frozen=True)
class Grouping:
    categories: bool = False  # ICD-10 diagnoses that `table` lacks are cut to three characters.
    table: dict[str, str] = field(default_factory=dict)  # Each group's name, by `group_key`.

    def map_to_concept(self, event: Event) -> Concept | None:
        sort, code = (
            CONCEPT_TYPES_BY_KIND.get(event.kind),
            event.code or _normalize_title(event.title or ""),
        )
        if not sort or not code:
            return None
        system = (event.system or "") if event.code else ""
        is_icd10 = sort == "diagnosis" and system.startswith(ICD10)
        if self.table and sort != "visit":
            # A row for J06 covers J06.9, unless that has its own.
            for size in range(len(code), 2, -1) if is_icd10 else [len(code)]:
                for scope in (system, ""):
                    if group := self.table.get(build_group_key(scope, code[:size])):
                        return Concept(sort, GROUP_SYSTEM, group)
        if is_icd10 and self.categories:
            return Concept(sort, ICD10, code[:3])
        return Concept(sort, system, code)
