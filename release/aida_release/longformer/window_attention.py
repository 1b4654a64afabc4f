"""Sliding-window attention over packed sequences: FlashAttention on CUDA, PyTorch on a CPU.

`query`, `key` and `value` are [tokens, heads, size]. A query sees the keys of its own sequence up
to `reach` positions to either side. The log-sum-exp of its scores is fp32, [heads, tokens].
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

MIN_COMPUTE_CAPABILITY = (8, 0)
"""FlashAttention's requirement: Ampere or later."""

_QUERY_BLOCK = 128


def attend_in_window(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, max_length: int, reach: int
) -> tuple[Tensor, Tensor]:
    """Return each query's context and log-sum-exp."""
    if query.is_cuda:
        # The public `varlen_attn` wraps this operator, but its signature varies between versions.
        context, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            *(query, key, value, offsets, offsets, max_length, max_length),
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            window_size_left=reach,
            window_size_right=reach,
        )
        return context, log_sum_exp
    context = torch.empty_like(query)
    log_sum_exp = torch.empty(query.shape[1], query.shape[0])
    for rows, columns, scores in _iterate_score_blocks(query, key, offsets, reach):
        log_sum_exp[:, rows] = scores.logsumexp(dim=2)
        context[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), value[columns])
    return context, log_sum_exp


def attend_in_window_backward(
    gradient: Tensor,
    context: Tensor,
    log_sum_exp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    max_length: int,
    reach: int,
) -> tuple[Tensor, ...]:
    """Return the gradients of `query`, `key` and `value`, given the `gradient` of the context."""
    if query.is_cuda:
        unused = torch.zeros(2, dtype=torch.uint64, device=query.device)  # Dropout's RNG state.
        return torch.ops.aten._flash_attention_backward(  # type: ignore[no-any-return]
            *(gradient.contiguous(), query, key, value, context, log_sum_exp),
            *(offsets, offsets, max_length, max_length),
            dropout_p=0.0,
            is_causal=False,
            rng_state=unused,
            unused=unused,
            window_size_left=reach,
            window_size_right=reach,
        )
    query_gradient, key_gradient, value_gradient = map(torch.zeros_like, (query, key, value))
    normalizer_terms = (gradient * context).sum(dim=2).T
    for rows, columns, scores in _iterate_score_blocks(query, key, offsets, reach):
        weights = (scores - log_sum_exp[:, rows, None]).exp()
        weight_gradient = torch.einsum("qhd,khd->hqk", gradient[rows], value[columns])
        score_gradient = weights * (weight_gradient - normalizer_terms[:, rows, None])
        score_gradient *= query.shape[2] ** -0.5
        query_gradient[rows] = torch.einsum("hqk,khd->qhd", score_gradient, key[columns])
        key_gradient[columns] += torch.einsum("hqk,qhd->khd", score_gradient, query[rows])
        value_gradient[columns] += torch.einsum("hqk,qhd->khd", weights, gradient[rows])
    return query_gradient, key_gradient, value_gradient


def _iterate_score_blocks(
    query: Tensor, key: Tensor, offsets: Tensor, reach: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield a block of queries, the keys in its reach, and masked scores [heads, queries, keys]."""
    indices = torch.arange(len(query))
    for start, end in pairwise(offsets.tolist()):
        for first in range(start, end, _QUERY_BLOCK):
            rows = slice(first, min(first + _QUERY_BLOCK, end))
            columns = slice(max(start, first - reach), min(rows.stop + reach, end))
            scores = torch.einsum("qhd,khd->hqk", query[rows], key[columns])
            is_hidden = (indices[rows, None] - indices[columns]).abs() > reach
            yield (
                rows,
                columns,
                (scores * query.shape[2] ** -0.5).masked_fill(is_hidden, -torch.inf),
            )
