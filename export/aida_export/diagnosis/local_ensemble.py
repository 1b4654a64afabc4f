"""Run a release's ensemble steps in process, on the files that Triton will serve."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from aida_core.progress import track_progress
from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import Case
from aida_release.kinds import LEXICAL_OUTPUTS, Precision
from aida_release.steps.prepare import open_prepare
from aida_release.steps.runtime_selection import select_calibration_runtime
from aida_release.steps.runtimes import Step, Tensors, open_network
from aida_release.triton.ensembles import get_ensemble_steps
from aida_training.data.plan import Plan

_OUTPUT_NAMES = ("logits", "features", *LEXICAL_OUTPUTS, "usage", "words")


class Pipeline:
    """Every step except scoring, which is fitted on their outputs."""

    def __init__(self, directory: Path, kind: str, out_of_fold: Sequence[Tensors] = ()) -> None:
        """`out_of_fold` replaces, for each tuning case, the outputs of a model fitted on it."""
        self._directory, self._kind, self._out_of_fold = directory, kind, out_of_fold
        self._prepare = open_prepare(directory, kind, blended=False)
        self.load_networks("fp32")

    def load_networks(self, precision: Precision) -> None:
        self.precision = precision
        self._networks: list[Step] = []
        for step in get_ensemble_steps(self._kind, precision)[1:-1]:
            path = self._directory / step.name / "model.onnx"
            runtime = select_calibration_runtime(path) if precision == "int8" else step.backend
            self._networks.append(open_network(path, runtime))

    def prepare(self, case: Case, *, with_lexical: bool = False) -> Tensors:
        inputs = {"case": np.array([case.to_json()], object)}
        return self._prepare(inputs | ({"baseline": np.ones(1, np.bool_)} if with_lexical else {}))

    def __call__(self, case: Case, *, with_lexical: bool = True) -> Tensors:
        tensors = self.prepare(case, with_lexical=with_lexical)
        for network in self._networks:
            tensors |= network(tensors)
        return {name: tensors[name] for name in _OUTPUT_NAMES if name in tensors}

    def run(self, plan: Plan, examples: Sequence[Example], title: str) -> list[Tensors]:
        progress = track_progress(examples, title)
        return [self(plan.read_case(example)) for example in progress]

    def run_tuning(self, plan: Plan, title: str) -> list[Tensors]:
        pairs = zip(track_progress(plan.splits.tuning, title), self._out_of_fold, strict=True)
        return [
            self(plan.read_case(example), with_lexical=not out_of_fold) | out_of_fold
            for example, out_of_fold in pairs
        ]


def stack_outputs(outputs: Iterable[Tensors]) -> Tensors:
    """Stack `outputs` into tensors with one row per case."""
    rows = list(outputs)
    return {name: np.vstack([row[name] for row in rows]) for name in rows[0]}
