"""Running labelled cases through a release in Triton."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from aida_core.progress import track_progress
from aida_preprocess.examples import Example
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.screening import screen_case
from aida_preprocess.schema.cases import Case, Sex
from aida_preprocess.schema.codes import Code
from aida_preprocess.schema.events import Kind
from aida_release.abstention import Reason, find_abstention_reason, rank_differential
from aida_release.kinds import get_kind
from aida_release.manifest import Manifest
from aida_release.names import ReleaseName
from aida_release.shortlist import select_shortlist
from aida_release.triton.client import Triton


@dataclass(frozen=True, slots=True)
class Result:
    example: Example
    age: int | None
    sex: Sex | None
    top: list[Code]  # The release's differential, whether or not it abstains.
    baseline: list[Code]  # Of its lexical model alone.
    network: list[Code]  # Of its network alone; empty for a lexical release.
    probability: float
    uncertainty: float
    abstention: Reason | None
    has_alert: bool = False
    shortlist: Sequence[Code] = ()
    is_returning: bool = False  # The history has an earlier visit or diagnosis.


def run_cases(
    triton: Triton,
    release: ReleaseName,
    manifest: Manifest,
    rules: SafetyRules,
    examples: Sequence[Example],
    title: str = "Evaluating",
    change: Callable[[Case], Case] = lambda case: case,
) -> list[Result]:
    """Score every case that Predict would accept, after `change`."""
    codes = [Code(label.system, label.code) for label in manifest.classes]
    models = ["lexical_logits", *(["logits"] if get_kind(release.kind).has_network else [])]
    read_lock = threading.Lock()  # Stored examples share one database connection.

    def score_example(example: Example) -> Result | None:
        with read_lock:
            case = example.read()
        if manifest.required_inputs - case.get_provided_inputs():
            return None
        asserted, screening = screen_case(case, rules)
        scores = triton.score(release, change(asserted).to_json(), baseline=True)
        top_codes = {
            name: [codes[i] for i in np.argsort(-scores.tensors[name][0])[:3]] for name in models
        }
        reason = find_abstention_reason(scores, screening, manifest)
        return Result(
            example,
            case.age,
            case.sex,
            [codes[index] for index in rank_differential(scores, screening, manifest.classes, 3)],
            top_codes["lexical_logits"],
            top_codes.get("logits", []),
            float(scores.probabilities.max()),
            scores.uncertainty,
            reason,
            bool(screening.alerts),
            [codes[index] for index in select_shortlist(scores, screening, manifest, reason)],
            any(event.kind in (Kind.VISIT, Kind.DIAGNOSIS) for event in case.history),
        )

    with ThreadPoolExecutor(2) as executor:
        results = track_progress(executor.map(score_example, examples), title, len(examples))
        return list(filter(None, results))
