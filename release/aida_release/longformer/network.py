"""Longformer's forward pass, exact and fast, over the weights of the transformers class.

Only the first token of a sequence is global. Three things separate this from the stock pass:

1. Nothing is padded to the window. A `Layout` says how the sequences are stored.
2. The one global query is folded through the global key and value weights, so those two
   projections are never applied to the sequence.
3. The last layer is computed for the first token alone.
"""

from typing import Any, Protocol

from torch import Tensor
from torch.utils.checkpoint import checkpoint

MASKED = -1e4
"""Added to a hidden key's score. Finite, so a padding row stays a number, in fp16 too."""

MAX_STORED_TOKENS = 768
"""Above this many, training on a CPU recomputes each layer's activations in the backward pass."""


class Layout(Protocol):
    """The operations that depend on how a batch's sequences are stored in `hidden`."""

    positions: Tensor  # Of each token, within its sequence.

    def select_first_tokens(self, hidden: Tensor) -> Tensor:
        """Return each sequence's first token, [sequences, width]."""

    def pool_tokens(self, hidden: Tensor, queries: Tensor) -> Tensor:
        """Average each sequence under softmax attention from `queries` [heads, sequences, width].

        The result has the shape of `queries`.
        """

    def attend_locally(self, attention: Any, hidden: Tensor, global_context: Tensor) -> Tensor:
        """Return every token's context, with `global_context` at the first tokens."""


def encode_tokens(model: Any, input_ids: Tensor, layout: Layout) -> Tensor:
    """Return every token's hidden state before the last layer."""
    embeddings = model.longformer.embeddings
    summed = (
        embeddings.word_embeddings(input_ids)
        + embeddings.position_embeddings(layout.positions + embeddings.padding_idx + 1)
        + embeddings.token_type_embeddings.weight[0]
    )
    hidden: Tensor = embeddings.dropout(embeddings.LayerNorm(summed))
    recompute = model.training and hidden.is_cpu and input_ids.numel() > MAX_STORED_TOKENS
    for layer in model.longformer.encoder.layer[:-1]:
        if recompute:
            hidden = checkpoint(_apply_layer, layer, hidden, layout, use_reentrant=False)
        else:
            hidden = _apply_layer(layer, hidden, layout)
    return hidden


def compute_features(model: Any, input_ids: Tensor, layout: Layout) -> Tensor:
    """Return each sequence's first token after the last layer, [sequences, width]."""
    hidden = encode_tokens(model, input_ids, layout)
    layer = model.longformer.encoder.layer[-1]
    context = _attend_globally(layer.attention.self, hidden, layout)
    return _apply_feed_forward(layer, context, layout.select_first_tokens(hidden)[:, None])[:, 0]


def classify_sequences(model: Any, input_ids: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return the class logits, and the features that they are computed from."""
    features = compute_features(model, input_ids, layout)
    return model.classifier(features[:, None]), features


def _apply_layer(layer: Any, hidden: Tensor, layout: Layout) -> Tensor:
    attention = layer.attention.self
    global_context = _attend_globally(attention, hidden, layout)
    context = layout.attend_locally(attention, hidden, global_context)
    return _apply_feed_forward(layer, context, hidden)


def _attend_globally(attention: Any, hidden: Tensor, layout: Layout) -> Tensor:
    """Return the first tokens' context, [sequences, 1, width].

    The key's bias adds the same number to every score, so softmax ignores it.
    """
    heads, size = attention.num_heads, attention.head_dim
    width = heads * size
    query = attention.query_global(layout.select_first_tokens(hidden))
    query = query.reshape(-1, heads, size) * size**-0.5
    folded = query.transpose(0, 1) @ attention.key_global.weight.view(heads, size, width)
    pooled = layout.pool_tokens(hidden, folded)
    context = pooled @ attention.value_global.weight.view(heads, size, width).transpose(1, 2)
    return context.transpose(0, 1).reshape(-1, 1, width) + attention.value_global.bias  # type: ignore[no-any-return]


def _apply_feed_forward(layer: Any, context: Tensor, residual: Tensor) -> Tensor:
    attended = layer.attention.output(context, residual)
    return layer.output(layer.intermediate(attended), attended)  # type: ignore[no-any-return]
