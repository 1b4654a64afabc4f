"""Validate a request and parse it into a case. Every error starts with its field path."""

import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from typing import cast, get_args

from aida_client.v1 import diagnosis_pb2 as pb
from aida_client.v1.differential_pb2 import DifferentialRequest
from aida_client.v1.forecast_pb2 import ForecastNextVisitRequest
from aida_core.errors import InvalidInputError
from aida_core.validation import MAX_NAME_LENGTH, check_name, clean_text
from aida_history.formats.times import YEARS
from aida_history.patients.lookup import Patient
from aida_history.records import Identifier, Site
from aida_preprocess.labs.units import normalize_to_ucum
from aida_preprocess.schema.cases import MAX_AGE, MAX_TEXT_LENGTH, Case, Sex
from aida_preprocess.schema.code_systems import resolve_code_system
from aida_preprocess.schema.codes import LOINC, Code, normalize_diagnosis_code, resolve_system_alias
from aida_preprocess.schema.demographics import check_birth_date, compute_age, is_same_birth_date
from aida_preprocess.schema.events import Comparator, Event, Kind, require_flag
from aida_release.manifest import BaseManifest

MAX_LABS = 500

_SEXES: dict[int, Sex | None] = {
    pb.SEX_UNSPECIFIED: None,
    pb.SEX_FEMALE: "female",
    pb.SEX_MALE: "male",
    pb.SEX_OTHER: "other",
}
_VISIT = {"complaints", "anamnesis", "examination", "visit_type"}
_FIELDS = {"age": "demographics.age_years", "sex": "demographics.sex"}


AnyRequest = pb.PredictRequest | DifferentialRequest | ForecastNextVisitRequest


@dataclass(slots=True)
class ParsedRequest:
    """The fields common to all request types."""

    request: AnyRequest
    case: Case  # Without its history.
    request_id: str | None
    patient: Identifier | None
    birth_date: str | None
    encounter_id: str | None = None
    first_visit: bool = False
    doctor_diagnosis: Code | None = None
    shown: bool | None = None


def parse_request(request: AnyRequest, case: Case, site: Site) -> ParsedRequest:
    """Parse the common fields of `request`, and copy its demographics into `case`."""
    demographics = request.demographics
    if demographics.sex not in _SEXES:
        raise InvalidInputError("demographics.sex: not a value of aida.v1.Sex")
    case.sex = _SEXES[demographics.sex]
    if demographics.HasField("age_years"):
        case.age = _validate_age(demographics.age_years, "demographics.age_years")
    if demographics.birth_date:
        check_birth_date(demographics.birth_date, "demographics.birth_date")
        _set_age_from_birth_date(case, demographics.birth_date, "demographics.birth_date")
    check_name(request.model, "model")
    request_id = check_name(request.request_id, "request_id") or None
    patient = read_identifier(request.patient, site) if request.HasField("patient") else None
    parsed = ParsedRequest(request, case, request_id, patient, demographics.birth_date or None)
    if not isinstance(request, ForecastNextVisitRequest):
        parsed.encounter_id = check_name(request.encounter_id, "encounter_id") or None
        parsed.first_visit = request.first_visit
        parsed.doctor_diagnosis = read_diagnosis(request.doctor_diagnosis, "doctor_diagnosis")
        parsed.shown = request.shown_to_doctor if request.HasField("shown_to_doctor") else None
    return parsed


def read_visit(request: pb.PredictRequest) -> Case:
    as_of = read_as_of(request)
    if len(request.labs) > MAX_LABS:
        raise InvalidInputError(f"labs: more than {MAX_LABS} results")
    case = Case(
        complaints=_read_text(request.complaints, "complaints"),
        anamnesis=_read_text(request.anamnesis, "anamnesis"),
        examination=_read_text(request.examination, "examination"),
        specialty=_read_text(request.specialty, "specialty", MAX_NAME_LENGTH),
        visit_type=_read_text(request.visit_type, "visit_type", MAX_NAME_LENGTH),
        as_of=as_of,
        labs=[_read_lab(lab, f"labs[{index}]", as_of) for index, lab in enumerate(request.labs)],
    )
    if not case.get_provided_inputs() & _VISIT:
        raise InvalidInputError("complaints: must not be empty")
    return case


def read_diagnosis(coding: pb.Coding, field: str) -> Code | None:
    code = check_name(coding.code, f"{field}.code")
    if not code:
        return None
    return normalize_diagnosis_code(
        code, resolve_code_system(check_name(coding.system, f"{field}.system"))
    )


def add_record(parsed: ParsedRequest, patient: Patient) -> None:
    """Copy age and sex from `patient`; reject a request that contradicts the record."""
    case = parsed.case
    if patient.sex and case.sex not in (None, patient.sex):
        raise InvalidInputError("demographics.sex: contradicts this patient's record")
    case.sex = patient.sex or case.sex
    if patient.birth_date:
        if not is_same_birth_date(parsed.birth_date or "", patient.birth_date):
            raise InvalidInputError("demographics.birth_date: contradicts this patient's record")
        field = "date" if isinstance(parsed.request, DifferentialRequest) else "as_of"
        _set_age_from_birth_date(case, patient.birth_date, field)


def check_required(case: Case, manifest: BaseManifest) -> None:
    for name in sorted(manifest.required_inputs - case.get_provided_inputs()):
        cause = "no record gives it" if name in _FIELDS else "it must not be empty"
        raise InvalidInputError(f"{_FIELDS.get(name, name)}: this release needs it, and {cause}")
    # Otherwise the model would answer from the history alone, ignoring the visit.
    if (read := manifest.used_inputs & _VISIT) and not read & case.get_provided_inputs():
        raise InvalidInputError(f"{' or '.join(sorted(read))}: this release needs it")


def _set_age_from_birth_date(case: Case, birth_date: str, field: str) -> None:
    if (age := compute_age(birth_date, case.as_of.date())) < 0:
        raise InvalidInputError(f"{field}: puts the visit before the patient's birth")
    _validate_age(age, field)
    # One year of tolerance, for a recent birthday or a year-only birth date.
    if case.age is not None and abs(case.age - age) > 1:
        raise InvalidInputError("demographics.age_years: contradicts the patient's birth date")
    case.age = age


def _validate_age(age: int, field: str) -> int:
    if not 0 <= age <= MAX_AGE:
        raise InvalidInputError(f"{field}: the age at the visit must be 0 to {MAX_AGE} years")
    return age


def read_identifier(patient: pb.PatientIdentifier, site: Site) -> Identifier:
    value = check_name(patient.value, "patient.value")
    if not value:
        raise InvalidInputError("patient.value: must not be empty")
    return site.build_identifier(check_name(patient.issuer, "patient.issuer"), value)


def read_as_of(request: pb.PredictRequest | ForecastNextVisitRequest) -> datetime:
    if not request.HasField("as_of"):
        return datetime.now(UTC)
    try:
        as_of = request.as_of.ToDatetime(UTC)
        if as_of.year in YEARS and request.as_of.ByteSize():  # An empty message would mean 1970.
            return as_of
    except (ValueError, OverflowError):
        pass
    raise InvalidInputError(f"as_of: must be a time in the years {YEARS[0]} to {YEARS[-1]}")


def read_date(request: DifferentialRequest) -> datetime:
    if not request.date:
        return datetime.now(UTC)
    with suppress(ValueError):
        day = date.fromisoformat(request.date)
        if day.year in YEARS and day.isoformat() == request.date:
            return datetime.combine(day, time(), UTC)
    raise InvalidInputError(f"date: must be YYYY-MM-DD, in the years {YEARS[0]} to {YEARS[-1]}")


def _read_text(text: str, field: str, limit: int = MAX_TEXT_LENGTH) -> str:
    if len(text) > limit:
        raise InvalidInputError(f"{field}: longer than {limit:,} characters")
    return clean_text(text)


def _read_lab(lab: pb.LabResult, field: str, as_of: datetime) -> Event:
    def read_number(name: str) -> float | None:
        value = getattr(lab, name) if lab.HasField(name) else None  # type: ignore[arg-type]
        if value is not None and not math.isfinite(value):
            raise InvalidInputError(f"{field}.{name}: must be a finite number")
        return value

    if lab.comparator not in ("", *get_args(Comparator)):
        raise InvalidInputError(f"{field}.comparator: must be <, <=, > or >=")
    event = Event(
        kind=Kind.LAB,
        occurred_at=as_of,
        known_at=as_of,
        system=resolve_system_alias(check_name(lab.analyte.system, f"{field}.analyte.system"))
        or LOINC,
        code=check_name(lab.analyte.code, f"{field}.analyte.code") or None,
        title=_read_text(lab.title, f"{field}.title", MAX_NAME_LENGTH) or None,
        text=_read_text(lab.text, f"{field}.text", MAX_NAME_LENGTH) or None,
        value=read_number("value"),
        comparator=cast(Comparator, lab.comparator) if lab.comparator else None,
        unit=normalize_to_ucum(check_name(lab.unit, f"{field}.unit")) or None,
        low=read_number("low"),
        high=read_number("high"),
        flag=require_flag(lab.flag, f"{field}.flag"),
    )
    if not (event.code or event.title):
        raise InvalidInputError(f"{field}: needs an analyte code or a title")
    return event
