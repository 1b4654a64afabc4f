"""FHIR's data types as event fields: times, codes and attachments."""

from base64 import b64decode
from collections.abc import Callable, Sequence
from email.message import Message
from functools import lru_cache

from aida_core.errors import InvalidInputError
from aida_core.validation import clean_text
from aida_history.formats.fhir import structures as fhir
from aida_history.formats.fhir.references import Context
from aida_history.formats.markup import convert_html_to_text
from aida_history.formats.times import read_time
from aida_history.formats.values import Fields, normalize_title, split_text
from aida_history.records import UNKNOWN_TIME
from aida_preprocess.schema.code_systems import LOINC, resolve_code_system

TimeElement = tuple[str | None, str]
"""An element's value and its field path."""


def read_times(
    context: Context, occurred: Sequence[TimeElement], known: Sequence[TimeElement] = ()
) -> Fields:
    """Take each time from the first of its elements that is present, else from the other's."""
    zone, occurred_span = context.site.zone, None
    for text, field in occurred:
        if text:
            occurred_span = read_time(text, zone, field)
            break
    for text, field in known:
        if text:
            known_span = read_time(text, zone, field)
            occurred_at = (occurred_span or known_span).first
            return {"occurred_at": occurred_at, "known_at": max(known_span.last, occurred_at)}
    if occurred_span:
        return {"occurred_at": occurred_span.first, "known_at": occurred_span.last}
    if not context.times:
        return {"occurred_at": UNKNOWN_TIME, "known_at": UNKNOWN_TIME}
    start, issued = context.times
    return read_times(
        context._replace(times=None),
        [(start, "its report's time")],
        [(issued, "its report's date")],
    )


def read_concept(concept: fhir.Concept | None, preferred_system: str = LOINC) -> Fields:
    """Return `system`, `code` and `title`, from a coding in `preferred_system` if there is one.

    The result is cached, and must not be modified.
    """
    codings = concept.coding if concept else ()
    coding = codings[0] if len(codings) == 1 else _select_coding(codings, preferred_system)
    name = concept and concept.title
    if coding and coding.code:
        return _validate_coding(coding.system, coding.code, name)
    if not name:
        raise InvalidInputError("code: needs a coding or a text")
    return {"system": None, "code": None, "title": clean_text(name)}


def _select_coding(codings: Sequence[fhir.Coding], preferred_system: str) -> fhir.Coding | None:
    return max(
        (coding for coding in codings if coding.code),
        key=lambda coding: (
            (coding.system or "").startswith(preferred_system),
            (resolve_code_system(coding.system or "") or "").startswith(preferred_system),
        ),
        default=None,
    )


@lru_cache(2**14)  # A source uses the same few thousand codes repeatedly.
def _validate_coding(system: str | None, code: str | int, name: str | None) -> Fields:
    return {
        "system": fhir.parse_name(system, "coding.system"),
        "code": fhir.parse_name(code, "coding.code"),
        "title": name and clean_text(name),
    }


def get_concept_or_narrative(
    concept: fhir.Concept | None, resource: fhir.Clinical
) -> fhir.Concept | None:
    """Return `concept`, or the narrative of a `resource` that has nothing else."""
    if concept and (concept.title or concept.codes):
        return concept
    div = resource.text and resource.text.div
    return fhir.Concept(text=normalize_title(convert_html_to_text(div))) if div else None


def decode_attachments(
    attachments: Sequence[fhir.Attachment], read_html: Callable[[str], str] = convert_html_to_text
) -> str | None:
    texts = {}
    for attachment in reversed(attachments):
        header = Message()
        header["Content-Type"] = attachment.content_type or "application/octet-stream"
        if attachment.data and header.get_content_type() in ("text/plain", "text/html"):
            try:
                text = b64decode(attachment.data).decode(header.get_content_charset("utf-8"))
            except (ValueError, LookupError):
                raise InvalidInputError("data: not base64 text in its stated charset") from None
            texts[header.get_content_subtype()] = text
    if "plain" in texts:
        return clean_text(texts["plain"])
    return read_html(texts["html"]) if texts else None


def split_optional_text(text: str | None) -> Sequence[str | None]:
    """Split `text` into chunks that fit an event. Empty text gives one None."""
    return split_text(text or "") or [None]
