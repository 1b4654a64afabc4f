"""A lower bound on the time of a Longformer's matrix products, from this CPU's peak rates."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import repeat
from typing import Any

import torch
from torch.nn.functional import linear

_SHAPES = ((1024, 768, 768), (4096, 768, 3072), (4096, 3072, 768), (2048, 2048, 2048))


def measure_peak_rates() -> dict[str, float]:
    """Measure the peak operations per second, over several shapes and repeats."""
    float_products = (
        [_build_fp32_product, _build_bf16_product] if has_native_bf16() else [_build_fp32_product]
    )
    return {
        "int8": _measure_peak_rate(_build_int8_product),
        "float": max(map(_measure_peak_rate, float_products)),
    }


def has_native_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Emulated bf16 is slower than fp32."""
    flags = Path("/proc/cpuinfo").read_text("utf-8").split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def count_operations(config: Any, tokens: int) -> tuple[int, int]:
    """Count the operations in the projections and in the attention, for one sequence.

    The last layer and the global token are next to free, and nothing else is counted.
    """
    width, rows = config.hidden_size, tokens * (config.num_hidden_layers - 1)
    projections = 2 * rows * width * (4 * width + 2 * config.intermediate_size)
    return projections, 4 * rows * width * min(tokens, max(config.attention_window) + 2)


def compute_min_seconds(config: Any, tokens: int, rates: dict[str, float]) -> float:
    projections, attention = count_operations(config, tokens)
    return projections / rates["int8"] + attention / rates["float"]


def _measure_peak_rate(product: Callable[[int, int, int], Callable[[], object]]) -> float:
    return max(
        2 * m * k * n / min(repeat(product(m, k, n), number=1, repeat=8)) for m, k, n in _SHAPES
    )


def _build_int8_product(m: int, k: int, n: int) -> Callable[[], object]:
    kernels: Any = torch.ops.onednn
    weights = kernels.qlinear_prepack(torch.randint(-63, 63, (n, k), dtype=torch.int8), [m, k])
    rows = torch.randint(0, 255, (m, k), dtype=torch.uint8)
    scales = torch.ones(n), torch.zeros(n, dtype=torch.int64)
    return partial(
        kernels.qlinear_pointwise,
        rows,
        1.0,
        0,
        weights,
        *scales,
        None,
        1e4,
        0,
        None,
        "none",
        [],
        "",
    )


def _build_bf16_product(m: int, k: int, n: int) -> Callable[[], object]:
    return partial(linear, torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16())


def _build_fp32_product(m: int, k: int, n: int) -> Callable[[], object]:
    return partial(linear, torch.randn(m, k), torch.randn(n, k))
