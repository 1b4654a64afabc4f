"""The multimodal network: an encoder for each event type, then a BiLSTM over the sequence."""

import torch
from torch import Tensor, nn

from aida_preprocess.sequence import ROLES, Vocabulary

WIDTH = 192
DROPOUT = 0.2
GAMMA_NEGATIVE = 4
MARGIN = 0.05


class _TokenEncoder(nn.Module):
    """An MLP over a one-hot vector, whose first layer is a lookup."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.lookup = nn.Embedding(size + 1, WIDTH, padding_idx=0)
        self.lookup.weight.data *= 0.3
        self.rest = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.rest(self.lookup(tokens).sum(dim=2))  # type: ignore[no-any-return]


class Multimodal(nn.Module):
    def __init__(self, vocabulary: Vocabulary, text_width: int, classes: int) -> None:
        super().__init__()
        self.categories = _TokenEncoder(len(vocabulary.categories))
        self.labs = _TokenEncoder(len(vocabulary.labs))
        self.text = nn.Linear(text_width, WIDTH, bias=False)  # No text is a row of zeros.
        self.roles = nn.Embedding(len(ROLES), WIDTH)
        self.roles.weight.data *= 0.1
        self.time = nn.Linear(16, WIDTH, bias=False)
        self.time.weight.data *= 0.2
        self.norm = nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(DROPOUT)
        # Two LSTMs and a reversal, since a packed bidirectional one has no fast CPU kernel.
        self.onward = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.backward = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.summary = nn.Sequential(nn.Linear(4 * WIDTH, 2 * WIDTH), nn.GELU())
        self.head = nn.Linear(2 * WIDTH, classes)
        nn.init.constant_(self.head.bias, -2.0)  # Almost every class is negative for a case.

    def forward(
        self,
        roles: Tensor,
        log_days: Tensor,
        categories: Tensor,
        labs: Tensor,
        texts: Tensor,
        cached: Tensor,
        vectors: Tensor,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return logits and features. `texts` indexes the concatenation of `cached` and `vectors`.

        Without `lengths`, no row is padded.
        """
        angles = log_days[:, :, None] * torch.arange(1, 9, device=roles.device) * 0.4
        events = (
            self.text(torch.cat([cached, vectors]))[texts]
            + self.categories(categories)
            + self.labs(labs)
            + self.roles(roles)
            + self.time(torch.cat([angles.sin(), angles.cos()], dim=2))
        )
        events = self.dropout(self.norm(events))

        steps = torch.arange(roles.shape[1], device=roles.device)
        if lengths is None:
            lengths = torch.full_like(roles[:, 0], roles.shape[1])
        rows = torch.arange(roles.shape[0], device=roles.device)
        reversed_steps = (lengths[:, None] - 1 - steps).clamp(min=0)
        forward_states, _ = self.onward(events)
        backward_states, _ = self.backward(events[rows[:, None], reversed_steps])
        # Max pooling over time, and both states at the last event (the complaints).
        padding = (steps >= lengths[:, None])[:, :, None]
        max_pooled = (
            torch.cat([forward_states, backward_states], dim=2).masked_fill(padding, -1).amax(dim=1)
        )
        last = [forward_states[rows, lengths - 1], backward_states[:, 0]]
        features = self.summary(self.dropout(torch.cat([max_pooled, *last], dim=1)))
        return self.head(self.dropout(features)), features


def compute_asymmetric_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Sum the asymmetric loss (Ridnik et al., 2021), which down-weights easy negatives."""
    positive = nn.functional.one_hot(labels, logits.shape[1]).bool()
    shifted = (logits.sigmoid() - MARGIN).clamp(min=0)
    negative = shifted**GAMMA_NEGATIVE * torch.log1p(-shifted)
    return -torch.where(positive, nn.functional.logsigmoid(logits), negative).sum()
