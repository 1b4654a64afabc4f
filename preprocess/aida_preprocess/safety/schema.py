"""The format of a safety rule file."""

# Pydantic copies mutable defaults; ruff cannot see that the imported base classes are models.
# ruff: noqa: RUF012

import re
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from aida_preprocess.knowledge.schema import Age, Measurement, StrictModel
from aida_preprocess.safety.thresholds import meets_threshold
from aida_preprocess.schema.codes import normalize_icd10_code


def _normalize_code_range(code_range: str) -> str:
    codes = [normalize_icd10_code(code) or "" for code in code_range.split("-")]
    if len(codes) > 2 or not all(codes):
        raise ValueError(f"{code_range!r} is not an ICD-10 code or a range such as O00-O99")
    if codes[0] > codes[-1]:
        raise ValueError(f"range {code_range!r} ends before it starts")
    return "-".join(code.replace(".", "") for code in codes)


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise ValueError("a name has up to 64 lower-case ASCII letters, digits and underscores")
    return name


CodeRange = Annotated[str, AfterValidator(_normalize_code_range)]
Name = Annotated[str, AfterValidator(_check_name)]
Text = Annotated[str, Field(min_length=1, max_length=1000)]


class Status(StrEnum):
    """Why a finding is not an asserted, current finding of the patient."""

    DENIED = "denied"
    RESOLVED = "resolved"
    HYPOTHETICAL = "hypothetical"
    UNCERTAIN = "uncertain"
    OTHER_PERSON = "other_person"
    HISTORICAL = "historical"


class WordLists(StrictModel):
    """Single words, most with a grammatical role in a trigger's scope."""

    ignored: list[Text] = []
    fillers: list[Text] = []
    conjunctions: list[Text] = []
    disjunctions: list[Text] = []
    terminators: list[Text] = []
    subjects: list[Text] = []
    verbs: list[Text] = []
    prepositions: list[Text] = []
    onset_markers: list[Text] = []
    negated_forms: list[Text] = []
    non_findings: list[Text] = []
    typo_tolerant: list[Text] = []


class Cues(StrictModel):
    """Phrases that modify triggers and measurements."""

    pseudo_triggers: list[Text] = []
    conditions: list[Text] = []
    advice: list[Text] = []
    negating_prefixes: list[Text] = []
    non_measurement_units: list[Text] = []


class Trigger(StrictModel):
    status: Status
    direction: Literal["forward", "backward", "both"] = "forward"
    lists: Literal["none", "leading", "forward", "backward", "both"] = "none"
    clause_start_only: bool = False
    clause_end_only: bool = False
    may_be_child_patient: bool = False
    patterns: list[Text]


class VitalSign(Measurement):
    codes: list[str] = []  # LOINC codes other than `loinc`.
    assumed_units: list[str] = []  # Tried in order for a value without a known unit.
    patterns: list[Text] = []  # The first number in a match is the value.


class Threshold(StrictModel):
    measurement: Name
    below: float | None = None
    at_least: float | None = None
    under_age: dict[Age, float] = {}

    def is_met(self, value: float, age: int | None) -> bool:
        return meets_threshold(
            value, age, below=self.below, at_least=self.at_least, under_age=self.under_age
        )

    @model_validator(mode="after")
    def _check_limit(self) -> Self:
        if (self.below is None) == (self.at_least is None):
            raise ValueError("exactly one of `below` and `at_least` is required")
        return self


class AgeRestricted(StrictModel):
    enabled: bool = True
    min_age: Age | None = None
    max_age: Age | None = None

    def excludes_age(self, age: int) -> bool:
        return age < (self.min_age or 0) or (self.max_age is not None and age > self.max_age)

    @model_validator(mode="after")
    def _check_age_order(self) -> Self:
        if self.max_age is not None and (self.min_age or 0) > self.max_age:
            raise ValueError(f"min_age {self.min_age} exceeds max_age {self.max_age}")
        return self


class AlertRule(AgeRestricted):
    message: Text
    when: Annotated[list[Text], Field(min_length=1)]
    codes: list[CodeRange] = []  # The diagnoses that are this emergency.


class PlausibilityRule(AgeRestricted):
    codes: Annotated[list[CodeRange], Field(min_length=1)]
    except_codes: list[CodeRange] = []
    sex: Literal["female", "male"] | None = None

    @model_validator(mode="after")
    def _check_restriction(self) -> Self:
        if self.sex is None and self.min_age is None and self.max_age is None:
            raise ValueError("one of `sex`, `min_age` and `max_age` is required")
        return self


class RuleFile(StrictModel):
    format: Literal[1]
    mode: Literal["extend", "replace"]
    notice: Text
    spellings: dict[Text, list[Text]] = {}
    words: WordLists = WordLists()
    cues: Cues = Cues()
    triggers: dict[Name, Trigger] = {}
    concepts: dict[Name, list[Text]] = {}
    measurements: dict[Name, VitalSign] = {}
    thresholds: dict[Name, Threshold] = {}
    alerts: dict[Name, AlertRule] = {}
    plausibility: dict[Name, PlausibilityRule] = {}


def contains_code(code_ranges: list[str], code: str) -> bool:
    """Return whether ICD-10 `code` is in one of `code_ranges`, or is a subcode of one in them."""
    key = code.replace(".", "")
    for code_range in code_ranges:
        first, _, last = code_range.partition("-")
        last = last or first
        # The padding puts a category after its subcodes: K25 is not within K25.0-K25.2.
        if first <= key and key.ljust(len(last), "~")[: len(last)] <= last:
            return True
    return False
