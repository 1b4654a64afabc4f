"""Fit robust density estimation (RDE) on the training cases' features."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.covariance import MinCovDet
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import rbf_kernel

from aida_preprocess.examples import MIN_PATIENT_SUPPORT
from aida_release.steps.score import Density, Floats, Projection

MAX_ROWS = 5000
COMPONENTS = 100
LANDMARKS = 400
SUPPORT_FRACTION = 0.9


def fit_projection(features: Floats, patients: Sequence[str]) -> Projection:
    """Fit kernel PCA on cluster means, because it stores the rows that it is fitted on."""
    count = max(2, min(LANDMARKS, len(features) // 10))
    with warnings.catch_warnings(action="ignore"):  # Warns if distinct rows < clusters.
        cluster = KMeans(count, n_init=1, max_iter=20, random_state=0).fit_predict(features)
    groups = [np.flatnonzero(cluster == number) for number in range(count)]
    means = [
        features[group].mean(0)
        for group in groups
        if len({patients[i] for i in group}) >= MIN_PATIENT_SUPPORT
    ]
    landmarks = np.array([features.mean(axis=0), *means], np.float64)
    gamma = 0.5 / max(float(features.var(axis=0).sum()), 1e-9)
    pca = KernelPCA(min(COMPONENTS, len(landmarks)), kernel="precomputed", eigen_solver="dense")
    pca.fit(rbf_kernel(landmarks, gamma=gamma))
    # Its transform is affine in the kernel row, so `offset` and `weights` define it.
    offset = pca.transform(np.zeros((1, len(landmarks))))
    weights = pca.transform(np.eye(len(landmarks))) - offset
    return Projection(
        landmarks.astype(np.float32),
        gamma,
        *(array.astype(np.float32) for array in (weights, offset)),
    )


def fit_density(points: Floats, labels: NDArray[np.int64], classes: int) -> Density:
    """Each class's covariance, shrunk towards a pooled Minimum Covariance Determinant.

    A class with fewer rows than twice the dimensions is mostly the pooled one.
    """
    dimension_count = points.shape[1]
    means = np.tile(points.mean(axis=0), (classes, 1))
    for label in np.flatnonzero(np.bincount(labels) >= MIN_PATIENT_SUPPORT):
        means[label] = points[labels == label].mean(axis=0)
    residuals = (points - means[labels]).astype(np.float64)
    floor = 1e-3 * residuals.var() + 1e-12
    # The jitter keeps the determinant above zero when many cases are identical.
    jittered = residuals + np.random.default_rng(0).normal(0, floor**0.5, residuals.shape)
    robust = MinCovDet(assume_centered=True, support_fraction=SUPPORT_FRACTION, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        is_inlier = robust.fit(jittered).raw_support_
    pooled = jittered[is_inlier].T @ jittered[is_inlier] / is_inlier.sum()
    precisions = np.empty((classes, dimension_count, dimension_count), np.float32)
    for label in range(classes):
        class_residuals = residuals[is_inlier & (labels == label)]
        precisions[label] = np.linalg.inv(
            (class_residuals.T @ class_residuals + 2 * dimension_count * pooled)
            / (len(class_residuals) + 2 * dimension_count)
        )
    return Density(means.astype(np.float32), precisions)
