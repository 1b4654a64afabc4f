"""The segments of a visit as records: PV1, PR1, AL1 and IAM."""

from datetime import timedelta
from typing import Any

from aida_core.errors import InvalidInputError
from aida_core.validation import clean_text
from aida_history.formats.hl7.context import CORRECTION_TOLERANCE, Context, Name
from aida_history.formats.hl7.segments import Segment, Value, check_text_length
from aida_history.formats.hl7.values import format_obx_values, has_icd_code, is_readable
from aida_history.formats.markup import strip_html
from aida_history.formats.vocabulary import (
    CHIEF_COMPLAINT_CODES,
)
from aida_history.records import Converted, Record, RecordStatus, Skipped
from aida_preprocess.schema.code_systems import (
    ICD9_PROCEDURES,
    ICD10_PROCEDURES,
    resolve_code_system,
)
from aida_preprocess.schema.codes import ICD9, ICD10, resolve_system_alias
from aida_preprocess.schema.events import Event, Kind
from aida_preprocess.schema.missing_values import is_missing, is_none_known

NONE_KNOWN = '"none known" placeholder'

_ARRIVALS = {"A01", "A04"}
_MOVEMENTS = {"A02", "A03", "A06", "A07", "A09", "A10", "A12", "A13", "A17", "A21", "A22"}
CANCELLATIONS = {"A11", "A23"}
BOOKING_CANCELLATIONS = {"A27", "A38"}
_BOOKINGS = {"A05", "A14"}
PENDING = _BOOKINGS | BOOKING_CANCELLATIONS | {"A15", "A16", "A25", "A26"}
NON_VISIT_TRIGGERS = {f"A{number}" for number in (18, 24, 29, 30, 34, 35, 36, 37, *range(39, 52))}
_CLASSES = {"E": "Emergency", "I": "Inpatient", "O": "Outpatient", "B": "Obstetrics"}
_PROCEDURE_SYSTEMS = {ICD9: ICD9_PROCEDURES, ICD10: ICD10_PROCEDURES}
# How far a message's start time may be from a stored one of the same visit number. Beyond it, the
# number has been reused. Only an update of an open visit may move its start further.
_EVENT_TOLERANCE = timedelta(days=1)


def check_visit(context: Context) -> Skipped | None:
    """Return why the message describes no visit, or None if it describes one."""
    pv1, trigger = context.pv1, context.trigger
    if not context.is_adt or trigger in NON_VISIT_TRIGGERS:
        return Skipped("visit that this message only refers to")
    if trigger in _ARRIVALS | CANCELLATIONS:
        return None
    patient_class = pv1[2].keyword
    preadmitted = patient_class == "P" and trigger not in _MOVEMENTS and not pv1[45].first
    if trigger in PENDING or preadmitted:
        return Skipped("admission, transfer or discharge that has not happened")
    numbered = pv1[19].first and trigger in _MOVEMENTS | {"A08"}
    if patient_class == "N" or not (numbered or pv1[44].first or pv1[45].first):
        return Skipped("PV1 that describes no visit")
    return None


def get_discharge_fields(context: Context) -> tuple[Value, ...]:
    """Return the fields that hold the discharge time; none for a visit in progress."""
    if context.trigger == "A03":
        return context.pv1[45], *context.event_times
    is_discharged = context.pv1[45].first and context.trigger not in PENDING | {"A13"}
    return (context.pv1[45],) if is_discharged else ()


def build_visit_record(
    context: Context,
    name: Name,
    events: list[Event],
    standing: RecordStatus = RecordStatus.FINAL,
    sequence: int | None = None,
    **fields: Any,
) -> Record:
    """Build the record of a visit or of one of its parts."""
    is_arrival = context.trigger in _ARRIVALS
    is_event = is_arrival or bool(context.pv1[44].first and get_discharge_fields(context))
    opening = context.event_times if is_arrival or context.trigger in _BOOKINGS else ()
    return context.build_record(
        name,
        events,
        standing,
        sequence,
        numbered=bool(context.pv1[19].read_name()),
        shared_name=(*context.sender, *name),
        scope=("visit", *context.visit_name),
        clinical_time=context.read_clinical_time(context.pv1[44], *opening),
        time_tolerance=_EVENT_TOLERANCE if is_event else CORRECTION_TOLERANCE,
        **fields,
    )


def is_chief_complaint(context: Context, obx: Segment) -> bool:
    """Return whether `obx` holds the complaints of the visit that the message describes."""
    return (
        bool(context.pv1)
        and not CHIEF_COMPLAINT_CODES.isdisjoint([obx[3].first, obx[3].get(4)])
        and is_readable(obx)
        and not has_icd_code(obx)  # It often is the diagnosis itself.
        and not check_visit(context)
    )


def _read_complaints(context: Context) -> str | None:
    reason = context.pv2[3]
    # Words alone are the patient's complaint. A coded reason is often the diagnosis itself.
    texts = [] if is_coded(reason) else [reason.read_label()]
    for obx in context.complaints:
        if obx[11].keyword not in ("W", "D", "X"):
            texts += (strip_html(clean_text(text)) for text in format_obx_values(obx))
    return check_text_length("\n".join(dict.fromkeys(filter(None, texts))), "OBX-5") or None


def convert_visit(context: Context, pv1: Segment) -> Converted:
    if skipped := check_visit(context):
        return skipped
    name = ("visit", *context.visit_name)
    if context.trigger in CANCELLATIONS:
        return build_visit_record(context, name, [])
    complaints, discharge = _read_complaints(context), get_discharge_fields(context)
    event = Event(
        kind=Kind.VISIT,
        title=_CLASSES.get(pv1[2].keyword) or pv1[2].read_clean_text(2) or None,
        specialty=pv1[10].read_label() or None,
        text=complaints,
        other_ids=[other] if (other := pv1[50].read_name()) else None,
        **context.build_event_times((pv1[44], *discharge), discharge),
    )
    # A version replaces the whole visit, so one that leaves these out must not win by being later.
    has_start_time = bool(pv1[44].first) or context.trigger in _ARRIVALS
    completeness = 2 * has_start_time + bool(complaints or context.pv2[3].null)
    in_progress = False if discharge else pv1[2].keyword == "I" or None
    return build_visit_record(
        context, name, [event], sequence=completeness, visit_in_progress=in_progress
    )


def is_coded(reason: Value) -> bool:
    code = reason.first
    resembles_code = " " not in code and any(map(str.isdigit, code))
    return bool(reason.get(4) or (code and (reason.get(2) or reason.get(3) or resembles_code)))


def build_entry_name(
    context: Context, kind: str, entry_id: Value, content: str | None, *name_parts: str
) -> Name:
    """Name an entry by the sender's `entry_id` if it has one, else by its `content`."""
    if entry_id.first:
        name = (kind, *context.visit_name, entry_id.first)
        return *name, context.count_occurrence(*name)
    return kind, *context.visit_name, "", content or "", *name_parts


def convert_procedure(context: Context, pr1: Segment) -> Converted:
    fields = pr1[3].read_coding()
    fields["title"] = fields["title"] or pr1[4].read_clean_text() or None
    system = fields["system"] or resolve_code_system(pr1[2].read_name())
    # ICD's procedure codes look like its diagnoses, and must not be mapped as those.
    fields["system"] = _PROCEDURE_SYSTEMS.get(system or "", system)
    name = build_entry_name(
        context, "procedure", pr1[19], fields["code"] or fields["title"], pr1[5].first
    )
    if pr1[20].keyword == "D" or context.trigger in CANCELLATIONS:
        return build_visit_record(context, name, [])
    if is_none_known(**fields):
        return build_visit_record(context, name, [], skip_reason=NONE_KNOWN)
    if not (fields["code"] or fields["title"]):
        return Skipped("PR1 with no procedure")
    if context.trigger in PENDING:
        performed_at = context.read_first_time(pr1[5])
        if (
            not performed_at
            or not context.update_times.first
            or performed_at.first > context.update_times.first
        ):
            return Skipped("procedure that has not happened yet")
    times = context.build_event_times((pr1[5],))
    return build_visit_record(context, name, [Event(kind=Kind.PROCEDURE, **times, **fields)])


def build_allergy_record(
    context: Context, segment: Segment, allergen: str, events: list[Event], **fields: Any
) -> Record:
    """Build one record for each patient and allergen, shared by all visits."""
    name = ("allergy", allergen.upper())
    # An IAM entry is removed by its own action code, never by an AL1 list.
    scope = ("allergies", *context.sender) if segment.name == "AL1" else ()
    return context.build_record(
        name, events, shared_name=(*context.sender, *name), scope=scope, **fields
    )


def convert_allergy(context: Context, segment: Segment) -> Converted:
    fields = segment[3].read_coding(resolve_system_alias("rxnorm"))
    if not (fields["title"] or fields["system"]):  # Many write the allergen where its code goes.
        fields["code"], fields["title"] = None, fields["code"]
    allergen = fields["code"] or fields["title"]
    is_iam = segment.name == "IAM"
    is_removed = is_iam and (segment[6].keyword in ("D", "X") or segment[17].keyword in ("E", "I"))
    if is_removed and not allergen:
        raise InvalidInputError("IAM-3: needs the allergen that is to be removed")
    if is_removed or is_none_known(**fields):
        skip_reason = None if is_removed else NONE_KNOWN
        return build_allergy_record(context, segment, allergen, [], skip_reason=skip_reason)
    if not allergen or is_missing(fields["title"] or allergen):
        return Skipped(f"{segment.name} with no allergy")
    onset, reported = (segment[11], segment[13]) if is_iam else (segment[6], segment[6])
    times = context.build_event_times((onset, reported), (reported, *context.event_times))
    has_only_onset = not context.read_first_time(reported, *context.event_times)
    event = Event(kind=Kind.ALLERGY, **times, **fields)
    return build_allergy_record(
        context, segment, allergen, [event], estimate_known_at=has_only_onset
    )
