"""The coded entries of a CDA section as events. The sets of codes here are model-written."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, tzinfo
from typing import Any

from aida_core.errors import InvalidInputError
from aida_history.formats.cda import values
from aida_history.formats.cda.header import Visit
from aida_history.formats.cda.narrative import Narrative
from aida_history.formats.cda.rank import RANK_CODE, RANKED_DIAGNOSIS_CODES, read_rank
from aida_history.formats.cda.sections import VISIT_FIELDS, Role
from aida_history.formats.cda.values import Period
from aida_history.formats.cda.xml import (
    ABSENT,
    Element,
    find_child,
    find_children,
    get_attribute,
    get_code,
    get_tag,
    get_template_ids,
)
from aida_history.formats.diagnoses import expand_diagnosis
from aida_history.formats.times import Span
from aida_history.formats.values import Fields, normalize_title, split_text
from aida_history.formats.vocabulary import CHIEF_COMPLAINT_CODES, DIAGNOSIS_CODES
from aida_history.records import Rejected, Skipped
from aida_preprocess.schema.code_systems import ICD9, ICD10, LOINC, resolve_code_system
from aida_preprocess.schema.events import Event, Kind
from aida_preprocess.schema.missing_values import is_missing, is_none_known

WITHDRAWN = Skipped("entry that was withdrawn")
OTHER_SUBJECT = Skipped("about a relative or someone else")
NO_INFORMATION = Skipped("entry with a nullFlavor")
_NONE_KNOWN = Skipped("entry that states that none is known")
_IN_NARRATIVE = Skipped("entry that is kept as its section's text")
_NEGATED = Skipped("entry that is negated or refuted")
_NOT_DONE = Skipped("entry that has not happened")
_EMPTY = Skipped("entry with no content of its own")

_ACTS = {"act", "encounter", "observation", "organizer", "procedure", "substanceAdministration"}
_DIAGNOSES = (Role.PROBLEMS, Role.PAST_PROBLEMS, Role.FINAL_DIAGNOSES, Role.WORKING_DIAGNOSES)
_REFUTED = {"refuted", "entered-in-error", "410516002", "410594000", "723511001"}
_SUSPECTED = {"unconfirmed", "provisional", "differential", "415684004", "410590009", "410592001"}
_FAMILY_HISTORY_CODES = {"10157-6", "57177007", "281666001", "416471007"}
# Codes that give only the statement's type: "problem", "finding", "complaint".
_STATEMENT_TYPES = {
    "ASSERTION",
    "55607006",
    "64572001",
    "404684003",
    "409586006",
    "418799008",
    "282291009",
}
# Types of allergy, which name no substance.
_ALLERGY_TYPES = {
    *("419199007", "420134006", "418038007", "419511003", "418471000"),
    *("416098002", "414285001", "59037007", "235719002", "ASSERTION"),
}
# Codes and templates of a problem's or an allergy's modifiers: its severity, status, priority,
# prognosis or reaction, the age at its onset.
_MODIFIERS = {
    *("SEV", "33999-4", "11323-3", "82606-5", "225773000", "75328-5", "445518008", RANK_CODE),
    *(f"22.4.{number}" for number in (5, 6, 8, 9, 28, 31, 64, 113, 143, 145)),
}

Outcome = list[Event] | Skipped | Rejected


@dataclass(frozen=True)
class Context:
    """What a statement inherits from its document, its section and its enclosing acts."""

    zone: tzinfo
    narrative: Narrative
    written: Span
    visit: Visit | None
    role: Role = Role.OTHER
    narrated: bool = False  # Its section has a text.
    authored: datetime | None = None
    time: Period | None = None
    rank: int | None = None
    labs_without_author: list[Event] = field(default_factory=list)  # Of the whole document.

    def build_event(
        self, kind: Kind, time: Period | None, is_in_visit: bool, **fields: Any
    ) -> Event:
        occurred = time.start.first if time else self.written.first
        known = self.compute_known_at(time.last if time else occurred)
        if time and kind in (Kind.LAB, Kind.VITAL):
            # A vital sign is known when it is measured; a lab only when its author releases it.
            known = max(
                time.last, self.authored if kind is Kind.LAB and self.authored else occurred
            )
        common_fields: Fields = {
            "kind": kind,
            "occurred_at": occurred,
            "known_at": max(known, occurred),
            "encounter_id": self.visit.names[0] if self.visit and is_in_visit else None,
        }
        event = Event(**common_fields | fields)
        if kind is Kind.LAB and not self.authored:
            self.labs_without_author.append(event)
        return event

    def compute_known_at(self, ended: datetime) -> datetime:
        """Return a known time not before `ended`, which is capped at the document's time."""
        return max(self.authored or self.written.last, min(ended, self.written.last))

    def is_during_visit(self, time: Period | None) -> bool:
        return bool(self.visit and self.visit.contains_start(time))


def read_entry(entry: Element, context: Context) -> list[tuple[Element, Outcome]]:
    """Return the outcome of each statement in `entry`. An organizer may hold many."""
    acts = [element for element in entry if get_tag(element) in _ACTS]
    outcomes = [outcome for act in acts for outcome in _read_statement(act, context)]
    return outcomes or [(entry, _IN_NARRATIVE if context.narrated else _EMPTY)]


def _read_statement(act: Element, context: Context) -> Iterator[tuple[Element, Outcome]]:
    if reason := _get_skip_reason(act, context.role):
        yield act, reason
        return
    template_ids, role = get_template_ids(act), context.role
    if template_ids & {"22.4.26", "22.4.27"}:
        role = Role.VITALS
    elif template_ids & {"22.4.1", "22.4.2"} and role is not Role.VITALS:
        role = Role.RESULTS
    written = values.read_author_time(act, context.zone) or context.authored
    context = replace(context, role=role, authored=written, rank=read_rank(act) or context.rank)
    try:
        if get_tag(act) == "encounter":
            yield from _convert_encounter(act, context)
        elif statements := _find_grouped_acts(act, role):
            if get_tag(act) == "organizer":
                context = replace(context, time=_read_inherited_time(act, statements, context))
            for statement in statements:
                yield from _read_statement(statement, context)
        else:
            yield act, _convert_statement(act, context)
    except InvalidInputError as error:
        yield act, Rejected(f"{get_tag(act)}/{error}")


def _get_skip_reason(act: Element, role: Role) -> Skipped | None:
    status, mood = get_code(act, "statusCode").lower(), get_attribute(act, "moodCode").upper()
    if status in ("nullified", "obsolete"):
        return WITHDRAWN
    if act.get("nullFlavor"):
        return NO_INFORMATION
    if (
        role is Role.FAMILY
        or find_child(act, "subject") is not ABSENT
        or get_code(act) in _FAMILY_HISTORY_CODES
    ):
        return OTHER_SUBJECT
    negations = (value for name, value in act.items() if name.lower().endswith("negationind"))
    if any(value.strip().lower() in ("true", "1") for value in negations):
        return _NEGATED
    # On a list of drugs, an intended one is a prescription.
    is_prescribed = role is Role.MEDICATIONS and mood in ("INT", "RQO")
    if status == "cancelled" or (mood not in ("EVN", "") and not is_prescribed):
        return _NOT_DONE
    procedure = get_tag(act) == "procedure" or role is Role.PROCEDURES
    return _NOT_DONE if procedure and status in ("new", "held", "aborted") else None


def _find_related_acts(act: Element, *relations: str) -> list[Element]:
    links = find_children(act, "entryRelationship")
    return [
        statement
        for link in links
        if get_attribute(link, "typeCode") in relations
        and get_attribute(link, "negationInd") != "true"
        for statement in link
        if get_tag(statement) in _ACTS
    ]


def _find_grouped_acts(act: Element, role: Role) -> list[Element]:
    """Return the statements that an organizer or a wrapper act, such as a concern, groups."""
    if get_tag(act) == "organizer":
        return [
            statement
            for statement in find_children(act, "component/*")
            if get_tag(statement) in _ACTS
        ]
    is_wrapper = get_tag(act) == "act" and role is not Role.PROCEDURES
    statements = _find_related_acts(act, "SUBJ", "COMP", "") if is_wrapper else []
    return [statement for statement in statements if not _is_modifier(statement)]


def _is_modifier(act: Element) -> bool:
    return not _MODIFIERS.isdisjoint((get_code(act), *get_template_ids(act)))


def _read_inherited_time(
    organizer: Element, statements: list[Element], context: Context
) -> Period | None:
    try:
        return values.read_period(organizer, context.zone) or context.time
    except InvalidInputError:
        if any(find_child(statement, "effectiveTime") is ABSENT for statement in statements):
            raise
        return None


def _convert_statement(act: Element, context: Context) -> Outcome:
    name, role = get_tag(act), context.role
    if name == "substanceAdministration":
        product = find_child(act, "consumable/manufacturedProduct")
        drug = next(
            (element for element in product if get_tag(element).startswith("manufactured")), ABSENT
        )
        return _convert_concept(Kind.MEDICATION, act, _read_concept(act, drug, context), context)
    if name == "procedure" or (role is Role.PROCEDURES and name != "organizer"):
        return _convert_concept(Kind.PROCEDURE, act, _read_concept(act, act, context), context)
    if name == "observation":
        if get_code(act) in CHIEF_COMPLAINT_CODES and role not in VISIT_FIELDS:
            return _convert_observation(act, context)
        if role in _DIAGNOSES and not _is_modifier(act):
            return _convert_diagnosis(act, context)
        if role is Role.ALLERGIES and not _is_modifier(act):
            return _convert_allergy(act, context)
        if role in (Role.RESULTS, Role.VITALS) or not context.narrated:
            return _convert_observation(act, context)
    return _IN_NARRATIVE if context.narrated else _EMPTY


def _read_concept(act: Element, element: Element, context: Context, preferred: str = "") -> Fields:
    """Read the concept of `element`, a value, act or entity. The title defaults to `act`'s text."""
    concept = element if get_tag(element) == "value" else find_child(element, "code")
    fields = values.read_concept(concept, context.narrative, preferred)
    # Beside a null concept, the act's text is a remark such as "No information".
    texts = () if values.is_null(concept) else (concept, find_child(act, "text"))
    for source in (find_child(element, "name"), *texts):
        fields["title"] = fields["title"] or normalize_title(context.narrative.resolve_text(source))
    return fields


def _check_concept(fields: Fields) -> Skipped | None:
    """Return why `fields` name no diagnosis, allergen, drug or procedure, if they do not."""
    if is_none_known(fields["system"], fields["code"], fields["title"]):
        return _NONE_KNOWN
    return _EMPTY if not fields["code"] and is_missing(fields["title"] or "") else None


def _convert_concept(kind: Kind, act: Element, fields: Fields, context: Context) -> Outcome:
    if skipped := _check_concept(fields):
        return skipped
    time = values.read_period(act, context.zone, with_end=kind is Kind.PROCEDURE) or context.time
    return [context.build_event(kind, time, context.is_during_visit(time), **fields)]


def _collect_value_codes(observation: Element) -> set[str]:
    """Return the codes of the value, of its qualifiers and of related status observations."""
    remarks = _find_related_acts(observation, "REFR", "SUBJ", "COMP")
    elements = (
        *find_children(observation, "value"),
        *find_children(observation, "value/qualifier/value"),
        *(find_child(related, "value") for related in remarks),
    )
    return {values.get_non_null_attribute(element, "code").lower() for element in elements}


def _is_denied(remarks: set[str]) -> bool:
    return bool(remarks & _REFUTED) or any(is_none_known(None, code, None) for code in remarks)


def _convert_allergy(observation: Element, context: Context) -> Outcome:
    if _is_denied(_collect_value_codes(observation)):
        return _NEGATED
    substance = find_child(observation, "participant/participantRole/playingEntity")
    fields = _read_concept(observation, substance, context)
    if not (fields["code"] or fields["title"]):
        fields = _read_concept(observation, find_child(observation, "value"), context)
        if values.is_null(find_child(substance, "code")) and fields["code"] in _ALLERGY_TYPES:
            return NO_INFORMATION
    return _convert_concept(Kind.ALLERGY, observation, fields, context)


def _convert_diagnosis(observation: Element, context: Context) -> Outcome:
    remarks, value = _collect_value_codes(observation), find_child(observation, "value")
    if _is_denied(remarks) or get_attribute(value, "value") == "false":
        return _NEGATED
    if remarks & _FAMILY_HISTORY_CODES:
        return OTHER_SUBJECT
    # Plain CDA may name the disease in `code`, where C-CDA says only "problem".
    code_concept = values.read_concept(find_child(observation, "code"), context.narrative)
    is_in_code = (
        code_concept["code"]
        and code_concept["code"] not in _STATEMENT_TYPES
        and code_concept["system"] != LOINC
    )
    is_in_code = is_in_code and (value is ABSENT or get_attribute(value, "value") == "true")
    fields = _read_concept(observation, observation if is_in_code else value, context, ICD10)
    if skipped := _check_concept(fields):
        return skipped
    onset, role = values.read_period(observation, context.zone, with_end=False), context.role
    # A problem list also holds old problems. Only one that began at this visit is its diagnosis.
    is_new = role is Role.PROBLEMS and context.is_during_visit(onset) and not (onset and onset.end)
    is_in_visit = is_new or role in (Role.FINAL_DIAGNOSES, Role.WORKING_DIAGNOSES)
    is_uncertain = bool(remarks & _SUSPECTED) or get_code(observation, "uncertaintyCode") == "U"
    events = [
        context.build_event(Kind.DIAGNOSIS, onset or context.time, is_in_visit, **diagnosis)
        for diagnosis in expand_diagnosis(fields)
    ]
    for event in events:
        event.provisional |= is_uncertain or role is Role.WORKING_DIAGNOSES
        event.rank = context.rank if event.encounter_id else None
        if context.time:
            event.known_at = max(event.known_at, context.compute_known_at(context.time.last))
        if role is Role.FINAL_DIAGNOSES:
            ended = context.visit.span.last if context.visit else context.written.last
            event.known_at = max(event.known_at, context.compute_known_at(ended))
    return events or _NEGATED


def _convert_observation(observation: Element, context: Context) -> Outcome:
    value, narrative = find_child(observation, "value"), context.narrative
    fields = values.read_concept(find_child(observation, "code"), narrative, LOINC)
    result = values.read_value(value, narrative)
    if not (fields["code"] or fields["title"]):
        fields["title"] = normalize_title(narrative.resolve_text(find_child(observation, "text")))
    elif value is ABSENT:
        result = {"text": narrative.resolve_text(find_child(observation, "text"))}
    text = result.pop("text", None)
    kind = {Role.RESULTS: Kind.LAB, Role.VITALS: Kind.VITAL}.get(context.role, Kind.NOTE)
    # An observation that states a diagnosis is no measurement, and its own visit must not see it.
    systems = (
        resolve_code_system(coding["system"] or "") or "" for coding in values.read_codings(value)
    )
    if fields["code"] in DIAGNOSIS_CODES or any(s.startswith((ICD10, ICD9)) for s in systems):
        kind = Kind.NOTE
        if fields["code"] in CHIEF_COMPLAINT_CODES:
            fields |= {"system": None, "code": None}
    elif fields["code"] in CHIEF_COMPLAINT_CODES:  # The store makes it its visit's complaints.
        kind, fields["code"] = Kind.NOTE, "8661-1"
    if kind is Kind.NOTE and result.get("value") is not None:
        text = f"{result.get('comparator') or ''}{result['value']:g} {result.get('unit') or ''}"
    elif kind is not Kind.NOTE:
        has_value = bool(text) or result.get("value") is not None
        fields |= values.read_interpretation(observation, has_value=has_value)
        text = fields.pop("text") or text
        fields |= result | values.read_reference_range(observation, result.get("unit"), narrative)
    if not text and (kind is Kind.NOTE or not (fields["code"] or fields["title"] or result)):
        return _EMPTY
    time = values.read_period(observation, context.zone) or context.time
    is_in_visit = context.is_during_visit(time) or (time is None and fields["code"] == "8661-1")
    chunks = split_text(text or "") or [""]
    return [
        context.build_event(kind, time, is_in_visit, **fields, text=chunk or None)
        for chunk in chunks
    ]


def _convert_encounter(encounter: Element, context: Context) -> Iterator[tuple[Element, Outcome]]:
    time, visit = values.read_period(encounter, context.zone), context.visit
    has_visit_id = visit and not visit.ids.isdisjoint(values.read_ids(encounter))
    if visit and has_visit_id and (time is None or visit.contains_start(time)):
        yield encounter, Skipped("entry for the document's own visit")
        context = replace(context, role=Role.FINAL_DIAGNOSES, time=time)
    else:
        # It gets no id and so no label: a later summary can't show what was known at that visit.
        name = _read_concept(encounter, encounter, context)["title"]
        event = context.build_event(Kind.VISIT, time, False, title=name)
        yield encounter, [event] if time or name else _EMPTY
        context = replace(context, role=Role.PAST_PROBLEMS, time=time)
    for statement in _find_related_acts(encounter, "SUBJ", "COMP", "REFR"):
        if get_template_ids(statement) & {"22.4.80", "22.4.4"} or get_code(statement) in (
            *DIAGNOSIS_CODES,
            *RANKED_DIAGNOSIS_CODES,
        ):
            yield from _read_statement(statement, context)
    for statement in _find_related_acts(encounter, "RSON"):
        for act, outcome in _read_statement(statement, context):
            for event in outcome if isinstance(outcome, list) else ():
                if event.kind is Kind.DIAGNOSIS:
                    event.kind, event.rank = Kind.REASON, None
            yield act, outcome
