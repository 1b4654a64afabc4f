"""Masked language model pretraining on a site's visits and codes, in time order."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from aida_preprocess.examples import Example
from aida_preprocess.state import PreprocessorState
from aida_preprocess.text.rendering import render_present
from aida_preprocess.text.tokenization import CaseTokenizer
from aida_training.data.plan import Plan
from aida_training.longformer.corpus import Corpus
from aida_training.longformer.embeddings import build_parameter_groups, limit_trainable_rows
from aida_training.longformer.network import FastLongformer
from aida_training.loop import Indices, TrainingTask, move_to_device, run_training

LEARNING_RATE = 1e-4
MASK_PROBABILITY = 0.2
MAX_TEXT_VISITS = 16
"""The maximum number of one patient's visits in a text."""


class _MaskedLanguageModel(nn.Module):
    """Predicts masked tokens among those common to several patients, with tied embeddings."""

    words: Tensor

    def __init__(self, network: FastLongformer, words: Tensor) -> None:
        super().__init__()
        width = network.model.config.hidden_size
        self.network = network
        self.register_buffer("words", words, persistent=False)
        self.word_head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.word_head_bias = nn.Parameter(torch.zeros(len(words)))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, masked: Tensor) -> Tensor:
        hidden = self.network.encode_hidden_states(input_ids, attention_mask)[masked]
        table = self.network.model.longformer.embeddings.word_embeddings(self.words)
        return self.word_head(hidden) @ table.T + self.word_head_bias  # type: ignore[no-any-return]


def group_visits(train: list[Example]) -> list[list[Example]]:
    """Group each patient's visits, oldest first, into sequences of at most `MAX_TEXT_VISITS`."""
    by_patient = defaultdict(list)
    for example in sorted(
        train, key=lambda example: example.diagnosed_at.timestamp() if example.diagnosed_at else 0
    ):
        by_patient[example.patient].append(example)
    return [
        visits[start : start + MAX_TEXT_VISITS]
        for visits in by_patient.values()
        for start in range(0, len(visits), MAX_TEXT_VISITS)
    ]


def pretrain(
    network: FastLongformer,
    tokenizer: CaseTokenizer,
    mask_id: int,
    plan: Plan,
    fitted: PreprocessorState,
    checkpoint_directory: Path,
) -> None:
    runs = group_visits(plan.splits.train)
    titles = dict(zip(plan.classes, plan.titles, strict=True))

    def encode(index: int) -> list[int]:
        visits = (
            f"{render_present(plan.read_case(example), fitted.bins)} Diagnosis {example.code.code}"
            f" {titles[example.code]}."
            for example in runs[index]
        )
        return tokenizer.encode_text(" ".join(visits))[0]

    corpus = Corpus([run[0] for run in runs], encode)
    words = np.union1d(corpus.shared_tokens, [mask_id]).astype(np.int64)

    def compute_loss(module: nn.Module, batch: Indices, random: np.random.Generator) -> Tensor:
        inputs = tokenizer.pad([corpus[index].tolist() for index in batch])
        ids, draw = inputs["input_ids"], random.random(inputs["input_ids"].shape)
        masked = (draw < MASK_PROBABILITY) & np.isin(ids, words) & (inputs["attention_mask"] > 0)
        masked[:, 0] = False
        # A tenth of the target tokens stay unmasked, as fine-tuning never sees a mask.
        inputs["input_ids"] = np.where(masked & (draw > MASK_PROBABILITY / 10), mask_id, ids)
        logits = module(**move_to_device({**inputs, "masked": masked})).float()
        targets = torch.from_numpy(np.searchsorted(words, ids[masked])).to(logits.device)
        total = nn.functional.cross_entropy(logits, targets, reduction="sum")
        return total * len(batch) / max(len(targets), 1)

    with limit_trainable_rows(network.model.longformer.embeddings, torch.from_numpy(words)):
        module = _MaskedLanguageModel(network, torch.from_numpy(words))
        task = TrainingTask(
            "Pretraining",
            module,
            build_parameter_groups(module, LEARNING_RATE),
            corpus.lengths,
            compute_loss,
        )
        run_training(task, plan.options.pretrain_epochs, plan.options.seed, checkpoint_directory)
