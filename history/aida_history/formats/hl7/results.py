"""Observations, reports and documents as records: OBR, OBX, NTE and TXA."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from aida_core.errors import InvalidInputError
from aida_core.validation import clean_text
from aida_history.formats.hl7.context import CORRECTION_TOLERANCE, Context, Name
from aida_history.formats.hl7.segments import Segment, Value
from aida_history.formats.hl7.values import (
    CODED,
    format_obx_values,
    has_icd_code,
    is_readable,
    read_obx_results,
)
from aida_history.formats.markup import strip_html
from aida_history.formats.values import Fields, split_text
from aida_history.formats.vocabulary import (
    CHIEF_COMPLAINT_CODES,
    DIAGNOSIS_CODES,
    NOTE_CODES,
    NOTE_TITLE,
)
from aida_history.records import (
    Converted,
    Part,
    Record,
    RecordStatus,
    SequenceRole,
    Skipped,
    is_far_future,
)
from aida_preprocess.schema.codes import LOINC
from aida_preprocess.schema.events import Event, Kind

_RECORD_STATUSES = {
    **dict.fromkeys("WDX", RecordStatus.RETRACTED),
    **dict.fromkeys("CAB", RecordStatus.CORRECTED),
    **dict.fromkeys("PRSI", RecordStatus.PRELIMINARY),
}
# Model-written: the LOINC codes of vital signs and body measurements.
_VITALS = {
    *("8867-4", "8889-8", "9279-1", "8310-5", "8331-1", "2708-6", "59408-5", "72514-3"),
    *("8480-6", "8462-4", "8478-0", "85354-9", "55284-4", "85353-1"),
    *("8302-2", "8306-3", "3137-7", "29463-7", "3141-9", "39156-5", "9843-4", "8287-5"),
}
_IMAGING = {"RAD", "RX", "CT", "NMR", "NMS", "CUS", "OUS", "RUS", "VUS", "XRC", "EC", "CTH"}
_DIAGNOSIS_TITLE = re.compile(r"\b(diagnos[ie]s|dx|complaint)\b", re.IGNORECASE)
_CONCLUSION = re.compile(r"\b(IMP|19005-8|(?i:impressions?|conclusions?))\b")
_NOTE_CODES = NOTE_CODES | DIAGNOSIS_CODES | CHIEF_COMPLAINT_CODES
_SEQUENCE_STEP = 4  # Per second of OBR-22: one per `RecordStatus`. Stored versions depend on it.
_EXACT = timedelta(0)
_UNSUPPORTED = Skipped("observation that is neither a result nor plain text")


class Order:
    """An OBR or a TXA with its observations. Those that follow neither have a blank OBR."""

    def __init__(
        self, head: Segment, orc: Segment | None = None, observations: Iterable[Segment] = ()
    ) -> None:
        self.head, self.observations = head, list(observations)
        filler_number, placer_number = (orc[3].first, orc[2].first) if orc else ("", "")
        self.number = head[3].first or filler_number or head[2].first or placer_number
        self.code = _get_code(head[4])
        self.sequence: tuple[int | None, SequenceRole] | None = None  # See `_read_sequence`.
        # By OBX-14, OBX-19 and whether it is a correction, which a panel's results share.
        self.result_times: dict[tuple[str, str, bool], tuple[Fields, bool]] = {}

    def resolve_status(self, obx: Segment | None = None) -> RecordStatus:
        """Return the status of `obx`, else the order's. A cancelled order retracts all."""
        order_status = self.head[25].keyword
        return _resolve_status(order_status, obx[11].keyword if obx else "")


@lru_cache(256)
def _resolve_status(order_status: str, observation_status: str) -> RecordStatus:
    if _RECORD_STATUSES.get(order_status) is RecordStatus.RETRACTED:
        return RecordStatus.RETRACTED
    status = observation_status or ("P" if order_status == "A" else order_status)
    return _RECORD_STATUSES.get(status, RecordStatus.FINAL)


def convert_order(context: Context, order: Order) -> Iterator[Part]:
    head, observations = order.head, order.observations
    if head.name == "TXA":
        yield from _convert_document_parts(context, order)
        return
    narrative_codes = _find_narrative_codes(observations)
    reports: dict[str, list[Segment]] = {}
    for obx in observations:
        if not is_readable(obx):
            yield obx.location, _UNSUPPORTED
            yield from convert_comments(context, obx)
        elif _is_narrative(order, obx, narrative_codes):
            reports.setdefault(_get_code(head[4]) or _get_code(obx[3]), []).append(obx)
        else:
            yield context.convert_segment(obx, _convert_result, order)
    for code, lines in reports.items():
        yield context.convert_segment(lines[0], _convert_report, order, lines, code)
    is_retracted = order.resolve_status() is RecordStatus.RETRACTED
    # A withdrawal need not say of what type the value was, nor repeat any.
    untyped = bool(observations) and all(
        not obx[2].keyword and order.resolve_status(obx) is RecordStatus.RETRACTED
        for obx in observations
    )
    if (is_retracted or untyped) and not reports and order.number:
        yield context.convert_segment(head, _convert_report, order, [], _get_code(head[4]))
    elif not observations and not head.comments:
        yield head.location, Skipped("order with no results")
    if head.comments:
        yield context.convert_segment(head.comments[0], _convert_order_comment, order)


def retract_observations(context: Context, order: Order) -> Iterator[Part]:
    """Retract `order`'s observations, which are stored as part of the visit.

    Schema 6 holds them as records of their own, which a reload must remove.
    """
    reason = "chief complaint, which is stored with its visit"
    for location, converted in convert_order(context, order):
        if isinstance(converted, Record):
            version = converted.version._replace(standing=RecordStatus.RETRACTED)
            yield location, replace(converted, version=version, events=[], skip_reason=reason)
        else:
            yield location, Skipped(reason)


def _get_code(value: Value) -> str:
    return value.first or value.get(4) or value.get(2)


def _is_note(value: Value) -> bool:
    """Test whether `value` names a note, which is hidden from its own visit."""
    codes, title = (value.first, value.get(4)), value.read_unsplit()
    return bool(
        not _NOTE_CODES.isdisjoint(codes)
        or NOTE_TITLE.search(title)
        or _DIAGNOSIS_TITLE.search(title)
    )


def _find_narrative_codes(observations: list[Segment]) -> set[str]:
    """Find the codes whose text spans several ST segments."""
    lines = [obx for obx in observations if obx[2].keyword == "ST" and not obx[8].first]
    if not lines:
        return set()
    counts = Counter((obx[3].first, obx[4].first) for obx in lines)
    return {
        obx[3].first
        for obx in lines
        if counts[obx[3].first, obx[4].first] > 1 and " " in obx[5].first
    }


def _is_narrative(order: Order, obx: Segment, narrative_codes: set[str]) -> bool:
    if obx[6].first or obx[7].first or (obx[8].first and not obx[5].read_unsplit()):
        return False
    if obx[2].keyword != "ST":
        return obx[2].keyword in ("TX", "FT", "ED")
    head = order.head
    section = obx[3].get(1, 2) in ("GDT", "IMP") or obx[3].first in narrative_codes
    return section or head[24].keyword in _IMAGING or _is_note(head[4])


class _Identity(NamedTuple):
    """The fields that identify one result across messages."""

    name: Name
    former_name: Name  # Its name in schema 6, if that differs.
    clinical_time: datetime | None


def _build_identity(context: Context, order: Order, obx: Segment, *name: str) -> _Identity:
    """Results of one `name` are numbered within a clinical time, so a series can come in parts."""
    taken_at = context.read_clinical_time(obx[14], order.head[7])
    occurrence = context.count_occurrence(taken_at, name)
    former_occurrence = context.count_occurrence(name)
    former_name = () if occurrence == former_occurrence else (*name, former_occurrence)
    return _Identity((*name, occurrence), former_name, taken_at)


def _build_result_identity(
    context: Context, order: Order, obx: Segment, *name_parts: str, measured: bool = False
) -> _Identity:
    """Identify a result. `measured` results, such as vital signs, recur under one order."""
    head = order.head
    if order.number:
        time_stamp = obx[14].first or head[7].first if measured else ""
        return _build_identity(
            context, order, obx, *name_parts, order.number, order.code, time_stamp
        )
    time_stamp = head[7].first or obx[14].first
    if re.match(r"\d{10}", time_stamp):
        return _build_identity(context, order, obx, *name_parts, "", order.code, time_stamp)
    # A day can hold two results of one test, and only their values tell them apart.
    standing = order.resolve_status(obx)
    if standing is RecordStatus.CORRECTED or (
        standing is RecordStatus.RETRACTED and not obx[5].read_unsplit()
    ):
        raise InvalidInputError(
            "OBR-3: a correction needs an order number or a time of day, to find what it corrects"
        )
    time_stamp = time_stamp or (context.visit_name[-1] if context.is_adt else context.message_name)
    return _build_identity(
        context, order, obx, *name_parts, "", order.code, time_stamp, obx.join_repetitions(5)
    )


def _read_sequence(context: Context, order: Order) -> tuple[int | None, SequenceRole]:
    """Return OBR-22 as a sequence number, and whether that can order versions."""
    if not (issued := context.read_first_time(order.head[22])):
        return None, SequenceRole.BEFORE_TIME
    is_unreliable = issued.last > issued.first or is_far_future(issued.first)
    role = SequenceRole.IGNORED if is_unreliable else SequenceRole.BEFORE_TIME
    return int(issued.first.timestamp()) * _SEQUENCE_STEP, role


def _build_order_record(
    context: Context,
    order: Order,
    identity: _Identity,
    events: list[Event],
    standing: RecordStatus,
    *,
    estimate_known_at: bool = False,
) -> Converted:
    """Build a record whose versions rank by result time, then status, then message time."""
    standing = standing if events else RecordStatus.RETRACTED
    order.sequence = order.sequence or _read_sequence(context, order)
    base_sequence, sequence_role = order.sequence
    sequence = None if base_sequence is None else base_sequence + standing
    # Only a correction may change the time. Otherwise another time is another result.
    time_tolerance: timedelta | None = _EXACT
    if standing >= RecordStatus.CORRECTED:
        time_tolerance = CORRECTION_TOLERANCE if identity.clinical_time else None
    return context.build_record(
        identity.name,
        events,
        standing,
        sequence,
        numbered=bool(order.number),
        former_name=identity.former_name,
        clinical_time=identity.clinical_time,
        time_tolerance=time_tolerance,
        sequence_role=sequence_role,
        estimate_known_at=estimate_known_at,
    )


def _read_result_times(context: Context, order: Order, obx: Segment) -> tuple[Fields, bool]:
    """Return a result's visit and times, and whether the store must estimate its known time."""
    is_corrected = order.resolve_status(obx) is RecordStatus.CORRECTED
    key = (obx[14].first, obx[19].first, is_corrected)
    if key not in order.result_times:
        # A corrected value was not known when the specimen was first analysed.
        candidates = (order.head[22], *(() if is_corrected else (obx[19],)), *context.event_times)
        occurred = (obx[14], order.head[7], obx[19], order.head[22])
        taken = context.read_first_time(*occurred)
        # A far-future time is a clock error, unless all of the source's dates are shifted.
        is_shifted = not taken or is_far_future(taken.first)
        valid = (
            value
            for value in candidates
            if (span := context.read_first_time(value))
            and (is_shifted or not is_far_future(span.first))
        )
        known = tuple(islice(valid, 1))
        order.result_times[key] = context.build_event_times(occurred, known), not known
    return order.result_times[key]


def _read_comments(segment: Segment) -> str:
    if not segment.comments:
        return ""
    return clean_text("\n".join(nte.join_repetitions(3) for nte in segment.comments))


def _build_notes(text: str, **fields: Any) -> list[Event]:
    return [Event(kind=Kind.NOTE, text=chunk, **fields) for chunk in split_text(text)]


def _convert_result(context: Context, obx: Segment, order: Order) -> Converted:
    coded = obx[3].read_coding(LOINC)
    vital = coded["code"] in _VITALS and coded["system"] in (LOINC, None)
    name = _build_result_identity(
        context, order, obx, "result", _get_code(obx[3]), obx[4].read_unsplit(), measured=vital
    )
    standing = order.resolve_status(obx)
    if standing is RecordStatus.RETRACTED or obx[5].null:
        return _build_order_record(context, order, name, [], standing)
    values = [] if obx[11].keyword in ("I", "N") else read_obx_results(obx)
    comment = _read_comments(obx)
    if obx[11].keyword == "U" and not obx[5].read_unsplit():
        return Skipped("change of status that repeats no result")
    if not (values or comment or standing is RecordStatus.CORRECTED):
        return Skipped("observation with no result")
    if values and not (coded["code"] or coded["title"]):
        coded = order.head[4].read_coding(LOINC)
        if not (coded["code"] or coded["title"]):
            raise InvalidInputError("OBX-3: needs a code or a text")
    issued, is_estimated = _read_result_times(context, order, obx)
    # A vital sign is known when it is measured; a lab only when its result is issued.
    times = context.build_event_times((obx[14], order.head[7])) if vital else issued
    has_icd, events = has_icd_code(obx), []
    for fields in values:
        if fields["text"] and (has_icd or _is_note(obx[3]) or _is_note(order.head[4])):
            events.append(Event(kind=Kind.NOTE, **issued, **coded, text=fields["text"]))
        else:
            events.append(Event(kind=Kind.VITAL if vital else Kind.LAB, **times, **coded, **fields))
    if comment:
        events += _build_notes(strip_html(comment), title=coded["title"], **issued)
    return _build_order_record(
        context, order, name, events, standing, estimate_known_at=is_estimated
    )


def _join_lines(lines: list[Segment]) -> str:
    def format_line(obx: Segment) -> str:
        text = "\n".join(format_obx_values(obx))
        if text and obx[2].keyword in ("NM", "SN", *CODED):
            text = f"{obx[3].read_label()}: {text} {obx[6].first}".rstrip()
        return f"{text}\n{comment}" if (comment := _read_comments(obx)) else text

    return strip_html(clean_text("\n".join(map(format_line, lines))))


def _convert_report(
    context: Context, first: Segment, order: Order, lines: list[Segment], code: str
) -> Converted:
    name = _build_result_identity(context, order, first, "report", code)
    active_lines = [obx for obx in lines if order.resolve_status(obx) is not RecordStatus.RETRACTED]
    if not (text := _join_lines(active_lines)):
        if len(active_lines) < len(lines) or not lines or any(obx[5].null for obx in lines):
            return _build_order_record(context, order, name, [], RecordStatus.RETRACTED)
        return Skipped("observation with no result")
    titles = [order.head[4], *(obx[3] for obx in active_lines)]
    # Text that comes with no order is what somebody noted, and not the report of a study.
    note = not (order.number or _get_code(titles[0])) or any(map(_is_note, titles))
    concluding = [obx for obx in active_lines if _CONCLUSION.search(obx[3].read_unsplit())]
    conclusion = "" if note else _join_lines(concluding)
    latest = max(active_lines, key=order.resolve_status)
    times, is_estimated = _read_result_times(context, order, latest)
    common_fields = times | titles[0 if _get_code(titles[0]) else 1].read_coding(LOINC)
    kind, chunks = Kind.NOTE if note else Kind.REPORT, split_text(text)
    if conclusion in ("", text):
        events = [Event(kind=kind, text=chunk, **common_fields) for chunk in chunks]
    else:
        common_fields["text"] = split_text(conclusion)[0]
        events = [Event(kind=kind, examination=chunk, **common_fields) for chunk in chunks]
    return _build_order_record(
        context, order, name, events, order.resolve_status(latest), estimate_known_at=is_estimated
    )


def _convert_order_comment(context: Context, _: Segment, order: Order) -> Converted:
    head, standing = order.head, order.resolve_status()
    anchor = order.number or head[7].first or context.message_name
    name = _build_identity(
        context, order, head.build_empty("OBX"), "order comment", anchor, order.code
    )
    if standing is RecordStatus.RETRACTED:
        return _build_order_record(context, order, name, [], standing)
    if not (text := _read_comments(head)):
        return Skipped("NTE with no text")
    times = _read_result_times(context, order, head.build_empty("OBX"))[0]
    notes = _build_notes(strip_html(text), title=head[4].read_label() or None, **times)
    return _build_order_record(context, order, name, notes, standing)


def convert_comments(context: Context, segment: Segment) -> Iterator[Part]:
    """Convert the NTE comments on a `segment` whose record can't hold them."""
    if segment.comments:
        yield context.convert_segment(segment.comments[0], _convert_comment, segment)


def _convert_comment(context: Context, nte: Segment, parent: Segment) -> Converted:
    if not (text := _read_comments(parent)):
        return Skipped("NTE with no text")
    name = ("comment", context.encounter_id or "", text)
    if parent.name == "OBX" and _RECORD_STATUSES.get(parent[11].keyword) is RecordStatus.RETRACTED:
        return context.build_record(name, [])
    times = context.build_event_times(context.event_times)
    return context.build_record(name, _build_notes(strip_html(text), **times))


def _get_document_number(value: Value) -> str:
    return value.first or value.get(3) or value.get(2)


def _convert_document_parts(context: Context, order: Order) -> Iterator[Part]:
    txa = order.head
    yield context.convert_segment(txa, _convert_document, order)
    parent = _get_document_number(txa[13])
    if context.trigger in ("T09", "T10") and parent not in ("", _get_document_number(txa[12])):
        yield context.convert_segment(
            txa, lambda *_: context.build_record(("document", parent), [], numbered=True)
        )
    for obx in order.observations:
        if not is_readable(obx):
            yield obx.location, _UNSUPPORTED
            yield from convert_comments(context, obx)


def _convert_document(context: Context, txa: Segment, order: Order) -> Converted:
    number = _get_document_number(txa[12]) or txa[16].first
    name: Name = ("document", number) if number else ("document", "", context.message_name)
    if context.trigger in ("T05", "T06") and number == _get_document_number(txa[13]):
        name += ("addendum", context.message_name)  # It must not overwrite what it adds to.
    written_at = context.read_clinical_time(txa[4], txa[6], txa[7])
    lines = [obx for obx in order.observations if is_readable(obx)]
    active_lines = [obx for obx in lines if order.resolve_status(obx) is not RecordStatus.RETRACTED]
    if context.trigger == "T11" or txa[19].keyword in ("CA", "OB") or (lines and not active_lines):
        if not number:
            raise InvalidInputError("TXA-12: needs the number of the document to be removed")
        return context.build_record(name, [], numbered=True, clinical_time=written_at)
    if not (text := clean_text(f"{_join_lines(active_lines)}\n{_read_comments(txa)}")):
        return Skipped("document with no plain text")
    known = (txa.split_repetitions(8)[-1], txa[7], *context.event_times)
    times = context.build_event_times((txa[4], txa[6], txa[7]), known)
    notes = _build_notes(text, title=txa[2].read_label() or None, **times)
    is_signed = txa[17].keyword in ("AU", "LA", "")
    standing = RecordStatus.FINAL if is_signed else RecordStatus.PRELIMINARY
    is_original = context.trigger in ("T01", "T02") and context.read_clinical_time(txa[4])
    return context.build_record(
        name,
        notes,
        standing,
        numbered=bool(number),
        clinical_time=written_at,
        time_tolerance=CORRECTION_TOLERANCE if is_original else None,
    )
