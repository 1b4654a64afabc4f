"""Train the multimodal network over a frozen text encoder, whose embeddings can be cached."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from aida_core.progress import track_progress
from aida_preprocess.sequence import SequenceItem, build_event_sequence, hash_text
from aida_preprocess.state import PreprocessorState
from aida_preprocess.text.tokenization import CaseTokenizer
from aida_training.data.plan import Plan
from aida_training.longformer.network import FastLongformer
from aida_training.loop import (
    BATCH_SIZE,
    Indices,
    TrainingTask,
    get_accelerator,
    move_to_device,
    run_training,
)
from aida_training.multimodal.network import Multimodal, compute_asymmetric_loss

EPOCHS = 12
LEARNING_RATE = 2e-3
MAX_CACHED_VECTORS = 500_000
MAX_CACHED_EVENTS = 2_000_000
"""Beyond these limits, texts are re-encoded and cases re-read on every access."""

_CHUNK_SIZE = 128


class _Embedder:
    def __init__(self, encoder: FastLongformer, tokenizer: CaseTokenizer) -> None:
        self._encoder, self._tokenizer = encoder.to(get_accelerator().device).eval(), tokenizer
        self._cache: dict[bytes, NDArray[np.float32]] = {}

    def __call__(self, texts: Iterable[str]) -> dict[str, NDArray[np.float32]]:
        keys = {text: hash_text(text) for text in texts if text}
        embeddings = {text: self._cache[key] for text, key in keys.items() if key in self._cache}
        missing = sorted((text for text in keys if text not in embeddings), key=len)
        for start in range(0, len(missing), BATCH_SIZE):
            batch = missing[start : start + BATCH_SIZE]
            inputs = self._tokenizer.pad([self._tokenizer.encode_text(text)[0] for text in batch])
            # In fp32, as when serving.
            with torch.no_grad(), torch.autocast(get_accelerator().device.type, enabled=False):
                vectors = self._encoder.extract_features(**move_to_device(inputs)).cpu().numpy()
            embeddings |= zip(batch, vectors, strict=True)
        if len(self._cache) < MAX_CACHED_VECTORS:
            self._cache |= {keys[text]: embeddings[text] for text in missing}
        return embeddings


def fit_multimodal(
    encoder: FastLongformer,
    tokenizer: CaseTokenizer,
    plan: Plan,
    fitted: PreprocessorState,
    checkpoint_directory: Path,
) -> Multimodal:
    train, options = plan.splits.train, plan.options
    embed, width = _Embedder(encoder, tokenizer), encoder.model.config.hidden_size
    cached_items: dict[int, list[SequenceItem]] = {}

    def get_items(index: int) -> list[SequenceItem]:
        return (
            cached_items.get(index)
            or build_event_sequence(plan.read_case(train[index]), fitted.bins).items
        )

    lengths = np.zeros(len(train), np.int64)
    for start in track_progress(range(0, len(train), _CHUNK_SIZE), "Encoding texts"):
        chunk = {
            index: get_items(index) for index in range(start, min(start + _CHUNK_SIZE, len(train)))
        }
        lengths[list(chunk)] = [len(sequence) for sequence in chunk.values()]
        if lengths.sum() < MAX_CACHED_EVENTS:
            cached_items |= chunk
            embed(item.text for sequence in chunk.values() for item in sequence)

    labels = plan.encode_labels(train)

    def compute_loss(module: nn.Module, batch: Indices, _: np.random.Generator) -> Tensor:
        cases = [get_items(index) for index in batch]
        vectors = embed(item.text for case in cases for item in case)
        rows = {text: row for row, text in enumerate(vectors, 1)}
        inputs = _pad_batch([fitted.vocabulary.build_tensors(case, rows) for case in cases])
        inputs["cached"] = np.zeros((1, width), np.float32)
        inputs["vectors"] = np.array(list(vectors.values()), np.float32).reshape(-1, width)
        logits, _features = module(**move_to_device({**inputs, "lengths": lengths[batch]}))
        return compute_asymmetric_loss(
            logits.float(), torch.from_numpy(labels[batch]).to(logits.device)
        )

    network = Multimodal(fitted.vocabulary, width, len(plan.classes))
    groups = [{"params": network.parameters(), "lr": options.learning_rate or LEARNING_RATE}]
    run_training(
        TrainingTask("Training", network, groups, lengths, compute_loss),
        options.epochs or EPOCHS,
        options.seed,
        checkpoint_directory,
    )
    return network


def _pad_batch(cases: list[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    max_length = max(case["roles"].shape[1] for case in cases)
    batch = {}
    for name, first in cases[0].items():
        batch[name] = np.zeros((len(cases), max_length, *first.shape[2:]), first.dtype)
        for row, case in zip(batch[name], cases, strict=True):
            row[: case[name].shape[1]] = case[name][0]
    return batch
