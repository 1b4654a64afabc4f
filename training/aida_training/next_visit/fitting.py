"""Training of the next-visit network, with early stopping on the validation patients."""

import math
from collections.abc import Sequence
from copy import deepcopy
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aida_core.errors import InvalidInputError
from aida_preprocess.examples import MIN_PATIENT_SUPPORT, MIN_PATIENTS
from aida_preprocess.next_visit.concepts import Grouping
from aida_preprocess.next_visit.tensors import Arrays, VisitVocabulary, discretize_gaps
from aida_preprocess.next_visit.trajectories import Cohort, Course
from aida_training.loop import (
    BATCH_SIZE,
    Indices,
    TrainingTask,
    get_accelerator,
    move_to_device,
    run_training,
)
from aida_training.next_visit.network import PER_CODE_PARAMETERS, NextVisit, compute_forecast_loss
from aida_training.next_visit.skip_gram import pretrain_embedding
from aida_training.next_visit.transfer import VisitModel
from aida_training.next_visit.vocabulary import fit_vocabulary

LEARNING_RATE = 8e-3
TRANSFER_RATES = (2e-3, 2e-4)
"""For the per-code parameters and the rest. Higher rates overwrite what the source learned."""

WEIGHT_DECAY = 0.3
ROUND_EPOCHS = 6
"""Epochs between validations, clamped so that a round's steps stay within `ROUND_STEPS`."""

ROUND_STEPS = (24, 500)
MAX_ROUNDS = 30
MAX_STALLED_ROUNDS = 2
MIN_GAIN = 0.005
MAX_CACHED_VALUES = 50_000_000
"""Beyond this many cached values, a course's tensors are recomputed on each use."""


def fit_next_visit(
    cohort: Cohort,
    grouping: Grouping,
    seed: int,
    progress: Path,
    *,
    skip_gram: bool = True,
    source: VisitModel | None = None,
    max_rounds: int = MAX_ROUNDS,
) -> tuple[VisitModel, dict[str, Any]]:
    """Return the model and its training metadata. A `source` replaces skip-gram pretraining."""
    train, validation = cohort.train, cohort.validation
    if len(train) < MIN_PATIENTS or len(validation) < MIN_PATIENT_SUPPORT:
        raise InvalidInputError(
            f"training needs {MIN_PATIENTS} training and {MIN_PATIENT_SUPPORT} validation patients"
            f" with two visits or more, and there are {len(train)} and {len(validation)}"
        )
    vocabulary = fit_vocabulary(train, grouping, source.vocabulary if source else None)
    torch.manual_seed(seed)
    model = VisitModel(vocabulary, NextVisit(vocabulary))
    batches, validation_batches = (
        CourseBatches(train, vocabulary),
        CourseBatches(validation, vocabulary),
    )
    model.network.codes.bias.data = batches.compute_prior_logits()
    if source:
        model.copy_weights_from(source)
    elif skip_gram:
        pretrain_embedding(model.network.embedding, train, vocabulary, seed, progress)
    rates = TRANSFER_RATES if source else (LEARNING_RATE, LEARNING_RATE)
    losses = _fit_in_rounds(
        model.network, batches, validation_batches, rates, seed, progress, max_rounds
    )
    known = source.vocabulary.concept_indices if source else {}
    return model, {
        "seed": seed,
        "patients": {name: len(split) for name, split in cohort._asdict().items()},
        "forecasts": int(batches.lengths.sum()),
        "skip_gram": skip_gram and not source,
        "codes": len(vocabulary.concept_indices),
        "inherited_codes": sum(concept in known for concept in vocabulary.concept_indices),
        "validation_losses": [round(loss, 4) for loss in losses],
    }


class CourseBatches:
    """Courses as the network's inputs, with a forecast from each visit that another followed."""

    def __init__(self, courses: Sequence[Course], vocabulary: VisitVocabulary) -> None:
        self._courses, self._vocabulary = courses, vocabulary
        self.lengths = np.array([len(course.outcomes) for course in courses])
        self._cache: dict[int, Arrays] = {}
        self._cache_capacity = MAX_CACHED_VALUES

    def __getitem__(self, batch: Indices) -> Arrays:
        parts, lengths = [self._get_tensors(index) for index in batch], self.lengths[batch]
        arrays = {"points": np.arange(lengths.max()) < lengths[:, None]}
        for name in parts[0]:
            tensors = [part[name] for part in parts]
            if name.startswith("visit_"):
                max_shape = np.max([tensor.shape for tensor in tensors], axis=0)
                tensors = [
                    np.pad(tensor, [(0, padding) for padding in max_shape - tensor.shape])
                    for tensor in tensors
                ]
            arrays[name] = np.concatenate(tensors)
        return arrays

    def _get_tensors(self, index: int) -> Arrays:
        if arrays := self._cache.get(index):
            return arrays
        course = self._courses[index]
        arrays = self._vocabulary.encode_visits(course.visits[: len(course.outcomes)])
        arrays |= self._vocabulary.build_course_tensors(course)
        if self._cache_capacity > 0:
            self._cache_capacity -= arrays["own_codes"].size
            self._cache[index] = arrays
        return arrays

    def compute_prior_logits(self) -> Tensor:
        counts = sum(self._get_tensors(i)["labels"].sum(axis=0) for i in range(len(self.lengths)))
        return torch.from_numpy((counts + 0.5) / (self.lengths.sum() + 1)).float().logit()

    def compute_loss(self, module: nn.Module, batch: Indices, _: object = None) -> Tensor:
        """Return the loss, scaled so that every forecast has equal weight in the batch mean."""
        arrays = self[batch]
        inputs = move_to_device(arrays | {"ranges": discretize_gaps(arrays["log_gaps"])})
        targets = inputs.pop("labels"), inputs.pop("log_gaps"), inputs["ranges"]
        with torch.autocast(
            get_accelerator().device.type, enabled=False
        ):  # GRUs gain nothing by it.
            codes, gaps = module(**inputs)
            return compute_forecast_loss(codes, gaps, *targets) / float(self.lengths.mean())

    @torch.no_grad()
    def compute_mean_loss(self, network: NextVisit) -> float:
        network.to(get_accelerator().device).eval()
        parts = np.array_split(np.argsort(self.lengths), math.ceil(len(self.lengths) / BATCH_SIZE))
        return sum(self.compute_loss(network, part).item() for part in parts) / len(self.lengths)


def _fit_in_rounds(
    network: NextVisit,
    train: CourseBatches,
    validation: CourseBatches,
    rates: tuple[float, float],
    seed: int,
    progress: Path,
    rounds: int,
) -> list[float]:
    """Train, and keep the best round's weights. A stalled round lowers the learning rate."""
    steps = math.ceil(len(train.lengths) / BATCH_SIZE)
    epochs = math.ceil(np.clip(ROUND_EPOCHS * steps, *ROUND_STEPS) / steps)
    losses, best = [validation.compute_mean_loss(network)], deepcopy(network.state_dict())
    named = dict(network.named_parameters())
    parts = [named.pop(name) for name in PER_CODE_PARAMETERS], list(named.values())
    stall_count = 0
    for round_number in count(1):
        groups = [
            {"params": part, "lr": rate / 3**stall_count, "weight_decay": WEIGHT_DECAY}
            for part, rate in zip(parts, rates, strict=True)
        ]
        task = TrainingTask(
            f"Round {round_number}", network, groups, train.lengths, train.compute_loss
        )
        run_training(task, epochs, seed * rounds + round_number, progress)
        loss = validation.compute_mean_loss(network)
        stall_count += not loss < min(losses) * (1 - MIN_GAIN)
        if loss < min(losses):
            best = deepcopy(network.state_dict())
        network.load_state_dict(best)
        losses.append(loss)
        if stall_count == MAX_STALLED_ROUNDS or round_number == rounds:
            break
    network.cpu()
    return losses
