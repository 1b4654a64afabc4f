"""The lexical model: ridge regressions on TF-IDF, and a softmax regression over their scores."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize
from scipy.sparse import csr_matrix
from scipy.special import softmax

from aida_core.progress import track_progress, track_stage
from aida_preprocess.class_features import (
    FEATURES,
    SCORE_FEATURES,
    ClassFeatures,
    Floats,
    compute_lexical_logits,
)
from aida_preprocess.examples import Example
from aida_preprocess.state import PreprocessorState
from aida_preprocess.text.ngrams import HISTORY_WEIGHT, TfidfVector
from aida_training.data.plan import Plan
from aida_training.lexical.ridge import BlockRidge

PENALTY = 1.5
"""For rows of length 1."""

BLOCK_ROWS = 5000
MAX_CASES_FOR_SHARED_WEIGHTS = 5000

_PRIOR_WEIGHTS = 2 * np.eye(len(FEATURES))[FEATURES.index("log_text")]


class LexicalModel(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    # For each tuning case, the outputs of the model without that case's patient. Empty for a case
    # that the model was not fitted on.
    tuning_outputs: list[dict[str, NDArray[Any]]]


def fit_lexical(plan: Plan, fitted: PreprocessorState) -> LexicalModel:
    examples, class_count = plan.lexical_examples, len(plan.classes)
    labels = [plan.get_target_indices(example) for example in examples]
    counts = np.bincount([index for row in labels for index in row], minlength=class_count)
    priors = (np.maximum(counts, 1) / len(examples)).astype(np.float32)
    class_features = ClassFeatures(plan.classes, priors)
    history_count = fitted.lexicon.history_term_count
    text_ridge = BlockRidge(len(fitted.lexicon.terms) - history_count, class_count, PENALTY)
    history_ridge = BlockRidge(history_count, class_count, PENALTY * HISTORY_WEIGHT**2)

    # The tuning cases come last, so their scores are those of the nearly finished model.
    tuning_ids = set(map(id, plan.splits.tuning))
    first_scored = len(examples) - MAX_CASES_FOR_SHARED_WEIGHTS
    features: dict[int, Floats] = {}
    usages: dict[int, NDArray[np.int32]] = {}
    blocks = list(_split_into_blocks(examples))
    for block_number, block in enumerate(blocks, 1):
        title = f"TF-IDF, block {block_number} of {len(blocks)}"
        vectors, recurrences = [], {}
        targets = np.tile(-priors, (len(block), 1))
        for row, index in enumerate(track_progress(block, f"Vectorizing {title}")):
            case = plan.read_case(examples[index])
            vectors.append(fitted.lexicon.vectorize(case, fitted.bins))
            targets[row, labels[index]] += 1
            if index >= first_scored or id(examples[index]) in tuning_ids:
                recurrences[row] = class_features.compute_recurrence(case)
        with track_stage(f"Fitting {title}"):
            rows = _stack_rows(vectors, len(fitted.lexicon.terms))
            patients = [examples[index].patient for index in block]
            text = priors + text_ridge.fit_block(rows[:, history_count:], targets, patients)
            history = priors + history_ridge.fit_block(rows[:, :history_count], targets, patients)
        for row, recurrence in recurrences.items():
            features[block[row]] = class_features.combine(text[row], history[row], recurrence)
            usages[block[row]] = vectors[row].usage

    scored = [index for index in features if index >= first_scored and labels[index]]
    with track_stage("Fitting the shared weights"):
        weights = _fit_shared_weights([features[i] for i in scored], [labels[i] for i in scored])
    outputs_by_id = {
        id(examples[index]): compute_lexical_logits(features[index], weights)
        | ({} if plan.options.model_kind.has_network else {"usage": usages[index]})
        for index in features
    }
    arrays = {
        "weights": np.concatenate([history_ridge.weights, text_ridge.weights], dtype=np.float16),
        "priors": priors,
        "feature_weights": weights,
        "classes": np.array(plan.classes),
    }
    return LexicalModel(arrays, [outputs_by_id.get(id(item), {}) for item in plan.splits.tuning])


def _split_into_blocks(examples: Sequence[Example]) -> Iterator[list[int]]:
    """Yield the indices of blocks of about equal size. Each patient's cases must be adjacent."""
    size = len(examples) / math.ceil(len(examples) / BLOCK_ROWS)
    block: list[int] = []
    for _, indices in groupby(range(len(examples)), lambda index: examples[index].patient):
        block += indices
        if len(block) >= size:
            yield block
            block = []
    if block:
        yield block


def _stack_rows(vectors: Sequence[TfidfVector], column_count: int) -> csr_matrix:
    ids = np.concatenate([vector.ids for vector in vectors])
    values = np.concatenate([vector.weights for vector in vectors], dtype=np.float32)
    starts = np.cumsum([0, *(len(vector.ids) for vector in vectors)])
    return csr_matrix((values, ids, starts), (len(vectors), column_count))


def _fit_shared_weights(features: list[Floats], labels: list[list[int]]) -> Floats:
    """Maximize the likelihood of each case's `labels`, with a unit Gaussian prior."""
    if not features:  # The classes are rare, and none of the scored cases has one.
        return np.array(_PRIOR_WEIGHTS, np.float32)
    stacked = np.stack(features, axis=1)
    stacked -= stacked.mean(axis=2, keepdims=True)
    is_correct = np.zeros(stacked.shape[1:], np.bool_)
    for row, indices in zip(is_correct, labels, strict=True):
        row[indices] = True
    flat = stacked.reshape(len(FEATURES), -1)
    # The features' sizes differ a hundredfold, which would slow the search.
    scales = 1 / np.sqrt(np.einsum("ij,ij->i", flat, flat) / is_correct.shape[1] + 1)

    def compute_loss(scaled: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        offsets = scaled * scales
        logits = ((_PRIOR_WEIGHTS + offsets).astype(np.float32) @ flat).reshape(is_correct.shape)
        probabilities = softmax(logits, axis=1)
        correct = probabilities * is_correct
        totals = correct.sum(axis=1, keepdims=True) + 1e-30
        gradient = flat @ (probabilities - correct / totals).ravel() + offsets
        return -np.log(totals).sum(dtype=np.float64) + offsets @ offsets / 2, gradient * scales

    options = {"ftol": 1e-6, "maxiter": 100}
    # Leaving a patient out lowers the score of their own class. Among identical texts a negative
    # weight would read the label from that, so a higher score may never lower a probability.
    lower_bounds = np.where(np.isin(FEATURES, SCORE_FEATURES), -_PRIOR_WEIGHTS / scales, -np.inf)
    solution = minimize(
        compute_loss, 0 * scales, jac=True, bounds=Bounds(lower_bounds), options=options
    )
    return (_PRIOR_WEIGHTS + solution.x * scales).astype(np.float32)  # type: ignore[no-any-return]
