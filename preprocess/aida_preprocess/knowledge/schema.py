"""The knowledge base schema. Findings are binary; some derive from a value or a duration."""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import product
from math import inf, nextafter
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from aida_preprocess.knowledge.names import NameIndex
from aida_preprocess.safety.thresholds import meets_threshold
from aida_preprocess.schema.cases import MAX_AGE, Sex
from aida_preprocess.schema.codes import normalize_icd10_code

OpenProbability = Annotated[
    float, Field(gt=0, lt=1, strict=True)
]  # No one finding may rule a disease out.
UnitInterval = Annotated[float, Field(ge=0, le=1, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
Age = Annotated[int, Field(ge=0, le=MAX_AGE)]
Seasons = dict[str, list[Annotated[int, Field(ge=1, le=12)]]]
Severity = Literal["mild", "moderate", "severe"]
Kind = Literal["symptom", "history", "family_history", "sign", "vital", "lab"]

CONTEXTS = ("age", "sex", "season", "region")
NONE_OF_THESE = "none_of_these"
"""The name of the hypothesis that the cause is none of the diseases, and its label in a table."""


class StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Settings(StrictModel):
    tempering: Positive = 0.8  # Multiplies all evidence.
    correlation: UnitInterval = 0.02  # Between any two findings, beside that of their group.
    doubt: Annotated[float, Field(ge=0, lt=1)] = 0.05  # Spread evenly over the diseases.
    outside_prior: OpenProbability = 0.15  # That the cause is none of the diseases.
    max_outside: UnitInterval = 0.4
    min_findings: Annotated[int, Field(ge=1)] = 3
    min_present: Annotated[int, Field(ge=0)] = 2
    only_with: str | None = None  # The finding whose causes the diseases are.


class Region(StrictModel):
    synonyms: list[str] = []
    seasons: Seasons | None = None  # Overrides the base's seasons.


class Disease(StrictModel):
    title: str
    code: str = ""  # A label that was learned by its name alone has none.
    synonyms: list[str] = []
    also_codes: list[str] = []  # Prefixes of the codes that label it in a table.
    prior: Positive  # Relative to the others. The four tables below multiply it.
    age: dict[str, Positive] = {}
    sex: dict[Sex, Positive] = {}
    season: dict[str, Positive] = {}
    region: dict[str, Positive] = {}

    @field_validator("code")
    @classmethod
    def _validate_code(cls, code: str) -> str:
        if code and not normalize_icd10_code(code):
            raise ValueError("not an ICD-10 code")
        return normalize_icd10_code(code) or ""


class Measurement(StrictModel):
    synonyms: list[str] = []
    unit: str = ""
    loinc: str = ""  # Lets mass and molar units convert.
    other_units: dict[str, Positive] = {}  # Conversion factors to `unit`.
    plausible: tuple[float, float]


class Rule(StrictModel):
    """The conditions under which a finding or alarm is derived from other inputs."""

    synonyms: list[str] = []
    implies: str | None = None  # Probabilities are then conditional on that finding.
    from_days: Positive | None = None  # The implied finding has lasted this long.
    from_severity: Severity | None = None
    measurement: str | None = None
    below: float | None = None
    at_least: float | None = None
    under_age: dict[Age, float] = {}  # The limit for children under each age.

    @property
    def qualifies(self) -> bool:
        return bool(self.from_days or self.from_severity)

    @property
    def limits(self) -> list[float]:
        return [
            limit
            for limit in (self.below, self.at_least, *self.under_age.values())
            if limit is not None
        ]

    def is_met_by(self, value: float, age: int | None) -> bool:
        """Return whether `value` crosses the threshold for `age`; the adult one if it is None."""
        return meets_threshold(
            value, age, below=self.below, at_least=self.at_least, under_age=self.under_age
        )

    @model_validator(mode="after")
    def _validate_single_condition(self) -> Self:
        if (self.below is not None) + (self.at_least is not None) != bool(self.measurement):
            raise ValueError("`measurement` needs exactly one of `below` and `at_least`")
        if self.under_age and not self.measurement:
            raise ValueError("`under_age` needs `measurement`")
        if self.qualifies and not self.implies:
            raise ValueError("`from_days` and `from_severity` need `implies`")
        if sum(map(bool, (self.measurement, self.from_days, self.from_severity))) > 1:
            raise ValueError("give one of `measurement`, `from_days` and `from_severity`")
        return self


class Alarm(Rule):
    """A danger sign with no probabilities: it is asked about and reported, and not weighed."""

    question: str = ""  # By default, made from its name.
    # In a younger patient, the finding that it implies is enough.
    before_age: Annotated[Age, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _validate_before_age(self) -> Self:
        if self.before_age is not None and not self.implies:
            raise ValueError("`before_age` needs `implies`")
        if self.before_age is not None and (self.measurement or self.qualifies):
            raise ValueError("`before_age` can't narrow a limit, a duration or a severity")
        return self


class Finding(Rule):
    question: str
    kind: Kind = "symptom"
    danger: bool = False
    group: str | None = None
    excludes: list[str] = []
    not_in_sex: Sex | None = None
    weight: Annotated[float, Field(ge=0)] = 1.0
    usual: OpenProbability  # In the diseases that `chance` leaves out.
    outside: OpenProbability | None = (
        None  # In other illnesses. By default, the mean of the diseases.
    )
    chance: dict[str, OpenProbability] = {}


class KnowledgeBase(StrictModel):
    format: Literal[1] = 1
    title: str
    notice: Annotated[str, Field(min_length=1)]  # Where its numbers come from: in every response.
    settings: Settings = Settings()
    ages: dict[str, Age] = {}  # Where each band starts.
    seasons: Seasons = {}
    groups: dict[str, UnitInterval] = {}  # The correlation between the findings of each.
    regions: dict[str, Region] = {}
    diseases: Annotated[dict[str, Disease], Field(min_length=2)]
    measurements: dict[str, Measurement] = {}
    findings: Annotated[dict[str, Finding], Field(min_length=1)]
    alarms: dict[str, Alarm] = {}

    @cached_property
    def alarm_names(self) -> NameIndex:
        """A name may be a finding's too, and then means both."""
        return NameIndex("alarm", {name: alarm.synonyms for name, alarm in self.alarms.items()})

    @cached_property
    def finding_names(self) -> NameIndex:
        """Measurements too, since a query lists both together."""
        named: dict[str, Measurement | Finding] = {**self.measurements, **self.findings}
        return NameIndex("finding", {name: entry.synonyms for name, entry in named.items()})

    @cached_property
    def disease_names(self) -> NameIndex:
        return NameIndex(
            "disease",
            {name: [disease.title, *disease.synonyms] for name, disease in self.diseases.items()},
        )

    @cached_property
    def region_names(self) -> NameIndex:
        return NameIndex("region", {name: region.synonyms for name, region in self.regions.items()})

    @cached_property
    def lineages(self) -> dict[str, list[str]]:
        """Each finding, then what it implies, nearest first."""
        lineages = {name: [name] for name in self.findings}
        for name, lineage in lineages.items():
            while parent := self.findings[lineage[-1]].implies:
                if parent in lineage:
                    raise ValueError(f"findings.{name}.implies: forms a cycle")
                lineage.append(parent)
        return lineages

    def find_disease(self, label: str) -> str | None:
        """Resolve `label` by name, or else by the longest matching ICD-10 prefix."""
        code = normalize_icd10_code(label) or ""
        matches = [
            (len(prefix), name)
            for name, disease in self.diseases.items()
            for prefix in (disease.code, *disease.also_codes)
            if prefix and code.startswith(prefix)
        ]
        return self.disease_names.get(label) or max(matches, default=(0, None))[1]

    def list_context_levels(self, context: str) -> list[str]:
        """Return the valid keys of a disease's table for `context`, one of `CONTEXTS`."""
        regional_seasons = (
            season for region in self.regions.values() for season in region.seasons or ()
        )
        return {
            "age": list(self.ages),
            "sex": ["female", "male", "other"],
            "season": list(dict.fromkeys([*self.seasons, *regional_seasons])),
            "region": list(self.regions),
        }[context]

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        _require_defined("settings.only_with", [self.settings.only_with], self.findings)
        for name, disease in self.diseases.items():
            for context in CONTEXTS:
                _require_defined(
                    f"diseases.{name}.{context}",
                    getattr(disease, context),
                    self.list_context_levels(context),
                )
        for name, measurement in self.measurements.items():
            if name in self.findings:
                raise ValueError(f"measurements.{name}: a finding has the same name")
            if measurement.plausible[0] >= measurement.plausible[1]:
                raise ValueError(f"measurements.{name}.plausible: low must be less than high")
        calendars = {
            f"regions.{name}.seasons": region.seasons for name, region in self.regions.items()
        }
        for field_path, seasons in {"seasons": self.seasons, **calendars}.items():
            months = [
                month for season_months in (seasons or {}).values() for month in season_months
            ]
            if len(set(months)) < len(months):
                raise ValueError(f"{field_path}: a month is in two seasons")
        for name, finding in self.findings.items():
            self._check_finding(f"findings.{name}", finding)
        for name, alarm in self.alarms.items():
            self._check_rule(f"alarms.{name}", alarm)
        for name, lineage in self.lineages.items():
            self._check_threshold_order(name)
            if any(set(self.findings[ancestor].excludes) & set(lineage) for ancestor in lineage):
                raise ValueError(f"findings.{name}: implies and excludes the same finding")
        # Building the indices raises on duplicate names.
        _ = self.finding_names, self.alarm_names, self.disease_names, self.region_names
        return self

    def _check_finding(self, field_path: str, finding: Finding) -> None:
        _require_defined(f"{field_path}.chance", finding.chance, self.diseases)
        _require_defined(f"{field_path}.group", [finding.group], self.groups)
        _require_defined(f"{field_path}.excludes", finding.excludes, self.findings)
        self._check_rule(field_path, finding)

    def _check_rule(self, field_path: str, rule: Rule) -> None:
        _require_defined(f"{field_path}.implies", [rule.implies], self.findings)
        _require_defined(f"{field_path}.measurement", [rule.measurement], self.measurements)
        if rule.measurement:
            low, high = self.measurements[rule.measurement].plausible
            if not all(low <= limit <= high for limit in rule.limits):
                raise ValueError(f"{field_path}: its limit is outside the plausible range")

    def _check_threshold_order(self, name: str) -> None:
        """Reject thresholds under which one value or duration would contradict itself."""
        finding = self.findings[name]
        implied = dict.fromkeys(self.lineages[name][1:], True)
        for key, is_present in (implied | dict.fromkeys(finding.excludes, False)).items():
            other = self.findings[key]
            has_conflict = is_present and (finding.from_days or inf) < (other.from_days or 0)
            if finding.measurement and finding.measurement == other.measurement:
                edges = finding.limits + other.limits
                values = edges + [nextafter(edge, -inf) for edge in edges]
                ages = [0, *finding.under_age, *other.under_age]
                has_conflict = any(
                    finding.is_met_by(*sample) and other.is_met_by(*sample) != is_present
                    for sample in product(values, ages)
                )
            if has_conflict:
                verb = "implies" if is_present else "excludes"
                raise ValueError(f"findings.{name}: {verb} {key}, but their thresholds conflict")


def _require_defined(field_path: str, names: Iterable[str | None], known: Collection[str]) -> None:
    for name in names:
        if name is not None and name not in known:
            raise ValueError(f"{field_path}: {name!r} is not defined")
