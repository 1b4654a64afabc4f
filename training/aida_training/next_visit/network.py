"""Doctor AI's network: embedded visits, stacked GRUs, and heads for the next gap and its codes.

The codes are forecast for each gap bin: they depend on the length of the gap, and the earliest
bins may have elapsed by the time of the request.
"""

import torch
from torch import Tensor, nn

from aida_preprocess.next_visit.tensors import (
    DEMOGRAPHIC_FEATURE_COUNT,
    EVER,
    GAP_BIN_COUNT,
    GAP_EDGES,
    HISTORY_FEATURE_COUNT,
    MONTHS,
    TIME_FEATURE_COUNT,
    VisitVocabulary,
)

EMBEDDING_SIZE = 64
GRU_HIDDEN_SIZE = 96
HEAD_SIZE = 192
GRU_LAYER_COUNT = 2
DROPOUT = 0.4
PER_CODE_PARAMETERS = ("embedding.weight", "codes.weight", "codes.bias", "own_weights")
"""The parameters that have a row for each token or class."""


class NextVisit(nn.Module):
    def __init__(self, vocabulary: VisitVocabulary) -> None:
        super().__init__()
        classes = len(vocabulary.classes)
        self.embedding = nn.Embedding(
            len(vocabulary.concept_indices) + 1, EMBEDDING_SIZE, padding_idx=0
        )
        self.embedding.weight.data *= 0.3
        self.gru = nn.GRU(
            EMBEDDING_SIZE + TIME_FEATURE_COUNT, GRU_HIDDEN_SIZE, GRU_LAYER_COUNT, batch_first=True
        )
        self.dropout = nn.Dropout(DROPOUT)
        self.summary = nn.Linear(
            GRU_HIDDEN_SIZE + 3 * EMBEDDING_SIZE + TIME_FEATURE_COUNT + DEMOGRAPHIC_FEATURE_COUNT,
            HEAD_SIZE,
        )
        self.gap = nn.Linear(HEAD_SIZE, GAP_BIN_COUNT)
        self.given_gap = nn.Linear(GAP_BIN_COUNT, HEAD_SIZE, bias=False)
        self.codes = nn.Linear(HEAD_SIZE, classes)
        # The patient's own codes skip the GRUs: a rare code recurs much as a common one does.
        self.own_gate = nn.Linear(HEAD_SIZE, HISTORY_FEATURE_COUNT)
        self.own_weights = nn.Parameter(torch.zeros(classes, HISTORY_FEATURE_COUNT))

    def forward(
        self,
        visit_codes: Tensor,
        visit_times: Tensor,
        person: Tensor,
        own_codes: Tensor,
        points: Tensor | None = None,
        ranges: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Logits of the codes, as [forecast, range, class], and of the gap's range.

        `points` marks the visits to forecast from, by default the last. `ranges` gives each
        forecast one range, instead of all.
        """
        visits = torch.cat([self.embedding(visit_codes).sum(dim=2).tanh(), visit_times], dim=2)
        states = torch.cat([self.gru(self.dropout(visits))[0], visits], dim=2)
        states = states[:, -1] if points is None else states[points]
        past = own_codes[:, [EVER, MONTHS]] @ self.embedding.weight[1 : self.codes.out_features + 1]
        features = self.dropout(torch.cat([states, (past / 2).tanh().flatten(1)], dim=1))
        summary = self.summary(torch.cat([features, person], dim=1))

        steps = torch.arange(GAP_BIN_COUNT, device=person.device)
        ranges = steps[None] if ranges is None else ranges[:, None]
        kernel = torch.exp(
            -((ranges[:, :, None] - steps).float() ** 2) / 4
        )  # Neighbours are alike.
        hidden = self.dropout((summary[:, None] + self.given_gap(kernel)).relu())
        history_logits = (
            self.own_gate(hidden) @ own_codes + (own_codes * self.own_weights.T).sum(1)[:, None]
        )
        return self.codes(hidden) + history_logits, self.gap(self.dropout(summary.relu()))


def compute_forecast_loss(
    code_logits: Tensor, gap_logits: Tensor, labels: Tensor, log_gaps: Tensor, ranges: Tensor
) -> Tensor:
    """Return the summed loss. Each code is an independent binary target, not a softmax class."""
    codes = nn.functional.binary_cross_entropy_with_logits(
        code_logits[:, 0], labels, reduction="sum"
    )
    midpoints = log_gaps.new_tensor(GAP_EDGES[:-1] + GAP_EDGES[1:]) / 2
    # Cross-entropy alone penalizes a near miss as much as a distant one.
    error = ((gap_logits.softmax(dim=1) @ midpoints - log_gaps) ** 2).sum()
    gaps = nn.functional.cross_entropy(gap_logits, ranges, reduction="sum")
    return codes + 0.5 * gaps + 0.25 * error
