"""Convert a hook's resources to an open visit, rejecting those of any other patient."""

from dataclasses import dataclass, field, replace

from aida_core.errors import InvalidInputError
from aida_gateway.http.cds import messages
from aida_gateway.http.cds.messages import Hook, Json
from aida_gateway.http.cds.notes import extract_note_sections
from aida_gateway.http.cds.resources import ResourceLoader
from aida_gateway.http.cds.settings import FhirServer
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.fhir.references import Context, normalize_base_url
from aida_history.formats.fhir.resources import (
    OPEN_ENCOUNTER_STATUSES,
    convert,
    is_retracted,
    list_replaced_documents,
)
from aida_history.formats.fhir.values import decode_attachments
from aida_history.formats.markup import convert_html_to_lines
from aida_history.records import Record, Site
from aida_preprocess.schema.codes import Code, normalize_diagnosis_code
from aida_preprocess.schema.events import Event

MAX_NOTES_TEXT = 1_000_000


@dataclass
class OpenVisit:
    patient: Record
    encounter: Event
    order_reasons: list[Code]
    texts: dict[str, list[str]] = field(default_factory=dict)  # By the Predict request's fields.
    unread_notes: int = 0

    def join_text(self, name: str) -> str:
        """Join the sections of field `name`, deduplicating text copied between notes."""
        return "\n".join(dict.fromkeys(self.texts.get(name, ())))


def open_visit(hook: Hook, server: FhirServer | None, site: Site) -> OpenVisit | None:
    """Return the hook's visit, or None if it has no open encounter."""
    hook_context, authorization = hook.context, hook.fhir_authorization
    if authorization and authorization.patient not in (None, hook_context.patient_id):
        raise InvalidInputError("fhirAuthorization.patient: is not context.patientId")
    if not hook_context.encounter_id:
        return None
    if server and server.issuer:
        site = replace(site, issuer=server.issuer, issuer_chosen=True)
    base_url = normalize_base_url(server.url if server else hook.fhir_server or "")
    context = Context(site, source_base_url=base_url)
    resources = ResourceLoader(hook, server)
    patient = _convert_to_record(
        _load_by_id(resources, "patient", hook_context.patient_id), context, "patient"
    )
    resource = _load_by_id(resources, "encounter", hook_context.encounter_id)
    encounter = fhir.parse_element(fhir.Encounter, resource)
    _check_patient(encounter, patient, context, "prefetch.encounter")
    ended = encounter.period and encounter.period.end
    if encounter.status not in OPEN_ENCOUNTER_STATUSES and (encounter.status != "unknown" or ended):
        return None
    # The first event is the visit, and its text has only the reasons that bear no code.
    event = _convert_to_record(resource, context, "encounter").events[0]
    visit = OpenVisit(patient, event, _read_order_reasons(hook, patient, context))
    visit.texts["complaints"] = [event.text] if event.text else []
    _add_notes(visit, resources, context)
    return visit


def _load_by_id(resources: ResourceLoader, key: str, resource_id: str) -> Json:
    resource = resources.load_resource(key, key.title())
    if str(fhir.parse_element(fhir.Resource, resource).id) != resource_id:
        raise InvalidInputError(f"prefetch.{key}: is another {key} than context.{key}Id")
    return resource


def _convert_to_record(resource: Json, context: Context, key: str) -> Record:
    result = convert(resource, context)
    if isinstance(result, Record) and (result.person or result.events):
        return result
    raise InvalidInputError(f"prefetch.{key}: {getattr(result, 'reason', 'is retracted')}")


def _check_patient(
    resource: fhir.Clinical, patient: Record, context: Context, field_path: str
) -> None:
    reference = resource.subject or resource.patient
    if not reference or context.resolve_patient(reference) not in patient.identifiers:
        raise InvalidInputError(f"{field_path}: is not of the patient in context.patientId")


def _add_notes(visit: OpenVisit, resources: ResourceLoader, context: Context) -> None:
    notes = [
        fhir.parse_element(messages.Note, resource)
        for resource in resources.search("notes", "DocumentReference")
    ]
    names = {visit.encounter.encounter_id, *(visit.encounter.other_ids or ())}
    for note in notes:
        _check_patient(note, visit.patient, context, "prefetch.notes")
        if names.isdisjoint(
            map(context.resolve_encounter, note.context.encounter if note.context else ())
        ):
            raise InvalidInputError(
                "prefetch.notes: is not of the encounter in context.encounterId"
            )
    notes = [note for note in notes if not is_retracted(note)]
    replaced_names = {name for note in notes for name in list_replaced_documents(note, context)}
    character_count = 0
    for note in sorted(notes, key=lambda note: note.date or ""):
        if context.get_record_name("DocumentReference", str(note.id)) in replaced_names:
            continue
        attachments = (resources.load_attachment(content.attachment) for content in note.content)
        text = next(
            filter(
                None,
                (
                    decode_attachments([attachment], convert_html_to_lines)
                    for attachment in attachments
                ),
            ),
            "",
        )
        if (character_count := character_count + len(text)) > MAX_NOTES_TEXT:
            raise InvalidInputError(f"prefetch.notes: more than {MAX_NOTES_TEXT:,} characters")
        sections = list(extract_note_sections(text, note.type.codes if note.type else ()))
        visit.unread_notes += not sections
        for name, section in sections:
            visit.texts.setdefault(name, []).append(section)


def _read_order_reasons(hook: Hook, patient: Record, context: Context) -> list[Code]:
    """Return the diagnosis codes of the selected orders. They are not model input."""
    reasons = []
    for entry in hook.context.draft_orders.entry if hook.context.draft_orders else ():
        order = fhir.parse_element(messages.Order, entry.resource)
        if order.subject or order.patient:  # A draft may lack anything.
            _check_patient(order, patient, context, "context.draftOrders")
        if f"{entry.resource.get('resourceType')}/{order.id}" in hook.context.selections:
            codings = (
                coding for reason in order.reason_code for coding in reason.coding if coding.code
            )
            reasons += [
                normalize_diagnosis_code(str(coding.code), coding.system) for coding in codings
            ]
    return reasons
