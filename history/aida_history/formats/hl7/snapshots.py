"""What an ADT message retracts without naming it: omitted list entries, and a cancelled visit."""

from collections.abc import Iterator

from aida_history.formats.hl7.context import Context
from aida_history.formats.hl7.segments import INVALID_SEGMENT, Segment
from aida_history.formats.hl7.visits import (
    BOOKING_CANCELLATIONS,
    CANCELLATIONS,
    NON_VISIT_TRIGGERS,
    build_allergy_record,
    build_visit_record,
)
from aida_history.records import Converted, Part, Record, Rejected, build_snapshot
from aida_preprocess.schema.events import Kind

Entry = tuple[Segment, Converted]


def build_snapshots(context: Context, entries: list[Entry]) -> Iterator[Part]:
    """Yield the snapshots that follow from `entries`, a patient's segments and their records."""
    if not context.is_adt or context.trigger in NON_VISIT_TRIGGERS:
        return
    by_name: dict[str, list[Entry]] = {}
    for entry in entries:
        by_name.setdefault(entry[0].name, []).append(entry)
    if context.trigger in CANCELLATIONS | BOOKING_CANCELLATIONS:
        kind = None if context.trigger in CANCELLATIONS else Kind.DIAGNOSIS
        yield context.convert_segment(context.pv1, _build_visit_snapshot, kind, [])
        return
    if INVALID_SEGMENT in by_name:  # The damaged line may be an entry of either list.
        return
    diagnoses, allergies = by_name.get("DG1", []), by_name.get("AL1", [])
    has_action_codes = any(dg1[21].first for dg1, _ in diagnoses)
    if not has_action_codes and (members := _list_members(diagnoses)) is not None:
        yield context.convert_segment(
            diagnoses[0][0], _build_visit_snapshot, Kind.DIAGNOSIS, members
        )
    if "IAM" not in by_name and (members := _list_members(allergies)) is not None:
        template = build_allergy_record(context, allergies[0][0], "", [])
        yield allergies[0][0].location, build_snapshot(template, Kind.ALLERGY, members)


def _build_visit_snapshot(
    context: Context, _: Segment, kind: Kind | None, members: list[Record]
) -> Record:
    template = build_visit_record(context, ("visit", *context.visit_name), [])
    return build_snapshot(template, kind, members)


def _list_members(entries: list[Entry]) -> list[Record] | None:
    """Return the records of a complete list, or None if `entries` do not state one."""
    if any(isinstance(converted, Rejected) for _, converted in entries):
        return None
    records = [converted for _, converted in entries if isinstance(converted, Record)]
    if members := [record for record in records if record.events]:
        return members
    # The null value and "none known" empty a list. A blank segment or "no information" does not.
    is_emptied = any(
        segment[1].null
        or segment[3].null
        or (isinstance(converted, Record) and "info" not in segment[3].read_unsplit().lower())
        for segment, converted in entries
    )
    return [] if is_emptied else None
