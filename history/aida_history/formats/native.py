"""The native format: one JSON object per line, either a patient or an event."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from aida_core.errors import InvalidInputError
from aida_core.validation import translate_validation_errors
from aida_history.formats.markup import strip_html
from aida_history.formats.native_former import get_former_code, get_former_result
from aida_history.formats.times import Span, read_time
from aida_history.formats.values import Fields, Name, Number, Text, read_result
from aida_history.records import Identifier, Person, Record, RecordStatus, Rejected, Site, Version
from aida_preprocess.schema.codes import normalize_icd10_code, parse_diagnosis, resolve_system_alias
from aida_preprocess.schema.demographics import check_birth_date, read_sex
from aida_preprocess.schema.events import Comparator, Event, Kind, require_flag
from aida_preprocess.schema.missing_values import is_none_known

MAX_RANK = 32_767
MEASUREMENTS = (Kind.LAB, Kind.VITAL)

_DIAGNOSES = (Kind.DIAGNOSIS, Kind.REASON)
_RESULTS = (*MEASUREMENTS, Kind.REPORT)
_LIST_KINDS = (*_DIAGNOSES, Kind.ALLERGY, Kind.MEDICATION, Kind.PROCEDURE)


class _Strict(BaseModel):
    # Ignoring a misspelt `known_at` would make an event visible too early.
    model_config = ConfigDict(extra="forbid")


class _Alias(_Strict):
    issuer: Name = ""
    value: Name = Field(min_length=1)


class _Line(_Strict):
    patient: Name = Field(min_length=1)
    issuer: Name = ""
    updated_at: str = ""
    retracted: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, line: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in line.items() if value not in (None, "")}

    def get_subject(self, site: Site) -> Identifier:
        return site.build_identifier(self.issuer, self.patient)

    def read_version(self, site: Site, provisional: bool = False) -> Version:
        updated = self.updated_at and read_time(self.updated_at, site.zone, "updated_at").first
        status = RecordStatus.PRELIMINARY if provisional else RecordStatus.FINAL
        return Version(None, updated or None, RecordStatus.RETRACTED if self.retracted else status)

    def read_updated_until(self, site: Site) -> datetime | None:
        """Return the latest instant that `updated_at` can mean."""
        if not self.updated_at:
            return None
        return read_time(self.updated_at, site.zone, "updated_at", fold=1).last


class _Patient(_Line):
    kind: str
    sex: str = ""
    birth_date: Name = ""
    identifiers: list[_Alias] = Field(default=[], max_length=100)


class _Event(_Line):
    kind: Kind
    id: Name = ""
    occurred_at: str = ""
    onset_at: str = ""
    known_at: str = ""
    encounter_id: Name | None = None
    system: Name | None = None
    code: Name | None = None
    title: Text | None = None
    text: Text | None = Field(default=None, validation_alias=AliasChoices("text", "complaints"))
    anamnesis: Text | None = None
    examination: Text | None = Field(
        default=None, validation_alias=AliasChoices("examination", "protocol")
    )
    specialty: Name | None = None
    value: Number | Text | None = None
    comparator: Comparator | None = None
    unit: Name | None = None
    low: Number | None = None
    high: Number | None = None
    flag: str = ""
    provisional: bool = False
    rank: int | None = Field(default=None, ge=1, le=MAX_RANK)


_PASSTHROUGH_FIELDS = set(_Event.model_fields) - {
    *_Line.model_fields,
    "id",
    "occurred_at",
    "onset_at",
    "known_at",
    "flag",
}

PATIENT_FIELDS = set(_Patient.model_fields)
FIELDS = {*PATIENT_FIELDS, *_Event.model_fields, "complaints", "protocol"}


def convert(line: dict[str, Any], site: Site) -> Record:
    line = {key.strip().lower(): value for key, value in line.items()}
    line["kind"] = str(line.get("kind")).strip().lower()
    if line.get("text") and line.get("complaints"):
        raise InvalidInputError("complaints: is a visit's text; give one or the other")
    with translate_validation_errors("line"):
        if line["kind"] == "patient":
            return _convert_patient(_Patient.model_validate(line), site)
        return _convert_event(_Event.model_validate(line), site, line.get("value"))


def build_rejection(reason: str, line: dict[str, Any], site: Site) -> Rejected:
    """Build a rejection that includes the patient, if the identifying fields are valid."""
    identity_fields = {key: line.get(key) for key in ("patient", "issuer", "identifiers")}
    try:
        record = convert(identity_fields | {"kind": "patient"}, site)
    except InvalidInputError:
        return Rejected(reason)
    return Rejected.from_identifiers(reason, record.identifiers)


def _convert_patient(line: _Patient, site: Site) -> Record:
    subject = line.get_subject(site)
    person = Person(
        read_sex(line.sex, "sex"),
        check_birth_date(line.birth_date, "birth_date") if line.birth_date else None,
        tuple(site.build_identifier(alias.issuer, alias.value) for alias in line.identifiers),
    )
    name = ("patient", *subject)
    record = Record(
        name, subject, line.read_version(site), person=None if line.retracted else person
    )
    record.updated_until = line.read_updated_until(site)
    return record


def _convert_event(line: _Event, site: Site, raw_value: Any) -> Record:
    subject = line.get_subject(site)
    record = Record((), subject, line.read_version(site, line.provisional))
    record.updated_until = line.read_updated_until(site)
    if line.id:
        # Scoped by the patient and the kind, since exports often count each of those from 1.
        record.name = ("event", *subject, line.kind, line.id)
        record.shared_name = ("event", line.kind, line.id)
    if line.retracted:
        if not line.id:
            raise InvalidInputError("id: is required in a retraction, to identify the event")
        with suppress(InvalidInputError):  # A retraction needs no time.
            record.clinical_time = _read_start(line, site).first
        return record

    event = _build_event(line, site)
    record.events, record.clinical_time = [event], event.occurred_at
    is_onset_only = not line.occurred_at
    record.estimate_known_at = not line.known_at and (
        is_onset_only or line.kind in (Kind.LAB, Kind.REPORT)
    )
    former_fields = get_former_result(raw_value, line.comparator, line.text)
    former_fields |= {"examination": line.examination, "provisional": line.provisional}
    if line.code and line.kind in _DIAGNOSES:
        former_fields |= get_former_code(line.code, line.system)
        _apply_diagnosis_code(record, line.code, line.system)
    if line.kind in _LIST_KINDS and is_none_known(event.system, line.code, line.title or line.text):
        record.skip_reason = f"a statement that no {line.kind} is known"
    if not line.id and (
        record.skip_reason
        or any(getattr(event, name) != value for name, value in former_fields.items())
    ):
        former_event = replace(event, **former_fields)
        record.former = Record(
            (), subject, line.read_version(site, line.provisional), [former_event]
        )
    if record.skip_reason:
        # It has no event, but it supersedes an earlier version that had one.
        record.events = []
        if record.former:
            record.name = ("skipped", record.former.key.hex())
    return record


def _read_start(line: _Event, site: Site) -> Span:
    if line.onset_at:
        return read_time(line.onset_at, site.zone, "onset_at")
    return read_time(line.occurred_at, site.zone, "occurred_at")


def _build_event(line: _Event, site: Site) -> Event:
    if line.onset_at and line.kind not in (Kind.DIAGNOSIS, Kind.ALLERGY):
        raise InvalidInputError("onset_at: only a diagnosis or an allergy has one")
    occurred = known = _read_start(line, site)
    if line.known_at or (line.onset_at and line.occurred_at):
        known_field = "known_at" if line.known_at else "occurred_at"
        known = read_time(getattr(line, known_field), site.zone, known_field)
        if known.last < occurred.first:
            start_field = "onset_at" if line.onset_at else "occurred_at"
            raise InvalidInputError(f"{known_field}: is before {start_field}")
    fields = {key: getattr(line, key) for key in _PASSTHROUGH_FIELDS} | _read_result_fields(line)
    fields["system"] = line.system and resolve_system_alias(line.system)
    fields["rank"] = line.rank if line.kind is Kind.DIAGNOSIS else None
    if None not in (line.low, line.high) and fields["low"] > fields["high"]:
        raise InvalidInputError("low: is above high")
    if line.kind is not Kind.VISIT and not any(
        (line.code, line.title, fields["text"], line.examination)
    ):
        raise InvalidInputError("code: an event needs a code, a title or a text")
    flag = require_flag(line.flag, "flag")
    return Event(occurred_at=occurred.first, known_at=known.last, flag=flag, **fields)


def _read_result_fields(line: _Event) -> Fields:
    fields: Fields = {"text": line.text, "examination": line.examination}
    if line.kind in _RESULTS:
        fields = {name: text and strip_html(text) for name, text in fields.items()}
    if isinstance(line.value, str):
        result = read_result(line.value, "value")
        if len({result.get("comparator"), line.comparator} - {None}) > 1:
            raise InvalidInputError("comparator: differs from the one in value")
        fields["value"] = result.get("value")
        fields["comparator"] = result.get("comparator") or line.comparator
        fields["text"] = ". ".join(filter(None, [result.get("text"), fields["text"]])) or None
    return fields


def _apply_diagnosis_code(record: Record, code: str, system: str | None) -> None:
    """Set the code of `record`'s event, and apply the code's markers to `record`."""
    diagnosis, [event] = parse_diagnosis(code, system), record.events
    if not diagnosis.manifestation and any(
        map(normalize_icd10_code, re.split(r"[\s,;/]+", code)[1:])
    ):
        raise InvalidInputError("code: holds several codes; send one event for each")
    event.system, event.code = diagnosis.system, diagnosis.code
    event.provisional |= diagnosis.is_provisional
    if diagnosis.is_excluded:
        record.skip_reason = "a diagnosis that is marked as excluded"
    if diagnosis.manifestation:
        rank = event.rank and min(event.rank + 1, MAX_RANK)
        record.events.append(replace(event, code=diagnosis.manifestation, title=None, rank=rank))
