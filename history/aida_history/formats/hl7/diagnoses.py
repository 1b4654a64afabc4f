"""Coded diagnoses in HL7 v2: DG1 segments and the coded reason in PV2."""

import re
from dataclasses import replace

from aida_history.formats.hl7.context import Context
from aida_history.formats.hl7.segments import Segment, Value
from aida_history.formats.hl7.visits import (
    BOOKING_CANCELLATIONS,
    CANCELLATIONS,
    NONE_KNOWN,
    PENDING,
    build_entry_name,
    build_visit_record,
    check_visit,
    get_discharge_fields,
    is_coded,
)
from aida_history.formats.values import Fields
from aida_history.records import Converted, RecordStatus, Skipped
from aida_preprocess.schema.code_systems import normalize_name
from aida_preprocess.schema.codes import ICD10, ParsedDiagnosis, parse_diagnosis
from aida_preprocess.schema.events import Event, Kind
from aida_preprocess.schema.missing_values import is_none_known
from aida_preprocess.schema.number_parsing import parse_number

_MAX_RANK = 32_767

# Stored record keys are hashed from these. They must not follow changes to `parse_diagnosis`.
_KEY_SYSTEM = re.compile(
    r"I10(C|CM)?|ICD10(CM)?|(URNOID)?2168401113883(63|690)|HTTPHL7ORGFHIRSIDICD10.*"
)
_KEY_CODE = re.compile(r"([A-Z][0-9][0-9A-Z])[.,]?([0-9A-Z]{0,4})[*+†]?")
_KEY_HOMOGLYPHS = str.maketrans("АВСЕНКМОРТХ", "ABCEHKMOPTX")


def _format_key_code(value: Value, coding_method: str) -> str:
    """Return the code of `value` as it appears in a record's name, with any markers."""
    codings = [(value.get(start), value.get(start + 2)) for start in (1, 4) if value.get(start)]
    icd10_codings = (
        coding for coding in codings if _KEY_SYSTEM.fullmatch(normalize_name(coding[1]))
    )
    code, system = next(icd10_codings, codings[0] if codings else ("", ""))
    match = _KEY_CODE.fullmatch(code.upper().translate(_KEY_HOMOGLYPHS))
    if match and _KEY_SYSTEM.fullmatch(normalize_name(system or coding_method or "I10")):
        return ".".join(filter(None, match.groups()))
    return code


def _read_diagnosis(
    value: Value, coding_method: str = "", description: str = ""
) -> tuple[Fields, ParsedDiagnosis]:
    fields = value.read_coding(ICD10)
    fields["title"] = fields["title"] or description or None
    if not fields["code"]:
        return fields, ParsedDiagnosis("", "")
    # The system as written names the national variant, which decides what a final letter means.
    system = value.read_name(value.select_coding(ICD10) + 2) or coding_method
    parsed = parse_diagnosis(fields["code"], system or None)
    return fields | {"system": parsed.system or None, "code": parsed.code}, parsed


def _get_skip_reason(fields: Fields, parsed: ParsedDiagnosis) -> str | None:
    if parsed.is_excluded:
        return "diagnosis that is marked as excluded"
    return NONE_KNOWN if is_none_known(**fields) else None


def _read_rank(priority: Value) -> int | None:
    """Read DG1-15, where 0 means unranked. German senders write 1.2 for a second principal code."""
    rank = parse_number(priority.first, priority.field, ".")
    return int(rank) if rank is not None and 1 <= rank <= _MAX_RANK else None


def convert_reason(context: Context, pv2: Segment) -> Converted:
    if skipped := check_visit(context):
        return skipped
    name = ("reason", *context.visit_name)
    if context.trigger in CANCELLATIONS or pv2[3].null:
        return build_visit_record(context, name, [])
    if not is_coded(pv2[3]):
        return Skipped("PV2 with no coded reason")
    fields, parsed = _read_diagnosis(pv2[3])
    if skip_reason := _get_skip_reason(fields, parsed):
        return build_visit_record(context, name, [], skip_reason=skip_reason)
    times = context.build_event_times(
        (context.pv1[44],), get_discharge_fields(context) or context.event_times
    )
    return build_visit_record(context, name, [Event(kind=Kind.REASON, **times, **fields)])


def convert_diagnosis(context: Context, dg1: Segment) -> Converted:
    fields, parsed = _read_diagnosis(dg1[3], dg1[2].read_name(), dg1[4].read_clean_text())
    content = _format_key_code(dg1[3], dg1[2].first) or fields["title"]
    name = build_entry_name(context, "diagnosis", dg1[20], content)
    if dg1[21].keyword == "D" or context.trigger in CANCELLATIONS | BOOKING_CANCELLATIONS:
        return build_visit_record(context, name, [])
    if skip_reason := _get_skip_reason(fields, parsed):
        return build_visit_record(context, name, [], skip_reason=skip_reason)
    if not content:
        return Skipped("DG1 with no diagnosis")
    stage, discharge = dg1[6].keyword[:1], get_discharge_fields(context)
    is_final = stage in ("F", "D") or (stage not in ("A", "W") and bool(discharge))
    is_final = is_final and context.trigger not in PENDING
    admission = context.pv1[44]
    diagnosed_at = (dg1[5], *context.event_times)
    if is_final and discharge:
        known_times = [discharge, (dg1[5],)]
    elif is_final and context.pv1[2].keyword == "I":
        known_times = [context.event_times, diagnosed_at]
    else:
        known_times = [diagnosed_at]
    fields |= context.build_event_times((dg1[5], admission), (admission,), *known_times)
    fields |= {"kind": Kind.DIAGNOSIS, "provisional": not is_final or parsed.is_provisional}
    events = [Event(**fields, rank=_read_rank(dg1[15]))]
    if parsed.manifestation:
        events.append(replace(events[0], code=parsed.manifestation, rank=None))
    # Later messages repeat the admitting diagnosis, which must not undo the same one made final.
    standing = RecordStatus.FINAL if is_final else RecordStatus.PRELIMINARY
    sequence = None if dg1[20].first else int(is_final)
    return build_visit_record(context, name, events, standing, sequence)
