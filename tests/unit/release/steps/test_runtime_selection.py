"""The int8 runtime is selected by measurement, among those that pass the release's probes."""

import numpy as np
import pytest

from aida_release.steps import runtime_selection
from aida_release.steps.runtime_selection import (
    probe_runtimes,
    rank_runtimes,
    select_calibration_runtime,
    select_serving_runtime,
)
from aida_release.steps.runtimes import open_network
from stored_data import extract_repository


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AIDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("AIDA_TRITON_URL", raising=False)
    return extract_repository("0.2.0", tmp_path) / "longformer_1" / "1"


@pytest.fixture
def model_path(release_directory):
    return release_directory / "network" / "model.onnx"


def set_timings(monkeypatch, **seconds):
    monkeypatch.setattr(runtime_selection, "_measure_cpu_seconds", lambda _, name: seconds[name])


def test_calibration_and_serving_share_one_cached_measurement(
    release_directory, model_path, monkeypatch, capfd
):
    runtime = select_serving_runtime(release_directory)
    assert "failed" not in capfd.readouterr().err
    monkeypatch.delattr(runtime_selection, "subprocess")
    assert select_calibration_runtime(model_path) == runtime
    assert select_serving_runtime(release_directory) == runtime


@pytest.mark.parametrize(("seconds", "expected"), [(0.6, "onnxruntime"), (0.95, "openvino")])
def test_the_default_is_replaced_only_by_a_clearly_faster_runtime(
    release_directory, monkeypatch, seconds, expected
):
    set_timings(monkeypatch, openvino=1.0, onnxruntime=seconds)
    assert probe_runtimes(release_directory) == [expected]


def test_a_faster_runtime_that_fails_the_probes_is_not_selected(release_directory, monkeypatch):
    def open_faulty_network(path, runtime):
        network = open_network(path, runtime)

        def run_network(inputs):
            outputs = network(inputs)
            return outputs | {"logits": outputs["logits"] * np.nan}

        return run_network

    set_timings(monkeypatch, openvino=1.0, onnxruntime=0.5)
    monkeypatch.setattr(runtime_selection, "open_network", open_faulty_network)
    assert probe_runtimes(release_directory) == ["openvino"]


def test_another_cpu_is_measured_again(model_path, monkeypatch):
    set_timings(monkeypatch, openvino=1.0, onnxruntime=0.5)
    assert rank_runtimes(model_path)[0] == "onnxruntime"
    set_timings(monkeypatch, openvino=0.5, onnxruntime=1.0)
    assert rank_runtimes(model_path)[0] == "onnxruntime"
    monkeypatch.setattr(runtime_selection, "_compute_host_digest", lambda: "other")
    assert rank_runtimes(model_path)[0] == "openvino"


def test_calibration_for_an_external_triton_uses_the_configured_backend(model_path, monkeypatch):
    set_timings(monkeypatch, openvino=1.0, onnxruntime=0.5)
    rank_runtimes(model_path)
    assert select_calibration_runtime(model_path) == "onnxruntime"
    monkeypatch.setenv("AIDA_TRITON_URL", "localhost:8001")
    assert select_calibration_runtime(model_path) == "openvino"
