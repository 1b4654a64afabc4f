"""Patient identification in HL7 v2 messages."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from aida_core.errors import InvalidInputError
from aida_core.validation import check_name
from aida_history.formats.hl7.segments import Segment, Value
from aida_history.formats.record_numbers import is_record_number_source
from aida_history.formats.times import extract_stamp_date
from aida_history.formats.vocabulary import (
    RECORD_NUMBER_TYPES,
    UNFIT_IDENTIFIER_SYSTEMS,
    UNFIT_IDENTIFIER_TYPES,
)
from aida_history.records import Identifier, Person, Site
from aida_preprocess.schema.cases import Sex
from aida_preprocess.schema.demographics import check_birth_date
from aida_preprocess.schema.missing_values import is_filler_identifier

_SOCIAL_SECURITY = {"SS", "SSN", "SSA", "USSSA"}  # Often written as the authority, with no type.
_SECONDARY_FIELDS = (2, 4)  # External and alternate identifiers, in both PID and MRG.
_SEXES: dict[str, Sex] = {
    **dict.fromkeys(["F", "FEMALE"], "female"),
    **dict.fromkeys(["M", "MALE"], "male"),
    **dict.fromkeys(["O", "A", "X", "OTHER"], "other"),
}


class PatientNumber(NamedTuple):
    """One repetition of a CX field."""

    value: str
    type: str
    issuers: tuple[str, ...]
    field_number: int
    is_record_number: bool

    @property
    def series(self) -> str:
        """Its type, with a temporary record number counted as a permanent one."""
        return "MR" if self.type == "MRT" else self.type


class Patient(NamedTuple):
    identifiers: list[Identifier]  # The first is the subject of the message's records.
    record_numbers: list[PatientNumber]  # The numbers that `identifiers` come from.
    unverified: tuple[Identifier, ...]  # Of unknown type. They find a patient, but never join two.
    former_subject: Identifier  # The subject in record keys that schema 6 holds.


class AmbiguousPatientError(InvalidInputError):
    """Any of `identifiers` could be a number that patients share, such as an insurer's."""

    def __init__(self, identifiers: list[Identifier]) -> None:
        super().__init__(
            "PID-3: has several identifiers, and none is known to be the record number; give that"
            " one the type MR, or list its authority (MSH-4, if it has none) in"
            " AIDA_RECORD_NUMBER_SYSTEMS"
        )
        self.identifiers = identifiers


def _list_issuer_names(namespace: str, universal: str, kind: str) -> list[str]:
    """Return the issuer names of an assigning authority, its FHIR URI first."""
    match kind.upper():
        case "ISO" if universal:
            uri = f"urn:oid:{universal.removeprefix('urn:oid:')}"
        case "UUID" | "GUID" if universal:
            uri = f"urn:uuid:{universal.lower().removeprefix('urn:uuid:')}"
        case "URI":
            uri = universal
        case _:
            uri = "" if namespace else universal
    return [issuer for issuer in (uri, namespace) if issuer]


def read_sending_facility(msh: Segment) -> list[str]:
    return _read_facility(msh[4])


@lru_cache(64)  # Equal fields are the same object.
def _read_facility(value: Value) -> list[str]:
    return _list_issuer_names(value.read_name(1), value.read_name(2), value.read_name(3))


def _iter_numbers(segment: Segment, fields: tuple[int, ...], site: Site) -> Iterator[PatientNumber]:
    for field in fields:
        for value in segment.split_repetitions(field):
            if not value.raw or is_filler_identifier(value.first):
                continue
            kind = value.get(5).upper()
            issuers = _list_issuer_names(
                value.read_name(4, 1), value.read_name(4, 2), value.read_name(4, 3)
            )
            is_unfit = (
                kind in UNFIT_IDENTIFIER_TYPES
                or kind in _SOCIAL_SECURITY
                or (not kind and value.get(6).upper() in _SOCIAL_SECURITY)
                or any(
                    UNFIT_IDENTIFIER_SYSTEMS.fullmatch(issuer)
                    or (kind != "MR" and issuer.upper() in _SOCIAL_SECURITY)
                    for issuer in issuers
                )
            )
            if not is_unfit:
                # An "&" that is not escaped stays: cut there, two numbers could become one.
                number = value.read_clean_text() if value.get(1, 2) else value.first
                is_record_number = kind in RECORD_NUMBER_TYPES or (
                    not kind
                    and field not in _SECONDARY_FIELDS
                    and any(is_record_number_source(issuer, "", site) for issuer in issuers)
                )
                yield PatientNumber(
                    check_name(number, value.field), kind, tuple(issuers), field, is_record_number
                )


def _rank_number(number: PatientNumber) -> tuple[bool, ...]:
    """Order MR first, then PID-3's or MRG-1's other record numbers, then the rest as written."""
    is_other = number.type != "MR"
    is_secondary = is_other and number.field_number in _SECONDARY_FIELDS
    return is_other, is_secondary, is_other and not (number.is_record_number and number.issuers)


def read_numbers(segment: Segment, fields: tuple[int, ...], site: Site) -> list[PatientNumber]:
    """Return the numbers in `fields` that can identify a patient, the most reliable first."""
    return sorted(_iter_numbers(segment, fields, site), key=_rank_number)


def resolve_number(number: PatientNumber, msh: Segment, site: Site) -> list[Identifier]:
    """Return one identifier for each name of the authority of `number`."""
    issuers = (
        number.issuers
        or ([] if site.issuer_chosen else read_sending_facility(msh))
        or [site.issuer]
    )
    return [site.build_identifier(issuer, number.value) for issuer in issuers]


def _is_local(number: PatientNumber, msh: Segment) -> bool:
    """Return whether MSH-4, the sending facility, is the authority of `number`."""
    return not set(number.issuers).isdisjoint(read_sending_facility(msh))


def _is_declared(number: PatientNumber, msh: Segment, site: Site) -> bool:
    """Return whether its name, or `site`, says that the authority of `number` issues MRNs."""
    if number.issuers:
        return any(
            issuer == "MR" or is_record_number_source(issuer, "", site)  # A type as the authority.
            for issuer in number.issuers
        )
    names = read_sending_facility(msh) or [site.issuer]
    return not set(names).isdisjoint(site.record_number_systems)


def _select_primary(
    numbers: list[PatientNumber], msh: Segment, site: Site
) -> tuple[PatientNumber, bool]:
    """Select the subject among the ranked `numbers`, and return whether it is verified."""
    first = numbers[0]
    # The sending facility's own number needs no type. Another authority's may be an insurer's.
    if first.is_record_number or _is_local(first, msh):
        return first, True
    candidates = [number for number in numbers if number.field_number == 3]
    if first.issuers:
        for number in candidates:
            if not number.type and _is_local(number, msh):
                return number, True
    if len({number.value for number in candidates}) <= 1:
        return first, not first.issuers
    for number in candidates:
        if number.is_record_number or _is_declared(number, msh, site):
            return number, True
    raise AmbiguousPatientError(
        [identifier for number in candidates for identifier in resolve_number(number, msh, site)]
    )


def resolve_patient(pid: Segment, msh: Segment, site: Site) -> Patient:
    """Read the number that the patient is filed under, and the record numbers linked to it."""
    numbers = list(_iter_numbers(pid, (3, 2, 4), site))
    if not numbers:
        raise InvalidInputError(
            "PID-3: needs a patient identifier; social security, licence, insurance"
            " and account numbers are not used"
        )
    ranked = sorted(numbers, key=_rank_number) if numbers[1:] else numbers
    primary, is_verified = _select_primary(ranked, msh, site)
    others = [number for number in ranked if number is not primary]
    identifiers = resolve_number(primary, msh, site)
    series_by_issuer = {identifier.issuer: primary.type for identifier in identifiers}
    record_numbers = [primary]
    unverified = [] if is_verified else identifiers[:1]
    # A number with no authority, or of an authority's other series, could equal another
    # patient's record number.
    for number in sorted(others, key=lambda number: not number.is_record_number):
        for identifier in resolve_number(number, msh, site) if number.issuers else ():
            is_new_issuer = identifier.issuer not in series_by_issuer
            series = series_by_issuer.setdefault(identifier.issuer, number.type)
            if number.is_record_number and (is_new_issuer or series == number.type != ""):
                identifiers.append(identifier)
                record_numbers.append(number)
            elif is_new_issuer:
                unverified.append(identifier)
    former = primary if primary.type == "MR" else numbers[0]
    former_subject = identifiers[0] if former is primary else resolve_number(former, msh, site)[0]
    return Patient(
        list(dict.fromkeys(identifiers)), record_numbers, tuple(unverified), former_subject
    )


def read_hl7_person(pid: Segment, patient: Patient) -> Person:
    # The day as written: in another zone it would be another birthday.
    birth_date = extract_stamp_date(pid[7].first)
    return Person(
        _SEXES.get(pid[8].keyword),
        check_birth_date(birth_date, "PID-7") if birth_date.strip("0-") else None,
        tuple(dict.fromkeys((*patient.identifiers, *patient.unverified))),
    )
