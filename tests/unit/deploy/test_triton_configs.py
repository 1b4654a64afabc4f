"""The configs of every kind and precision, against Triton's schema and its backends' rules."""

import onnx
import pytest
from google.protobuf.text_format import MessageToString, Parse
from onnx import helper
from tritonclient.grpc import model_config_pb2 as pb

from aida_model_repository.configs import build_ensemble_config, build_step_config
from aida_release.kinds import list_kinds
from aida_release.names import ReleaseName, ShadowName
from aida_release.steps.runtimes import BACKENDS
from aida_release.triton.ensembles import get_ensemble_steps

# From each backend's README.
PARAMETERS = {
    "python": set(),
    "onnxruntime": {"enable_mem_pattern", "intra_op_thread_count"},
    "openvino": {"PERFORMANCE_HINT", "INFERENCE_NUM_THREADS"},
}


def write_network(path, step):
    def build_value_infos(names):
        return [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 3]) for name in names
        ]

    nodes = [helper.make_node("Sum", step.inputs, [name]) for name in step.outputs]
    graph = helper.make_graph(
        nodes, "network", build_value_infos(step.inputs), build_value_infos(step.outputs)
    )
    path.parent.mkdir()
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)]), path
    )


@pytest.mark.parametrize("name", [ReleaseName, ShadowName])
@pytest.mark.parametrize("precision", BACKENDS)
@pytest.mark.parametrize("kind", list_kinds())
def test_configs_suit_nvidias_backends(kind, precision, name, tmp_path):
    release, steps = name(kind, 1), get_ensemble_steps(kind, precision)
    ensemble = Parse(MessageToString(build_ensemble_config(release, steps)), pb.ModelConfig())
    data_types = {port.name: port.data_type for port in ensemble.input}
    for step, call in zip(steps, ensemble.ensemble_scheduling.step, strict=True):
        if native := step.backend != "python":
            write_network(tmp_path / step.name / "model.onnx", step)
        config = Parse(
            MessageToString(build_step_config(release, step, tmp_path)), pb.ModelConfig()
        )
        assert config.name == call.model_name and config.max_batch_size == 0
        assert all(data_types[port.name] == port.data_type for port in config.input)
        data_types |= {port.name: port.data_type for port in config.output}
        assert set(config.parameters) <= PARAMETERS[config.backend]
        (group,) = config.instance_group
        assert (group.kind == group.KIND_AUTO) == (config.backend == "onnxruntime")
        if native:
            assert config.default_model_filename == "model.onnx"
            for port in (*config.input, *config.output):
                assert port.dims == [-1, 3] and port.data_type != pb.TYPE_STRING
            threads = [
                v.string_value for k, v in config.parameters.items() if "thread" in k.lower()
            ]
            assert threads == (["1"] if name is ShadowName else [])
    assert all(data_types[port.name] == port.data_type for port in ensemble.output)
