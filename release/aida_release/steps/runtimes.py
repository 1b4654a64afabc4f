"""Running an ONNX file, the same way in calibration and inside Triton.

Both runtimes report usage to their makers by default, from the moment of import. They are
imported here and nowhere else, with that switched off first.
"""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from aida_core.errors import DamagedReleaseError
from aida_release.kinds import Precision

Tensors = dict[str, NDArray[Any]]
Step = Callable[[Mapping[str, NDArray[Any]]], Tensors]

BACKENDS: dict[Precision, str] = {"fp32": "onnxruntime", "fp16": "onnxruntime", "int8": "openvino"}
"""Triton's backend for each precision. In NVIDIA's container, `onnxruntime` can use a GPU.

The local Triton may run an int8 network in either runtime: see `runtime_selection`.
"""


def open_network(path: Path, backend: str) -> Step:
    """Return a function from named inputs to named outputs. It is not thread-safe."""
    return {"onnxruntime": _open_onnxruntime, "openvino": _open_openvino}[backend](path)


def get_external_data_path(model_path: Path) -> Path:
    """Return the file that holds the weights of `model_path`, if they are stored externally."""
    return model_path.with_name(f"{model_path.name}.data")


def read_tensor_shapes(path: Path) -> dict[str, list[int]]:
    """Return the shape of each input and output, with -1 for a dynamic dimension."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception:  # Its errors share no base of their own.
        raise DamagedReleaseError(
            f"{path.parent.name}/{path.name} is not a whole ONNX file"
        ) from None
    ports = (*session.get_inputs(), *session.get_outputs())
    return {
        port.name: [size if isinstance(size, int) else -1 for size in port.shape] for port in ports
    }


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def _open_onnxruntime(path: Path) -> Step:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    # Threads that spin after a run take the cores from the next step and the gateway.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # It plans, and keeps, a buffer for each input length.
    # Only `onnxruntime-gpu` has CUDA. A CPU does most of an fp16 graph's arithmetic in fp32.
    cuda = {"CUDAExecutionProvider"}.intersection(onnxruntime.get_available_providers())
    session = onnxruntime.InferenceSession(path, options, [*cuda, "CPUExecutionProvider"])
    inputs = [port.name for port in session.get_inputs()]
    outputs = [port.name for port in session.get_outputs()]

    def run(tensors: Mapping[str, NDArray[Any]]) -> Tensors:
        results = session.run(outputs, {name: tensors[name] for name in inputs})
        return dict(zip(outputs, results, strict=True))

    return run


def _open_openvino(path: Path) -> Step:
    # The telemetry is in the model converter, which `openvino` imports only if it can.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    # What is not int8 runs in bf16 where the processor has it, and in fp32 elsewhere.
    settings = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    # External data must resolve to the directory of the path given, so links are resolved first.
    model = openvino.Core().compile_model(path.resolve(), "CPU", settings)
    request = model.create_infer_request()
    inputs = [port.any_name for port in model.inputs]

    def run(tensors: Mapping[str, NDArray[Any]]) -> Tensors:
        results = request.infer({name: tensors[name] for name in inputs})
        return {port.any_name: value for port, value in results.items()}

    return run
