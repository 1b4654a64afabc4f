"""Resolve a kind's ensemble steps: their Triton backends, and the Python steps' functions."""

from pathlib import Path
from pkgutil import resolve_name

from aida_release.kinds import Precision, StepSpec, get_kind
from aida_release.manifest import read_manifest, verify_files
from aida_release.steps.runtimes import BACKENDS, Step

INPUT_ERROR_PREFIX = "refused: "
"""Marks a step's error message as an input error that quotes no patient data."""

OPTIONAL_INPUTS = ("baseline", "cache")

GPU_CONFIG_NAME = "gpu"
"""Under `--model-config-name=gpu`, Triton prefers a model's `configs/gpu.pbtxt`."""


def get_ensemble_steps(kind: str, precision: Precision) -> list[StepSpec]:
    """Return the steps of `kind`, each ONNX step with the backend for `precision`."""
    steps = get_kind(kind).steps
    return [step if step.loader else step._replace(backend=BACKENDS[precision]) for step in steps]


def load_step(release_directory: Path, step_name: str) -> Step:
    """Load the Python step `step_name`. The first step verifies the whole release's checksums."""
    steps = get_kind(read_manifest(release_directory).kind).steps
    if step_name == steps[0].name:
        verify_files(release_directory)
    loaders = {step.name: step.loader for step in steps}
    loaded_step: Step = resolve_name(loaders[step_name])(release_directory)
    return loaded_step
