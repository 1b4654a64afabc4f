"""Ridge regression on sparse rows, with exact leave-one-patient-out predictions.

The dual form is cubic in the rows, so rows are taken in blocks of bounded size, and each block is
fitted to what the earlier ones left unexplained. Time is then linear in the rows, and one block
gives the exact solution.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack
from scipy.sparse import csr_matrix

Matrix = NDArray[np.float32]

DENSE_FRACTION = 1 / 40
"""Columns in more than this fraction of the rows are multiplied by BLAS, which is then faster."""

DENSE_CHUNK_COLUMNS = 2048
UPDATE_CHUNK_FEATURES = 16_384


class BlockRidge:
    """Predicts `rows @ weights`. No patient may have rows in two blocks."""

    def __init__(self, feature_count: int, class_count: int, penalty: float) -> None:
        self.weights = np.zeros((feature_count, class_count), np.float32)
        self._penalty = penalty
        self._block_count = 0

    def fit_block(self, rows: csr_matrix, targets: Matrix, patients: Sequence[str]) -> Matrix:
        """Update `weights`, and return each row's prediction without its own patient's rows."""
        predictions: Matrix = rows @ self.weights
        used = np.flatnonzero(np.diff(rows.indptr))  # An empty row has no effect on the weights.
        if not len(used):
            return predictions
        rows, residuals = rows[used], (targets - predictions)[used]
        inverse = _invert_regularized(_compute_gram_matrix(rows), self._penalty)
        duals = inverse @ residuals
        indices_by_patient: dict[str, list[int]] = {}
        for index, row_index in enumerate(used):
            indices_by_patient.setdefault(patients[row_index], []).append(index)
        for indices in indices_by_patient.values():
            residuals[indices] -= np.linalg.solve(inverse[np.ix_(indices, indices)], duals[indices])
        # A falling step averages out the noise of single blocks.
        self._block_count += 1
        step = min(3 / (self._block_count + 2), 1)
        # In chunks, since the whole update is as large as `weights`.
        columns, duals = rows.T.tocsr(), step * duals
        for start in range(0, len(self.weights), UPDATE_CHUNK_FEATURES):
            chunk = slice(start, start + UPDATE_CHUNK_FEATURES)
            self.weights[chunk] += columns[chunk] @ duals
        predictions[used] += step * residuals
        return predictions


def _compute_gram_matrix(rows: csr_matrix) -> Matrix:
    columns = rows.tocsc()
    is_dense = np.diff(columns.indptr) > DENSE_FRACTION * rows.shape[0]
    sparse, dense = columns[:, ~is_dense].tocsr(), columns[:, is_dense]
    gram: Matrix = (sparse @ sparse.T).toarray()
    for start in range(0, dense.shape[1], DENSE_CHUNK_COLUMNS):
        chunk = dense[:, start : start + DENSE_CHUNK_COLUMNS].toarray()
        gram += chunk @ chunk.T
    return gram


def _invert_regularized(gram: Matrix, penalty: float) -> Matrix:
    gram[np.diag_indices_from(gram)] += penalty
    factor, status = lapack.spotrf(gram.T, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError(
            f"Cholesky factorization of the Gram matrix failed: info={status}, penalty={penalty}"
        )
    upper, _ = lapack.spotri(factor, overwrite_c=True)
    return upper + np.triu(upper, 1).T  # type: ignore[no-any-return]
