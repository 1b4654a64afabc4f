"""Fine-tune a Longformer on diagnoses."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from aida_preprocess.schema.codes import Code, count_shared_icd10_levels
from aida_preprocess.state import PreprocessorState
from aida_preprocess.text.tokenization import CaseTokenizer
from aida_training.data.plan import Plan
from aida_training.longformer.corpus import Corpus
from aida_training.longformer.embeddings import build_parameter_groups, limit_trainable_rows
from aida_training.longformer.network import FastLongformer
from aida_training.loop import Indices, TrainingTask, move_to_device, run_training

EPOCHS = 4
LEARNING_RATE = 1e-4
TOKEN_DROPOUT = 0.1
SMOOTHING = 0.2

STUDENT_LEARNING_RATE = 2e-4
TEACHER_WEIGHT = 0.5
"""The teacher's weight in a student's target. The doctor's diagnosis has the remainder."""


def finetune(
    network: FastLongformer,
    tokenizer: CaseTokenizer,
    plan: Plan,
    fitted: PreprocessorState,
    checkpoint_directory: Path,
    teacher_probabilities: NDArray[np.float16] | None = None,
) -> None:
    """Train `network` in place. A row of `teacher_probabilities` may sum to less than 1."""
    train, options = plan.splits.train, plan.options
    corpus = Corpus(
        train, lambda index: tokenizer.encode(plan.read_case(train[index]), fitted.bins).ids
    )
    labels, targets = plan.encode_labels(train), build_soft_targets(plan.classes)

    def compute_loss(module: nn.Module, batch: Indices, random: np.random.Generator) -> Tensor:
        rows = [_drop_tokens(corpus[index], random) for index in batch]
        logits, _ = module(**move_to_device(tokenizer.pad(rows)))
        distribution = targets[labels[batch]]
        if teacher_probabilities is not None:
            teacher_mass = TEACHER_WEIGHT * teacher_probabilities[batch].astype(np.float32)
            distribution = (
                teacher_mass + (1 - teacher_mass.sum(axis=1, keepdims=True)) * distribution
            )
        target = torch.from_numpy(distribution).to(logits.device)
        return nn.functional.cross_entropy(logits.float(), target, reduction="sum")

    rate = LEARNING_RATE if teacher_probabilities is None else STUDENT_LEARNING_RATE
    with limit_trainable_rows(
        network.model.longformer.embeddings, torch.tensor(corpus.shared_tokens)
    ):
        groups = build_parameter_groups(network, options.learning_rate or rate)
        task = TrainingTask("Training", network, groups, corpus.lengths, compute_loss)
        run_training(task, options.epochs or EPOCHS, options.seed, checkpoint_directory)


def build_soft_targets(classes: list[Code]) -> NDArray[np.float32]:
    """Smooth labels along the ICD-10 hierarchy, so that rare codes learn from related ones."""
    similarity = (
        np.array(
            [[count_shared_icd10_levels(one, other) ** 2 for other in classes] for one in classes]
        )
        + 0.01
    )
    smoothing = similarity / similarity.sum(axis=1, keepdims=True)
    return ((1 - SMOOTHING) * np.eye(len(classes)) + SMOOTHING * smoothing).astype(np.float32)  # type: ignore[no-any-return]


def _drop_tokens(ids: NDArray[np.int32], random: np.random.Generator) -> list[int]:
    keep_mask = random.random(len(ids)) >= TOKEN_DROPOUT
    keep_mask[0] = True
    return ids[keep_mask].tolist()  # type: ignore[no-any-return]
