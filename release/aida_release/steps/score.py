"""The ensemble's last step: calibrated probabilities, and their uncertainty by HUQ-RDE.

Vazhentsev et al., "Hybrid Uncertainty Quantification for Selective Text Classification in
Ambiguous Tasks", 2023. They rank within the test set. One request has no such set, so ranks here
are among the tuning split's scores.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aida_release.arrays import load_arrays, save_arrays
from aida_release.kinds import get_kind
from aida_release.manifest import read_manifest
from aida_release.steps.runtimes import Step, Tensors

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class _Stored:
    def save(self, directory: Path) -> None:
        save_arrays(
            self._get_path(directory),
            {field.name: getattr(self, field.name) for field in fields(self)},
        )

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**load_arrays(cls._get_path(directory)))

    @classmethod
    def _get_path(cls, directory: Path) -> Path:
        return directory / "score" / f"{cls.__name__.lower()}.npz"


@dataclass(frozen=True)
class Blend(_Stored):
    """The weights of the models' logits. They set the temperature too."""

    network: float
    lexical: float
    chapter: float

    def compute_probabilities(self, tensors: Mapping[str, Floats]) -> Floats:
        weights = {"logits": self.network, "lexical_logits": self.lexical}
        weights["chapter_logits"] = self.chapter
        # Use float64 throughout: the optimizer's steps are below float32 resolution.
        logits = np.sum(
            [
                weight * tensors[name].astype(np.float64)
                for name, weight in weights.items()
                if weight
            ],
            axis=0,
        )
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Projection(_Stored):
    """RBF kernel PCA. Each landmark is a mean over several patients, never one's own vector."""

    landmarks: Floats
    gamma: float
    weights: Floats
    offset: Floats

    def __call__(self, features: Floats) -> Floats:
        squares = (features**2).sum(axis=1)[:, None] + self._squares
        kernel = np.exp(-self.gamma * (squares - 2 * features @ self.landmarks.T))
        return kernel @ self.weights + self.offset  # type: ignore[no-any-return]

    @cached_property
    def _squares(self) -> Floats:
        return np.einsum("ij,ij->i", self.landmarks, self.landmarks)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Density(_Stored):
    """A Gaussian for each class, in the projected space."""

    means: Floats
    precisions: Floats

    def compute_distance(self, points: Floats, classes: NDArray[np.int64]) -> Floats:
        """Return each point's squared Mahalanobis distance to its class."""
        gaps = zip(points - self.means[classes], classes, strict=True)
        return np.array([gap @ self.precisions[label] @ gap for gap, label in gaps], np.float64)


@dataclass(frozen=True)
class Ranks(_Stored):
    """The tuning split's sorted scores, and HUQ's three settings."""

    aleatoric: Floats
    epistemic: Floats
    familiar: Floats  # The aleatoric scores of the cases within `delta_min`.
    delta_min: float
    delta_max: float
    alpha: float

    def compute_uncertainty(self, aleatoric: Floats, epistemic: Floats) -> Floats:
        overall = _rank(aleatoric, self.aleatoric)
        near = np.where(aleatoric <= self.delta_max, _rank(aleatoric, self.familiar), overall)
        far = (1 - self.alpha) * _rank(epistemic, self.epistemic) + self.alpha * overall
        rank: Floats = np.where(epistemic <= self.delta_min, near, far)
        return rank / len(self.aleatoric)


def _rank(scores: Floats, reference_scores: Floats) -> Floats:
    """Rank `scores` by interpolation, so that a rounding error can't shift a whole rank."""
    if not len(reference_scores):
        return np.zeros_like(scores)
    return np.interp(scores, reference_scores, np.arange(1, len(reference_scores) + 1))


def load_score_step(release_directory: Path) -> Step:
    return open_score(release_directory, read_manifest(release_directory).kind)


def open_score(directory: Path, kind: str) -> Step:
    blend, ranks = Blend.load(directory), Ranks.load(directory)
    rde = (
        (Projection.load(directory), Density.load(directory))
        if get_kind(kind).has_network
        else None
    )

    def score(tensors: Mapping[str, NDArray[Any]]) -> Tensors:
        probabilities = blend.compute_probabilities(tensors)
        distance: Floats = np.zeros(1)
        if rde:
            project, density = rde
            distance = density.compute_distance(
                project(tensors["features"]), probabilities.argmax(axis=1)
            )
        return {
            "probabilities": probabilities[0],
            "uncertainty": ranks.compute_uncertainty(1 - probabilities.max(axis=1), distance),
            "distance": distance,
        }

    return score
