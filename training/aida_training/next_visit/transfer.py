"""Saving and loading a next-visit model's weights, and transfer to another site's model."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from aida_core.errors import InvalidInputError
from aida_preprocess.next_visit.tensors import VisitVocabulary
from aida_training.next_visit.network import PER_CODE_PARAMETERS, NextVisit

WEIGHTS_FILE = "checkpoint/weights.npz"


class VisitModel(NamedTuple):
    vocabulary: VisitVocabulary
    network: NextVisit

    def save(self, release: Path) -> None:
        self.vocabulary.save(release)
        (release / WEIGHTS_FILE).parent.mkdir(exist_ok=True)
        np.savez(
            release / WEIGHTS_FILE,
            **{name: value.numpy() for name, value in self.network.state_dict().items()},
        )

    @classmethod
    def load(cls, release: Path) -> Self:
        try:
            network = NextVisit(vocabulary := VisitVocabulary.load(release))
            with np.load(release / WEIGHTS_FILE, allow_pickle=False) as archive:
                network.load_state_dict(
                    {name: torch.from_numpy(value) for name, value in archive.items()}
                )
        except (OSError, ValueError, RuntimeError):
            raise InvalidInputError(
                "--start-from: not a next-visit release that this aida-triton can read"
            ) from None
        return cls(vocabulary, network.eval())

    def copy_weights_from(self, source: "VisitModel") -> None:
        """Copy the weights of `source`, except for codes missing from either vocabulary."""
        target_indices, source_indices = (
            self.vocabulary.concept_indices,
            source.vocabulary.concept_indices,
        )
        pairs = [
            (target_indices[concept], source_indices[concept])
            for concept in target_indices
            if concept in source_indices
        ]
        weights = self.network.state_dict()
        for name, source_weights in source.network.state_dict().items():
            if name not in PER_CODE_PARAMETERS:
                weights[name].copy_(source_weights)
                continue
            offset = int(name == "embedding.weight")  # Its row 0 is no code's.
            rows, source_weights = weights[name][offset:], source_weights[offset:]
            for target_row, source_row in pairs:
                if target_row < len(rows) and source_row < len(source_weights):
                    rows[target_row] = source_weights[source_row]
