"""Train the networks that a plan's model kind requires."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from aida_core.progress import track_stage
from aida_preprocess.sequence import CHUNK_TOKENS
from aida_preprocess.state import PreprocessorState
from aida_preprocess.text.tokenization import CaseTokenizer
from aida_training.data.plan import Plan
from aida_training.longformer.conversion import (
    build_case_tokenizer,
    convert_to_longformer,
    load_encoder,
)
from aida_training.longformer.distillation import compute_teacher_probabilities
from aida_training.longformer.finetuning import finetune
from aida_training.longformer.network import FastLongformer
from aida_training.longformer.pretraining import pretrain
from aida_training.multimodal.fitting import fit_multimodal
from aida_training.multimodal.network import Multimodal


@dataclass(frozen=True)
class Networks:
    tokenizer: CaseTokenizer
    longformer: FastLongformer  # The classifier; or, beside `multimodal`, its text encoder.
    multimodal: Multimodal | None = None
    source_tokenizer: Any = None  # The Transformers tokenizer, saved with the checkpoint.


def train_networks(plan: Plan, fitted: PreprocessorState, checkpoint_directory: Path) -> Networks:
    options = plan.options
    multimodal = options.model_kind.network_input == "events"
    max_tokens = CHUNK_TOKENS if multimodal else options.max_tokens
    codes = [class_code.code for class_code in plan.classes]
    with track_stage("Loading the encoder"):
        source, source_tokenizer = load_encoder(options.encoder)
        tokenizer = build_case_tokenizer(source_tokenizer, max_tokens)
        torch.manual_seed(options.seed)
        network = FastLongformer(
            convert_to_longformer(source, tokenizer.rules, codes, options.layers)
        )
    del source
    if options.pretrain_epochs:
        pretrain(
            network, tokenizer, source_tokenizer.mask_token_id, plan, fitted, checkpoint_directory
        )
    torch.manual_seed(options.seed)  # Reseed: a resumed run's RNG state differs here.
    if multimodal:
        return Networks(
            tokenizer,
            network,
            fit_multimodal(network, tokenizer, plan, fitted, checkpoint_directory),
        )
    teacher_probabilities = (
        compute_teacher_probabilities(network.model, source_tokenizer, plan, fitted)
        if options.teacher
        else None
    )
    finetune(network, tokenizer, plan, fitted, checkpoint_directory, teacher_probabilities)
    return Networks(tokenizer, network, source_tokenizer=source_tokenizer)
