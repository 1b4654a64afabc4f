"""The features of each class for one case. The lexical model weighs them alike for all classes.

A weight that is shared by all classes can be learnt from a few hundred visits. One for each class
would need that many visits of each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD10, Code, get_system_family
from aida_preprocess.schema.events import Kind

Floats = NDArray[np.floating[Any]]

FEATURES = (
    "log_text",  # The text model's score.
    "text",
    "log_history",  # The score of the model over the history's codes and abnormal labs.
    "log_prior",
    "log_text_if_diagnosed",
    "log_letter",  # The text scores, summed over the classes of the same ICD-10 letter.
    "log_decade",  # The same for the first two characters.
    "was_diagnosed",
    "recency",
    "was_last",
    "log_diagnosis_count",
    "letter_was_diagnosed",
    "decade_was_diagnosed",
)
"""In the order of their stored weights. Add only at the end."""

SCORE_FEATURES = ("log_text", "text", "log_history", "log_letter", "log_decade")

GROUP_FEATURES = slice(FEATURES.index("log_letter"), None)
"""The ICD-10 group and recurrence terms, which a network's blend also weighs on their own."""

RECURRENCE_COUNT = len(FEATURES) - FEATURES.index("was_diagnosed")
RECENCY_SCALE_DAYS = 30

# A ridge score estimates a probability, with noise of about this size around zero.
_CLASS_FLOOR, _DECADE_FLOOR, _LETTER_FLOOR = 0.02, 0.03, 0.05


class ClassFeatures:
    def __init__(self, classes: Sequence[Code], priors: Floats) -> None:
        self._priors = priors
        self._indices = {
            (get_system_family(code.system), code.code): i for i, code in enumerate(classes)
        }
        self._letters, self._decades = (
            np.array([code.code[:size] if _is_icd10(code.system) else "" for code in classes])
            for size in (1, 2)
        )
        self._letter_groups, self._decade_groups = (
            np.unique(names, return_inverse=True)[1] for names in (self._letters, self._decades)
        )

    def compute_recurrence(self, case: Case) -> Floats:
        """Return the last `RECURRENCE_COUNT` features by classes, from the past diagnoses."""
        terms = np.zeros((RECURRENCE_COUNT, len(self._priors)), np.float32)
        was_diagnosed, recency, was_last, count, same_letter, same_decade = terms
        diagnoses = [event for event in case.history if event.kind is Kind.DIAGNOSIS and event.code]
        decades = set()
        for event in diagnoses:
            system, code = get_system_family(event.system or ""), event.code or ""
            if is_icd10 := _is_icd10(system):
                decades.add(code[:2])
            # A past E11.9 is a past E11 too.
            for size in range(3 if is_icd10 else len(code), len(code) + 1):
                if (index := self._indices.get((system, code[:size]))) is not None:
                    # In whole days, so that a repeated call gets the same scores.
                    elapsed = max((case.as_of - event.occurred_at).days, 0) / RECENCY_SCALE_DAYS
                    recency[index] = max(recency[index], np.exp(-elapsed))
                    was_last[index] += event.occurred_at == diagnoses[0].occurred_at
                    count[index] += 1
        for decade in decades:
            same_letter[self._letters == decade[0]] = 1
            same_decade[self._decades == decade] = 1
        was_diagnosed[:], was_last[:], count[:] = count > 0, was_last > 0, np.log1p(count)
        return terms

    def combine(self, text_scores: Floats, history_scores: Floats, recurrence: Floats) -> Floats:
        """Return `FEATURES` by classes, for one case."""
        log_text = _compute_floored_log(text_scores, _CLASS_FLOOR)
        letter_scores = np.bincount(self._letter_groups, text_scores)[self._letter_groups]
        decade_scores = np.bincount(self._decade_groups, text_scores)[self._decade_groups]
        return np.array(
            [
                log_text,
                text_scores,
                _compute_floored_log(history_scores, _CLASS_FLOOR)
                - _compute_floored_log(self._priors, _CLASS_FLOOR),
                np.log(self._priors),
                log_text * recurrence[0],
                _compute_floored_log(letter_scores, _LETTER_FLOOR),
                _compute_floored_log(decade_scores, _DECADE_FLOOR),
                *recurrence,
            ],
            np.float32,
        )


def compute_lexical_logits(features: Floats, weights: Floats) -> dict[str, Floats]:
    """Return the ensemble's two lexical tensors for one case's `features`."""
    return {
        "lexical_logits": (weights @ features)[None],
        "chapter_logits": (weights[GROUP_FEATURES] @ features[GROUP_FEATURES])[None],
    }


def _is_icd10(system: str) -> bool:
    return system.startswith(ICD10)


def _compute_floored_log(scores: Floats, floor: float) -> Floats:
    return np.log(np.maximum(scores, 0) + floor)  # type: ignore[no-any-return]
