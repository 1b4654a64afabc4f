"""`AIDA_DEVICE`, and the check that a GPU server runs before it starts."""

import os
import subprocess

import pytest
import torch

from aida_cli.local import devices
from aida_core.errors import InvalidInputError, ServerStartError
from aida_release.longformer import packed
from aida_release.longformer.device_check import check_device
from support import ROOT, SCRIPTS


@pytest.fixture
def control_device(tmp_path, monkeypatch):
    """The path whose existence signals an NVIDIA driver."""
    (tmp_path / "run").mkdir()
    monkeypatch.setenv("AIDA_HOME", str(tmp_path))
    monkeypatch.setattr(devices, "NVIDIA_CONTROL_DEVICE", tmp_path / "nvidiactl")
    return devices.NVIDIA_CONTROL_DEVICE


@pytest.mark.parametrize(
    ("requested", "has_driver", "failure", "expected"),
    [
        ("", True, None, "cpu"),
        ("auto", False, None, "cpu"),
        ("auto", True, None, "gpu"),
        ("auto", True, "no usable GPU", "cpu"),
        ("cpu", True, None, "cpu"),
        ("gpu", False, None, "gpu"),
    ],
)
def test_device_selection(
    control_device, monkeypatch, capsys, requested, has_driver, failure, expected
):
    if has_driver:
        control_device.touch()
    monkeypatch.setenv("AIDA_DEVICE", requested)
    monkeypatch.setattr(devices, "_find_gpu_failure", lambda: failure)
    assert devices.select_device() == expected
    assert devices.is_gpu_selected() == (expected == "gpu")
    assert ("Serving on the CPU: no usable GPU" in capsys.readouterr().err) == bool(failure)


def test_required_gpu_that_fails_its_check_is_an_error(control_device, monkeypatch):
    monkeypatch.setenv("AIDA_DEVICE", "gpu")
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    with pytest.raises(ServerStartError, match=r"install aida-triton\[gpu\]"):
        devices.select_device()


def test_unknown_device_is_rejected(control_device, monkeypatch):
    monkeypatch.setenv("AIDA_DEVICE", "tpu")
    with pytest.raises(InvalidInputError, match="AIDA_DEVICE"):
        devices.select_device()


def test_device_check_detects_a_wrong_attention_window(monkeypatch):
    check_device(torch.device("cpu"))
    attend = packed.attend_in_window
    monkeypatch.setattr(packed, "attend_in_window", lambda *args: attend(*args[:-1], args[-1] - 1))
    with pytest.raises(RuntimeError, match="feature error"):
        check_device(torch.device("cpu"))


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_gpu_image_does_not_start_without_a_device(device):
    images = ROOT / "deploy" / "images"
    environment = {
        "PATH": f"{SCRIPTS}{os.pathsep}{os.defpath}",
        "AIDA_TRITON_KEY": "key",
        "AIDA_DEVICE": device,
        "TRITON_REQUIRE_GPU": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = subprocess.run([images / "start-triton"], env=environment, capture_output=True)
    assert result.returncode == 1 and b"no usable GPU" in result.stderr
