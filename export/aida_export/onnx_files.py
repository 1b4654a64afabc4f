"""Writing ONNX models, with the weights of a large one in an external data file."""

import tempfile
from pathlib import Path

import numpy as np
from onnxscript import ir

from aida_release.steps.runtimes import get_external_data_path

MAX_INLINE_BYTES = 128 * 2**20
"""Serializing inline weights takes several copies of them, and protobuf stops at 2 GiB.

External data is written one tensor at a time, and is memory-mapped when read.
"""


def assign_as_fp16(initializer: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Set `initializer` to `tensor` in fp16. The values are converted when the model is saved."""
    shape = ir.Shape(tensor.shape.numpy())

    def convert() -> ir.TensorProtocol:
        values, limit = np.empty(shape.numpy(), np.float16), float(np.finfo(np.float16).max)
        np.clip(tensor.numpy(), -limit, limit, out=values)
        if isinstance(tensor, ir.ExternalTensor):
            tensor.release()  # Unmaps the fp32 values.
        return ir.Tensor(values)

    initializer.dtype, initializer.shape = ir.DataType.FLOAT16, shape
    initializer.const_value = ir.LazyTensor(convert, ir.DataType.FLOAT16, shape)


def save_model(model: ir.Model, path: Path, max_inline_bytes: int | None = None) -> None:
    """Write `model` to `path`, replacing any model there, even one whose weights it maps.

    Weights above `max_inline_bytes` in total, by default `MAX_INLINE_BYTES`, are stored externally.
    """
    limit = MAX_INLINE_BYTES if max_inline_bytes is None else max_inline_bytes
    data_path = get_external_data_path(path)
    tensors = (initializer.const_value for initializer in model.graph.initializers.values())
    byte_count = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        if byte_count > limit:
            ir.save(model, Path(directory, path.name), external_data=data_path.name)
        else:
            ir.save(ir.external_data.load_to_model(model), Path(directory, path.name))
        data_path.unlink(missing_ok=True)
        for written in Path(directory).iterdir():
            written.replace(path.with_name(written.name))
