"""A case: everything that a model may see about one visit. As JSON, it is Triton's input."""

from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any, Literal, Self, get_args

import orjson
from pydantic import TypeAdapter

from aida_core.validation import translate_validation_errors
from aida_preprocess.schema.events import Event

Sex = Literal["female", "male", "other"]
Input = Literal[
    "complaints",
    "anamnesis",
    "examination",
    "age",
    "sex",
    "specialty",
    "visit_type",
    "labs",
    "history",
]
INPUTS: tuple[Input, ...] = get_args(Input)
_SCALAR_INPUTS = INPUTS[:-2]
MAX_AGE = 125
MAX_TEXT_LENGTH = 65_536
"""Characters in one text of a case or an event."""

_DEFAULT_AS_OF = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(slots=True, kw_only=True)
class Case:
    complaints: str = ""
    anamnesis: str = ""
    examination: str = ""
    age: int | None = None
    sex: Sex | None = None
    specialty: str = ""
    visit_type: str = ""
    as_of: datetime = _DEFAULT_AS_OF  # Only the age of each event is read from it.
    labs: list[Event] = field(default_factory=list)  # Sent with the request.
    history: list[Event] = field(default_factory=list)  # Newest first.

    def list_present_events(self) -> list[Event]:
        """Return this visit's newest result of each test, sorted by test, sent or stored."""
        newest: dict[tuple[str, str], Event] = {}
        for event in (*self.labs, *(event for event in self.history if event.present)):
            newest.setdefault((event.kind, event.code or event.title or event.text or ""), event)
        return [newest[key] for key in sorted(newest)]

    def get_provided_inputs(self) -> set[Input]:
        """Return the inputs that have a value. This visit's stored results count as `labs`."""
        provided = {name for name in _SCALAR_INPUTS if getattr(self, name) not in ("", None)}
        if self.labs:
            provided.add("labs")
        return provided | {_get_event_input(event) for event in self.history}

    def restrict_to_inputs(self, inputs: frozenset[Input]) -> Self:
        """Return a copy with every input outside `inputs` reset to its default."""
        defaults = Case()
        dropped: dict[str, Any] = {
            name: getattr(defaults, name) for name in _SCALAR_INPUTS if name not in inputs
        }
        history = [event for event in self.history if _get_event_input(event) in inputs]
        return replace(self, **dropped, labs=self.labs if "labs" in inputs else [], history=history)

    def to_json(self, history: bytes | None = None) -> bytes:
        """Serialize the case. `history`, JSON from Postgres, replaces `self.history` unparsed."""
        values = {case_field.name: getattr(self, case_field.name) for case_field in fields(self)}
        if history is not None:
            values["history"] = orjson.Fragment(history)
        return orjson.dumps(values)


def _get_event_input(event: Event) -> Input:
    return "labs" if event.present else "history"


_CASE_ADAPTER = TypeAdapter(Case)


def read_case(document: bytes) -> Case:
    with translate_validation_errors("case"):
        return _CASE_ADAPTER.validate_json(document)
