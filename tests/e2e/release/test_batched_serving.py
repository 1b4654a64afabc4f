"""A GPU server's configs on the real Triton, with the batched step moved to the CPU."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
import torch
import tritonclient.grpc as grpcclient
from google.protobuf.text_format import MessageToString, Parse
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup
from tritonclient.utils import InferenceServerException

from aida_cli.demo.sized_cases import generate_case_of_length
from aida_cli.local import devices, triton
from aida_core import settings
from aida_core.errors import ReleaseVerificationError
from aida_pipelines.options import DiagnosisOptions
from aida_pipelines.training import train
from aida_registry.connections import connect_triton
from aida_release.kinds import get_kind
from aida_release.manifest import read_manifest
from aida_release.names import ReleaseName
from support import run_home_servers

CASES = [
    generate_case_of_length(
        length, lambda case: len(case.complaints), Random(length), history=False
    )
    for length in range(20, 3000, 125)
]
DOCUMENTS = [case.to_json() for case in CASES]


@pytest.fixture(scope="module")
def reference_outputs(case_table, tiny_encoder):
    """Train both kinds and record their ONNX outputs, then restart Triton as a GPU server."""
    with run_home_servers("--no-restart") as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIDA_HOME", str(home.path))
        outputs = {}
        for kind in ["longformer", "multimodal"]:
            train(
                kind,
                DiagnosisOptions(
                    cases=case_table, encoder=str(tiny_encoder), epochs=1, precision="fp32"
                ),
            )
            with connect_triton() as client:
                client.load(release := ReleaseName(kind, 1))
                outputs[kind] = [client.infer(release, {"case": case}) for case in DOCUMENTS]
        patch.setattr(devices, "select_device", lambda: "gpu")
        triton.start()
        yield outputs


def write_instance_groups(release, kind):
    """Give each step one instance, and the batched step one of `kind`."""
    for path in settings.get_repository_directory().glob(f"{release.ensemble}_*/configs/gpu.pbtxt"):
        config = Parse(path.read_text(), ModelConfig())
        config.instance_group[0].count = 1
        if config.max_batch_size:
            config.instance_group[0].kind = ModelInstanceGroup.Kind.Value(kind)
        path.write_text(MessageToString(config))


def load_on_cpu(client, kind):
    write_instance_groups(release := ReleaseName(kind, 1), "KIND_CPU")
    client.make_ready(
        release, read_manifest(release.get_directory(settings.get_repository_directory()))
    )
    return release


@pytest.mark.skipif(torch.cuda.is_available(), reason="this host has a GPU")
def test_gpu_server_without_a_gpu_does_not_fall_back(reference_outputs):
    write_instance_groups(release := ReleaseName("longformer", 1), "KIND_GPU")
    with connect_triton() as client:
        client.unload(client.list_loaded_models())
        with pytest.raises(ReleaseVerificationError, match="GPU"):
            client.load(release)


@pytest.mark.parametrize("kind", ["longformer", "multimodal"])
def test_batches_form_and_leave_each_answer_unchanged(reference_outputs, kind):
    with connect_triton() as client, ThreadPoolExecutor(len(DOCUMENTS)) as pool:
        release = load_on_cpu(client, kind)

        def infer_case(document):
            return client.infer(release, {"case": document})

        def count_executions():
            with grpcclient.InferenceServerClient(client.address) as server:
                name = release.get_step_model_name(get_kind(kind).batched_step.name)
                return server.get_inference_statistics(name).model_stats[0].execution_count

        alone = list(map(infer_case, DOCUMENTS))
        executions_before = count_executions()
        batched = list(pool.map(infer_case, DOCUMENTS * 3))
        assert count_executions() - executions_before < len(batched)
        assert client.get_device(release) == "cpu"

    for index, actual in enumerate(batched):
        single, reference = alone[index % len(CASES)], reference_outputs[kind][index % len(CASES)]
        assert actual.keys() == reference.keys()
        np.testing.assert_allclose(actual["logits"], single["logits"], atol=1e-4)
        # The encoder's checkpoint is stored in fp16.
        np.testing.assert_allclose(actual["logits"], reference["logits"], atol=5e-3)


def test_invalid_request_fails_without_its_batch(reference_outputs):
    with connect_triton() as client, grpcclient.InferenceServerClient(client.address) as server:
        name = load_on_cpu(client, "longformer").get_step_model_name("network")

        def is_answered(token_id):
            tensors = {
                "input_ids": np.full((1, 200), token_id),
                "attention_mask": np.ones((1, 200)),
            }
            inputs = [
                grpcclient.InferInput(key, [1, 200], "INT64").set_data_from_numpy(value.astype(int))
                for key, value in tensors.items()
            ]
            try:
                return np.isfinite(server.infer(name, inputs).as_numpy("logits")).all()
            except InferenceServerException:
                return False

        with ThreadPoolExecutor(12) as pool:
            assert list(pool.map(is_answered, [7, 10**6, 8] * 8)) == [True, False, True] * 8
