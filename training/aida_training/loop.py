"""The training loop: seeded, resumable, and optionally data-parallel."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from numpy.typing import NDArray
from torch import Tensor, nn

from aida_core.progress import track_progress

BATCH_SIZE = 32
GPU_MICRO_BATCH_TOKENS = 8192
CPU_MICRO_BATCH_TOKENS = 512
"""Gradients accumulate over micro-batches of this size, which bounds the activation memory.

On a CPU, the default encoder's activations take up to 1 MB a token.
"""

WARMUP_FRACTION = 0.1
CHECKPOINT_INTERVAL_SECONDS = 60.0

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class TrainingTask:
    name: str
    module: nn.Module
    groups: list[dict[str, Any]]  # Optimizer parameter groups, with learning rates.
    lengths: Indices  # Of each case, for length-bucketed batching.
    loss: Callable[[nn.Module, Indices, np.random.Generator], Tensor]  # Summed over the cases.


@cache
def get_accelerator() -> Accelerator:
    """Return this process's `Accelerator`. `accelerate launch` or `torchrun` starts several."""
    ddp_options = DistributedDataParallelKwargs(find_unused_parameters=True)
    return Accelerator(cpu=not torch.cuda.is_available(), kwargs_handlers=[ddp_options])


def run_training(task: TrainingTask, epochs: int, seed: int, checkpoint_directory: Path) -> None:
    """Train `task.module` in place, resuming from a checkpoint in `checkpoint_directory`."""
    run = get_accelerator()
    step_count = epochs * math.ceil(len(task.lengths) / BATCH_SIZE)
    task.module.to(run.device).train()
    optimizer = make_optimizer(task.groups)
    rates = [group["lr"] for group in optimizer.param_groups]
    checkpoint = _Checkpoint(checkpoint_directory / f"{task.name}.pt", task.module, optimizer)
    completed_steps = checkpoint.restore()
    module = run.prepare_model(task.module)
    token_limit = CPU_MICRO_BATCH_TOKENS if run.device.type == "cpu" else GPU_MICRO_BATCH_TOKENS

    steps: Iterator[tuple[int, Indices]]
    steps = islice(enumerate(_iter_batches(task.lengths, epochs, seed)), completed_steps, None)
    mean_loss = math.nan
    if run.is_main_process:
        steps = track_progress(
            steps,
            task.name,
            step_count,
            initial=completed_steps,
            get_status=lambda: f"loss={mean_loss:.2f}",
        )
    for step, batch in steps:
        # Seeded by the step, so that a resumed run matches an uninterrupted one exactly.
        random = np.random.default_rng([seed, step, run.process_index])
        torch.manual_seed(random.integers(2**32))
        batch = np.resize(batch, max(len(batch), run.num_processes))
        shard = batch[run.process_index :: run.num_processes]
        micro_batch_size = max(1, token_limit // task.lengths[shard].max())
        mean_loss = 0.0
        for start in range(0, len(shard), micro_batch_size):
            with run.no_sync(module) if start + micro_batch_size < len(shard) else nullcontext():
                with make_autocast(run.device):
                    loss = task.loss(module, shard[start : start + micro_batch_size], random)
                run.backward(loss * run.num_processes / len(batch))
            mean_loss += loss.item() / len(shard)

        rate_factor = min(
            (step + 1) / (WARMUP_FRACTION * step_count),
            (step_count - step) / ((1 - WARMUP_FRACTION) * step_count),
            1,
        )
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * rate_factor
        apply_gradients(task.module, optimizer)
        if run.is_main_process:
            checkpoint.save(step + 1, now=step + 1 == step_count)
    run.free_memory()
    task.module.cpu().eval()


def make_optimizer(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, weight_decay=0.01, fused=True)


def apply_gradients(module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Clip and apply the accumulated gradients, then clear them."""
    nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def move_to_device(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
    return {
        name: torch.from_numpy(array).to(get_accelerator().device) for name, array in arrays.items()
    }


def _iter_batches(lengths: Indices, epochs: int, seed: int) -> Iterator[Indices]:
    """Yield shuffled batches of similar length, to minimize padding."""
    random = np.random.default_rng(seed)
    for _ in range(epochs):
        order = np.argsort(lengths * random.uniform(0.9, 1.1, len(lengths)))
        for start in random.permutation(np.arange(0, len(order), BATCH_SIZE)):
            yield order[start : start + BATCH_SIZE]


def make_autocast(device: torch.device) -> torch.autocast:
    """Autocast to bf16 if `device` supports it natively. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


class _Checkpoint:
    """A periodic checkpoint of the trainable weights and the optimizer state."""

    def __init__(self, path: Path, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._path, self._module, self._optimizer = path, module, optimizer
        self._due = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def restore(self) -> int:
        if not self._path.exists():
            return 0
        state = torch.load(self._path, map_location="cpu", weights_only=True)
        self._module.load_state_dict(state["weights"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])
        return int(state["step"])

    def save(self, step: int, *, now: bool) -> None:
        if not now and time.monotonic() < self._due:
            return
        weights = {k: v for k, v in self._module.named_parameters() if v.requires_grad}
        state = {"step": step, "weights": weights, "optimizer": self._optimizer.state_dict()}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, partial := self._path.with_suffix(".partial"))
        partial.replace(self._path)
        self._due = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
