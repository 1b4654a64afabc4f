"""What the segments of one patient in an HL7 v2 message share: sender, visit and times."""

from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from functools import cached_property
from typing import Any, NamedTuple

from aida_core.errors import InvalidInputError
from aida_history.formats.hl7.patients import Patient, read_sending_facility
from aida_history.formats.hl7.segments import Segment, Value
from aida_history.formats.times import Span, is_repeated_time, read_stamp_offset
from aida_history.formats.values import Fields
from aida_history.records import (
    Converted,
    Part,
    Record,
    RecordStatus,
    Rejected,
    Site,
    Version,
    is_far_future,
)
from aida_preprocess.schema.events import Event

Name = tuple[str, ...]

CORRECTION_TOLERANCE = timedelta(days=7)
"""How far a correction may move a clinical time. Beyond it, the record's number was reused."""


class UpdateTimes(NamedTuple):
    """The time at which a message was created."""

    first: datetime | None
    last: datetime | None  # Set if the time is imprecise or ambiguous.
    former: datetime | None  # `first` as schema 6 holds it, without MSH-7's offset.


def _read_default_zone(sent: Value, site_zone: tzinfo) -> tuple[tzinfo | None, tzinfo]:
    """Return the UTC offset of MSH-7 (`sent`), and the zone of the times that state none.

    That is the offset, unless `site_zone` agrees with it: a zone also knows daylight saving.
    """
    try:
        if sent.first.isdigit() or not (span := sent.parse_time(site_zone)):
            return None, site_zone
    except InvalidInputError:
        return None, site_zone
    offset = read_stamp_offset(sent.first)
    if offset and offset.utcoffset(None) != span.first.astimezone(site_zone).utcoffset():
        return offset, offset
    return offset, site_zone


class Context:
    def __init__(
        self,
        site: Site,
        msh: Segment,
        evn: Segment,
        pid: Segment,
        pv1: Segment,
        pv2: Segment,
        patient: Patient,
    ) -> None:
        self.site, self.patient, self.subject = site, patient, patient.identifiers[0]
        self.msh, self.evn, self.pid, self.pv1, self.pv2 = msh, evn, pid, pv1, pv2
        self.is_adt = msh[9].keyword == "ADT"
        self.trigger = (msh[9].get(2) or evn[1].first).upper()
        self.complaints: list[Segment] = []  # The OBX segments that hold the visit's text.
        self._name_counts: dict[tuple[object, ...], int] = {}
        self._spans: dict[str, Span | None] = {}  # By time stamp.
        self._offset, self._zone = _read_default_zone(msh[7], site.zone)
        self.event_times = self._select_message_time(evn[6], evn[2], msh[7])

    @cached_property
    def encounter_id(self) -> str | None:
        """The visit number, or the account number at sites without visit numbers."""
        return self.pv1[19].read_name() or self.pid[18].read_name() or None

    @cached_property
    def visit_name(self) -> Name:
        if number := self.pv1[19].read_name():
            return (number,)
        # An account may span visits.
        return self.encounter_id or "", self.pv1[44].first or self.message_name

    @property
    def message_name(self) -> str:
        return f"{self.msh[7].first} {self.msh[10].first}"

    @cached_property
    def update_times(self) -> UpdateTimes:
        """EVN-2, else MSH-7, which an interface engine rewrites when it resends."""
        values = self._select_message_time(self.evn[2], self.msh[7], allow_future=True)
        if not (span := self.read_first_time(*values)):
            return UpdateTimes(None, None, None)
        last = span.last if span.last > span.first else None
        former = self.read_clinical_time(*values) if self._offset else span.first
        return UpdateTimes(span.first, last, former)

    @cached_property
    def sender(self) -> Name:
        # One hospital's applications share its visits, but number their orders on their own.
        application = "" if self.is_adt else self.msh[3].read_name() or self.msh[3].read_name(2)
        return application, (read_sending_facility(self.msh) or [self.site.issuer])[0]

    def _select_message_time(self, *values: Value, allow_future: bool = False) -> tuple[Value, ...]:
        """Select the first valid time that is not far in the future, else the first valid one.

        If none is valid, all `values` are returned, so that reading them raises the error.
        """
        fallback = None
        for value in values:
            try:
                span = value.first and self.read_first_time(value)
            except InvalidInputError:
                continue
            if span and (allow_future or not is_far_future(span.first)):
                return (value,)
            if span:
                fallback = fallback or (value,)
        return fallback or values

    def read_first_time(self, *values: Value) -> Span | None:
        """Read the first of `values` that holds a time."""
        for value in values:
            if value.first and (span := self._spans.get(value.first) or self._read_time(value)):
                return span
        return None

    def _read_time(self, value: Value) -> Span | None:
        """A time in the repeated daylight-saving hour spans both readings, unless MSH-7 decides."""
        span = value.parse_time(self._zone)
        if span and is_repeated_time(span.first, self._zone):
            later = value.parse_time(self._zone, fold=1) or span
            span = value.parse_time(self._offset) if self._offset else Span(span.first, later.last)
        self._spans[value.first] = span
        return span

    def read_clinical_time(self, *values: Value) -> datetime | None:
        """Read the time that tells two records of one name apart, or None if it is invalid.

        It ignores MSH-7's offset, which changes when a result is resent in another season.
        """
        try:
            if self._offset:
                span = next(
                    filter(None, (value.parse_time(self.site.zone) for value in values)), None
                )
            else:
                span = self.read_first_time(*values)
        except InvalidInputError:  # A retraction holds whatever its times.
            return None
        return span.first if span else None

    def build_event_times(self, occurred: tuple[Value, ...], *known: tuple[Value, ...]) -> Fields:
        """Return an event's visit and times. `known_at` is the latest time in `known`."""
        start = self.read_first_time(*occurred, *self.event_times)
        if start is None:
            raise InvalidInputError(f"{occurred[0].field}: a time is needed, here or in MSH-7")
        ends = [span.last for values in known if values and (span := self.read_first_time(*values))]
        return {
            "occurred_at": start.first,
            "known_at": max(start.first, *(ends or [start.last])),
            "encounter_id": self.encounter_id,
        }

    def count_occurrence(self, *key: object) -> str:
        """Count one more use of `key` in this message, so that two records never share a name."""
        self._name_counts[key] = count = self._name_counts.get(key, 0) + 1
        return str(count)

    def build_record(
        self,
        name: Name,
        events: list[Event],
        standing: RecordStatus = RecordStatus.FINAL,
        sequence: int | None = None,
        *,
        numbered: bool = False,
        former_name: Name = (),
        **fields: Any,
    ) -> Record:
        """Build a record with the further `fields`. With no `events`, it is a retraction.

        The name is `numbered` if it holds a number that the sender gives to no other patient's.
        `former_name` is its name in schema 6, if that differs.
        """
        updated_at, updated_until, former_updated_at = self.update_times
        version = Version(sequence, updated_at, standing if events else RecordStatus.RETRACTED)
        sender, subject = self.sender, self.subject
        record = Record(
            (f"hl7 {name[0]}", *sender, *subject, *name[1:]),
            subject,
            version,
            events,
            lineage=sender + name if numbered else (),
            updated_until=updated_until,
            **fields,
        )
        former_name, former_subject = former_name or name, self.patient.former_subject
        if (former_name, former_subject, former_updated_at) != (name, subject, updated_at):
            # Schema 6 holds an event where `skip_reason` now retracts one.
            former_standing = standing if record.skip_reason else version.standing
            record.former = Record(
                (f"hl7 {name[0]}", *sender, *former_subject, *former_name[1:]),
                former_subject,
                Version(sequence, former_updated_at, former_standing),
                events,
                lineage=sender + former_name if numbered else (),
            )
        return record

    def convert_segment(
        self, segment: Segment, read: Callable[..., Converted], *arguments: Any
    ) -> Part:
        try:
            return segment.location, read(self, segment, *arguments)
        except InvalidInputError as error:
            return segment.location, Rejected.from_identifiers(str(error), self.patient.identifiers)
