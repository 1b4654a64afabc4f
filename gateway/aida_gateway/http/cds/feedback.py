"""Validate the card feedback that an EHR sends."""

from datetime import UTC
from uuid import UUID

from aida_core.errors import InvalidInputError
from aida_gateway.http.cds.cards import derive_suggestion_id
from aida_gateway.http.cds.messages import CardFeedback, FeedbackList, Json
from aida_history.audit.cds_hooks import Feedback
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.times import read_time


def read_feedback(body: Json) -> list[Feedback]:
    items = fhir.parse_element(FeedbackList, body).feedback
    return [_validate_feedback(item, f"feedback.{index}") for index, item in enumerate(items)]


def _validate_feedback(item: CardFeedback, field: str) -> Feedback:
    """Validate `item`, dropping the user's comment: it is unused and may name a patient."""
    try:
        card = UUID(item.card)
    except ValueError:
        raise InvalidInputError(f"{field}.card: not a card's uuid") from None
    if item.outcome not in ("accepted", "overridden"):
        raise InvalidInputError(f"{field}.outcome: must be accepted or overridden")
    accepted = {suggestion.id.lower() for suggestion in item.accepted_suggestions}
    if item.outcome == "accepted" and accepted != {derive_suggestion_id(card)}:
        raise InvalidInputError(f"{field}.acceptedSuggestions: must name this card's suggestion")
    reason = item.override_reason and item.override_reason.reason
    code = fhir.parse_name(reason.code, f"{field}.overrideReason") if reason else None
    acted_at = read_time(item.outcome_timestamp, UTC, f"{field}.outcomeTimestamp").first
    return Feedback(card, acted_at, item.outcome, code if item.outcome == "overridden" else None)
