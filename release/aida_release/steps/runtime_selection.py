"""Selecting the faster runtime for an int8 network on this host.

Both runtimes execute the same file, and which is faster depends on the instruction set. Timings
are cached under `AIDA_HOME` by host and model size, and selections by host and release. A cache
miss is resolved in a subprocess, so that the caller never holds a second copy of the network.
"""

import hashlib
import os
import pkgutil
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from aida_core import settings
from aida_release.manifest import MANIFEST, read_manifest
from aida_release.steps.runtimes import BACKENDS, Tensors, open_network
from aida_release.triton.ensembles import get_ensemble_steps
from aida_release.triton.probes import TOLERANCE, compute_probe_distance

DEFAULT_RUNTIME = BACKENDS["int8"]
RUNTIMES = (DEFAULT_RUNTIME, "onnxruntime")

MIN_SPEEDUP = 1.1
"""Over `DEFAULT_RUNTIME`, for another runtime to rank before it. A smaller one may be noise."""

MAX_SAMPLE_TOKENS = 512
MIN_TIMED_RUNS = 2
MIN_TIMED_SECONDS = 0.2
SUBPROCESS_TIMEOUT_SECONDS = 200


def select_serving_runtime(release_directory: Path) -> str:
    """Return the fastest runtime that passes the probes of the int8 release."""
    return _get_cached(_get_release_cache_path(release_directory), "probe", release_directory)[0]


def select_calibration_runtime(model_path: Path) -> str:
    """Return the runtime that is expected to serve the int8 network at `model_path`."""
    # NVIDIA's container runs the backend that the config names.
    if settings.load_settings().triton_url:
        return DEFAULT_RUNTIME
    return _get_cached(_get_ranking_cache_path(model_path), "rank", model_path)[0]


def record_loaded_runtime(model_name: str, runtime: str) -> None:
    """Record that the local Triton runs its model `model_name` in `runtime`."""
    path = _get_record_path(model_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(runtime, "ascii")


def get_loaded_runtime(model_name: str) -> str | None:
    """Return the runtime in which the local Triton last loaded `model_name`, if it has."""
    path = _get_record_path(model_name)
    return path.read_text("ascii") if path.exists() else None


def rank_runtimes(model_path: Path) -> list[str]:
    """Return `RUNTIMES`, fastest first. They are measured unless the ranking is cached."""

    def measure_cost(runtime: str) -> float:
        seconds = _measure_cpu_seconds(model_path, runtime)
        return seconds if runtime == DEFAULT_RUNTIME else seconds * MIN_SPEEDUP

    return _compute_once(
        _get_ranking_cache_path(model_path), lambda: sorted(RUNTIMES, key=measure_cost)
    )


def probe_runtimes(release_directory: Path) -> list[str]:
    """Return the fastest runtime that passes the probes, as a list of one, and cache it."""

    def find_runtime() -> list[str]:
        ranking = rank_runtimes(release_directory / "network" / "model.onnx")
        # The last candidate needs no check: every load ends with the probes, through Triton.
        passing = (
            runtime for runtime in ranking[:-1] if _passes_probes(release_directory, runtime)
        )
        return [next(passing, ranking[-1])]

    return _compute_once(_get_release_cache_path(release_directory), find_runtime)


def _measure_cpu_seconds(model_path: Path, runtime: str) -> float:
    """Return the minimum CPU time of a run. Unlike wall time, it does not depend on the load."""
    network = open_network(model_path, runtime)
    inputs = _build_sample(model_path.parents[1])
    network(inputs)
    durations: list[float] = []
    while len(durations) < MIN_TIMED_RUNS or sum(durations) < MIN_TIMED_SECONDS:
        start_time = time.process_time()
        network(inputs)
        durations.append(time.process_time() - start_time)
    return min(durations)


def _build_sample(release_directory: Path) -> Tensors:
    from aida_preprocess.text.tokenization import CaseTokenizer  # Slow to import.

    max_tokens = CaseTokenizer.load(release_directory / "prepare").rules.max_tokens
    ones = np.ones((1, min(max_tokens, MAX_SAMPLE_TOKENS)), np.int64)
    return {"input_ids": ones, "attention_mask": ones}


def _passes_probes(release_directory: Path, runtime: str) -> bool:
    manifest = read_manifest(release_directory)
    steps = [
        pkgutil.resolve_name(step.loader)(release_directory)
        if step.loader
        else open_network(release_directory / step.name / "model.onnx", runtime)
        for step in get_ensemble_steps(manifest.kind, manifest.precision)
    ]
    for probe in manifest.probes:
        tensors = {"case": np.array([probe.case.encode()], object)}
        for step in steps:
            tensors |= step(tensors)
        distance = compute_probe_distance(probe, tensors["probabilities"])
        if not distance <= TOLERANCE[manifest.precision]:
            return False
    return True


def _get_cached(cache_path: Path, command: str, argument: Path) -> list[str]:
    """Read `cache_path`, which `command` writes if it is missing. A failure gives the default."""
    if not cache_path.exists():
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, command, argument],
                stderr=subprocess.DEVNULL,
                timeout=SUBPROCESS_TIMEOUT_SECONDS,
            )
    if not cache_path.exists():  # If a file is damaged, the caller's own load reports it.
        print(f"runtime selection failed; using {DEFAULT_RUNTIME}", file=sys.stderr, flush=True)
        return [DEFAULT_RUNTIME]
    return cache_path.read_text("ascii").split()


def _compute_once(cache_path: Path, compute: Callable[[], list[str]]) -> list[str]:
    if not cache_path.exists():
        runtimes = compute()
        settings.get_home_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        # A link is atomic and never replaces, so concurrent processes agree on the first result.
        with NamedTemporaryFile(dir=cache_path.parent) as file, suppress(FileExistsError):
            file.write(" ".join(runtimes).encode())
            file.flush()
            os.fsync(file.fileno())
            cache_path.hardlink_to(file.name)
    return cache_path.read_text("ascii").split()


def _get_ranking_cache_path(model_path: Path) -> Path:
    # The size to two significant digits identifies the architecture without parsing the graph.
    files = model_path.parent.glob(f"{model_path.name}*")
    return _get_cache_path(f"ranking-{sum(file.stat().st_size for file in files):.1e}")


def _get_release_cache_path(release_directory: Path) -> Path:
    digest = hashlib.sha256((release_directory / MANIFEST).read_bytes()).hexdigest()
    return _get_cache_path(f"release-{digest[:32]}")


def _get_cache_path(name: str) -> Path:
    return settings.get_home_directory() / "cache" / "runtimes" / _compute_host_digest() / name


def _get_record_path(model_name: str) -> Path:
    return settings.get_home_directory() / "run" / "runtimes" / model_name


@cache
def _compute_host_digest() -> str:
    """Hash the CPU's model and instruction sets, and the runtimes' versions."""
    cpu_info = Path("/proc/cpuinfo").read_text("utf-8")
    fields = set(re.findall(r"^(?:model name|flags|CPU part|Features)\s*:.*", cpu_info, re.M))
    identity = repr([sorted(fields), [version(runtime) for runtime in RUNTIMES]])
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


if __name__ == "__main__":
    # On one core each runtime starts one thread, and live releases keep the other cores.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    {"rank": rank_runtimes, "probe": probe_runtimes}[sys.argv[1]](Path(sys.argv[2]))
