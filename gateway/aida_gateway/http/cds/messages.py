"""CDS Hooks request types. Unknown fields are ignored, as extensions require."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import orjson

from aida_core.errors import InvalidInputError
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.fhir.structures import Element, Name

MAX_ENTRIES = 200

Json = dict[str, Any]
# An id goes into URLs. FHIR allows 64 characters, but some EHRs' are longer.
ID = r"(?!\.+(?![\w.-]))[A-Za-z0-9_.-]{1,256}"
_Id = Annotated[str, msgspec.Meta(pattern=rf"^{ID}\Z")]
_ENTRY_LIMIT = msgspec.Meta(max_length=MAX_ENTRIES)


def parse_json_object(body: bytes, field: str) -> Json:
    try:
        if isinstance(value := orjson.loads(body), dict):
            return value
    except orjson.JSONDecodeError:
        pass
    raise InvalidInputError(f"{field}: must be a JSON object")


class Entry(Element):
    resource: Json = msgspec.field(default_factory=dict)


class Link(Element):
    relation: str = ""
    url: str = ""


class Bundle(Element):
    implicit_rules: None = None
    entry: Annotated[Sequence[Entry], _ENTRY_LIMIT] = ()
    link: Sequence[Link] = ()


class Issue(Element):
    severity: str = "error"


class OperationOutcome(Element):
    issue: Sequence[Issue] = ()


class Order(fhir.Clinical):
    reason_code: Annotated[Sequence[fhir.Concept], _ENTRY_LIMIT] = ()


class Attachment(fhir.Attachment):
    url: str | None = None


class Content(Element):
    attachment: Attachment


class Note(fhir.DocumentReference):
    content: Annotated[Sequence[Content], _ENTRY_LIMIT] = ()  # type: ignore[assignment]


class HookContext(Element):
    user_id: Name
    patient_id: _Id
    encounter_id: _Id | None = None
    selections: Annotated[Sequence[str], _ENTRY_LIMIT] = ()
    draft_orders: Bundle | None = None


class Authorization(Element):
    access_token: Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,16384}\Z")] = msgspec.field(
        name="access_token"
    )
    patient: str | None = None


class Hook(Element):
    hook: Name
    hook_instance: Name
    context: HookContext
    fhir_server: str | None = None
    fhir_authorization: Authorization | None = None
    prefetch: Json | None = None


class Suggestion(Element):
    id: str


class OverrideReason(Element):
    reason: fhir.Coding | None = None


class CardFeedback(Element):
    card: str
    outcome: str
    outcome_timestamp: Name
    accepted_suggestions: Sequence[Suggestion] = ()
    override_reason: OverrideReason | None = None


class FeedbackList(Element):
    feedback: Annotated[Sequence[CardFeedback], _ENTRY_LIMIT]
