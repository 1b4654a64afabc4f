"""Restrict training to the embedding rows of tokens that occur for several patients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class _PartialEmbedding(nn.Module):
    rows: Tensor
    table: Tensor

    def __init__(self, table: Tensor, tokens: Tensor) -> None:
        super().__init__()
        rows = torch.zeros(len(table), dtype=torch.int64)
        rows[tokens] = torch.arange(1, len(tokens) + 1)
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("table", table, persistent=False)
        self.change = nn.Embedding(len(tokens) + 1, table.shape[1], padding_idx=0)
        nn.init.zeros_(self.change.weight)

    def forward(self, ids: Tensor) -> Tensor:
        return self.table[ids] + self.change(self.rows[ids])  # type: ignore[no-any-return]


@contextmanager
def limit_trainable_rows(embeddings: Any, tokens: Tensor) -> Iterator[None]:
    """Freeze all rows of `embeddings.word_embeddings` except those of `tokens`.

    An updated row for one patient's surname would leak it. This is also much faster: a
    multilingual table is most of the model, and a site uses a few percent of it.
    """
    full_table = embeddings.word_embeddings
    embeddings.word_embeddings = trainable_rows = _PartialEmbedding(full_table.weight.data, tokens)
    try:
        yield
    finally:
        full_table.weight.data[tokens] += trainable_rows.change.weight.data[1:].cpu()
        embeddings.word_embeddings = full_table


def build_parameter_groups(module: nn.Module, rate: float) -> list[dict[str, Any]]:
    """Scale up `rate` for embeddings (sparse updates) and heads (random initialization)."""
    multipliers = {"word_embeddings": 10, "word_head": 10, "out_proj": 30}
    return [
        {"params": [weight], "lr": rate * next((v for k, v in multipliers.items() if k in name), 1)}
        for name, weight in module.named_parameters()
    ]
