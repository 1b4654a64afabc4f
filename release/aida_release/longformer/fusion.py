"""Fusing the memory-bound operations between the matrix products, for inference on CUDA."""

from typing import Any

import torch
from torch import Tensor, nn

from aida_release.longformer import packed


class FusedPackedLayout(packed.PackedLayout):
    merge_global_key = staticmethod(torch.compile(packed.merge_global_key))
    compute_pooling_weights = staticmethod(torch.compile(packed.compute_pooling_weights))


def fuse_layers(model: Any) -> None:
    """Replace modules of `model` in place. The last layer sees too few tokens to gain."""
    for layer in model.longformer.encoder.layer[:-1]:
        layer.attention.output = _FusedOutput(layer.attention.output)
        layer.output = _FusedOutput(layer.output)
        if model.config.hidden_act == "gelu":
            layer.intermediate = _FusedIntermediate(layer.intermediate.dense)


@torch.compile
def _add_and_normalize(
    hidden: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    return nn.functional.layer_norm(hidden + residual, weight.shape, weight, bias, epsilon)


class _FusedOutput(nn.Module):
    def __init__(self, output: Any) -> None:
        super().__init__()
        self.dense, self.norm = output.dense, output.LayerNorm

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:
        norm = self.norm
        return _add_and_normalize(self.dense(hidden), residual, norm.weight, norm.bias, norm.eps)


class _FusedIntermediate(nn.Module):
    """GELU as the matrix product's epilogue. cuBLAS uses the tanh form, within 5e-4 of erf's."""

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.dense = dense

    def forward(self, hidden: Tensor) -> Tensor:
        return torch._addmm_activation(self.dense.bias, hidden, self.dense.weight.T, use_gelu=True)
