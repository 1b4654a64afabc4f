"""Sequences concatenated along one axis, without padding: `hidden` is [tokens, width]."""

from typing import Any

import torch
from torch import Tensor

from aida_release.longformer.network import MASKED
from aida_release.longformer.window_attention import attend_in_window, attend_in_window_backward


def merge_global_key(
    local_context: Tensor,
    log_sum_exp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_indices: Tensor,
    is_outside_window: Tensor,
) -> Tensor:
    """Extend each query's softmax by its sequence's first key, exactly.

    `first_indices` and `is_outside_window` have one entry for each token. Where the window holds
    the first key already, `local_context` is returned unchanged.
    """
    scores = (query.float() * key[first_indices]).sum(dim=2) * query.shape[2] ** -0.5
    weights = (scores - log_sum_exp.T).sigmoid() * is_outside_window[:, None]
    merged = local_context.float().lerp(value[first_indices].float(), weights[:, :, None])
    return merged.to(local_context.dtype)


def compute_pooling_weights(scores: Tensor, is_member: Tensor) -> Tensor:
    """Apply softmax to `scores` [heads, sequences, tokens] over each sequence's own tokens."""
    return torch.where(is_member, scores, MASKED).softmax(dim=2)


class PackedLayout:
    """Sequence i is `offsets[i]:offsets[i + 1]`, and the last one ends at `token_count`.

    `offsets` is int32. A sequence may be empty; its outputs are then meaningless. `max_length` is
    an upper bound on the lengths. On CUDA nothing here reads a tensor's values on the host, so a
    CUDA graph can capture it.
    """

    merge_global_key = staticmethod(merge_global_key)
    compute_pooling_weights = staticmethod(compute_pooling_weights)

    def __init__(self, offsets: Tensor, token_count: int, max_length: int) -> None:
        self.offsets, self.max_length = offsets, max_length
        indices = torch.arange(token_count, device=offsets.device)
        boundaries = offsets.long()
        sequence_ids = torch.searchsorted(boundaries[1:], indices, right=True)
        self.first_indices = boundaries[sequence_ids]
        self.positions = indices - self.first_indices
        # An empty sequence points at another's first token, and writes that sequence's context.
        self._starts = self.first_indices[boundaries[:-1].clamp(max=token_count - 1)]
        self._start_owners = sequence_ids[self._starts]
        sequences = torch.arange(len(offsets) - 1, device=offsets.device)
        self._is_member = sequences[:, None] == sequence_ids

    def select_first_tokens(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, self._starts)

    def pool_tokens(self, hidden: Tensor, queries: Tensor) -> Tensor:
        return self.compute_pooling_weights(queries @ hidden.T, self._is_member) @ hidden

    def attend_locally(self, attention: Any, hidden: Tensor, global_context: Tensor) -> Tensor:
        query, key, value = (
            projection(hidden).unflatten(1, (attention.num_heads, attention.head_dim))
            for projection in (attention.query, attention.key, attention.value)
        )
        reach = attention.one_sided_attn_window_size
        context = _LocalAttention.apply(query, key, value, self, reach).flatten(1)  # type: ignore[no-untyped-call]
        first_rows = global_context[self._start_owners, 0].to(context.dtype)
        # The backward pass reads the context, so only inference may overwrite it.
        write_rows = context.index_copy if context.requires_grad else context.index_copy_
        return write_rows(0, self._starts, first_rows)  # type: ignore[no-any-return]


class _LocalAttention(torch.autograd.Function):
    """Attention over each query's window and its sequence's first key.

    FlashAttention has no gradient for its log-sum-exp. Its backward pass reads the output only
    to compute sum(output * gradient), the softmax normalizer's term, so passing it the merged
    output accounts for that gradient exactly.
    """

    @staticmethod
    def forward(
        state: Any, query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, reach: int
    ) -> Tensor:
        state.window = (layout.offsets, layout.max_length, reach)
        local_context, log_sum_exp = attend_in_window(query, key, value, *state.window)
        state.global_key = (layout.first_indices, layout.positions > reach)
        inputs = (local_context, log_sum_exp, query, key, value)
        context = layout.merge_global_key(*inputs, *state.global_key)
        state.save_for_backward(context, *inputs)
        return context

    @staticmethod
    def backward(state: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        context, local_context, log_sum_exp, *projections = state.saved_tensors
        leaves = [tensor.detach().requires_grad_() for tensor in (local_context, *projections)]
        with torch.enable_grad():
            merged = merge_global_key(leaves[0], log_sum_exp, *leaves[1:], *state.global_key)
        local_gradient, *through_merge = torch.autograd.grad(merged, leaves, gradients)
        through_window = attend_in_window_backward(
            local_gradient, context, log_sum_exp, *projections, *state.window
        )
        return *map(torch.add, through_merge, through_window), None, None
