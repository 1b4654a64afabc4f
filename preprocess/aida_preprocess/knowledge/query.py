"""A query about a patient: the JSON form of `aida.v1.DifferentialRequest`."""

import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from aida_core.validation import translate_validation_errors
from aida_preprocess.knowledge.schema import Age, Severity, StrictModel
from aida_preprocess.schema.cases import Sex

MAX_FINDINGS = 1000

State = Literal["present", "absent", "unknown"]


def _build_enum_validator(prefix: str) -> BeforeValidator:
    """Return a validator that strips `prefix` and lowercases: `SEX_FEMALE` becomes `female`."""

    def strip_prefix(value: Any) -> Any:
        stripped = value.removeprefix(prefix).lower() if isinstance(value, str) else value
        return None if stripped == "unspecified" else stripped

    return BeforeValidator(strip_prefix)


class Demographics(StrictModel):
    age_years: Age | None = None
    sex: Annotated[Sex | None, _build_enum_validator("SEX_")] = None


class Answer(StrictModel):
    name: str
    state: Annotated[State | None, _build_enum_validator("FINDING_STATE_")] = None
    duration_days: Annotated[float, Field(ge=0)] | None = None
    severity: Annotated[Severity | None, _build_enum_validator("SEVERITY_")] = None
    value: float | None = None
    unit: str = ""


class Query(StrictModel):
    demographics: Demographics = Demographics()
    date: datetime.date | None = None
    region: str = ""
    findings: Annotated[list[Answer], Field(max_length=MAX_FINDINGS, default_factory=list)]


def read_query(document: str | bytes) -> Query:
    with translate_validation_errors("query"):
        return Query.model_validate_json(document)
