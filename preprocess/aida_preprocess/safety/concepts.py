"""Concepts: phrases, and combinations of them that are near each other in any order."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from aida_core.errors import InvalidInputError
from aida_preprocess.safety.phrases import PhraseCompiler
from aida_preprocess.safety.tokens import Span

_OPERATOR = re.compile(r"([+&])")
_REFERENCE = re.compile(r"@\w+")
_PROXIMITY = {"+": (4, re.compile("[.n,b]")), "&": (30, re.compile("[.n]"))}
"""For each operator: the most tokens between its operands, and the roles that separate them."""


class _Operand(NamedTuple):
    operator: str
    label: str
    is_negated: bool


class _Combination(NamedTuple):
    concept: str
    anchor: str
    operands: list[_Operand]
    required_labels: frozenset[str]


@contextmanager
def locate_errors(field_path: str) -> Iterator[None]:
    """Prefix the message of an `InvalidInputError` with `field_path`."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{field_path}: {error}") from None


class ConceptMatcher:
    def __init__(self, concepts: Mapping[str, list[str]], compiler: PhraseCompiler) -> None:
        self._names = set(concepts)
        self._phrase_labels: set[str] = set()
        combinations: dict[str, list[_Combination]] = {name: [] for name in concepts}
        for name, patterns in concepts.items():
            for index, pattern in enumerate(patterns):
                with locate_errors(f"concepts.{name}.{index} ({pattern[:60]!r})"):
                    if _OPERATOR.search(pattern) or _REFERENCE.fullmatch(pattern):
                        combinations[name].append(self._parse(name, pattern, compiler))
                    else:
                        compiler.add_phrase(pattern, name)
        dependencies = {
            name: [label for c in group for label in (c.anchor, *(o.label for o in c.operands))]
            for name, group in combinations.items()
        }
        try:
            order = list(TopologicalSorter(dependencies).static_order())
        except CycleError as error:
            cycle = error.args[1]
            raise InvalidInputError(f"concepts.{cycle[0]}: circular: {', '.join(cycle)}") from None
        self._combinations = [c for name in order for c in combinations.get(name, ())]
        self._indices_by_anchor: dict[str, list[int]] = defaultdict(list)
        for index, combination in enumerate(self._combinations):
            self._indices_by_anchor[combination.anchor].append(index)

    def _parse(self, name: str, pattern: str, compiler: PhraseCompiler) -> _Combination:
        parts = ["", *(part.strip() for part in _OPERATOR.split(pattern))]
        operands = []
        for operator, part in zip(parts[::2], parts[1::2], strict=True):
            phrase = part.removeprefix("!")
            if _REFERENCE.fullmatch(phrase):
                label = phrase[1:]
                if label not in self._names:
                    raise InvalidInputError(f"{phrase} is not a concept")
            elif (label := f"={phrase}") not in self._phrase_labels:
                compiler.add_phrase(phrase, label)
                self._phrase_labels.add(label)
            operands.append(_Operand(operator, label, phrase != part))
        if operands[0].is_negated:
            raise InvalidInputError("a pattern cannot start with !")
        required = frozenset(operand.label for operand in operands if not operand.is_negated)
        return _Combination(name, operands[0].label, operands[1:], required)

    def add_combinations(self, spans: dict[str, list[Span]], roles: str) -> None:
        """Extend `spans`, the sorted matches of each label, with the combinations that hold."""
        by_anchor = self._indices_by_anchor
        queue = [index for label in spans for index in by_anchor.get(label, ())]
        heapify(queue)
        labels = spans.keys()
        while queue:
            concept, anchor, operands, required_labels = self._combinations[heappop(queue)]
            if not labels >= required_labels:
                continue
            matches = spans[anchor]
            for operator, label, is_negated in operands:
                if label not in spans:
                    continue
                joined = [_join_nearest(span, spans[label], operator, roles) for span in matches]
                if is_negated:
                    matches = [span for span, hit in zip(matches, joined, strict=True) if not hit]
                else:
                    matches = [span for span in joined if span]
            if matches:
                if concept not in spans:
                    for index in by_anchor.get(concept, ()):
                        heappush(queue, index)
                # One span for each start index keeps nested concepts linear in the token count.
                spans[concept] = sorted(dict([*matches, *spans.get(concept, ())]).items())


def _join_nearest(span: Span, candidates: list[Span], operator: str, roles: str) -> Span | None:
    """Return `span` extended to the adjacent one of `candidates` that `operator` accepts."""
    max_gap, separator = _PROXIMITY[operator]
    start, end = span
    index = bisect_left(candidates, (start,))
    for other_start, other_end in reversed(candidates[max(index - 1, 0) : index + 1]):
        gap_start, gap_end = min(end, other_end), max(start, other_start)
        if gap_end - gap_start <= max_gap and not separator.search(roles, gap_start, gap_end):
            return min(start, other_start), max(end, other_end)
    return None
