"""A base-size Longformer's training step, beside transformers' own on the same weights.

A step is the forward pass, the backward pass, clipping and AdamW. Both sides have the training
loop's precision and optimizer, and train every weight. The weights are random.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from aida_benchmarks.timing import time_interleaved
from aida_core.terminal import print_stderr
from aida_preprocess.text.tokenization import TokenRules
from aida_training.longformer.conversion import convert_to_longformer
from aida_training.longformer.network import FastLongformer
from aida_training.loop import apply_gradients, get_accelerator, make_autocast, make_optimizer

BATCHES = ((4, 100), (1, 2048))
"""Cases, and the tokens of each."""

CLASSES = 256
ROUNDS = 3


def run(
    batches: Sequence[tuple[int, int]] = BATCHES,
    sizes: Mapping[str, Any] | None = None,
    rounds: int = ROUNDS,
) -> list[dict[str, Any]]:
    """`sizes` are those of BERT's config that differ from the base size."""
    torch.manual_seed(0)
    device, config = get_accelerator().device, BertConfig(**sizes or {})
    max_tokens = max(tokens for _, tokens in batches)
    rules = TokenRules(max_tokens + 512, first_id=1, separator_id=2, padding_id=0, unknown_id=3)
    model: Any = convert_to_longformer(
        BertModel(config), rules, [str(index) for index in range(CLASSES)]
    )
    network = FastLongformer(model).to(device).train()
    optimizer = make_optimizer([{"params": model.parameters(), "lr": 1e-5}])

    def run_step(forward: Callable[..., Any], ids: Tensor) -> None:
        with make_autocast(device):
            logits = forward(ids, torch.ones_like(ids))[0]
        loss = nn.functional.cross_entropy(logits.float(), ids[:, 1] % CLASSES)
        torch.autograd.backward(loss)
        apply_gradients(network, optimizer)
        loss.item()  # Waits for a GPU to finish.

    with make_autocast(device):
        precision = "bf16" if torch.is_autocast_enabled(device.type) else "fp32"
    rows = []
    for cases, tokens in batches:
        print_stderr(f"Timing {tokens:,} tokens")
        ids = torch.randint(4, config.vocab_size, (cases, tokens), device=device)
        networks = {"aida": network, "transformers": model}
        seconds = time_interleaved(
            {k: partial(run_step, v, ids) for k, v in networks.items()}, rounds
        )
        rows.append(
            {
                "case": f"{tokens} tokens",
                "ratio": seconds["transformers"] / seconds["aida"],
                "batch": cases,
                "precision": precision,
                **{f"{name}_seconds": duration for name, duration in seconds.items()},
            }
        )
    return rows
