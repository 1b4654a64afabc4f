"""Serves a release's Longformer as a Python-backend model that takes a batch of requests."""

from pathlib import Path
from typing import Any

from aida_model_repository.adapter import StepModel, locate_step, make_response, read_inputs
from aida_release.kinds import get_kind
from aida_release.longformer.step import BatchedLongformerStep
from aida_release.manifest import read_manifest
from aida_release.steps.runtimes import Step


class BatchedStepModel(StepModel):
    def initialize(self, arguments: dict[str, str]) -> None:
        is_gpu = arguments["model_instance_kind"] == "GPU"
        self._device = f"cuda:{arguments['model_instance_device_id']}" if is_gpu else "cpu"
        super().initialize(arguments)

    def open(self, directory: Path, name: str, config: str) -> Step:
        release_directory, step_name = locate_step(directory, name)
        kind = get_kind(read_manifest(release_directory).kind)
        assert kind.batched_step
        steps = {step.name: step for step in kind.steps}
        checkpoint = release_directory / kind.batched_step.checkpoint
        self._run_batch = BatchedLongformerStep(checkpoint, self._device, steps[step_name].outputs)
        return lambda tensors: self._run_batch([tensors])[0]

    def execute(self, requests: list[Any]) -> list[Any]:
        try:
            return list(map(make_response, self._run_batch(list(map(read_inputs, requests)))))
        except Exception:  # Run them one at a time, so that only the faulty request fails.
            return super().execute(requests)
