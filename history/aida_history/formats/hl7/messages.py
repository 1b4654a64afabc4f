"""HL7 v2 ADT, ORU and MDM messages as records."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from aida_core.errors import InvalidInputError
from aida_history.formats.hl7 import visits
from aida_history.formats.hl7.context import Context
from aida_history.formats.hl7.diagnoses import convert_diagnosis, convert_reason
from aida_history.formats.hl7.merges import MERGE_TRIGGERS, convert_merge
from aida_history.formats.hl7.patients import (
    AmbiguousPatientError,
    read_hl7_person,
    read_sending_facility,
    resolve_patient,
)
from aida_history.formats.hl7.results import (
    Order,
    convert_comments,
    convert_order,
    retract_observations,
)
from aida_history.formats.hl7.segments import INVALID_SEGMENT, Segment, parse
from aida_history.formats.hl7.snapshots import Entry, build_snapshots
from aida_history.formats.hl7.wire import split_messages
from aida_history.records import (
    Converted,
    Merge,
    Part,
    Record,
    Rejected,
    Site,
    Skipped,
    Version,
    build_merge_record,
)

__all__ = ["convert", "split_messages"]

_LINKS = {"A24", "A37"}


def convert(message: bytes, site: Site) -> list[Part]:
    """Return each segment's outcome. Comments and report lines share their parent's part."""
    try:
        msh, *segments = parse(message, _PARSED, site.encoding)
        kind = msh[9].keyword
        if kind == "ACK":
            return [(msh.location, Skipped("acknowledgement"))]
        if kind not in ("ADT", "ORU", "MDM"):
            reason = "MSH-9: only ADT, ORU and MDM messages are read"
            return [(msh.location, _reject_message(reason, msh, segments, site))]
        return list(_convert_segments(msh, segments, site))
    except InvalidInputError as error:
        return [("MSH 1", Rejected(str(error)))]


def _reject_message(reason: str, msh: Segment, segments: list[Segment], site: Site) -> Rejected:
    """Reject the whole message, with the identifiers of every patient in it."""
    with suppress(InvalidInputError):
        patients = [
            resolve_patient(segment, msh, site).identifiers
            for segment in segments
            if segment.name == "PID"
        ]
        return Rejected.from_identifiers(
            reason, [identifier for patient in patients for identifier in patient]
        )
    return Rejected(reason)


def _convert_segments(msh: Segment, segments: list[Segment], site: Site) -> Iterator[Part]:
    groups: list[list[Segment]] = [[]]
    for segment in segments:
        if segment.name == "PID":
            groups.append([])
        groups[-1].append(segment)
    header_segments, *patients = groups
    if not patients:
        raise InvalidInputError("PID: the message names no patient")
    yield from _reject_segments(header_segments, Rejected("PID: none comes before this segment"))
    evn = _find_segment("EVN", header_segments, msh)
    contexts = []
    for pid, *patient_segments in patients:
        try:
            patient = resolve_patient(pid, msh, site)
        except InvalidInputError as error:
            # Erasure finds the dead letter by these identifiers.
            identifiers = error.identifiers if isinstance(error, AmbiguousPatientError) else []
            rejection = Rejected.from_identifiers(str(error), identifiers)
            yield from _reject_segments([pid, *patient_segments], rejection)
            continue
        pv1, pv2 = (
            _find_segment("PV1", patient_segments, msh),
            _find_segment("PV2", patient_segments, msh),
        )
        contexts.append(context := Context(site, msh, evn, pid, pv1, pv2, patient))
        yield from _convert_patient_segments(context, [pid, *patient_segments])
    if contexts and contexts[0].is_adt and contexts[0].trigger in _LINKS:
        yield contexts[0].convert_segment(
            patients[-1][0], _convert_link, contexts[1:] if len(patients) == 2 else []
        )


def _find_segment(name: str, segments: list[Segment], msh: Segment) -> Segment:
    for segment in segments:
        if segment.name == name:
            return segment
    return msh.build_empty(name)


def _reject_segments(segments: list[Segment], rejection: Rejected) -> Iterator[Part]:
    for segment in segments:
        if segment.name in _READERS or segment.name in ("OBX", "TXA"):
            yield segment.location, rejection


def _convert_patient_segments(context: Context, segments: list[Segment]) -> Iterator[Part]:
    orc: Segment | None = None
    orders: list[Order] = []
    others: list[Segment] = []
    build_empty = context.msh.build_empty
    comment_target = segments[0]
    for segment in segments:
        name = segment.name
        if name == "NTE":
            comment_target.comments.append(segment)
        elif name == "ORC":
            orc, comment_target = segment, segment
            others.append(segment)
        elif name in ("OBR", "TXA"):
            orders.append(Order(comment_target := segment, orc))
            orc = None
        elif name == "OBX" and context.is_adt and _is_visit_complaint(context, segment):
            context.complaints.append(comment_target := segment)
        elif name == "OBX":
            orders = orders or [Order(build_empty("OBR"))]
            orders[-1].observations.append(comment_target := segment)
        elif name in _READERS:
            others.append(comment_target := segment)
    entries: list[Entry] = []
    for segment in others:
        if segment.name in _READERS:
            yield (part := context.convert_segment(segment, _READERS[segment.name]))
            entries.append((segment, part[1]))
        if segment.comments:
            yield from convert_comments(context, segment)
    yield from build_snapshots(context, entries)
    if context.complaints:
        yield from retract_observations(
            context, Order(build_empty("OBR"), None, context.complaints)
        )
    for obx in context.complaints:
        yield from convert_comments(context, obx)
    for order in orders:
        yield from convert_order(context, order)
    if context.trigger in MERGE_TRIGGERS and not any(other.name == "MRG" for other in others):
        yield context.pid.location, Rejected("MRG: a merge needs this segment", context.subject)


def _is_visit_complaint(context: Context, obx: Segment) -> bool:
    try:
        return visits.is_chief_complaint(context, obx)
    except InvalidInputError:  # It is rejected alone, as an observation.
        return False


def _convert_person(context: Context, pid: Segment) -> Converted:
    if context.trigger == "A29":
        return Skipped("deletion of a person, which is left to erasure")
    demographics = read_hl7_person(pid, context.patient)
    # Registration outranks a lab's copy, but a PID with only identifiers must not clear fields.
    is_registration = context.is_adt and bool(pid[7].first or pid[8].first)
    version = Version(int(is_registration), context.update_times.first)
    sender = next(iter(read_sending_facility(context.msh)), None)
    name = ("hl7 patient", *context.subject)
    return Record(
        name,
        context.subject,
        version,
        person=demographics,
        sender=sender,
        updated_until=context.update_times.last,
        unverified_aliases=context.patient.unverified,
    )


def _convert_link(context: Context, _: Segment, others: list[Context]) -> Converted:
    if not others:
        raise InvalidInputError("PID: a link needs two patients, each with an identifier")
    if others[0].subject == context.subject:
        return Skipped("link of a patient to the same identifier")
    merge = Merge(others[0].subject, context.subject)
    return build_merge_record(merge, context.update_times.first, undone=context.trigger == "A37")


def _convert_visit(context: Context, pv1: Segment) -> Converted:
    if pv1 is context.pv1 or not context.is_adt or context.trigger in ("A42", "A45"):
        return visits.convert_visit(context, pv1)
    raise InvalidInputError("PV1: a patient's second visit needs a PID of its own")


def _reject_unsupported(_: Context, segment: Segment) -> Converted:
    if segment.name == INVALID_SEGMENT:
        raise InvalidInputError("segment: this line does not start with a segment's name")
    raise InvalidInputError(f"{segment.name}: such segments are not read")


_SUPPORTED_READERS: dict[str, Callable[[Context, Segment], Converted]] = {
    "PID": _convert_person,
    "MRG": convert_merge,
    "PV1": _convert_visit,
    "PV2": convert_reason,
    "DG1": convert_diagnosis,
    "PR1": visits.convert_procedure,
    "AL1": visits.convert_allergy,
    "IAM": visits.convert_allergy,
}
_READERS = {
    **_SUPPORTED_READERS,
    **dict.fromkeys(
        [INVALID_SEGMENT, "PRB", "RXA", "RXD", "RXE", "RXG", "RXO"], _reject_unsupported
    ),
    **dict.fromkeys(
        ["ACC", "DB1", "PDA"], lambda *_: Skipped("accident, disability or death registration")
    ),
}
_PARSED = frozenset({*_SUPPORTED_READERS, "MSH", "EVN", "ORC", "OBR", "OBX", "NTE", "TXA"})
