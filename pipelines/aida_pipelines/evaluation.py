"""Evaluate a release of any kind through Triton."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

from aida_pipelines.options import EvaluationOptions
from aida_release.kinds import get_kind
from aida_release.names import ReleaseName


class EvaluationResult(NamedTuple):
    release: ReleaseName
    coverage: float
    hit1: float | None  # These three are None for a forecast.
    hit3: float | None
    selective_accuracy: float | None
    metrics: dict[str, Any]  # Everything that `aida evaluate --json` prints.


def evaluate(
    release: ReleaseName | str, options: EvaluationOptions | None = None
) -> EvaluationResult:
    """Score `release` on the cases that `options` names, by default its held-out patients."""
    name = ReleaseName.parse(str(release))
    evaluator = resolve_name(get_kind(name.kind).evaluator)
    metrics = {"release": str(name), **evaluator(name, options or EvaluationOptions())}
    accuracies = map(metrics.get, ("hit1", "hit3", "selective_accuracy"))
    return EvaluationResult._make((name, metrics["coverage"], *accuracies, metrics))
