"""Code embeddings from skip-gram: each code predicts those of its visit and the two beside it."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from aida_preprocess.next_visit.tensors import VisitVocabulary
from aida_preprocess.next_visit.trajectories import Course
from aida_training.loop import Indices, TrainingTask, move_to_device, run_training

EPOCHS = 25
LEARNING_RATE = 2e-2


def pretrain_embedding(
    embedding: nn.Embedding,
    courses: Sequence[Course],
    vocabulary: VisitVocabulary,
    seed: int,
    progress: Path,
) -> None:
    """Train `embedding` in place on pair counts, so an epoch's cost is independent of patients."""
    pairs: Counter[tuple[int, int]] = Counter()
    for course in courses:
        rows = [vocabulary.lookup_indices(visit.concepts) for visit in course.visits]
        for index, row in enumerate(rows):
            context = [
                code for neighbour in rows[max(index - 1, 0) : index + 2] for code in neighbour
            ]
            pairs.update(pair for pair in product(row, context) if pair[0] != pair[1])
    if not pairs:
        return
    size = len(vocabulary.concept_indices)
    # The square root downweights frequent codes, like word2vec's subsampling.
    weights = np.sqrt(np.array(list(pairs.values()), np.float32))
    contexts = csr_array((weights, tuple(zip(*pairs, strict=True))), shape=(size, size))

    def compute_loss(module: nn.Module, batch: Indices, _: np.random.Generator) -> Tensor:
        inputs = move_to_device({"tokens": batch + 1, "contexts": contexts[batch].toarray()})
        targets = nn.functional.normalize(inputs["contexts"], p=1)
        return nn.functional.cross_entropy(
            module(inputs["tokens"]).float(), targets, reduction="sum"
        )

    scale = embedding.weight.std().item()
    module = nn.Sequential(embedding, nn.Linear(embedding.embedding_dim, size))
    groups = [{"params": module.parameters(), "lr": LEARNING_RATE}]
    run_training(
        TrainingTask("Skip-gram", module, groups, np.ones(size, np.int64), compute_loss),
        EPOCHS,
        seed,
        progress,
    )
    with torch.no_grad():  # Restore the initial scale, or the sums would saturate the tanh.
        embedding.weight *= scale / embedding.weight.std()
