import numpy as np
import pytest
from scipy.sparse import csr_matrix

from aida_training.lexical.ridge import BlockRidge

PENALTY = 1.5


def make_problem(row_count, feature_count=60, class_count=4):
    random = np.random.default_rng(0)
    density = np.geomspace(0.005, 0.6, feature_count)  # Both sparse and dense columns.
    rows = random.random((row_count, feature_count)) * (
        random.random((row_count, feature_count)) < density
    )
    rows[3] = 0
    targets = rows @ random.normal(size=(feature_count, class_count))
    targets += random.normal(size=targets.shape)
    return rows.astype(np.float32), targets.astype(np.float32)


def solve_exactly(rows, targets):
    return np.linalg.solve(rows.T @ rows + PENALTY * np.eye(rows.shape[1]), rows.T @ targets)


def test_one_block_is_exact_and_predicts_each_patient_without_their_rows():
    rows, targets = make_problem(90)
    patients = np.arange(90) // 3
    ridge = BlockRidge(60, 4, PENALTY)
    predictions = ridge.fit_block(csr_matrix(rows), targets, list(map(str, patients)))
    assert ridge.weights == pytest.approx(solve_exactly(rows, targets), abs=1e-3)
    for patient in range(30):
        is_other = patients != patient
        expected = rows[~is_other] @ solve_exactly(rows[is_other], targets[is_other])
        assert predictions[~is_other] == pytest.approx(expected, abs=1e-3)


def test_a_later_block_never_predicts_a_patient_from_their_own_targets():
    rows, targets = make_problem(200)
    patients = [str(index // 2) for index in range(100)]

    def predict_last_block(targets):
        ridge = BlockRidge(60, 4, PENALTY)
        ridge.fit_block(csr_matrix(rows[:100]), targets[:100], patients)
        return ridge.fit_block(csr_matrix(rows[100:]), targets[100:], patients)

    changed = targets.copy()
    changed[-2:] += 10
    before, after = predict_last_block(targets), predict_last_block(changed)
    assert after[-2:] == pytest.approx(before[-2:], abs=1e-3)
    assert np.abs(after[:-2] - before[:-2]).max() > 0.1


def test_ten_blocks_are_nearly_as_accurate_as_the_exact_solution():
    rows, targets = make_problem(4000)
    ridge = BlockRidge(60, 4, PENALTY)
    for start in range(0, 3000, 300):
        block = slice(start, start + 300)
        ridge.fit_block(csr_matrix(rows[block]), targets[block], list(map(str, range(300))))
    blocked_error, exact_error = (
        np.mean((rows[3000:] @ weights - targets[3000:]) ** 2)
        for weights in (ridge.weights, solve_exactly(rows[:3000], targets[:3000]))
    )
    assert blocked_error < 1.03 * exact_error


def test_a_failed_factorization_raises():
    rows, targets = make_problem(90)
    with pytest.raises(np.linalg.LinAlgError, match="Cholesky"):
        BlockRidge(60, 4, -1).fit_block(csr_matrix(rows), targets, ["1"] * 90)


def test_chunked_updates_give_the_same_weights(monkeypatch):
    monkeypatch.setattr("aida_training.lexical.ridge.UPDATE_CHUNK_FEATURES", 7)
    rows, targets = make_problem(90)
    ridge = BlockRidge(60, 4, PENALTY)
    ridge.fit_block(csr_matrix(rows), targets, list(map(str, range(90))))
    assert ridge.weights == pytest.approx(solve_exactly(rows, targets), abs=1e-3)
