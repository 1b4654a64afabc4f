"""The Longformer releases that benchmarks time, on a synthetic cohort."""

from datetime import UTC, datetime
from typing import NamedTuple

import torch
from transformers import BertConfig, BertModel

from aida_benchmarks.harness import plan_cohort_training
from aida_cli.commands.demo import load_lines
from aida_cli.demo.cohort import generate_cohort
from aida_core.terminal import print_stderr
from aida_history.database.connections import Connection
from aida_history.database.release_states import set_state
from aida_pipelines.diagnosis_training import PlannedRun, package_model
from aida_pipelines.options import DiagnosisOptions
from aida_pipelines.training import publish_model, train
from aida_preprocess.state import PreprocessorState
from aida_registry.connections import open_rollout
from aida_release.names import ReleaseName
from aida_training.data.preprocessing import fit_preprocessing
from aida_training.longformer.conversion import (
    build_case_tokenizer,
    convert_to_longformer,
    load_encoder,
)
from aida_training.longformer.network import FastLongformer
from aida_training.models import Networks
from aida_training.options import Options

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"  # It has BERT's own vocabulary.


class UntrainedRelease(NamedTuple):
    release: ReleaseName
    networks: Networks
    fitted: PreprocessorState


def build_untrained_release(connection: Connection, *, base_size: bool = False) -> UntrainedRelease:
    """Make an untrained int8 release live, with the default or a base-size encoder."""
    print_stderr("Exporting a release")
    plan = plan_cohort_training(connection, Options(kind="longformer", precision="int8"))
    source, words = load_encoder(SMALL_ENCODER if base_size else plan.options.encoder)
    tokenizer = build_case_tokenizer(words, plan.options.max_tokens)
    torch.manual_seed(0)
    source = BertModel(BertConfig()) if base_size else source
    model = convert_to_longformer(
        source, tokenizer.rules, [label.code for label in plan.classes]
    ).eval()
    networks, preprocessor = Networks(tokenizer, FastLongformer(model)), fit_preprocessing(plan)
    trained = package_model(PlannedRun(plan, True, {}), preprocessor, networks)
    release = publish_model(connection, trained, promote=False).release
    with open_rollout(connection) as rollout:
        rollout.fleet.verify(release, rollout.register(release))
    set_state(connection, *release, "live")  # It is uncertified, so nothing would promote it.
    return UntrainedRelease(release, networks, preprocessor)


def train_live_release(connection: Connection, layers: int, patients: int) -> ReleaseName:
    """Train a live int8 release for up to 8,192 tokens."""
    print_stderr("Training a release")
    load_lines(connection, generate_cohort(patients, 0, datetime.now(UTC)))
    options = DiagnosisOptions(
        encoder=SMALL_ENCODER, layers=layers, precision="int8", target_accuracy=0.75
    )
    result = train("longformer", options)
    assert result and result.state == "live"
    return result.release
