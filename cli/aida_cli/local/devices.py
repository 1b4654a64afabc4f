"""Choosing between the CPU and the GPU for the local Triton."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from aida_core import settings
from aida_core.errors import ServerStartError
from aida_core.terminal import print_stderr

NVIDIA_CONTROL_DEVICE = Path("/dev/nvidiactl")

GPU_TRITON_SLOTS = 64
"""The local gateway's default `AIDA_TRITON_SLOTS` beside a GPU, so that batches can fill."""


def select_device() -> str:
    """Return "gpu" or "cpu" as `AIDA_DEVICE` asks, and record it for `is_gpu_selected`."""
    requested = settings.load_settings().device
    device = "cpu"
    if requested == "gpu" or (requested == "auto" and NVIDIA_CONTROL_DEVICE.exists()):
        print_stderr("Checking the GPU")
        if (failure := _find_gpu_failure()) is None:
            device = "gpu"
        elif requested == "gpu":
            raise ServerStartError(f"AIDA_DEVICE=gpu: {failure}")
        else:
            print_stderr(f"Serving on the CPU: {failure}.")
    _get_device_file().write_text(device, "ascii")
    return device


def is_gpu_selected() -> bool:
    return _get_device_file().exists() and _get_device_file().read_text("ascii") == "gpu"


def get_device_environment() -> dict[str, str]:
    if settings.load_settings().device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    # PyTorch would load compiled kernels from a directory under the shared /tmp.
    return {"TORCHINDUCTOR_CACHE_DIR": str(settings.get_home_directory() / "kernels")}


def _find_gpu_failure() -> str | None:
    if not (find_spec("torch") and find_spec("transformers")):
        return "a GPU needs PyTorch and transformers: install aida-triton[gpu]"
    result = subprocess.run(
        [sys.executable, "-m", "aida_release.longformer.device_check"],
        env={**os.environ, **get_device_environment()},
        capture_output=True,
        text=True,
    )
    if result.returncode == 0:
        return None
    return result.stderr.strip()[-1000:] or f"the GPU check exited with {result.returncode}"


def _get_device_file() -> Path:
    return settings.get_home_directory() / "run" / "triton.device"
