"""The Triton client: load a release, verify its probes on that host, and run inference."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc as triton
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import (
    InferenceServerException,
    deserialize_bytes_tensor,
    triton_to_np_dtype,
)

from aida_core.errors import (
    DeadlineExceededError,
    InvalidInputError,
    ReleaseVerificationError,
    UnavailableError,
)
from aida_release.abstention import Scores
from aida_release.manifest import BaseManifest
from aida_release.names import ReleaseName, parse_ensemble_name
from aida_release.steps.runtimes import Tensors
from aida_release.triton.ensembles import INPUT_ERROR_PREFIX
from aida_release.triton.probes import TOLERANCE, compute_probe_distance

KEY_HEADER = "aida-key"
LOAD_TIMEOUT_SECONDS = 300.0
INFER_TIMEOUT_SECONDS = 120.0

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
]


class NotLoadedError(UnavailableError):
    """Triton is up without this release, as after a restart."""


class Triton:
    def __init__(self, address: str, key: str | None = None) -> None:
        """`key` opens the model-loading API of a server that restricts it."""
        self.address = address
        self._client = triton.InferenceServerClient(address, channel_args=_CHANNEL_OPTIONS)
        # Inference uses the stub directly: the client's wrappers cost as much CPU time as the RPC.
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._model_infer = service_pb2_grpc.GRPCInferenceServiceStub(self._channel).ModelInfer
        self._admin = {f"triton-grpc-protocol-{KEY_HEADER}": key} if key else None

    def close(self) -> None:
        self._client.close()
        self._channel.close()

    def is_up(self) -> bool:
        try:
            return bool(self._client.is_server_live(client_timeout=2))
        except InferenceServerException:
            return False

    def is_loaded(self, release: ReleaseName) -> bool:
        with _translate_errors(release):
            return bool(self._client.is_model_ready(release.ensemble, client_timeout=5))

    def get_device(self, release: ReleaseName) -> str:
        """Return where a loaded release's networks run: "cpu", or such as "gpu:0,gpu:1"."""
        with _translate_errors(release):
            ensemble = self._client.get_model_config(release.ensemble, client_timeout=5).config
            configs = [
                self._client.get_model_config(step.model_name, client_timeout=5).config
                for step in ensemble.ensemble_scheduling.step
            ]
        indices = {
            index
            for config in configs
            # The bundled server's ONNX backends are Python ones, which ignore the instance kind.
            if config.backend == "python" or config.runtime != "model.py"
            for group in config.instance_group
            for index in group.gpus
        }
        return ",".join(f"gpu:{index}" for index in sorted(indices)) or "cpu"

    def load(self, release: ReleaseName) -> None:
        if not self.is_loaded(release):
            with _translate_errors(release, loading=True):
                self._client.load_model(
                    release.ensemble, self._admin, client_timeout=LOAD_TIMEOUT_SECONDS
                )

    def list_loaded_models(self) -> list[str]:
        """List the loaded release models, each ensemble before its steps."""
        with _translate_errors("its list of models", loading=True):
            index = self._client.get_model_repository_index(self._admin, client_timeout=5)
        return sorted(
            model.name
            for model in index.models
            if model.state == "READY" and parse_ensemble_name(model.name)
        )

    def unload(self, models: Iterable[str]) -> None:
        """Unload `models` after their requests in flight finish."""
        for model in models:
            with _translate_errors(model, loading=True):
                self._client.unload_model(model, self._admin, client_timeout=LOAD_TIMEOUT_SECONDS)

    def make_ready(self, release: ReleaseName, manifest: BaseManifest) -> None:
        """Load and warm a release, and check that on this host it answers as it was calibrated."""
        self.load(release)
        for probe in manifest.probes:
            probabilities = self.infer(release, {"case": probe.case.encode()})["probabilities"]
            if len(probabilities) != len(probe.probabilities):
                raise ReleaseVerificationError(
                    f"Triton holds another model under the name of {release}"
                )
            distance = compute_probe_distance(probe, probabilities)
            if not distance <= TOLERANCE[manifest.precision]:
                raise ReleaseVerificationError(
                    f"{release} answers differently on this host than where it was calibrated"
                    f" (a probe moved by {distance:.3f}); {self._suggest_remedy(release)}"
                )

    def _suggest_remedy(self, release: ReleaseName) -> str:
        if (device := self.get_device(release)) == "cpu":
            return "train it here, or with --precision fp32"
        return f"it runs on {device}: serve it with AIDA_DEVICE=cpu, or train with --precision fp16"

    def score(
        self, release: ReleaseName, case: bytes, *, cache: bytes = b"", baseline: bool = False
    ) -> Scores:
        """`cache` holds known embeddings, and `baseline` runs the lexical model regardless."""
        inputs = {"case": case, "cache": cache, "baseline": b"yes" if baseline else b""}
        return Scores.from_tensors(self.infer(release, inputs))

    def infer(
        self,
        release: ReleaseName,
        inputs: Mapping[str, bytes],
        timeout: float = INFER_TIMEOUT_SECONDS,
    ) -> Tensors:
        """Return every output. Given a subset, Triton may skip a step that others still need."""
        request = service_pb2.ModelInferRequest(model_name=release.ensemble)
        for name, value in inputs.items():
            if value:
                request.inputs.add(name=name, datatype="BYTES", shape=[1])
                request.raw_input_contents.append(struct.pack("<I", len(value)) + value)
        try:
            response = self._model_infer(request, timeout=timeout)
        except grpc.RpcError as error:
            with _translate_errors(release):
                raise InferenceServerException(error.details(), str(error.code())) from None
        outputs = {
            output.name: _decode_tensor(output, content)
            for output, content in zip(response.outputs, response.raw_output_contents, strict=True)
        }
        if not np.isfinite(outputs["probabilities"]).all():
            raise ReleaseVerificationError(f"{release} gave probabilities that are not numbers")
        return outputs

    def __enter__(self) -> "Triton":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def _decode_tensor(output: Any, content: bytes) -> NDArray[Any]:
    if output.datatype == "BYTES":
        array: NDArray[Any] = deserialize_bytes_tensor(content)
    else:
        array = np.frombuffer(content, triton_to_np_dtype(output.datatype))
    return array.reshape(output.shape[:])


@contextmanager
def _translate_errors(release: object, *, loading: bool = False) -> Iterator[None]:
    try:
        yield
    except InferenceServerException as error:
        status, message = str(error.status()).removeprefix("StatusCode."), error.message() or ""
        if status in ("DEADLINE_EXCEEDED", "CANCELLED") and not loading:
            raise DeadlineExceededError("Triton did not answer in time") from None
        if "unknown model" in message and not loading:
            raise NotLoadedError(f"Triton has not loaded {release}") from None
        if status == "INVALID_ARGUMENT" and (refusal := message.partition(INPUT_ERROR_PREFIX)[2]):
            raise InvalidInputError(refusal) from None
        # A load holds no patient's text, so its message may be shown. Another call's may not.
        if loading and (status != "UNAVAILABLE" or "restricted" in message or "polling" in message):
            raise ReleaseVerificationError(
                f"Triton could not load {release}: {_extract_root_cause(message)}"
            ) from None
        raise UnavailableError(f"Triton is down, or one of its steps failed ({status})") from None


def _extract_root_cause(message: str) -> str:
    """Extract the failing step's error from Triton's chained `message`."""
    return message.partition("\n")[0].rpartition(" state: ")[2][:500]
