"""A case as a sequence of events in time order, for the multimodal network."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aida_preprocess.labs.bins import LabBins
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Event, Kind
from aida_preprocess.text.rendering import MEASUREMENT_KINDS, render_event

MAX_EVENTS = 256
CHUNK_CHARACTERS = 400
"""A longer text is split at word boundaries into chunks, each of which is one item."""

MAX_HISTORY_CHUNKS = 4
CHUNK_TOKENS = 512
SLOTS = 4
"""The number of category tokens, and of lab tokens, per item."""

ROLES = ("patient", "complaints", "anamnesis", "examination", "today", *Kind)
"""The event-kind encoding, by position. Add only at the end."""

_ROLE_IDS = {role: index for index, role in enumerate(ROLES)}


class SequenceItem(NamedTuple):
    role: str
    days: float = 0.0  # Before the case.
    categories: tuple[str, ...] = ()
    labs: tuple[str, ...] = ()
    text: str = ""
    origin: str | None = None  # Of a stored text.


class EventSequence(NamedTuple):
    items: list[SequenceItem]  # Oldest first; the complaints are last.
    events_used: int
    history_truncated: bool
    visit_too_long: bool


def hash_text(text: str) -> bytes:
    """Return the embedding cache key of `text`, so that a changed text gets no stale embedding."""
    return blake2b(text.encode(), digest_size=16).digest()


def build_event_sequence(case: Case, bins: LabBins) -> EventSequence:
    age = () if case.age is None else (f"age {case.age // 15}", f"age {case.age // 5}/5")
    setting = (f"specialty {case.specialty.lower()}", f"visit {case.visit_type.lower()}")
    items = [
        *(
            SequenceItem(role, text=chunk)
            for role in ("complaints", "anamnesis", "examination")
            for chunk in reversed(list(_split_into_chunks(getattr(case, role))))
        ),
        SequenceItem("patient", categories=(*age, f"sex {case.sex}")),
        SequenceItem("patient", categories=setting),
    ]
    today = case.list_present_events()
    items += (
        item._replace(role="today", days=0)
        for event in today
        for item in _build_items(event, case, bins)
    )
    too_long, used_count = len(items) > MAX_EVENTS, sum(event.present for event in today)
    for event in case.history:
        if not event.present:
            items += _build_items(event, case, bins)
            if len(items) > MAX_EVENTS:
                break
            used_count += 1
    return EventSequence(items[:MAX_EVENTS][::-1], used_count, len(items) > MAX_EVENTS, too_long)


def _build_items(event: Event, case: Case, bins: LabBins) -> list[SequenceItem]:
    days = max((case.as_of - event.occurred_at).total_seconds() / 86400, 0)
    if event.kind in MEASUREMENT_KINDS:
        return [SequenceItem(event.kind, days, labs=bins.tokenize_result(event))]
    name = (event.code or event.title or "").lower()
    kind = "suspected" if event.provisional else event.kind
    categories = (
        f"{kind} {name}",
        *([f"{kind} group {name.partition('.')[0]}"] if "." in name else []),
        *([f"specialty {event.specialty.lower()}"] if event.specialty else []),
    )
    if not (event.text or event.anamnesis or event.examination):
        return [SequenceItem(event.kind, days, categories)]
    chunks = list(islice(_split_into_chunks(render_event(event)), MAX_HISTORY_CHUNKS))
    return [
        SequenceItem(event.kind, days, categories, (), chunk, event.origin)
        for chunk in chunks[::-1]
    ]


def _split_into_chunks(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > CHUNK_CHARACTERS:
        space = text.rfind(" ", start + CHUNK_CHARACTERS // 2, start + CHUNK_CHARACTERS)
        end = space + 1 if space > 0 else start + CHUNK_CHARACTERS
        yield text[start:end]
        start = end
    if text[start:]:
        yield text[start:]


@dataclass(frozen=True)
class Vocabulary:
    """Token IDs start at 1. Padding and unknown tokens map to 0, which has no effect."""

    categories: list[str]
    labs: list[str]

    def build_tensors(
        self, items: list[SequenceItem], rows: dict[str, int]
    ) -> dict[str, NDArray[Any]]:
        """Encode `items`. `rows` maps each text to its embedding row; row 0 means no text."""
        categories, labs = self._token_ids

        def encode_slots(token_ids: dict[str, int], tokens: tuple[str, ...]) -> list[int]:
            return [token_ids.get(token, 0) for token in tokens] + [0] * (SLOTS - len(tokens))

        return {
            "roles": np.array([[_ROLE_IDS[item.role] for item in items]], np.int64),
            "log_days": np.array([[math.log1p(item.days) for item in items]], np.float32),
            "categories": np.array(
                [[encode_slots(categories, item.categories) for item in items]], np.int64
            ),
            "labs": np.array([[encode_slots(labs, item.labs) for item in items]], np.int64),
            "texts": np.array([[rows.get(item.text, 0) for item in items]], np.int64),
        }

    @cached_property
    def _token_ids(self) -> tuple[dict[str, int], ...]:
        return tuple(
            {token: token_id for token_id, token in enumerate(tokens, 1)}
            for tokens in (self.categories, self.labs)
        )
