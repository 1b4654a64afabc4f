"""The CDA header: the patient, the encounter and the documents that are replaced."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta, tzinfo
from hashlib import blake2b

from aida_core.errors import InvalidInputError
from aida_history.formats.cda.values import (
    Period,
    format_root_uri,
    get_non_null_attribute,
    read_author_time,
    read_ids,
    read_instant,
    read_period,
)
from aida_history.formats.cda.xml import (
    ABSENT,
    Element,
    find_child,
    find_children,
    get_attribute,
    get_code,
)
from aida_history.formats.record_numbers import is_record_number_source
from aida_history.formats.times import Span, extract_stamp_date
from aida_history.formats.values import parse_version_number
from aida_history.formats.vocabulary import UNFIT_IDENTIFIER_SYSTEMS
from aida_history.records import Identifier, Person, Record, RecordStatus, Site, Version
from aida_preprocess.schema.cases import Sex
from aida_preprocess.schema.demographics import check_birth_date
from aida_preprocess.schema.missing_values import is_filler_identifier

_SOCIAL_SECURITY = "urn:oid:2.16.840.1.113883.4.1"
_SEXES: dict[str, Sex] = {"F": "female", "M": "male", "UN": "other"}
_DAY = timedelta(hours=25)  # The longest, when clocks go back.


def read_patient_identifiers(root: Element, site: Site) -> list[Identifier]:
    """Return the subject, then its aliases. Known record numbers come first."""
    if len(list(find_children(root, "recordTarget/patientRole"))) != 1:
        raise InvalidInputError("recordTarget: the document must be about exactly one patient")
    patient_ids = [
        (issuer, value)
        for issuer, value in read_ids(find_child(root, "recordTarget/patientRole"))
        if not value or not is_filler_identifier(value)
    ]
    numbers = [
        site.build_identifier(issuer, value)
        for issuer, value in patient_ids
        if value and not UNFIT_IDENTIFIER_SYSTEMS.fullmatch(issuer)
    ]
    # A bare UUID can name a patient. A bare OID is too often an issuer that lacks its number.
    fallback_ids = [
        site.build_identifier("urn:ietf:rfc:3986", issuer)
        for issuer, value in patient_ids
        if not value and issuer.startswith("urn:uuid:")
    ] + [
        site.build_identifier(issuer, value)
        for issuer, value in patient_ids
        if issuer == _SOCIAL_SECURITY and len(set(filter(str.isdecimal, value))) > 1
        if not set(value) & set("xX*#")  # Masked down to its last digits.
    ]
    if not numbers and not fallback_ids:
        raise InvalidInputError("recordTarget/patientRole/id: needs a record number")
    issuers = _find_record_number_issuers(root, site)
    numbers.sort(key=lambda number: number.issuer not in issuers)
    return list(dict.fromkeys(numbers)) or fallback_ids[:1]


def _find_record_number_issuers(root: Element, site: Site) -> set[str]:
    """Find the issuers that `site` declares, or whose authority name says MRN."""
    authorities = (
        (
            format_root_uri(get_attribute(element, "root")),
            get_attribute(element, "assigningAuthorityName"),
        )
        for element in find_children(root, "recordTarget/patientRole/id")
    )
    return {
        site.build_identifier(system, "").issuer
        for system, name in authorities
        if is_record_number_source(system, name, site)
    }


def read_document_time(root: Element, zone: tzinfo) -> Span:
    """Return the span from the document's creation to its last author time."""
    created = read_instant(find_child(root, "effectiveTime"), zone, "effectiveTime")
    authored_at = read_author_time(root, zone)
    if created:
        return Span(created.first, max(created.last, authored_at or created.last))
    if authored_at:
        return Span(authored_at, authored_at)
    raise InvalidInputError("effectiveTime: needed to place the document in time")


def build_person_record(
    root: Element, identifiers: list[Identifier], written: Span, site: Site
) -> Record:
    subject, *aliases = identifiers
    patient = find_child(root, "recordTarget/patientRole/patient")
    birth_date = extract_stamp_date(
        get_non_null_attribute(find_child(patient, "birthTime"), "value")
    )
    person = Person(
        _SEXES.get(
            get_non_null_attribute(find_child(patient, "administrativeGenderCode"), "code").upper()
        ),
        check_birth_date(birth_date, "birthTime") if birth_date else None,
        tuple(aliases),
    )
    issuers = _find_record_number_issuers(root, site)
    return Record(
        ("cda patient", *subject),
        subject,
        Version(None, written.first),
        person=person,
        unverified_aliases=tuple(alias for alias in aliases if alias.issuer not in issuers),
    )


def build_document_record(root: Element, subject: Identifier, written: Span) -> Record:
    """Build the one record for all events, so a new version retracts those it omits."""
    number = _read_version_number(root)
    is_correction = (number or 0) > 1 or bool(_find_replaced_documents(root))
    version = Version(
        number, written.first, RecordStatus.CORRECTED if is_correction else RecordStatus.FINAL
    )
    return _build_record(next(_iter_record_names(root, get_code(root)), ()), subject, version)


def build_retractions(root: Element, record: Record) -> Iterator[tuple[Element, Record]]:
    """Yield retractions of the replaced documents, which also apply to later arrivals."""
    document_type = get_code(root)
    seen = {record.lineage}
    for parent in _find_replaced_documents(root):
        version = Version(_read_version_number(parent), None, RecordStatus.RETRACTED)
        for kind in (get_code(parent) or document_type, document_type):
            for name in _iter_record_names(parent, kind):
                if name not in seen:
                    seen.add(name)
                    yield parent, _build_record(name, record.subject, version)


def _find_replaced_documents(root: Element) -> list[Element]:
    return [
        find_child(related, "parentDocument")
        for related in find_children(root, "relatedDocument")
        if get_attribute(related, "typeCode") == "RPLC"
    ]


def _build_record(name: tuple[str, ...], subject: Identifier, version: Version) -> Record:
    scoped = (*subject, *name) if name else ()
    return Record(scoped, subject, version, restates=True, lineage=name)


def _iter_record_names(document: Element, kind: str) -> Iterator[tuple[str, ...]]:
    # The type is in the name, as some senders give a patient's different documents one id.
    for path in ("setId", "id"):
        if identifier := next(read_ids(document, path), None):
            yield ("cda document", kind[:40], path, *identifier)


def _read_version_number(document: Element) -> int | None:
    return parse_version_number(
        get_non_null_attribute(find_child(document, "versionNumber"), "value")
    )


@dataclass(frozen=True)
class Visit:
    """A document's encompassing encounter."""

    element: Element
    ids: frozenset[tuple[str, str]]
    names: list[str]  # As other formats call it: a visit number without its issuer.
    span: Span

    def contains_start(self, time: Period | None) -> bool:
        """Return whether `time` starts in the visit. False if it is less precise than a day."""
        if time is None or time.start.last - time.start.first > _DAY:
            return False
        return time.start.first <= self.span.last and time.start.last >= self.span.first


def read_visit(root: Element, record: Record, written: Span, zone: tzinfo) -> Visit | None:
    encounter = find_child(root, "componentOf/encompassingEncounter")
    if encounter is ABSENT or encounter.get("nullFlavor"):
        return None
    visit_ids = list(read_ids(encounter))
    names = [value or issuer.split(":", 2)[2] for issuer, value in visit_ids]
    time = read_period(encounter, zone) or Period(written, None)
    # With no end time, a document written weeks later must not extend the visit.
    last = time.last if time.end else min(written.last, time.start.first + _DAY)
    fallback_name = blake2b(repr((record.name, time.start)).encode(), digest_size=16).hexdigest()
    span = Span(time.start.first, max(last, time.last))
    return Visit(
        encounter, frozenset(visit_ids), list(dict.fromkeys(names)) or [fallback_name], span
    )
