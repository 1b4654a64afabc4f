"""An fp32 graph with its large matrix products in int8, still as standard ONNX.

Activations are quantized by fixed ranges, one for each channel, seen on training cases. Nothing
is measured on the request, and a runtime can fold the rounding into the step before.

Transformers have a few channels far larger than the rest. Giving every channel the full range
would move that imbalance into the weights, so it is shared between the two, as in SmoothQuant
(Xiao et al., 2023).
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxscript import ir

from aida_export.fusion_patterns import rewrite_for_fusion
from aida_export.onnx_files import assign_as_fp16, save_model
from aida_release.steps.runtimes import Tensors, open_network

WEIGHT_LEVELS = 63
"""Seven bits. Processors without VNNI add two products in 16 bits, and eight would overflow."""

HEADROOM = 1.1
"""Each range is widened by this factor, for inputs outside the observed range."""

MAX_INLINE_INT8_BYTES = 1536 * 2**20
"""Near protobuf's limit, because OpenVINO refuses external data that is a symbolic link.

`aida_release.steps.runtimes` resolves the model repository's links first. NVIDIA's backend may not.
"""

Floats = NDArray[np.float32]


def quantize(source: Path, target: Path, samples: Iterable[Tensors]) -> None:
    """Write the int8 model of `source` to `target`, with activation ranges from `samples`."""
    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    weights = {
        initializer.name: initializer
        for initializer in graph.initializer
        if len(initializer.dims) == 2
    }

    def open_weights(name: str) -> ir.TensorProtocol:
        return ir.serde.deserialize_tensor(weights[name], source.parent)

    consumers: dict[str, list[onnx.NodeProto]] = {}  # By the activation that they share.
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            consumers.setdefault(node.input[0], []).append(node)
    ranges = _measure_ranges(source, list(consumers), samples)

    builder = _Builder(graph)
    for node in list(graph.node):
        group = consumers.get(node.input[0], []) if node.input else []
        if node.op_type == "Gather" and node.input[0] in weights and not _get_axis(node):
            builder.add_embedding_lookup(node, open_weights(node.input[0]))
        elif node not in group:
            builder.nodes.append(node)
        elif node == group[0]:
            matrices = [open_weights(consumer.input[1]).numpy() for consumer in group]
            builder.add_matmuls(group, matrices, *ranges[node.input[0]])
    builder.finalize()
    quantized = ir.from_proto(model)
    ir.external_data.set_base_dir(quantized.graph, source.parent)
    for name, table in builder.tables.items():
        assign_as_fp16(quantized.graph.initializers[name], table)
    rewrite_for_fusion(quantized)
    save_model(quantized, target, MAX_INLINE_INT8_BYTES)


def _get_axis(node: onnx.NodeProto) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)


def _measure_ranges(
    source: Path, names: list[str], samples: Iterable[Tensors]
) -> dict[str, tuple[Floats, Floats]]:
    """Return the per-channel minimum and maximum of each tensor in `names` over `samples`."""
    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array([0, 1]), "observed_axes"))
    for name in names:
        for op in ("ReduceMin", "ReduceMax"):
            output = f"{name}/{op}"
            graph.node.append(helper.make_node(op, [name, "observed_axes"], [output], keepdims=0))
            graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None))
    # Beside `source`, because the location of external data is relative.
    with tempfile.NamedTemporaryFile(suffix=".onnx", dir=source.parent) as file:
        onnx.save(model, file.name)
        network = open_network(Path(file.name), "onnxruntime")
    observations = [network(sample) for sample in samples]
    return {
        name: (
            np.min([outputs[f"{name}/ReduceMin"] for outputs in observations], axis=0),
            np.max([outputs[f"{name}/ReduceMax"] for outputs in observations], axis=0),
        )
        for name in names
    }


class _Builder:
    """Collects the new graph's nodes, in order."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tables: dict[str, ir.TensorProtocol] = {}  # By the name of an empty initializer.
        self._graph = graph
        self._count = 0

    def add_matmuls(
        self, group: list[onnx.NodeProto], matrices: list[Floats], low: Floats, high: Floats
    ) -> None:
        """x @ W as q @ (step * W) + origin @ W, where q = round((x - origin) / step)."""
        width = np.maximum(high - low, 1e-3 * np.max(high - low) + 1e-12) * HEADROOM
        max_weights = np.max([np.abs(matrix).max(axis=1) for matrix in matrices], axis=0)
        step = np.sqrt(width / np.maximum(max_weights, 0.1 * max_weights.mean() + 1e-12))
        step *= np.max(width / step) / 255
        # An integer zero point, so that zero, GELU's most frequent value, stays exact.
        offset = np.round(127.5 - (low + high) / 2 / step)

        unit = [self._add_constant(np.float32(1)), self._add_constant(np.uint8(0))]
        scaled = self._add_node("Mul", group[0].input[0], self._add_constant(1 / step))
        shifted = self._add_node("Add", scaled, self._add_constant(offset))
        levels = self._add_node(
            "DequantizeLinear", self._add_node("QuantizeLinear", shifted, *unit), *unit
        )
        for node, matrix in zip(group, matrices, strict=True):
            rounded, scale = _quantize_weights(step[:, None] * matrix, WEIGHT_LEVELS, axis=0)
            constants = map(self._add_constant, (rounded, scale[0], np.zeros_like(rounded[0])))
            product = self._add_node(
                "MatMul", levels, self._add_node("DequantizeLinear", *constants, axis=1)
            )
            bias = self._add_constant(-(offset.astype(np.float64) @ rounded) * scale[0])
            self.nodes.append(helper.make_node("Add", [product, bias], node.output))

    def add_embedding_lookup(self, node: onnx.NodeProto, table: ir.TensorProtocol) -> None:
        """Store an embedding table in fp16: it is most of a multilingual model's size."""
        self.tables[name := self._add_constant(np.empty(0, np.float16))] = table
        rows = self._add_node("Gather", name, node.input[1])
        self.nodes.append(helper.make_node("Cast", [rows], node.output, to=onnx.TensorProto.FLOAT))

    def finalize(self) -> None:
        used = {name for node in self.nodes for name in node.input}
        for index in reversed(range(len(self._graph.initializer))):
            if self._graph.initializer[index].name not in used:
                del self._graph.initializer[index]
        self._graph.ClearField("node")
        self._graph.ClearField("value_info")
        self._graph.node.extend(self.nodes)

    def _generate_name(self) -> str:
        self._count += 1
        return f"int8_{self._count}"

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self._graph.initializer.append(
            numpy_helper.from_array(array, name := self._generate_name())
        )
        return name

    def _add_node(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(
            helper.make_node(op, inputs, [name := self._generate_name()], **attributes)
        )
        return name


def _quantize_weights(matrix: Floats, levels: int, axis: int) -> tuple[NDArray[np.int8], Floats]:
    scale = np.maximum(np.abs(matrix).max(axis=axis, keepdims=True), 1e-12) / levels
    return np.round(matrix / scale).astype(np.int8), scale
