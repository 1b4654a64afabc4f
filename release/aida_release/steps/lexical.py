"""A release's lexical model, from a case to its logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aida_preprocess.class_features import ClassFeatures, compute_lexical_logits
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import Code
from aida_preprocess.state import PreprocessorState
from aida_preprocess.text.ngrams import TfidfVector
from aida_release.steps.runtimes import Tensors

_FLOAT16_TO_FLOAT32 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
"""Each float16 by its bits. Looking them up takes half the time of NumPy's own conversion."""


class LexicalScorer:
    def __init__(self, fitted: PreprocessorState, arrays: Tensors) -> None:
        self._fitted, self._arrays = fitted, arrays
        # Release format 1 holds one logistic regression for each class and ICD-10 letter.
        self._is_logistic = "chapters" in arrays
        self.class_count = len(arrays["chapters" if self._is_logistic else "classes"])
        if not self._is_logistic:
            classes = [Code(*names) for names in arrays["classes"].tolist()]
            self._class_features = ClassFeatures(classes, arrays["priors"])

    def score(self, case: Case) -> Tensors:
        vector = self._fitted.lexicon.vectorize(case, self._fitted.bins)
        logits = self._score_logistic(vector) if self._is_logistic else self._score(case, vector)
        return logits | {"usage": vector.usage}

    def _score(self, case: Case, vector: TfidfVector) -> Tensors:
        is_history = vector.ids < self._fitted.lexicon.history_term_count
        text_scores, history_scores = self._arrays["priors"] + self._multiply(
            vector.ids, vector.weights * np.array([~is_history, is_history])
        )
        recurrence = self._class_features.compute_recurrence(case)
        features = self._class_features.combine(text_scores, history_scores, recurrence)
        return compute_lexical_logits(features, self._arrays["feature_weights"])

    def _score_logistic(self, vector: TfidfVector) -> Tensors:
        margins = self._multiply(vector.ids, vector.weights) + self._arrays["bias"]
        logs = -np.logaddexp(0, -margins)[None]
        return {
            "lexical_logits": logs[:, : self.class_count],
            "chapter_logits": logs[:, self._arrays["chapters"]],
        }

    def _multiply(self, ids: NDArray[np.int64], values: NDArray[Any]) -> NDArray[np.float32]:
        rows = _FLOAT16_TO_FLOAT32.take(self._arrays["weights"].take(ids, axis=0).view(np.uint16))
        return values.astype(np.float32) @ rows
