"""Parses typed findings from options and answers. It needs only the client's dependencies."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence

from aida_client import Finding, FindingState, Severity
from aida_client.v1.differential_pb2 import NextQuestion
from aida_core.errors import InvalidInputError

_STATES = {
    **dict.fromkeys(["y", "yes", "yeah", "yep", "present"], "present"),
    **dict.fromkeys(["n", "no", "nope", "absent"], "absent"),
    **dict.fromkeys(
        ["", "?", "u", "unknown", "don't know", "dont know", "not sure", "skip"], "unknown"
    ),
}
_SEVERITIES = ("mild", "moderate", "severe")
# No comma, which marks decimals for some and thousands for others. A unit such as 10*9/L needs
# its space, or it would run into the number. Of 80/50 and 9/15, the first number is the value.
_VALUE = re.compile(
    r"(-?\d+(?:\.\d+)?)(?:/\d+(?![\d*^]))?(?:\s+(?=10[*^³⁹]|\D)(.+)|([^\d\s.,*^].*))?"
)
# Not "not", which begins the names of signs such as "not feeding".
_DENIAL_PREFIX = re.compile(
    r"(?:no|nil|neither|without|denies|denied|negative for|absence of)\b[\s:]+(.+)", re.IGNORECASE
)
_SINGLE_DENIAL = re.compile(
    r"(?:[-−–]|\([-−–]\))\s*(.+)"
    r"|(.+?)(?:\s*(?:[-−–]|[(\[][-−–][)\]]|-ve)|[\s:=-]+(?:no|none|nil|absent|negative|denied))",
    re.IGNORECASE,
)
_CLAUSE_SEPARATOR = re.compile(r";|\.\s|\bbut\b|(?=\bwithout\b)", re.IGNORECASE)
_ITEM_SEPARATOR = re.compile(r",|\sand\s", re.IGNORECASE)
_DISJUNCTION = re.compile(r"(?:^|\s)n?or\s", re.IGNORECASE)
_DAYS = {"day": 1, "week": 7, "month": 365 / 12, "year": 365}
_SPAN = re.compile(rf"(\d+(?:\.\d+)?)\s*({'|'.join(_DAYS)})s?", re.IGNORECASE)
_WITH_NUMBER = re.compile(r"(.+?)(?:\s+(?:for|since|x))?[\s=:]+(-?\d.*)", re.IGNORECASE)


def parse_finding_options(arguments: Namespace) -> Iterator[tuple[str, Finding]]:
    """Yield each finding in `arguments` with its input location."""
    for option in ("present", "absent", "unknown", "days", "severity", "value"):
        for number, value in enumerate(getattr(arguments, option), 1):
            location = f"--{option} #{number}"
            if isinstance(value, str):
                # A name's punctuation is ignored, so `cough (-)` would count as a cough.
                if option == "present" and _SINGLE_DENIAL.fullmatch(value):
                    raise InvalidInputError(f"{location}: is marked as denied; use --absent")
                yield location, build_finding(value, option)
            else:
                yield location, _parse_qualified_finding(value[0], value[1], option, location)


def parse_question_answer(question: NextQuestion, text: str) -> Finding:
    if state := _STATES.get(text.lower()):
        return build_finding(question.name, state)
    if not question.measurement:
        raise InvalidInputError("answer y, n, ?, back or q, or add findings after a +")
    finding = _parse_qualified_finding(
        question.measurement, text, "value", "other than y, n, ? or q"
    )
    finding.unit = finding.unit or question.unit  # The question showed it.
    return finding


def parse_checklist_answer(
    questions: Sequence[NextQuestion], text: str
) -> list[tuple[str, Finding]]:
    """Mark the `questions` whose numbers `text` lists as present, and the rest as absent."""
    state = _STATES.get(text.lower(), "absent" if text.lower() == "none" else "present")
    selected = set(text.replace(",", " ").split()) if state == "present" else set()
    if not selected <= {str(number) for number in range(1, len(questions) + 1)}:
        raise InvalidInputError(f"give numbers from 1 to {len(questions)}, n, ?, back or q")
    # A measured sign that is not listed may just not have been measured.
    other_states = {False: "unknown" if state == "unknown" else "absent", True: "unknown"}
    return [
        (
            f"danger sign {number}",
            build_finding(
                question.name,
                "present" if str(number) in selected else other_states[bool(question.measurement)],
            ),
        )
        for number, question in enumerate(questions, 1)
    ]


def parse_finding_list(text: str) -> Iterator[tuple[str, Finding]]:
    """Parse free words such as `fever for 5 days, SpO2 88, no cough or rash`."""
    items = (item for clause in _CLAUSE_SEPARATOR.split(text) for item in _split_clause(clause))
    for number, (words, state) in enumerate(items, 1):
        location = f"complaint #{number}"
        if state is None:
            raise InvalidInputError(
                f"{location}: follows a denial, so it may be present or absent;"
                " write + or no before it"
            )
        if state != "present" or not (match := _WITH_NUMBER.fullmatch(words)):
            yield location, build_finding(words, state)
        elif (days := parse_days(match[2])) is not None:
            yield location, Finding(name=match[1], duration_days=days)
        else:
            yield location, _parse_qualified_finding(match[1], match[2], "value", location)


def _split_clause(clause: str) -> Iterator[tuple[str, str | None]]:
    """Yield each finding's words and state. The state is None if a denial may extend to it.

    A denial extends over a list that ends in `or`, as in `no cough, rash or vomiting`.
    """
    items = [item for part in _ITEM_SEPARATOR.split(clause) if (item := part.strip(" ."))]
    last_disjunction = max(
        (index for index, item in enumerate(items) if _DISJUNCTION.search(item)), default=-1
    )
    follows_denial = False
    for index, item in enumerate(items):
        words = item.strip(" +")
        is_explicit = words != item or bool(_WITH_NUMBER.fullmatch(words))
        denial = _DENIAL_PREFIX.fullmatch(words)
        if denial or (follows_denial and not is_explicit and index <= last_disjunction):
            names = _DISJUNCTION.split(denial[1] if denial else words)
            yield from ((name.strip(), "absent") for name in names if name.strip())
        elif single_denial := _SINGLE_DENIAL.fullmatch(words):
            yield single_denial[1] or single_denial[2], "absent"
        elif "?" in words:
            yield words.strip(" ?"), "unknown"
        elif words:
            yield words, None if follows_denial and not is_explicit else "present"
        follows_denial = bool(denial) or (follows_denial and not is_explicit)


def parse_days(text: str) -> float | None:
    span = _SPAN.fullmatch(text)
    return float(span[1]) * _DAYS[span[2].lower()] if span else None


def build_finding(name: str, state: str) -> Finding:
    return Finding(name=name, state=FindingState.Value(f"FINDING_STATE_{state.upper()}"))


def _parse_qualified_finding(name: str, text: str, option: str, location: str) -> Finding:
    if option == "severity":
        if text.lower() not in _SEVERITIES:
            raise InvalidInputError(f"{location}: must be mild, moderate or severe")
        return Finding(name=name, severity=Severity.Value(f"SEVERITY_{text.upper()}"))
    match = _VALUE.fullmatch(text)
    unit = match and (match[2] or match[3])
    if not match or (unit and option == "days"):
        requirement = "of days" if option == "days" else "with no comma, then a space and its unit"
        raise InvalidInputError(f"{location}: must be a number {requirement}")
    if option == "days":
        return Finding(name=name, duration_days=float(match[1]))
    return Finding(name=name, value=float(match[1]), unit=unit or "")
