"""Check that every visible GPU can serve: `python -m aida_release.longformer.device_check`.

It prints each device's name, or exits with status 1 and the cause.
"""

import copy
import sys

import numpy as np
import torch
import transformers
from transformers import LongformerConfig, LongformerForSequenceClassification

from aida_release.longformer.runner import PackedRunner
from aida_release.longformer.window_attention import MIN_COMPUTE_CAPABILITY

MAX_FEATURE_ERROR = 0.05
"""On features of unit variance. fp16 rounding gives a tenth of it, and a wrong window more."""


def check_device(device: torch.device) -> None:
    """Raise RuntimeError unless a small random model on `device` matches transformers on a CPU."""
    torch.manual_seed(0)
    config = LongformerConfig(
        vocab_size=100,
        hidden_size=64,
        num_attention_heads=2,
        intermediate_size=128,
        num_hidden_layers=3,
        attention_window=4,
        max_position_embeddings=66,
        initializer_range=0.15,
    )
    model = LongformerForSequenceClassification(config).eval()
    sequences = [torch.randint(3, config.vocab_size, (length,)) for length in (5, 64, 30)]
    runner = PackedRunner(copy.deepcopy(model), device)
    _, actual = runner.classify([sequence.numpy() for sequence in sequences])
    with torch.no_grad():
        outputs = [model(sequence[None], output_hidden_states=True) for sequence in sequences]
    error = np.abs(actual - np.stack([output.hidden_states[-1][0, 0] for output in outputs])).max()
    if not error <= MAX_FEATURE_ERROR:
        raise RuntimeError(f"{device}: feature error {error:.3f}, limit {MAX_FEATURE_ERROR}")


def check_all_devices() -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} finds no CUDA device or driver")
    for index in range(torch.cuda.device_count()):
        name, capability = (
            torch.cuda.get_device_name(index),
            torch.cuda.get_device_capability(index),
        )
        if capability < MIN_COMPUTE_CAPABILITY:
            raise RuntimeError(
                f"{name} has compute capability {capability}, minimum {MIN_COMPUTE_CAPABILITY}"
            )
        check_device(torch.device("cuda", index))
        print(f"gpu:{index} {name}")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    try:
        check_all_devices()
    except RuntimeError as error:
        sys.exit(f"no usable GPU: {error}")
