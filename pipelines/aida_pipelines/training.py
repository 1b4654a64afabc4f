"""Train a model of any kind and publish it as a release."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from aida_core import settings
from aida_core.errors import InvalidInputError
from aida_core.progress import track_stage
from aida_history.database.connections import Connection, connect
from aida_pipelines.options import TRAINING_OPTION_TYPES, TrainingOptions
from aida_registry.connections import connect_triton, open_rollout
from aida_registry.rollout import Summary
from aida_release.kinds import get_kind
from aida_release.manifest import BaseManifest, read_manifest
from aida_release.names import ReleaseName


class TrainedModel(NamedTuple):
    """What a kind's trainer returns."""

    write: Callable[[Path], BaseManifest]  # Exports and calibrates into an empty directory.
    run_id: str = ""  # Identifies a resumable run.


class TrainingResult(NamedTuple):
    release: ReleaseName
    state: str
    manifest: BaseManifest
    summary: Summary  # Its row in `aida release list`.


def train(kind: str, options: TrainingOptions | None = None) -> TrainingResult | None:
    """Train and publish a `kind` release. Return None in a distributed run's other processes."""
    model_kind = get_kind(kind)
    options_type = TRAINING_OPTION_TYPES[model_kind.rpc]
    if not isinstance(options := options or options_type(), options_type):
        raise InvalidInputError(f"options: must be {options_type.__name__} for the {kind} kind")
    if is_main_process():
        with connect_triton():  # Fail before training if Triton is down.
            pass
    with connect(settings.get_database_url()) as connection:
        model: TrainedModel = resolve_name(model_kind.trainer)(model_kind, options, connection)
        if not is_main_process():
            return None
        return publish_model(connection, model, promote=not options.no_promote)


def publish_model(connection: Connection, model: TrainedModel, *, promote: bool) -> TrainingResult:
    """Register `model`. With `promote`, make it live if it qualifies and its RPC is unserved."""
    with open_rollout(connection) as rollout:
        release = rollout.build(model.write, model.run_id)
        if model.run_id:
            shutil.rmtree(get_progress_directory(model.run_id), ignore_errors=True)
        manifest = read_manifest(release.get_directory(rollout.repository))
        if promote and manifest.shortfall is None and not manifest.training.get("objection"):
            with track_stage("Loading in Triton"):
                rollout.promote_if_unserved(release)
        summary = rollout.summarize_release(release)
    return TrainingResult(release, summary["state"], manifest, summary)


def get_progress_directory(run_id: str) -> Path:
    """Return the directory of the checkpoints from which the run `run_id` resumes."""
    return settings.get_home_directory() / "training" / run_id


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
