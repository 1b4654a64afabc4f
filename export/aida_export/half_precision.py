"""Convert an fp32 graph to fp16 for a GPU. Inputs and outputs stay fp32, as in its config."""

from pathlib import Path

import onnx
from onnxscript import ir

from aida_export.onnx_files import assign_as_fp16, save_model
from aida_release.steps.runtimes import import_onnxruntime

FP32_OPS = ("LayerNormalization", "Softmax")
"""Their sums of squares and of exponentials can pass 65,504. The masks are finite in fp16."""


def convert_to_fp16(path: Path) -> None:
    """Convert the model at `path` in place."""
    import_onnxruntime()
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
    # The converter holds all weights in memory, so it gets empty tensors for the external ones.
    external_tensors = {}
    for proto in model.graph.initializer:
        if proto.data_location == proto.EXTERNAL and proto.data_type == proto.FLOAT:
            external_tensors[proto.name] = ir.serde.deserialize_tensor(proto, path.parent)
            proto.CopyFrom(onnx.helper.make_tensor(proto.name, proto.FLOAT, [0], []))
    model = convert_float_to_float16(
        model,
        keep_io_types=True,
        disable_shape_infer=True,
        op_block_list=[*DEFAULT_OP_BLOCK_LIST, *FP32_OPS],
    )
    model.graph.ClearField("value_info")  # Some of its types are now stale.
    # The converter appends its casts, and ONNX requires topological order.
    ordered = ir.from_proto(model)
    ordered.graph.sort()
    ir.external_data.set_base_dir(ordered.graph, path.parent)
    for name, tensor in external_tensors.items():
        initializer = ordered.graph.initializers[name]
        if initializer.dtype == ir.DataType.FLOAT16:
            assign_as_fp16(initializer, tensor)
        else:
            initializer.const_value, initializer.shape = tensor, tensor.shape
    save_model(ordered, path)
