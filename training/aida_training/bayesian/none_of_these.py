"""Learn the "none of these" hypothesis: its findings' probabilities, and when it wins.

Its cases are fitted as one more disease, whose column then becomes the base's `outside` values.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from aida_preprocess.knowledge.evidence import Evidence
from aida_preprocess.knowledge.inference import Reasoner
from aida_preprocess.knowledge.labelled_cases import LabelledCase
from aida_preprocess.knowledge.names import build_name_key
from aida_preprocess.knowledge.schema import NONE_OF_THESE, KnowledgeBase

MIN_OUTSIDE_CASES = 20
FALSE_ABSTENTION_RATE = 0.05  # Of the training cases that have a known disease.
MIN_OUTSIDE_MARGIN = 0.1  # Over `outside_prior`, where a query with few findings stays.
MAX_THRESHOLD_CASES = 5000


def pool_outside_cases(
    cases: Sequence[LabelledCase], known_labels: Collection[str]
) -> list[LabelledCase]:
    """Label the cases outside `known_labels` as none of these, or drop them if they are too few."""
    inside = [case for case in cases if case.label in known_labels]
    outside = [
        replace(case, label=NONE_OF_THESE) for case in cases if case.label not in known_labels
    ]
    return inside + outside if len(outside) >= MIN_OUTSIDE_CASES else inside


def is_none_of_these(label: str) -> bool:
    return build_name_key(label) == build_name_key(NONE_OF_THESE)


def move_to_outside(document: dict[str, Any], learned_findings: Collection[str]) -> None:
    """Turn the fitted disease `none_of_these` in `document` into its `outside` values."""
    total_prior = sum(disease["prior"] for disease in document["diseases"].values())
    outside_prior = document["diseases"].pop(NONE_OF_THESE)["prior"] / total_prior
    document["settings"]["outside_prior"] = float(f"{outside_prior:.3g}")
    for name in learned_findings:
        finding = document["findings"][name]
        finding["outside"] = finding["chance"].pop(NONE_OF_THESE)


def fit_max_outside(base: KnowledgeBase, inside_evidence: Sequence[Evidence]) -> float:
    """Lower `max_outside` until it rejects `FALSE_ABSTENTION_RATE` of `inside_evidence`."""
    reasoner, settings = Reasoner(base), base.settings
    sample = inside_evidence[:: math.ceil(len(inside_evidence) / MAX_THRESHOLD_CASES)]
    scores = [reasoner.compute_posterior(evidence).outside for evidence in sample]
    threshold = min(float(np.quantile(scores, 1 - FALSE_ABSTENTION_RATE)), settings.max_outside)
    return round(min(max(threshold, settings.outside_prior + MIN_OUTSIDE_MARGIN), 1), 3)
