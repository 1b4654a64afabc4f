"""The Longformer over right-padded batches, for training and for the ONNX export.

Blocks of queries attend to their gathered band of keys in one attention call. On a CPU no branch
depends on the input's length, so one exported graph is right at every length.
"""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import LongformerForSequenceClassification

from aida_release.longformer.network import (
    MASKED,
    Layout,
    classify_sequences,
    compute_features,
    encode_tokens,
)
from aida_release.longformer.packed import PackedLayout
from aida_release.longformer.window_attention import MIN_COMPUTE_CAPABILITY

BLOCK = 128
"""The maximum number of queries per band of keys."""

MIN_PACKED_LENGTH = 513
"""A shorter batch is one band of keys, which leaves the windowed kernel nothing to skip."""


class Bands(NamedTuple):
    """The keys that each block of queries attends to. Computed once for all layers."""

    queries: Tensor  # [blocks, block]: positions; the last block may repeat the last one
    keys: Tensor  # [blocks, 1 + band]: the global token, then the band
    bias: Tensor  # [batch * blocks, 1, block, 1 + band]


def plan_bands(attention_mask: Tensor, window_radius: int) -> Bands:
    """Split the sequence into equal blocks that attend `window_radius` tokens each way."""
    length: Any = attention_mask.shape[1]
    device = attention_mask.device
    blocks = (length + BLOCK - 1) // BLOCK
    block = (length + blocks - 1) // blocks
    band = torch.sym_min(length, block + 2 * window_radius)

    starts = torch.arange(blocks, device=device)[:, None] * block
    queries = (starts + torch.arange(block, device=device)).clamp(max=length - 1)
    local = (starts - window_radius).clamp(min=0).clamp(max=length - band)
    local = local + torch.arange(band, device=device)
    keys = torch.cat([torch.zeros_like(starts), local], dim=1)

    in_window = ((queries[:, :, None] - local[:, None, :]).abs() <= window_radius) & (
        local[:, None, :] != 0
    )
    visible = torch.cat([queries[:, :, None] >= 0, in_window], dim=2)
    visible = visible & (attention_mask[:, keys] != 0)[:, :, None, :]
    return Bands(queries, keys, torch.where(visible, 0.0, MASKED).flatten(0, 1)[:, None])


def _compute_local_attention(attention: Any, hidden: Tensor, bands: Bands) -> Tensor:
    batch, length, width = hidden.shape
    heads, size = attention.num_heads, attention.head_dim

    def gather_blocks(projected: Tensor, positions: Tensor) -> Tensor:
        # One gather puts the heads inside the blocks, so nothing is transposed, and a block's
        # bias is read by all heads in turn.
        rows = positions[:, None] * heads + torch.arange(heads, device=hidden.device)[:, None]
        gathered = projected.reshape(batch, -1, size).index_select(1, rows.flatten())
        return gathered.reshape(-1, heads, positions.shape[1], size)

    query = gather_blocks(attention.query(hidden) * size**-0.5, bands.queries)
    key = gather_blocks(attention.key(hidden), bands.keys)
    value = gather_blocks(attention.value(hidden), bands.keys)
    # On a CPU the fused call's backward pass is slow, and its export copies the keys once more.
    if hidden.is_cpu:
        context = (query @ key.mT).add_(bands.bias.to(query.dtype)).softmax(dim=-1) @ value
    else:
        context = scaled_dot_product_attention(query, key, value, bands.bias, scale=1.0)
    return context.transpose(1, 2).reshape(batch, -1, width).narrow(1, 0, length)


class PaddedLayout:
    """One sequence in each row: `hidden` is [sequences, length, width]."""

    def __init__(self, attention_mask: Tensor) -> None:
        self.positions = torch.arange(attention_mask.shape[1], device=attention_mask.device)
        self._attention_mask = attention_mask
        self._padding_bias = torch.where(attention_mask != 0, 0.0, MASKED)[:, None]
        self._bands: dict[int, Bands] = {}

    def select_first_tokens(self, hidden: Tensor) -> Tensor:
        return hidden[:, 0]

    def pool_tokens(self, hidden: Tensor, queries: Tensor) -> Tensor:
        weights = ((hidden @ queries.permute(1, 2, 0)).mT + self._padding_bias).softmax(dim=-1)
        return (weights @ hidden).transpose(0, 1)

    def attend_locally(self, attention: Any, hidden: Tensor, global_context: Tensor) -> Tensor:
        window_radius = attention.one_sided_attn_window_size
        if window_radius not in self._bands:
            self._bands[window_radius] = plan_bands(self._attention_mask, window_radius)
        context = _compute_local_attention(attention, hidden, self._bands[window_radius])
        return torch.cat([global_context, context[:, 1:]], dim=1)


class FastLongformer(nn.Module):
    """Takes right-padded token ids. `model` holds every weight, and saves them."""

    def __init__(self, model: LongformerForSequenceClassification) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits and the feature vector that they are computed from."""
        return classify_sequences(self.model, *_choose_layout(input_ids, attention_mask))

    def extract_features(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the first token's hidden state after the last layer."""
        return compute_features(self.model, *_choose_layout(input_ids, attention_mask))

    def encode_hidden_states(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return every token's hidden state before the last layer."""
        token_ids, layout = _choose_layout(input_ids, attention_mask)
        hidden = encode_tokens(self.model, token_ids, layout)
        if isinstance(layout, PaddedLayout):
            return hidden
        padded = hidden.new_zeros(*input_ids.shape, hidden.shape[1])
        return padded.index_put((attention_mask != 0,), hidden)


def should_pack(input_ids: Tensor) -> bool:
    """Return whether FlashAttention was requested and can run this batch."""
    return (
        input_ids.is_cuda
        and os.environ.get("AIDA_DEVICE") == "gpu"
        and torch.is_autocast_enabled("cuda")
        and torch.cuda.get_device_capability(input_ids.device) >= MIN_COMPUTE_CAPABILITY
        and input_ids.shape[1] >= MIN_PACKED_LENGTH
    )


def _choose_layout(input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Layout]:
    if not should_pack(input_ids):
        return input_ids, PaddedLayout(attention_mask)
    is_token = attention_mask != 0
    token_ids = input_ids[is_token]
    offsets = nn.functional.pad(is_token.sum(dim=1).cumsum(dim=0), (1, 0)).int()
    return token_ids, PackedLayout(offsets, len(token_ids), input_ids.shape[1])
