"""The ConText method: find the triggers in a text and the tokens that each one governs.

Scopes are computed on the role string of `TokenizedText`, in which a trigger's tokens become `T`.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from aida_preprocess.safety.phrases import Match
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.schema import Status, Trigger
from aida_preprocess.safety.tokens import Span

MAX_SCOPE_TOKENS = 80
MAX_CERTAIN_SUBJECT_TOKENS = 6
MAX_CERTAIN_ITEM_TOKENS = 4
"""A longer list item may be a statement of its own, so it is only ambiguously denied."""

_ITEM = re.compile(r"[wfSspdg#]*")
_NEXT_ITEM = re.compile(r"((?:n?[,&|]n?)+)([wfSspdg#]+)")
_BULLET = re.compile(r"(,?n+-)([wfSspdg#]+)")
_NEXT_LINE = re.compile(r"(,?n|[,&|]+)([wfSspdg#]+)")
_CONTENT = re.compile(r"[wdg#]")
_STATEMENT = re.compile(r"[Ssd]")
_LEADING_PUNCTUATION = re.compile(r"[:-]?(?:n+-?)?")
_CERTAIN_PREFIX = re.compile(r"[fSsp]*[wfdg#]{0,8}")
_PRECEDING_ITEM = re.compile(r"([:-]*)([fSs]*[wfSsdg#]*)")  # Matched on reversed roles.
_LABELLED_ITEM = re.compile(r"([:-]+)([wfSspdg#&|]*)")  # Likewise.
_SENTENCE_START = re.compile(r"[fSs]*(?:[.n:b-]|$)")  # Likewise.
_CLAUSE_START = re.compile(r"[fSs]*(?:[.n:b,&-]|$)")  # Likewise.
_SENTENCE_REST = re.compile(r"(?::n+-|[^.n]|(?<!\.)n(?=-))*")


class Scope(NamedTuple):
    start: int
    end: int
    status: Status
    is_certain: bool  # False if the tokens can also be read as asserted.


class _Item(NamedTuple):
    separator: str
    roles: str
    end: int


def find_scopes(
    roles: str, matches: list[Match], rules: SafetyRules, *, may_be_child: bool = False
) -> list[Scope]:
    """Return the scopes, triggers included, of the triggers among `matches`.

    With `may_be_child`, "my son" may be the patient and is no trigger.
    """
    triggers: list[tuple[int, int, Trigger]] = []
    cues: dict[str, list[Span]] = {"cues.conditions": [], "cues.advice": []}
    for start, end, labels in _select_outermost(matches):
        if "cues.pseudo_triggers" in labels:
            continue
        for label in labels:
            if label in cues:
                cues[label].append((start, end))
            elif trigger := rules.triggers.get(label):
                is_patient = trigger.may_be_child_patient and may_be_child
                if not is_patient and _is_valid_position(roles, start, end, trigger):
                    triggers.append((start, end, trigger))
                break
    scopes = list(_find_advice_scopes(roles, cues["cues.conditions"], cues["cues.advice"]))
    if triggers:
        marked = list(roles)
        for start, end, trigger in triggers:
            # "No history of seizures": a historical trigger does not end another's scope.
            if trigger.status is not Status.HISTORICAL:
                marked[start:end] = "T" * (end - start)
        roles = "".join(marked)
        for start, end, trigger in triggers:
            scopes += _find_trigger_scopes(roles, start, end, trigger)
    return scopes


def _is_valid_position(roles: str, start: int, end: int, trigger: Trigger) -> bool:
    if trigger.clause_start_only and not _CLAUSE_START.match(_reverse(roles, start)):
        return False
    return not trigger.clause_end_only or roles[end : end + 1] in ".n,b&"


def _select_outermost(matches: list[Match]) -> list[Match]:
    """Drop each match inside a longer one: the "no" of "no pulse" is not a trigger."""
    outermost: list[Match] = []
    max_end, last_start = 0, -1
    for match in matches:
        start, end, _ = match
        if end > max_end:
            if start == last_start:
                outermost.pop()
            outermost.append(match)
            max_end, last_start = end, start
    return outermost


def _reverse(roles: str, end: int) -> str:
    return roles[max(end - MAX_SCOPE_TOKENS, 0) : end][::-1]


def _get_length(pattern: re.Pattern[str], roles: str) -> int:
    match = pattern.match(roles)
    return match.end() if match else 0


def _find_advice_scopes(roles: str, conditions: list[Span], advice: list[Span]) -> Iterator[Scope]:
    """Yield the scope of each condition ("if") that has advice ("return") in its sentence."""
    for start, end in conditions:
        following = roles[end : end + MAX_SCOPE_TOKENS]
        scope_end = end + _get_length(_SENTENCE_REST, following.partition("b")[0])
        sentence_start = start - _get_length(_SENTENCE_REST, _reverse(roles, start))
        index = bisect_left(advice, (start,))
        if index and advice[index - 1][0] >= sentence_start:
            yield Scope(advice[index - 1][0], start, Status.HYPOTHETICAL, False)
        elif index == len(advice) or advice[index][0] >= scope_end:
            continue
        yield Scope(start, scope_end, Status.HYPOTHETICAL, True)


def _find_trigger_scopes(roles: str, start: int, end: int, trigger: Trigger) -> Iterator[Scope]:
    yield Scope(start, end, trigger.status, True)
    before, after = _reverse(roles, start), roles[end : end + MAX_SCOPE_TOKENS]
    if before[:1] == after[:1] == "T":
        return  # Adjacent triggers leave no token to govern.
    label = _LABELLED_ITEM.match(before)
    preceding = label or _PRECEDING_ITEM.match(before)
    has_before = bool(preceding and _CONTENT.search(preceding[2]))
    item_length = _get_length(_ITEM, after)
    has_after = bool(_CONTENT.search(after, 0, item_length))
    # "Fever: no cough: yes": the words after the answer are the next label.
    is_answer = bool(label) and after[item_length : item_length + 1] == ":" and has_after
    is_header = after[:2] in (":n", ":w", ":g", ":f") and trigger.direction == "forward"
    is_last = is_answer or not has_after
    looks_back = is_last or (trigger.direction != "forward" and not label)
    if preceding and has_before and looks_back and (label or not is_header):
        for length, is_certain in _extend_backward(before, preceding, trigger):
            yield Scope(start - length, start, trigger.status, is_certain)
        if is_last or trigger.direction == "backward":
            return
    opens_sentence = bool(_SENTENCE_START.match(before))
    for length, is_certain in _extend_forward(after, trigger, opens_sentence):
        yield Scope(end, end + length, trigger.status, is_certain)


def _read_items(
    roles: str, index: int, pattern: re.Pattern[str], *, keeps_subject: bool
) -> Iterator[_Item]:
    """Yield the list items from `index` up to one with its own trigger, label or statement."""
    while match := pattern.match(roles, index):
        separator, item = match.groups()
        index = match.end()
        openers = "S" if keeps_subject and separator == "&" else ("S", "s")
        is_label = roles.startswith((":", "-"), index)
        if is_label or roles.startswith("T", index) or item.lstrip("f").startswith(openers):
            return
        yield _Item(separator, item, index)


def _extend_forward(
    roles: str, trigger: Trigger, opens_sentence: bool
) -> Iterator[tuple[int, bool]]:
    """Yield lengths of the scope in `roles`, the tokens after `trigger`, with their certainty."""
    takes_list = trigger.lists in ("forward", "both")
    if roles.startswith("n") and not takes_list:
        return
    start = _get_length(_LEADING_PUNCTUATION, roles)
    end = start + _get_length(_ITEM, roles[start:])
    yield end, trigger.status not in (Status.DENIED, Status.HISTORICAL)
    if trigger.status is Status.HISTORICAL and "d" in roles[start:end]:
        return  # "History of slurred speech since noon" is the present illness.
    yield start + _get_length(_CERTAIN_PREFIX, roles[start:end]), True
    is_block = "n" in roles[:start]
    pattern = _NEXT_ITEM if not is_block else _BULLET if roles[start - 1] == "-" else _NEXT_LINE
    # "My son has a cough and is sneezing" keeps its subject.
    keeps_subject = trigger.status is Status.OTHER_PERSON
    items = list(_read_items(roles, end, pattern, keeps_subject=keeps_subject))
    if items:
        # "No A, B, no C" marks each denied item.
        marks_every_item = roles[items[-1].end :].lstrip(",&fSs").startswith("T")
        may_take_list = trigger.lists == "leading" and opens_sentence and not marks_every_item
        yield from _extend_over_list(items, trigger.status, takes_list or is_block, may_take_list)


def _extend_over_list(
    items: list[_Item], status: Status, takes_list: bool, may_take_list: bool
) -> Iterator[tuple[int, bool]]:
    """Yield the end of each of `items` that is in scope, with its certainty."""
    # "No A, B or C": the disjunction closes the list, so all of it is in scope.
    closed_count = next((i + 1 for i, item in enumerate(items) if "|" in item.separator), 0)
    is_statement = status is not Status.OTHER_PERSON and any(
        _STATEMENT.search(item.roles) for item in items
    )
    is_certain, has_comma = True, False
    for index, item in enumerate(items):
        has_comma |= "," in item.separator
        is_short = len(item.roles) <= MAX_CERTAIN_ITEM_TOKENS
        if index < closed_count or item.separator == "|" or item.roles[0] == "g":
            is_certain &= takes_list or is_short
        elif takes_list:
            is_certain &= not is_statement and (is_short or status is not Status.DENIED)
        elif is_statement or (has_comma and (closed_count or not may_take_list)):
            return
        else:
            is_certain &= status is not Status.DENIED and not has_comma
        yield item.end, is_certain


def _extend_backward(
    roles: str, first: re.Match[str], trigger: Trigger
) -> Iterator[tuple[int, bool]]:
    """Yield lengths of the scope in `roles`, the reversed tokens before `trigger`."""
    is_label = bool(first[1])
    is_certain = is_label or trigger.status is not Status.DENIED
    yield first.end(), is_certain or len(first[2].lstrip("fSs")) <= MAX_CERTAIN_SUBJECT_TOKENS
    if is_label:
        return
    index = first.end()
    while (match := _NEXT_ITEM.match(roles, index)) and roles[match.end() :][:1] != "T":
        separator, item = match.groups()
        # "Рвота кровью, боли отрицает": only a negated form shows that the denial covers an item.
        is_listed = item[-1] == "g" or "|" in separator or trigger.lists == "backward"
        may_be_listed = is_listed or separator == "&" or trigger.lists == "both"
        if _STATEMENT.search(item) or not may_be_listed:
            return
        index = match.end()
        yield index, is_listed and len(item) <= MAX_CERTAIN_ITEM_TOKENS
