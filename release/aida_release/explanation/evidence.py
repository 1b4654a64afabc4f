"""Split a case into the units that an explanation can cite, and remove units from it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Event
from aida_preprocess.text.rendering import render_event

Field = Literal["complaints", "anamnesis", "examination"]

MAX_SENTENCE = 400
"""In characters. Longer text, as in scripts without full stops, is split at a space if any."""

_CLOSERS = r"""[)\]"'»”’」』）]"""
_END = (
    rf"(?<!\b[^\W\d])\.{_CLOSERS}{{0,3}}(?=\s)"  # Not in "37.5", nor after the letters of "e.g."
    rf"|[!?;…]{_CLOSERS}{{0,3}}(?=\s)"
    rf"|[。！？；｡؟؛۔।॥։።။។།]{{1,3}}{_CLOSERS}{{0,3}}"
)
_REST = rf"[^\r\n]{{0,{MAX_SENTENCE - 1}}}"
_SENTENCE = re.compile(rf"(?=\S)(?:{_REST}?(?:{_END})|{_REST}\S(?!\S)|{_REST}\S)")


@dataclass(frozen=True, slots=True)
class Sentence:
    field: Field
    start: int  # In code points: `text` is the field's [start:end].
    end: int
    text: str


@dataclass(frozen=True, slots=True)
class Finding:
    event: Event
    present: bool  # A result of this visit, sent or stored. Otherwise it is history.
    repeats: tuple[Event, ...] = ()  # Older identical events, newest first.

    @property
    def events(self) -> tuple[Event, ...]:
        return (self.event, *self.repeats)


EvidenceUnit = Sentence | Finding


def split_sentences(case: Case) -> Iterator[Sentence]:
    for field in get_args(Field):
        for match in _SENTENCE.finditer(getattr(case, field)):
            yield Sentence(field, *match.span(), match[0])


def list_present_findings(case: Case) -> list[Finding]:
    return [Finding(event, present=True) for event in case.list_present_events()]


def list_history_findings(case: Case) -> list[Finding]:
    """Group identical events and sort by code, so that bisection drops a whole test at once."""
    groups: dict[tuple[str, str, str], list[Event]] = {}
    for event in case.history:
        if not event.present:
            groups.setdefault((event.kind, event.code or "", render_event(event)), []).append(event)
    return [Finding(groups[key][0], False, tuple(groups[key][1:])) for key in sorted(groups)]


def remove_evidence(case: Case, units: Iterable[EvidenceUnit]) -> Case:
    """Return `case` without `units`, which must come from it: events compare by identity."""
    removed_ids: set[int] = set()
    spans: dict[Field, list[tuple[int, int]]] = {}
    for unit in units:
        if isinstance(unit, Sentence):
            spans.setdefault(unit.field, []).append((unit.start, unit.end))
        else:
            removed_ids.update(map(id, unit.events))
    texts: dict[str, Any] = {
        name: _remove_spans(getattr(case, name), spans[name]) for name in spans
    }
    return replace(
        case,
        **texts,
        # Only the newest of each test, or an earlier result would replace a removed one.
        labs=[event for event in case.list_present_events() if id(event) not in removed_ids],
        history=[
            event for event in case.history if not event.present and id(event) not in removed_ids
        ],
    )


def _remove_spans(text: str, spans: list[tuple[int, int]]) -> str:
    edges = [0, *(edge for span in sorted(spans) for edge in span), len(text)]
    kept = (text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True))
    return " ".join(filter(None, kept))
