import subprocess
import sys
import tarfile

import numpy as np
import pytest

from aida_release.steps.score import Ranks
from support import ROOT


def test_huq_follows_its_three_cases():
    tenths = np.arange(1, 11) / 10
    ranks = Ranks(tenths, tenths * 100, tenths[::2], delta_min=20, delta_max=0.8, alpha=0.25)
    actual = ranks.compute_uncertainty(np.array([0.5, 0.9, 0.2]), np.array([10, 10, 60]))
    assert actual == pytest.approx([0.3, 0.9, (0.75 * 6 + 0.25 * 2) / 10])


def test_the_runtimes_load_with_their_telemetry_off(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/0.1.0/models.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    [model_path] = tmp_path.glob("longformer_1/1/network/model.onnx")
    script = f"""
import os, sys
from pathlib import Path
from aida_release.steps.runtimes import open_network
for backend in ("openvino", "onnxruntime"):
    open_network(Path({str(model_path)!r}), backend)
print(os.environ["ORT_DISABLE_TELEMETRY"], [name for name in sys.modules if "telemetry" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "1 []"
