"""Input ablation: the change in a release's accuracy when one input is removed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from aida_evaluation.diagnosis.metrics import compute_hits, list_patients
from aida_evaluation.diagnosis.results import Result, run_cases
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.schema.cases import INPUTS, Case
from aida_preprocess.schema.events import Kind
from aida_release.intervals import compute_difference_interval
from aida_release.manifest import Manifest
from aida_release.names import ReleaseName
from aida_release.triton.client import Triton

MAX_CASES = 2000

_HISTORY_GROUPS = {
    "past diagnoses": (Kind.DIAGNOSIS, Kind.REASON),
    "past visits and notes": (Kind.VISIT, Kind.NOTE),
    "past labs and vitals": (Kind.LAB, Kind.VITAL),
    "past reports": (Kind.REPORT,),
    "past drugs and procedures": (Kind.MEDICATION, Kind.PROCEDURE),
}


def run_ablation(
    triton: Triton,
    release: ReleaseName,
    manifest: Manifest,
    rules: SafetyRules,
    results: Sequence[Result],
) -> dict[str, Any]:
    results = results[:: 1 + (len(results) - 1) // MAX_CASES]
    examples, table = [result.example for result in results], {}
    for name, transform in _iter_ablations(manifest):
        ablated = run_cases(
            triton, release, manifest, rules, examples, f"Without {name}", transform
        )
        ablated_hits = compute_hits(ablated, 1)
        change_in_hit1 = compute_difference_interval(
            ablated_hits, compute_hits(results, 1), list_patients(results)
        )
        table[name] = {"hit1": float(np.mean(ablated_hits)), "change": change_in_hit1._asdict()}
    return table


def _iter_ablations(manifest: Manifest) -> Iterator[tuple[str, Callable[[Case], Case]]]:
    for name in INPUTS:
        if name in manifest.used_inputs:
            yield name, partial(Case.restrict_to_inputs, inputs=manifest.used_inputs - {name})
    if "history" in manifest.used_inputs:
        for title, kinds in _HISTORY_GROUPS.items():
            yield title, partial(_remove_history, kinds=kinds)


def _remove_history(case: Case, kinds: tuple[Kind, ...]) -> Case:
    return replace(
        case, history=[event for event in case.history if event.present or event.kind not in kinds]
    )
