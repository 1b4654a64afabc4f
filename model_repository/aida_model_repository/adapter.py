"""Serves a function of tensors as a model of Triton's Python backend."""

import gc
import os
import sys
from pathlib import Path
from typing import Any

import triton_python_backend_utils as backend

from aida_core.errors import InvalidInputError
from aida_release.names import SHADOW
from aida_release.steps.runtimes import Step, Tensors
from aida_release.triton.ensembles import INPUT_ERROR_PREFIX, load_step


class StepModel:
    def open(self, directory: Path, name: str, config: str) -> Step:
        """Return the step function, given the model's version `directory` and JSON `config`."""
        raise NotImplementedError

    def initialize(self, arguments: dict[str, str]) -> None:
        if SHADOW in arguments["model_name"]:  # Any live step then takes the core from it at once.
            for thread in Path("/proc/self/task").iterdir():
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
        directory = Path(backend.get_model_dir())
        self._step = self.open(directory, arguments["model_name"], arguments["model_config"])
        gc.freeze()  # Or each full collection walks the imports, in the middle of a request.

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._execute_request(request) for request in requests]

    def _execute_request(self, request: Any) -> Any:
        try:
            outputs = self._step(read_inputs(request))
        except InvalidInputError as error:
            failure = backend.TritonError(
                f"{INPUT_ERROR_PREFIX}{error}", backend.TritonError.INVALID_ARG
            )
            return backend.InferenceResponse(error=failure)
        except Exception as error:
            # Triton would log and return the exception's text, which may quote the case.
            print(f"a step failed with {type(error).__name__}", file=sys.stderr, flush=True)
            return backend.InferenceResponse(error=backend.TritonError(type(error).__name__))
        return make_response(outputs)


class PythonStepModel(StepModel):
    def open(self, directory: Path, name: str, config: str) -> Step:
        return load_step(*locate_step(directory, name))


def locate_step(version_directory: Path, model_name: str) -> tuple[Path, str]:
    """Return the release directory and the step name of the Triton model `model_name`."""
    ensemble, _, step_name = model_name.rpartition("_")
    return version_directory.parents[1] / ensemble.removesuffix(SHADOW) / "1", step_name


def read_inputs(request: Any) -> Tensors:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def make_response(outputs: Tensors) -> Any:
    return backend.InferenceResponse([backend.Tensor(*item) for item in outputs.items()])
