"""Each release's Triton configs: an ensemble, and steps that belong to it alone.

A request is one case. On a CPU, batching gains nothing, so the default configs have none. A GPU
server reads a second set, in which the Longformer takes ragged batches.
"""

from collections.abc import Sequence
from pathlib import Path

from tritonclient.grpc import model_config_pb2 as pb

from aida_preprocess.sequence import MAX_EVENTS
from aida_release.kinds import StepSpec, get_kind
from aida_release.names import ReleaseName, ShadowName
from aida_release.steps.runtimes import read_tensor_shapes
from aida_release.triton.ensembles import OPTIONAL_INPUTS

_PARAMETERS = {
    "onnxruntime": {"enable_mem_pattern": "0"},
    "openvino": {"PERFORMANCE_HINT": "LATENCY"},
}
"""For NVIDIA's backends, the settings with which `aida_release.steps.runtimes` runs a network."""

_THREAD_COUNT_KEYS = {"onnxruntime": "intra_op_thread_count", "openvino": "INFERENCE_NUM_THREADS"}

BATCHED_MODEL_FILE = "batched.py"

_MAX_BATCH_SIZES = {"network": 64, "encoder": MAX_EVENTS}
"""In sequences. One request to the encoder holds up to a text for each event."""

_GPU_SERVER_INSTANCES = {"prepare": 6, "score": 3}
"""Processes for the Python steps, one of which can't keep a GPU busy."""


def build_step_config(release: ReleaseName, step: StepSpec, directory: Path) -> pb.ModelConfig:
    config = _build_model_config(
        release.kind, release.get_step_model_name(step.name), step.inputs, step.outputs
    )
    config.backend = step.backend
    # One instance uses every core. Left alone, Triton would start two for ONNX backends.
    kind = "KIND_AUTO" if step.backend == "onnxruntime" else "KIND_CPU"
    config.instance_group.add(count=1, kind=kind)
    if step.backend != "python":
        config.default_model_filename = "model.onnx"
        for key, value in _PARAMETERS[step.backend].items():
            config.parameters[key].string_value = value
        if isinstance(release, ShadowName):  # NVIDIA's backends can't keep to idle cores.
            config.parameters[_THREAD_COUNT_KEYS[step.backend]].string_value = "1"
        # NVIDIA's backends refuse a -1 where the file has a fixed size.
        dims = read_tensor_shapes(directory / step.name / "model.onnx")
        for port in (*config.input, *config.output):
            port.dims[:] = dims[port.name]
    return config


def build_gpu_configs(
    release: ReleaseName, steps: list[StepSpec], batched_step: str
) -> list[pb.ModelConfig]:
    """Build the configs that differ on a GPU server. The ensemble's does not."""
    configs = []
    for step in steps:
        config = _build_model_config(
            release.kind, release.get_step_model_name(step.name), step.inputs, step.outputs
        )
        config.backend = "python"
        if step.name == batched_step:
            config.default_model_filename = BATCHED_MODEL_FILE
            config.max_batch_size = _MAX_BATCH_SIZES[step.name]
            # No queue delay: a batch is whatever arrived while the previous one ran.
            config.dynamic_batching.SetInParent()
            for port in (*config.input, *config.output):
                del port.dims[0]  # The batch dimension is implicit.
            for port in config.input:
                port.allow_ragged_batch = True
            # One instance on each GPU. With KIND_AUTO, a missing GPU would go unnoticed.
            config.instance_group.add(count=1, kind="KIND_GPU")
        elif step.backend == "python" and not isinstance(release, ShadowName):
            config.instance_group.add(count=_GPU_SERVER_INSTANCES[step.name], kind="KIND_CPU")
        else:
            continue
        configs.append(config)
    return configs


def build_ensemble_config(release: ReleaseName, steps: list[StepSpec]) -> pb.ModelConfig:
    config = _build_model_config(
        release.kind, release.ensemble, steps[0].inputs, get_kind(release.kind).outputs
    )
    config.platform = "ensemble"
    for step in steps:
        config.ensemble_scheduling.step.add(
            model_name=release.get_step_model_name(step.name),
            model_version=1,
            input_map={name: name for name in step.inputs},
            output_map={name: name for name in step.outputs},
        )
    return config


def _build_model_config(
    kind: str, name: str, inputs: list[str], outputs: Sequence[str]
) -> pb.ModelConfig:
    config = pb.ModelConfig(name=name)
    for ports, names in ((config.input, inputs), (config.output, outputs)):
        for tensor in names:
            data_type, dims = get_kind(kind).tensors[tensor]
            ports.add(name=tensor, data_type=f"TYPE_{data_type}", dims=dims)
    for port in config.input:
        port.optional = port.name in OPTIONAL_INPUTS
    return config
