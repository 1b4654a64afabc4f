"""The `onnxruntime` and `openvino` backends, for a Triton build that has only the Python one.

`openvino` is the backend of int8 networks. Here it runs them in whichever runtime is faster.
"""

import json
from pathlib import Path

from aida_model_repository.adapter import StepModel, locate_step
from aida_release.steps import runtime_selection
from aida_release.steps.runtimes import Step, open_network


class TritonPythonModel(StepModel):
    def open(self, directory: Path, name: str, config: str) -> Step:
        runtime = json.loads(config)["backend"]
        if runtime == runtime_selection.DEFAULT_RUNTIME:
            # Resolved, because a subprocess does not inherit the repository's file descriptor.
            release_directory = locate_step(directory, name)[0].resolve()
            runtime = runtime_selection.select_serving_runtime(release_directory)
        runtime_selection.record_loaded_runtime(name, runtime)
        return open_network(directory / "model.onnx", runtime)
