"""A base-size Longformer on a GPU, beside transformers' faster of fp16 and bf16.

Both sides are timed in this process, from token ids on the host to logits on the host. Where
Triton is installed, the rows of `gpu_serving` follow. The others need only PyTorch and
transformers, so they also run from a checkout:

    PYTHONPATH=benchmarks:release:training python -m aida_benchmarks.gpu
"""

import copy
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from timeit import repeat
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import LongformerConfig, LongformerForSequenceClassification

from aida_benchmarks.arithmetic import count_operations
from aida_benchmarks.timing import time_interleaved
from aida_release.longformer.runner import PackedRunner, TokenIds
from aida_training.longformer.network import FastLongformer

Row = dict[str, Any]

LENGTHS = (100, 700, 4096)
REQUEST_COUNT = 512
REQUESTS_PER_CALL = 64
"""Of the mixed workload, taken in arrival order. The peer may sort all `REQUEST_COUNT` of them."""

PEER_BATCH_SIZES = (8, 16, 32, 64)
PEER_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
CLASS_COUNT = 32
TRAINING_STEPS = 400
ROUNDS = 3
_FIRST_MARKER_ID, _MARKERS_PER_CLASS, _FIRST_NOISE_ID = 10, 4, 1000


def run() -> list[Row]:
    rows = measure_in_process()
    if find_spec("pytriton"):
        from aida_benchmarks import gpu_serving

        torch.cuda.empty_cache()
        rows += gpu_serving.run()
    environment = {
        "gpu": torch.cuda.get_device_name(0),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    return [row | {"environment": environment} for row in rows]


def measure_in_process() -> list[Row]:
    if not torch.cuda.is_available():
        sys.exit(f"the gpu benchmark needs a CUDA device; PyTorch {torch.__version__} finds none")
    os.environ["AIDA_DEVICE"] = "gpu"  # Training then uses the packed attention.
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    random, device = np.random.default_rng(0), torch.device("cuda", 0)
    config = LongformerConfig(
        attention_window=512,
        max_position_embeddings=max(LENGTHS) + 2,  # Positions start after the padding id, 1.
        id2label={index: str(index) for index in range(CLASS_COUNT)},
        attention_probs_dropout_prob=0.0,
    )
    model: Any = LongformerForSequenceClassification(config)
    train_model(model.to(device), random)
    runner = PackedRunner(copy.deepcopy(model), device)
    peers = {name: copy.deepcopy(model).to(dtype) for name, dtype in PEER_DTYPES.items()}
    sequences, labels = generate_cases(sample_lengths(REQUEST_COUNT, random), random)
    run_batched = partial(run_in_arrival_order, runner, sequences, REQUESTS_PER_CALL)
    logits, single_logits = run_batched(), run_in_arrival_order(runner, sequences, 1)
    return [
        *(
            measure_latency(partial(runner.classify, [sequence]), peers, sequence)
            for sequence in generate_cases(LENGTHS, random)[0]
        ),
        measure_throughput(run_batched, peers, sequences),
        measure_agreement(logits, single_logits, model, sequences)
        | {"synthetic_accuracy": float((logits.argmax(dim=1).numpy() == labels).mean())},
        measure_training_step(model, random),
    ]


def sample_lengths(count: int, random: np.random.Generator, median: int = 700) -> list[int]:
    """Draw log-normal lengths, clipped to 16..4,096 tokens."""
    lengths = random.lognormal(np.log(median), 1.0, count).clip(16, max(LENGTHS))
    return [int(length) for length in lengths]


def generate_cases(
    lengths: Sequence[int], random: np.random.Generator
) -> tuple[list[TokenIds], NDArray[np.int64]]:
    """Generate noise tokens with class markers among them, ambiguous enough to vary confidence."""
    labels = random.integers(CLASS_COUNT, size=len(lengths))
    sequences = []
    for length, label in zip(lengths, labels, strict=True):
        candidates = [label, random.integers(CLASS_COUNT)]
        is_distractor = random.random(length) < random.uniform(0, 0.7)
        markers = np.take(candidates, is_distractor) * _MARKERS_PER_CLASS + _FIRST_MARKER_ID
        markers += random.integers(_MARKERS_PER_CLASS, size=length)
        noise = random.integers(_FIRST_NOISE_ID, 2 * _FIRST_NOISE_ID, length)
        sequence = np.where(random.random(length) < 0.3, markers, noise)
        sequence[0] = 0
        sequences.append(sequence)
    return sequences, labels


def pad_sequences(sequences: Sequence[TokenIds], model: Any) -> tuple[Tensor, Tensor]:
    rows = [torch.from_numpy(sequence) for sequence in sequences]
    input_ids = nn.utils.rnn.pad_sequence(rows, True, model.config.pad_token_id).to(model.device)
    return input_ids, (input_ids != model.config.pad_token_id).long()


def compute_loss(
    network: nn.Module, sequences: Sequence[TokenIds], labels: NDArray[np.int64]
) -> Tensor:
    model = network.model if isinstance(network, FastLongformer) else network
    with torch.autocast("cuda", torch.bfloat16):
        logits = network(*pad_sequences(sequences, model))[0]
    return nn.functional.cross_entropy(logits.float(), torch.from_numpy(labels).to(logits.device))


def train_model(model: Any, random: np.random.Generator) -> None:
    """Fit `model` to synthetic cases. Random weights give flat outputs, which hide errors."""
    network = FastLongformer(model).train()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        cases = generate_cases(sample_lengths(32, random, median=200), random)
        compute_loss(network, *cases).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    network.eval()


@torch.inference_mode()
def run_peer(model: Any, sequences: Sequence[TokenIds], batch_size: int) -> Tensor:
    """Return transformers' logits, computed in length-sorted batches."""
    order = np.argsort([len(sequence) for sequence in sequences])
    batches = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
    logits = [
        model(*pad_sequences([sequences[index] for index in batch], model)).logits
        for batch in batches
    ]
    return torch.cat(logits).float().cpu()[np.argsort(order)]


def run_in_arrival_order(runner: PackedRunner, sequences: Sequence[TokenIds], size: int) -> Tensor:
    calls = (sequences[start : start + size] for start in range(0, len(sequences), size))
    return torch.from_numpy(np.concatenate([runner.classify(call)[0] for call in calls]))


def summarize_timings(case: str, seconds: dict[str, float]) -> Row:
    peer = min(seconds.keys() - {"aida"}, key=seconds.__getitem__)
    return {
        "case": case,
        "ratio": seconds[peer] / seconds["aida"],
        "peer": peer,
        "aida_seconds": seconds["aida"],
        "peer_seconds": seconds[peer],
        "seconds": seconds,
    }


def measure_latency(call: Callable[[], object], peers: dict[str, Any], sequence: TokenIds) -> Row:
    calls = {name: partial(run_peer, peer, [sequence], 1) for name, peer in peers.items()}
    seconds = time_interleaved({"aida": call, **calls}, ROUNDS)
    return summarize_timings(f"{len(sequence)} tokens", seconds)


def measure_throughput(
    call: Callable[[], object], peers: dict[str, Any], sequences: list[TokenIds]
) -> Row:
    """`call` answers all of `sequences`."""
    calls = {
        f"{name}, batches of {size}": partial(run_peer, peer, sequences, size)
        for name, peer in peers.items()
        for size in PEER_BATCH_SIZES
    }
    seconds = time_interleaved({"aida": call, **calls}, rounds=1)  # A peer takes seconds.
    config = peers["fp16"].config
    operations = sum(sum(count_operations(config, len(sequence))) for sequence in sequences)
    peak_rate = measure_peak_rate()
    return summarize_timings("mixed lengths", seconds) | {
        "requests_per_second": len(sequences) / seconds["aida"],
        "tokens_per_second": sum(map(len, sequences)) / seconds["aida"],
        "share_of_limit": operations / peak_rate / seconds["aida"],
        "peak_tflops": peak_rate / 1e12,
    }


def measure_peak_rate(size: int = 8192, product_count: int = 10) -> float:
    """Return the best operations a second of a large matrix product, in either 16-bit type."""

    def run_products(left: Tensor, right: Tensor) -> None:
        for _ in range(product_count):
            nn.functional.linear(left, right)
        torch.cuda.synchronize()

    operands = (torch.randn(2, size, size, dtype=t, device="cuda") for t in PEER_DTYPES.values())
    seconds = min(
        min(repeat(partial(run_products, *pair), number=1, repeat=5)) for pair in operands
    )
    return 2 * size**3 * product_count / seconds


def measure_agreement(
    batched_logits: Tensor, single_logits: Tensor, model: Any, sequences: list[TokenIds]
) -> Row:
    expected = run_peer(model, sequences, 8).softmax(dim=1)
    batched, unbatched = batched_logits.softmax(dim=1), single_logits.softmax(dim=1)
    return {
        "case": "agreement with transformers in fp32",
        "top_class_agreement": (batched.argmax(1) == expected.argmax(1)).float().mean().item(),
        "max_probability_error": (batched - expected).abs().max().item(),
        "max_batch_difference": (batched - unbatched).abs().max().item(),
        "mean_confidence": expected.amax(dim=1).mean().item(),
    }


def measure_training_step(model: Any, random: np.random.Generator) -> Row:
    """Time forward and backward in bf16, and compare the gradient with transformers' in fp32."""
    sequences, _ = generate_cases([2048, 2000, 1900, 1850], random)
    labels = random.integers(CLASS_COUNT, size=len(sequences))
    weights = [weight for layer in model.longformer.encoder.layer for weight in layer.parameters()]

    def compute_gradient(loss: Tensor) -> Tensor:
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    targets = torch.from_numpy(labels).to(model.device)
    expected = compute_gradient(model(*pad_sequences(sequences, model), labels=targets).loss)

    def compute_error(network: nn.Module) -> float:
        actual = compute_gradient(compute_loss(network, sequences, labels))
        return float((actual - expected).norm() / expected.norm())

    networks = {"aida": FastLongformer(model), "bf16": model}
    calls = {name: partial(compute_error, network) for name, network in networks.items()}
    return summarize_timings(
        "training, 4 cases of 2,000 tokens", time_interleaved(calls, ROUNDS)
    ) | {
        "gradient_error": calls["aida"](),
        "peer_gradient_error": calls["bf16"](),
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=1))
