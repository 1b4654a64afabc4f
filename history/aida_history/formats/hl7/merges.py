"""MRG segments: which prior identifier, if any, is merged into the message's patient."""

from aida_core.errors import InvalidInputError
from aida_history.formats.hl7.context import Context
from aida_history.formats.hl7.patients import PatientNumber, read_numbers, resolve_number
from aida_history.formats.hl7.segments import Segment
from aida_history.records import Converted, Identifier, Merge, Skipped, build_merge_record

MERGE_TRIGGERS = {"A18", "A30", "A34", "A36", "A39", "A40", "A46", "A47", "A48"}

_PID_FIELD_BY_MRG_FIELD = {1: 3, 4: 2, 2: 4}


def convert_merge(context: Context, mrg: Segment) -> Converted:
    is_merge = context.trigger in MERGE_TRIGGERS
    priors = {field: read_numbers(mrg, (field,), context.site) for field in _PID_FIELD_BY_MRG_FIELD}
    if is_merge and not any(priors.values()):
        raise InvalidInputError("MRG-1: needs the prior patient's record number")
    candidates: list[Identifier] = []
    unpaired_fields: list[int] = []
    for field, numbers in priors.items():
        current_numbers = read_numbers(context.pid, (_PID_FIELD_BY_MRG_FIELD[field],), context.site)
        # As in PID, only the first number may be of unknown type, or have no authority.
        additional = [n for n in numbers[1:] if n.is_record_number and n.type and n.issuers]
        for prior in numbers[:1] + additional:
            current = _find_counterpart(context, prior, current_numbers)
            if current is None:
                unpaired_fields.append(field)
            elif current in context.patient.record_numbers:
                candidates += _resolve_prior(context, prior, current)
    current_identifiers = context.patient.identifiers
    retired = min(
        candidates,
        key=lambda prior: (prior in current_identifiers, prior == context.subject),
        default=None,
    )
    if retired and (retired != context.subject if is_merge else retired not in current_identifiers):
        if is_merge:
            record = build_merge_record(Merge(retired, context.subject), context.update_times.first)
            record.updated_until = context.update_times.last
            return record
        raise InvalidInputError(
            "MRG-1: a move of a visit or an account to another patient can't be applied;"
            " its events are still stored for the prior patient"
        )
    if unpaired_fields:
        field = unpaired_fields[0]
        raise InvalidInputError(
            f"MRG-{field}: PID-{_PID_FIELD_BY_MRG_FIELD[field]} has no identifier of the same type"
            " and authority, so no patients were merged"
        )
    return Skipped("change of an account, a visit or an identifier that is no record number")


def _find_counterpart(
    context: Context, prior: PatientNumber, current_numbers: list[PatientNumber]
) -> PatientNumber | None:
    """Return the number in `current_numbers` that replaces `prior`."""
    issuers = {identifier.issuer for identifier in _resolve(context, prior)}
    same_authority = [
        current
        for current in current_numbers
        if not prior.issuers
        or not issuers.isdisjoint(identifier.issuer for identifier in _resolve(context, current))
    ]
    # An unchanged number first, then one of the same type, then one whose type is not stated.
    compatible = [
        current
        for current in same_authority
        if current.series == prior.series
        or (not current.type and prior.is_record_number)
        or (not prior.type and (current.is_record_number or current.value == prior.value))
    ]
    if compatible and not (prior.issuers or prior.type):
        return next((n for n in compatible if n.value == prior.value), compatible[0])
    if compatible:
        return min(compatible, key=lambda n: (n.value != prior.value, n.series != prior.series))
    if same_authority or not current_numbers:
        return None
    first = current_numbers[0]  # A merge across authorities.
    return first if prior.is_record_number or prior.type == first.type == "" else None


def _resolve(context: Context, number: PatientNumber) -> list[Identifier]:
    return resolve_number(number, context.msh, context.site)


def _resolve_prior(
    context: Context, prior: PatientNumber, current: PatientNumber
) -> list[Identifier]:
    """Return the identifiers of `prior`. Some senders name the authority in PID alone."""
    if prior.issuers:
        return _resolve(context, prior)
    return _resolve(context, prior._replace(issuers=current.issuers))[:1]
