"""Putting releases into a Triton model repository.

    longformer_3/config.pbtxt       the ensemble
    longformer_3/1/                 the release: release.json and the files that it lists
    longformer_3_prepare/           one model a step: a config, and a `model.py` or a link
    longformer_3_network/           to the release's ONNX file
    longformer_3_score/
    longformer_3_*/configs/         each step's config on a GPU server
    longformer_3-shadow*/           the same models again, once it has been a shadow

Only `longformer_3/1` is the release. The rest is made from it.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from uuid import uuid4

from google.protobuf.text_format import MessageToString, Parse, ParseError
from tritonclient.grpc.model_config_pb2 import ModelConfig

from aida_model_repository.configs import (
    BATCHED_MODEL_FILE,
    build_gpu_configs,
    ensemble_config,
    step_config,
)
from aida_release.ensembles import BATCHED_STEPS, GPU_CONFIG_NAME, StepSpec, steps_of
from aida_release.manifest import read_manifest
from aida_release.names import ReleaseName, releases_in

_ABANDONED_SECONDS = 7 * 86_400


@contextmanager
def staging(repository: Path, run: str) -> Iterator[Path]:
    """An empty folder to build a release in, from which `publish` is one rename.

    It is named for the run, so that a killed run's leftovers go when it is resumed. Those of
    a run that never is go after a week.
    """
    for old in repository.glob(".staging-*"):
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(old, ignore_errors=True)
    scratch = repository / f".staging-{run}"
    shutil.rmtree(scratch, ignore_errors=True)
    (scratch / "1").mkdir(parents=True)
    try:
        yield scratch / "1"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def publish(staged: Path, repository: Path, after: int = 0) -> ReleaseName:
    """Move a staged release in, under its kind's next version past `after`."""
    kind = (manifest := read_manifest(staged)).kind
    for step in steps_of(kind, manifest.precision):  # An unusable one must not take a version.
        step_config(ReleaseName(kind, 0), step, staged)
    while True:
        versions = [each.version for each in releases_in(repository) if each.kind == kind]
        release = ReleaseName(kind, max([after, *versions]) + 1)
        try:
            staged.parent.rename(repository / release.ensemble)
        except OSError:
            if not (repository / release.ensemble).exists():
                raise
        else:
            write_models(repository, release)
            return release


def write_models(repository: Path, release: ReleaseName) -> None:
    """Write the configs and steps that are missing. An operator's own step configs stay."""
    folder = release.folder(repository)
    manifest = read_manifest(folder)
    steps = steps_of(release.kind, manifest.precision)
    for step in steps:
        version = repository / release.step(step.name) / "1"
        version.mkdir(parents=True, exist_ok=True)
        if not _is_config_of(version.parent / "config.pbtxt", version.parent.name):
            config = step_config(release, step, folder)
            _write(version.parent / "config.pbtxt", MessageToString(config))
        if step.backend == "python":
            source = files("aida_model_repository.step") / "model.py"
            _write(version / "model.py", source.read_text("utf-8"))
        else:
            _link(version / "model.onnx", folder / step.name / "model.onnx")
    batched = BATCHED_STEPS.get(release.kind)
    if batched and f"{batched.checkpoint}/config.json" in manifest.checksums:
        _write_gpu_models(repository, release, steps, batched.name)
    (ensemble := repository / release.ensemble / "1").mkdir(parents=True, exist_ok=True)
    _write(ensemble.parent / "config.pbtxt", MessageToString(ensemble_config(release, steps)))


def _write_gpu_models(
    repository: Path, release: ReleaseName, steps: list[StepSpec], batched_step: str
) -> None:
    source = (files("aida_model_repository.step") / BATCHED_MODEL_FILE).read_text("utf-8")
    _write(repository / release.step(batched_step) / "1" / BATCHED_MODEL_FILE, source)
    for config in build_gpu_configs(release, steps, batched_step):
        path = repository / config.name / "configs" / f"{GPU_CONFIG_NAME}.pbtxt"
        if not _is_config_of(path, config.name):
            path.parent.mkdir(exist_ok=True)
            _write(path, MessageToString(config))


def _is_config_of(path: Path, model_name: str) -> bool:
    """Not if it is missing, or was copied along from a release of another version."""
    try:
        config = Parse(path.read_bytes(), ModelConfig())
    except FileNotFoundError:
        return False
    except ParseError:
        return True  # An operator's edit. Triton says what is wrong with it, if anything is.
    return bool(config.name == model_name)


def _link(path: Path, target: Path) -> None:
    """Always a link, since only the release's own file has a checksum."""
    relative = Path(os.path.relpath(target, path.parent))
    if not path.is_symlink() or path.readlink() != relative:
        (partial := _beside(path)).symlink_to(relative)
        partial.replace(path)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid4().hex}")


def _write(path: Path, text: str) -> None:
    # Triton reloads a model whose files were touched.
    if not path.exists() or path.read_text("utf-8") != text:
        (partial := _beside(path)).write_text(text, "utf-8")
        partial.replace(path)
