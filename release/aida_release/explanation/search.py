"""Explain a prediction by ablation: rescore the case with parts of it removed.

The case is bisected recursively, following the half whose removal lowers the answer's probability
more, down to one unit. A half that matters only once its sibling is removed is searched with the
sibling removed, which finds both of two redundant events.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aida_core.errors import DeadlineExceededError
from aida_preprocess.schema.cases import Case
from aida_release.explanation.evidence import (
    EvidenceUnit,
    list_history_findings,
    list_present_findings,
    remove_evidence,
    split_sentences,
)

MAX_CALLS = 50
MAX_EVIDENCE_COUNT = 5
MIN_CONTRIBUTION = 0.05
PROBABILITY_TOLERANCE = 0.005
"""The largest probability change that is treated as zero."""

Score = Callable[[Case], NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Evidence:
    unit: EvidenceUnit
    contribution: float  # The mean of `alone` and the drop with redundant units removed.
    alone: float  # The drop in the answer's probability when only this unit is removed.


@dataclass(frozen=True, slots=True)
class Explanation:
    evidence: list[Evidence]  # Most important first. Empty if no single unit is significant.
    complete: bool  # False if the budget ran out with a significant group still unsearched.
    calls: int


def explain(
    case: Case,
    target: int,
    score: Score,
    *,
    events_read: int | None = None,
    deadline: float = math.inf,
    max_calls: int = MAX_CALLS,
) -> Explanation:
    """`score` gives a case's probabilities, and `target` is the class that was answered.

    If the release truncated the history, `events_read` is its count of the events that it used.
    `deadline` is a `monotonic` time; a `DeadlineExceededError` from `score` also ends the search.
    """
    budget = _Budget(score, deadline, max_calls)
    try:
        baseline = budget.score(case)
        if events_read is not None:
            case = _trim_unread_history(case, events_read, baseline, budget.score)
    except DeadlineExceededError:
        return Explanation([], False, budget.calls)
    search = _Search(case, target, baseline, budget.score)
    complete = search.run()
    return Explanation(search.evidence, complete, budget.calls)


class _Budget:
    def __init__(self, score: Score, deadline: float, max_calls: int) -> None:
        self._score, self._deadline, self._max_calls = score, deadline, max_calls
        self._last_seconds = 0.0
        self.calls = 0

    def score(self, case: Case) -> NDArray[Any]:
        started_at = monotonic()
        if self.calls >= self._max_calls or started_at + self._last_seconds >= self._deadline:
            raise DeadlineExceededError("no time or calls are left for the explanation")
        self.calls += 1
        probabilities = self._score(case)
        self._last_seconds = monotonic() - started_at
        return probabilities


def _trim_unread_history(
    case: Case, events_read: int, baseline: NDArray[Any], score: Score
) -> Case:
    """Drop the truncated history, which ablation would otherwise shift into the input.

    `events_read` is only a lower bound: it omits hidden labs, and a blended lexical model reads
    every code.
    """
    case = remove_evidence(case, [])

    def is_sufficient(length: int) -> bool:
        probabilities = score(replace(case, history=case.history[:length]))
        return bool(np.abs(probabilities - baseline).max() <= PROBABILITY_TOLERANCE)

    length, total = max(events_read - len(case.labs), 0), len(case.history)
    if length < total and not is_sufficient(length):
        length = bisect_left(range(total), True, length + 1, key=is_sufficient)
    return replace(case, history=case.history[:length])


class _Group(NamedTuple):
    """A contiguous range of units. Groups sort by `rank`, the most promising first."""

    rank: float
    start: int
    end: int
    ablated: frozenset[int]  # Indices of the redundant units that are removed alongside.
    drop: float


class _Search:
    def __init__(self, case: Case, target: int, baseline: NDArray[Any], score: Score) -> None:
        self._case, self._target, self._score = case, target, score
        sentences, results = list(split_sentences(case)), list_present_findings(case)
        self._units: list[EvidenceUnit] = [*sentences, *results, *list_history_findings(case)]
        # Split the visit from the history first, then its text from its results.
        self._boundaries = (len(sentences) + len(results), len(sentences))
        self._score_cache = {frozenset[int](): baseline}
        self._min_supported_probability = baseline[target] / 2
        self._queue: list[_Group] = []
        self.evidence: list[Evidence] = []

    def run(self) -> bool:
        """Run the search; return whether every significant group was searched."""
        group = None
        try:
            group = self._score_group(0, len(self._units), frozenset())
            while group:
                group = self._expand_group(group) or self._pop_group()
        except DeadlineExceededError:
            return group is not None and not any(map(self._is_significant, [group, *self._queue]))
        return True

    def _pop_group(self) -> _Group | None:
        # Spare calls go to insignificant groups: evidence for and against can cancel out.
        while self._queue:
            group = heapq.heappop(self._queue)
            if self._is_significant(group) or group.end - group.start > 1:
                return group
        return None

    def _expand_group(self, group: _Group) -> _Group | None:
        """Record a single unit, or bisect `group` and return a significant half, if any."""
        _, start, end, ablated, _ = group
        if end - start <= 1:
            self._record_evidence(group)
            return None
        middle = next(
            (boundary for boundary in self._boundaries if start < boundary < end),
            (start + end) // 2,
        )
        first, second = (start, middle), (middle, end)
        halves = sorted(
            filter(
                None,
                [
                    self._score_half(first, second, ablated),
                    self._score_half(second, first, ablated),
                ],
            )
        )
        next_group = halves.pop(0) if halves and self._is_significant(halves[0]) else None
        for half in halves:
            heapq.heappush(self._queue, half)
        return next_group

    def _score_half(
        self, span: tuple[int, int], sibling: tuple[int, int], ablated: frozenset[int]
    ) -> _Group | None:
        """Score the half `span`; return None if the model does not read it."""
        with_sibling, without_sibling = (
            self._score_group(*span, ablated),
            self._score_group(*span, ablated.union(range(*sibling))),
        )
        # If the remaining input no longer supports the answer, probability drops are noise.
        is_supported = (
            self._score_without(without_sibling.ablated)[self._target]
            >= self._min_supported_probability
        )
        if is_supported and without_sibling.drop >= max(2 * with_sibling.drop, MIN_CONTRIBUTION):
            return without_sibling
        is_unused = np.array_equal(
            self._score_without(ablated), self._score_without(ablated.union(range(*span)))
        )
        return None if is_unused else with_sibling

    def _score_group(self, start: int, end: int, ablated: frozenset[int]) -> _Group:
        drop = self._compute_drop(range(start, end), ablated)
        depth = (end - start).bit_length() or 1
        return _Group(-drop / depth, start, end, ablated, drop)

    def _record_evidence(self, group: _Group) -> None:
        alone = self._compute_drop(range(group.start, group.end), frozenset())
        contribution = (alone + group.drop) / 2
        if contribution >= MIN_CONTRIBUTION and alone >= -PROBABILITY_TOLERANCE:
            candidates = [*self.evidence, Evidence(self._units[group.start], contribution, alone)]
            self.evidence = sorted(candidates, key=lambda item: -item.contribution)[
                :MAX_EVIDENCE_COUNT
            ]

    def _is_significant(self, group: _Group) -> bool:
        full = len(self.evidence) == MAX_EVIDENCE_COUNT
        return (
            group.drop > self.evidence[-1].contribution if full else group.drop >= MIN_CONTRIBUTION
        )

    def _compute_drop(self, removed: range, ablated: frozenset[int]) -> float:
        return float(
            (self._score_without(ablated) - self._score_without(ablated.union(removed)))[
                self._target
            ]
        )

    def _score_without(self, ablated: frozenset[int]) -> NDArray[Any]:
        if ablated not in self._score_cache:
            self._score_cache[ablated] = self._score(
                remove_evidence(self._case, (self._units[i] for i in ablated))
            )
        return self._score_cache[ablated]
