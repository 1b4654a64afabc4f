"""Rewrites of standard ONNX into equivalent patterns that ONNX Runtime fuses.

OpenVINO compiles both forms to the same kernels.
"""

from typing import Any

from onnxscript import ir, rewriter
from onnxscript.rewriter import RewriteRule


def rewrite_for_fusion(model: ir.Model) -> None:
    """Merge consecutive biases and reorder GELU in `model`, in place."""
    rules = [
        RewriteRule(_match_biases, _merge_biases, _are_constant),
        RewriteRule(_match_gelu, _reorder_gelu),
    ]
    rewriter.rewrite(model, rules)


def _match_biases(op: Any, x: Any, weights: Any, first: Any, second: Any) -> Any:
    return op.Add(op.Add(op.MatMul(x, weights), first), second)


def _are_constant(_context: Any, first: Any, second: Any, **_: Any) -> bool:
    return first.const_value is not None and second.const_value is not None


def _merge_biases(op: Any, x: Any, weights: Any, first: Any, second: Any) -> Any:
    """A single bias fuses into the following GELU or layer normalization."""
    total = ir.tensor(first.const_value.numpy() + second.const_value.numpy())
    return op.Add(op.MatMul(x, weights), op.initializer(total, f"{first.name}_merged"))


def _match_gelu(op: Any, x: Any, half: Any, root_two: Any, one: Any) -> Any:
    return op.Mul(x, op.Mul(half, op.Add(op.Erf(op.Div(x, root_two)), one)))


def _reorder_gelu(op: Any, x: Any, half: Any, root_two: Any, one: Any) -> Any:
    """ONNX Runtime does not recognize the order of multiplications that PyTorch exports."""
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, root_two)), one)), half)
