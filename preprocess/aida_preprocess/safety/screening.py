"""The safety rules applied to a case before a model reads it.

Training, calibration, evaluation and Predict all call this module, so a release's guarantee
describes what is served.
"""

from dataclasses import dataclass, replace
from typing import Any

from aida_preprocess.safety.alerts import Alert, find_alerts
from aida_preprocess.safety.assertion import remove_unasserted
from aida_preprocess.safety.plausibility import is_ruled_out
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.schema.cases import Case, Sex
from aida_preprocess.schema.events import Event, Kind

_CASE_TEXT_FIELDS = ("complaints", "anamnesis", "examination")
_EVENT_TEXT_FIELDS = ("text", "anamnesis", "examination")
# A lab's text is a result, such as "negative", and must reach the model as it is.
_NARRATIVE_KINDS = (Kind.VISIT, Kind.NOTE, Kind.REPORT)


@dataclass(frozen=True, slots=True)
class Screening:
    """What the abstention policy needs to know about a case, whichever inputs the model reads."""

    rules: SafetyRules
    age: int | None
    sex: Sex | None
    alerts: list[Alert]
    has_unasserted_text: bool  # Some of the visit's own text was removed.

    def is_ruled_out(self, system: str, code: str) -> bool:
        return is_ruled_out(system, code, self.age, self.sex, self.rules)

    def is_withheld_by_alert(self, system: str, code: str) -> bool:
        """Return whether there is an alert and `code` is not the emergency of any alert."""
        return bool(self.alerts) and not any(alert.allows(system, code) for alert in self.alerts)


def screen_case(
    case: Case, rules: SafetyRules, asserted: Case | None = None
) -> tuple[Case, Screening]:
    """Return the case that the model may read, and the screening of the original `case`.

    `asserted` is the first of these, if the caller has it already.
    """
    asserted = asserted or remove_unasserted_findings(case, rules)
    is_changed = any(getattr(case, name) != getattr(asserted, name) for name in _CASE_TEXT_FIELDS)
    return asserted, Screening(rules, case.age, case.sex, find_alerts(case, rules), is_changed)


def remove_unasserted_findings(case: Case, rules: SafetyRules) -> Case:
    """Return `case` without denied, resolved, hypothetical or other people's findings."""
    history = [
        replace(event, **changes)
        if event.kind in _NARRATIVE_KINDS
        and (changes := _get_changed_texts(event, _EVENT_TEXT_FIELDS, rules))
        else event
        for event in case.history
    ]
    return replace(case, history=history, **_get_changed_texts(case, _CASE_TEXT_FIELDS, rules))


def _get_changed_texts(
    source: Case | Event, field_names: tuple[str, ...], rules: SafetyRules
) -> dict[str, Any]:
    changes = {}
    for name in field_names:
        if (text := getattr(source, name)) and (asserted := remove_unasserted(text, rules)) != text:
            changes[name] = asserted if any(map(str.isalnum, asserted)) else ""
    return changes
