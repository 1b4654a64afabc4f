"""The one type that every source format is converted to."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal, get_args

from aida_core.errors import InvalidInputError

Comparator = Literal["<", "<=", ">", ">="]
Flag = Literal["low", "high", "abnormal", "normal"]

_FLAGS: dict[str, Flag] = {
    **{flag: flag for flag in get_args(Flag)},
    **dict.fromkeys(["l", "ll", "lu", "lx", "<"], "low"),
    **dict.fromkeys(["h", "hh", "hu", "hx", ">"], "high"),
    **dict.fromkeys(["a", "aa", "pos", "det", "rr", "wr"], "abnormal"),
    **dict.fromkeys(["n", "neg", "nd", "nr"], "normal"),
}


class Kind(StrEnum):
    VISIT = "visit"
    NOTE = "note"
    DIAGNOSIS = "diagnosis"
    REASON = "reason"  # A visit's coded reason. It often is the diagnosis, written afterwards.
    LAB = "lab"
    VITAL = "vital"
    REPORT = "report"  # Imaging, ECG and other instrumental studies.
    MEDICATION = "medication"
    PROCEDURE = "procedure"
    ALLERGY = "allergy"


@dataclass(slots=True, kw_only=True)
class Event:
    kind: Kind
    occurred_at: datetime
    known_at: datetime  # When a doctor could first have read it; never before `occurred_at`.
    encounter_id: str | None = None
    other_ids: list[str] | None = None  # A visit's alternate IDs, such as its visit number.
    system: str | None = None
    code: str | None = None
    title: str | None = None  # The code's name; a visit's type.
    text: str | None = None  # Complaints, a note, a report's conclusion, a result in words.
    anamnesis: str | None = None
    examination: str | None = None  # Also a report's full protocol.
    specialty: str | None = None
    value: float | None = None
    comparator: Comparator | None = None
    unit: str | None = None
    low: float | None = None
    high: float | None = None
    flag: Flag | None = None
    provisional: bool = False  # A diagnosis that is not final: history, but never a label.
    original_code: str | None = None  # The ICD-9 code that `code` was mapped from.
    rank: int | None = None  # Of a diagnosis within its visit: 1 is the principal diagnosis.
    present: bool = False  # Measured at the visit being asked about. Never stored.
    origin: str | None = None  # Of a stored text: its record and revision. Never stored.


def read_flag(text: str) -> Flag | None:
    """Map an HL7 interpretation code to a `Flag`; None if it is neither normal nor abnormal."""
    return _FLAGS.get(text.strip().lower())


def require_flag(text: str, field: str) -> Flag | None:
    flag = read_flag(text)
    if text.strip() and flag is None:
        raise InvalidInputError(f"{field}: must be low, high, abnormal, normal or an HL7 flag")
    return flag
