"""Render a Predict response as CDS Hooks cards."""

import html
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, tzinfo
from uuid import UUID, uuid4, uuid5

from aida_client.v1 import diagnosis_pb2 as pb
from aida_gateway.http.cds.messages import HookContext, Json

MAX_SUMMARY = 139
MAX_QUOTE = 300

_HL7 = "http://terminology.hl7.org/CodeSystem"
_OVERRIDE_SYSTEM = "urn:aida-triton:override-reason"
_OVERRIDES = {
    "disagree": "I disagree with this diagnosis",
    "already-considered": "I have already considered it",
    "wrong-input": "It rests on wrong or incomplete information",
    "not-relevant": "It is not relevant now",
}


def derive_suggestion_id(card_id: UUID) -> str:
    return str(uuid5(card_id, "suggestion"))


def build_opinion_card(
    response: pb.PredictResponse,
    complaints: str,
    context: HookContext,
    unread_notes: int = 0,
    other_reasons: Sequence[str] = (),
    zone: tzinfo = UTC,
) -> Json:
    """Build the opinion card. `other_reasons` are order diagnoses that disagree with it."""
    diagnosis = response.diagnosis
    prefix = "Test only, no clinical meaning: " if response.synthetic else "Second opinion: "
    name, suffix = _format_candidate(diagnosis), f", {_format_percent(diagnosis.probability)}"
    if response.shortlist:
        name, suffix = (
            f"no single diagnosis; one of {', '.join(item.code for item in response.shortlist)}",
            "",
        )
    paragraphs = _iter_paragraphs(response, complaints, unread_notes, other_reasons, zone)
    opinion_card: Json = {
        "uuid": response.prediction_id,
        "summary": prefix + _truncate_line(name, MAX_SUMMARY - len(prefix + suffix)) + suffix,
        "indicator": "info",
        "detail": "\n\n".join(paragraphs),
        "source": {"label": f"aida-triton, {response.release}"},
        "overrideReasons": [
            {"system": _OVERRIDE_SYSTEM, "code": code, "display": display}
            for code, display in _OVERRIDES.items()
        ],
    }
    # A synthetic release gets no suggestion, so its output cannot be added to a chart.
    if diagnosis.system and diagnosis.code and not response.synthetic:
        opinion_card |= {
            "selectionBehavior": "at-most-one",
            "suggestions": [_build_suggestion(response, context)],
        }
    return opinion_card


def build_alert_card(alerts: Sequence[pb.Alert]) -> Json:
    """Return one warning card for all of `alerts`, which must not be empty."""
    suffix = f" (and {len(alerts) - 1} more)" if len(alerts) > 1 else ""
    signs = (
        f"- **{_escape_markdown(alert.message)}** Found: {_escape_markdown(alert.span.text)}"
        for alert in alerts
    )
    return {
        "uuid": str(uuid4()),
        "summary": _truncate_line(alerts[0].message, MAX_SUMMARY - len(suffix)) + suffix,
        "indicator": "warning",
        "detail": "\n".join(signs) + "\n\nA safety rule matched this visit. It is not a diagnosis.",
        "source": {"label": "aida-triton, safety rules"},
    }


def _iter_paragraphs(
    response: pb.PredictResponse,
    complaints: str,
    unread_notes: int,
    other_reasons: Sequence[str],
    zone: tzinfo,
) -> Iterator[str]:
    if response.synthetic:
        yield "**Trained on synthetic patients: this answer has no clinical meaning.**"
    if other_reasons:
        reasons = _escape_markdown(", ".join(other_reasons))
        yield f"The selected orders give another reason: {reasons}."
    yield (
        "The model can't name one diagnosis. It is likely to be one of these:"
        if response.shortlist
        else "The likeliest diagnoses:"
    )
    yield "\n".join(
        f"- {_escape_markdown(_format_candidate(candidate))}:"
        f" {_format_percent(candidate.probability)}"
        for candidate in response.shortlist or response.diagnosis.differential
    )
    yield f"The complaints that were read: {_escape_markdown(complaints)}"
    cited = [_escape_markdown(sentence.text) for sentence in response.explanation.sentences] + [
        f"{event.occurred_at.ToDatetime(zone):%Y-%m-%d}: {_escape_markdown(event.text)}"
        for event in response.explanation.events
    ]
    if cited:
        yield "What carried the answer:"
        yield "\n".join(f"- {citation}" for citation in cited)
    history = response.history
    facts = [f"Events used from the history: {history.events_used}."]
    if history.truncated:
        facts.append("The oldest did not fit.")
    if ignored := [
        name for name in response.ignored_inputs if name in ("anamnesis", "examination")
    ]:
        facts.append(f"This release does not read the {' or the '.join(ignored)}.")
    if unread_notes:
        facts.append(f"Notes of this visit that were not read: {unread_notes}.")
    yield " ".join(facts)
    yield "This is a model's estimate. It does not replace your own judgement."


def _build_suggestion(response: pb.PredictResponse, context: HookContext) -> Json:
    """Suggest a provisional Condition, which ingest treats as neither label nor outcome."""
    diagnosis = response.diagnosis

    def build_concept(system: str, code: str) -> Json:
        return {"coding": [{"system": f"{_HL7}/{system}", "code": code}]}

    condition = {
        "resourceType": "Condition",
        "clinicalStatus": build_concept("condition-clinical", "active"),
        "verificationStatus": build_concept("condition-ver-status", "provisional"),
        "category": [build_concept("condition-category", "encounter-diagnosis")],
        "code": {
            "coding": [{"system": diagnosis.system, "code": diagnosis.code}],
            "text": _truncate_line(diagnosis.title or diagnosis.code),
        },
        "subject": {"reference": f"Patient/{context.patient_id}"},
        "encounter": {"reference": f"Encounter/{context.encounter_id}"},
    }
    label = f"Add {_truncate_line(diagnosis.code)} as a provisional diagnosis"
    return {
        "uuid": derive_suggestion_id(UUID(response.prediction_id)),
        "label": label,
        "actions": [{"type": "create", "description": label, "resource": condition}],
    }


def _format_candidate(candidate: pb.Diagnosis | pb.Candidate) -> str:
    return " ".join(dict.fromkeys(filter(None, [candidate.code, candidate.title])))


def _format_percent(probability: float) -> str:
    """Format `probability`, clamped to 1-99% because calibration supports no more."""
    return (
        "over 99%"
        if probability > 0.99
        else "under 1%"
        if probability < 0.01
        else f"{probability:.0%}"
    )


def _truncate_line(text: str, limit: int = MAX_QUOTE) -> str:
    line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def _escape_markdown(text: str) -> str:
    """Escape `text` as literal Markdown; `<>&` become entities, which all renderers accept."""
    return re.sub(
        r"[!-/:-@\[-`{-~]", lambda match: _escape_character(match[0]), _truncate_line(text)
    )


def _escape_character(char: str) -> str:
    return html.escape(char) if char in "<>&" else f"\\{char}"
