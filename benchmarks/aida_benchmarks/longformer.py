"""A base-size Longformer through Triton, beside transformers' fastest way to run it.

The weights are random, which changes no timing. aida is timed from a case's JSON to its scores,
over gRPC and with tokenization; transformers gets ready token ids in this process.
"""

import copy
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import psutil
import torch

from aida_benchmarks.arithmetic import compute_min_seconds, has_native_bf16, measure_peak_rates
from aida_benchmarks.harness import start_scratch_service
from aida_benchmarks.longformer_releases import build_untrained_release
from aida_benchmarks.timing import time_interleaved
from aida_cli.demo.sized_cases import generate_case_of_length
from aida_cli.local import triton
from aida_core.terminal import print_stderr
from aida_preprocess.schema.cases import Case
from aida_registry.connections import connect_triton
from aida_release.names import ReleaseName
from aida_release.steps.runtime_selection import get_loaded_runtime

ROUNDS_BY_LENGTH = {100: 3, 700: 3, 4096: 2, 8192: 1}
QUICK_MAX_TOKENS = 4096
QUICK_PRUNING_TOKENS = 700
QUICK_MAX_PEER_SLOWDOWN = 1.25
"""A quick run drops a peer this much slower than the fastest at `QUICK_PRUNING_TOKENS`."""


def run(quick: bool = False) -> list[dict[str, Any]]:
    """Time each length. `quick` omits those above `QUICK_MAX_TOKENS`."""
    with start_scratch_service() as connection, connect_triton() as client:
        release, networks, preprocessor = build_untrained_release(connection, base_size=True)
        tokenizer, model = networks.tokenizer, networks.longformer.model
        peers = _build_peers(model)

        def count_tokens(case: Case) -> int:
            return len(tokenizer.encode(case, preprocessor.bins).ids)

        rows, rates = [], measure_peak_rates()
        for tokens, round_count in ROUNDS_BY_LENGTH.items():
            if quick and tokens > QUICK_MAX_TOKENS:
                break
            print_stderr(f"Timing {tokens:,} tokens")
            case = generate_case_of_length(tokens - 40, count_tokens, Random(tokens), history=True)
            while count_tokens(case) < tokens:
                case.complaints = f"pain {case.complaints}"
            ids = torch.tensor([tokenizer.encode(case, preprocessor.bins).ids])
            peer_calls = {name: partial(peer, ids) for name, peer in peers.items()}
            aida_call = partial(client.score, release, case.to_json())
            seconds = time_interleaved({"aida": aida_call, **peer_calls}, round_count)
            fastest = min(peers, key=seconds.__getitem__)
            min_seconds = compute_min_seconds(model.config, ids.shape[1], rates)
            rows.append(
                {
                    "case": f"{ids.shape[1]} tokens",
                    "ratio": seconds[fastest] / seconds["aida"],
                    "peer": fastest,
                    "runtime": get_loaded_runtime(release.get_step_model_name("network")),
                    **{f"{name}_seconds": duration for name, duration in seconds.items()},
                    "share_of_limit": min_seconds / seconds["aida"],
                    **{f"{name}_peak_gops": rate / 1e9 for name, rate in rates.items()},
                    "peak_gb": _read_peak_gigabytes(release),
                }
            )
            if quick and tokens >= QUICK_PRUNING_TOKENS:
                cutoff = seconds[fastest] * QUICK_MAX_PEER_SLOWDOWN
                peers = {name: peer for name, peer in peers.items() if seconds[name] <= cutoff}
    return rows


def _build_peers(model: Any) -> dict[str, Callable[[torch.Tensor], object]]:
    with warnings.catch_warnings(action="ignore"):
        models = {
            "fp32": model,
            "int8": torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}),
        }
    if has_native_bf16():
        models["bf16"] = copy.deepcopy(model).to(torch.bfloat16)
    return {name: torch.inference_mode()(variant) for name, variant in models.items()}


def _read_peak_gigabytes(release: ReleaseName) -> float:
    """Return the peak RSS of the network's process, loading included."""
    children = psutil.Process(triton.SERVICE.get_pid()).children(recursive=True)
    [network] = [
        child
        for child in children
        if release.get_step_model_name("network") in " ".join(child.cmdline())
    ]
    status = Path(f"/proc/{network.pid}/status").read_text("ascii")
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9
