"""Inference on any number of sequences: packed into batches, and replayed as CUDA graphs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aida_release.longformer.network import classify_sequences
from aida_release.longformer.packed import PackedLayout

TokenIds = NDArray[np.int64]

MAX_BATCH_TOKENS = 32_768
"""Enough to saturate an H100. A batch also has room for one sequence of the model's maximum."""

SLOT_COUNTS = (2, 8, 32)
"""A bucket's sequences. The last slot holds the filler tokens that round a batch up to it."""


class Bucket(NamedTuple):
    """The static shape of one CUDA graph."""

    token_count: int
    slot_count: int


class PackedRunner:
    """Runs `model`, which it modifies: in fp16 on CUDA, in fp32 on a CPU. Not thread-safe."""

    def __init__(self, model: Any, device: torch.device) -> None:
        config = model.config
        self.max_length: int = config.max_position_embeddings - config.pad_token_id - 1
        self.vocabulary_size: int = config.vocab_size
        self._device, self._layout_class = device, PackedLayout
        self._model = model.to(device, torch.float16 if device.type == "cuda" else torch.float32)
        self._model.eval().requires_grad_(False)
        self._buckets = list_buckets(self.max_length)
        self._graphs: dict[Bucket, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        if device.type == "cuda":
            self._capture_graphs()

    def classify(
        self, sequences: Sequence[TokenIds]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the logits and the features, one row for each of `sequences`."""
        for sequence in sequences:
            self.validate_sequence(sequence)
        outputs = self._run_sequences(sequences)
        # Pooling multiplies other sequences' tokens by zero, so one overflow spreads in its batch.
        for index in np.flatnonzero(~np.isfinite(outputs).all(axis=1)):
            outputs[index] = self._run_sequences([sequences[index]])[0]
        label_count = self._model.config.num_labels
        return outputs[:, :label_count], outputs[:, label_count:]

    def validate_sequence(self, sequence: TokenIds) -> None:
        """Raise ValueError for an index out of range, which would corrupt the CUDA context."""
        if not 1 <= len(sequence) <= self.max_length:
            raise ValueError(f"input_ids: length {len(sequence)} is not in 1..{self.max_length}")
        if sequence.min() < 0 or sequence.max() >= self.vocabulary_size:
            raise ValueError(f"input_ids: a token id is not in 0..{self.vocabulary_size - 1}")

    @torch.inference_mode()
    def _run_sequences(self, sequences: Sequence[TokenIds]) -> NDArray[np.float32]:
        # Every batch is enqueued before the one copy to the host waits for the device.
        outputs = [self._run_batch(batch) for batch in self._split_batches(sequences)]
        return torch.cat(outputs).cpu().numpy()

    def _split_batches(self, sequences: Sequence[TokenIds]) -> Iterator[list[TokenIds]]:
        limit = self._buckets[-1]
        batch: list[TokenIds] = []
        token_count = 0
        for sequence in sequences:
            token_count += len(sequence)
            if token_count > limit.token_count or len(batch) + 1 == limit.slot_count:
                yield batch
                batch, token_count = [], len(sequence)
            batch.append(sequence)
        yield batch

    def _run_batch(self, batch: list[TokenIds]) -> Tensor:
        token_count = sum(map(len, batch))
        bucket = next(
            bucket
            for bucket in self._buckets
            if bucket.token_count >= token_count and bucket.slot_count > len(batch)
        )
        inputs = _pack_inputs(batch, bucket)
        if not self._graphs:
            return self._run_network(inputs, bucket)[: len(batch)]
        graph, static_inputs, static_outputs = self._graphs[bucket]
        static_inputs.copy_(inputs.pin_memory(), non_blocking=True)
        graph.replay()
        return static_outputs[: len(batch)].clone()

    def _run_network(self, inputs: Tensor, bucket: Bucket) -> Tensor:
        input_ids, offsets = inputs[: bucket.token_count], inputs[bucket.token_count :]
        max_length = min(bucket.token_count, self.max_length)
        layout = self._layout_class(offsets, bucket.token_count, max_length)
        return torch.cat(classify_sequences(self._model, input_ids, layout), dim=1).float()

    @torch.inference_mode()
    def _capture_graphs(self) -> None:
        from aida_release.longformer import fusion  # Imports the compiler, which takes seconds.

        torch.cuda.set_device(self._device)
        fusion.fuse_layers(self._model)
        self._layout_class = fusion.FusedPackedLayout
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Largest first: the others then reuse its memory, and kernels are tuned for its size.
            for bucket in reversed(self._buckets):
                inputs = torch.zeros(sum(bucket) + 1, dtype=torch.int32, device=self._device)
                inputs[bucket.token_count :] = torch.linspace(
                    0, bucket.token_count, bucket.slot_count + 1
                ).round()
                self._run_network(inputs, bucket)  # Compiles, which a capture can't do.
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool)
                outputs = self._run_network(inputs, bucket)
                graph.capture_end()
                self._graphs[bucket] = (graph, inputs, outputs)
        stream.synchronize()
        torch.cuda.empty_cache()


def list_buckets(max_length: int) -> list[Bucket]:
    """List the buckets in ascending order. The filler never exceeds `max_length` tokens."""
    token_counts = [min(64, max_length)]
    while (last := token_counts[-1]) < max(MAX_BATCH_TOKENS, max_length):
        step = 64 if last < 256 else 256 if last < 2048 else 512 if last < 8192 else 1024
        token_counts.append(last + min(step, max_length))
    return [
        Bucket(token_count, slot_count)
        for previous, token_count in zip([0, *token_counts], token_counts, strict=False)
        for slot_count in SLOT_COUNTS
        if previous < (slot_count - 1) * max_length
    ]


def _pack_inputs(batch: list[TokenIds], bucket: Bucket) -> Tensor:
    """Return the token ids followed by the offsets, as one int32 tensor for one transfer."""
    inputs = np.zeros(bucket.token_count + bucket.slot_count + 1, np.int32)
    ends = np.cumsum([len(sequence) for sequence in batch])
    inputs[: ends[-1]] = np.concatenate(batch)
    offsets = inputs[bucket.token_count :]
    offsets[1 : len(batch) + 1] = ends
    offsets[len(batch) + 1 :] = ends[-1]
    offsets[-1] = bucket.token_count
    return torch.from_numpy(inputs)
