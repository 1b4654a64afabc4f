"""Compare removing the events that an explanation names with removing random events."""

from collections.abc import Iterable, Sequence
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Event
from aida_release.explanation.evidence import Finding, remove_evidence
from aida_release.explanation.search import Explanation, Score, explain

SAMPLE_COUNT = 5


class _ProbabilityDrops(NamedTuple):
    named: float
    others: list[float]  # One for each draw.
    any: list[float]  # Drawn from the named events as well.


def measure_faithfulness(cases: Sequence[Case], score: Score) -> dict[str, Any]:
    """Average the probability drops over cases with both a named and an unnamed event.

    `ratio` divides by the mean absolute random change, because increases cancel decreases in
    `random_drop`, which can therefore be arbitrarily close to zero.
    """
    random, explanations, compared, unnamed_count = Random(0), [], [], 0
    for case in cases:
        target = int(score(case).argmax())
        explanations.append(explanation := explain(case, target, score))
        if not (named := _list_cited_history_events(explanation)):
            unnamed_count += 1
        elif case_drops := _measure_drops(case, target, score, named, random):
            compared.append(case_drops)
    named_drop = _compute_mean(drops.named for drops in compared)
    change = _compute_mean(abs(drop) for drops in compared for drop in drops.others)
    return {
        "ratio": named_drop / change if change else None,
        "named_drop": named_drop,
        "random_drop": _compute_mean(drop for drops in compared for drop in drops.others),
        "random_change": change,
        "any_event_drop": _compute_mean(drop for drops in compared for drop in drops.any),
        "cases": len(cases),
        "compared": len(compared),
        "no_event_named": unnamed_count,
        "no_other_event": len(cases) - unnamed_count - len(compared),
        "nothing_named": sum(not result.evidence for result in explanations),
        "incomplete": sum(not result.complete for result in explanations),
        "mean_calls": _compute_mean(result.calls for result in explanations),
    }


def _list_cited_history_events(explanation: Explanation) -> list[Event]:
    findings = (
        evidence.unit for evidence in explanation.evidence if isinstance(evidence.unit, Finding)
    )
    return [event for finding in findings if not finding.present for event in finding.events]


def _measure_drops(
    case: Case, target: int, score: Score, named: list[Event], random: Random
) -> _ProbabilityDrops | None:
    baseline = score(remove_evidence(case, []))

    def compute_drop(events: Iterable[Event]) -> Any:
        return baseline - score(
            remove_evidence(case, (Finding(event, present=False) for event in events))
        )

    # An event that the model never reads would make the random baseline trivially weak.
    named_ids = set(map(id, named))
    others = [
        event
        for event in case.history
        if not event.present and id(event) not in named_ids and np.any(compute_drop([event]))
    ]
    # Compare equal counts: if `others` is shorter, use only the top-ranked named events.
    if not (count := min(len(named), len(others))):
        return None

    def sample_drops(pool: list[Event]) -> list[float]:
        return [
            float(compute_drop(random.sample(pool, count))[target]) for _ in range(SAMPLE_COUNT)
        ]

    return _ProbabilityDrops(
        float(compute_drop(named[:count])[target]),
        sample_drops(others),
        sample_drops([*named, *others]),
    )


def _compute_mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0])
