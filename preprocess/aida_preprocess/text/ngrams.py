"""A case as a TF-IDF vector: character n-grams of the present visit, and its history's codes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aida_preprocess.labs.bins import LabBins
from aida_preprocess.schema.cases import Case
from aida_preprocess.text.rendering import MEASUREMENT_KINDS, render_present

NGRAM_SIZES = (2, 3, 4, 5)
MAX_NGRAM_SIZE = 8

HISTORY_PREFIX = "\n"
"""Starts a term of the history. No n-gram holds it."""

HISTORY_WEIGHT = 0.5
_SEPARATOR = "\0"  # No rendered text holds it.

_HASH_FACTORS = np.frombuffer(blake2b(digest_size=8 * MAX_NGRAM_SIZE).digest(), "<u8") | np.uint64(
    1
)
"""An n-gram's key is the sum of its code points, each times the factor of its position, in 64 bits.

NumPy finds a text's keys many times faster than a dictionary finds its strings. Two n-grams share
a key with a probability of about 1 in 10**18. No key is stored.
"""


class TfidfVector(NamedTuple):
    ids: NDArray[np.int64]  # Of the known terms, in order of size and first occurrence.
    weights: NDArray[np.float64]
    term_count: int  # Distinct terms, known or not.
    history: int  # Those of them that are of the history.

    @property
    def usage(self) -> NDArray[np.int32]:
        """The ensemble's `usage` tensor for a lexical release."""
        return np.array([self.term_count, self.history, 0, 0], np.int32)


def count_terms(
    cases_by_patient: Iterable[Iterable[Case]], bins: LabBins, min_patients: int
) -> dict[str, int]:
    """Return the number of patients with each term that at least `min_patients` have."""
    history_counts: Counter[str] = Counter()
    texts, key_chunks, location_chunks, offset = [], [], [], 0
    for cases in map(list, cases_by_patient):
        history_counts.update({term for case in cases for term in _list_history_terms(case, bins)})
        texts.append(_SEPARATOR.join(render_present(case, bins).lower() for case in cases))
        keys, first = np.unique(_hash_ngrams(texts[-1], NGRAM_SIZES), return_index=True)
        # Each key's start in the concatenated texts, and its size, in the order of `_hash_ngrams`.
        locations = [
            (offset + np.arange(len(texts[-1]) - n + 1)) * MAX_NGRAM_SIZE + n for n in NGRAM_SIZES
        ]
        key_chunks.append(keys)
        location_chunks.append(np.concatenate(locations)[first])
        offset += len(texts[-1])
    _, first, counts = np.unique(np.concatenate(key_chunks), return_index=True, return_counts=True)
    is_shared, text = counts >= min_patients, "".join(texts)
    starts, sizes = np.divmod(np.concatenate(location_chunks)[first[is_shared]], MAX_NGRAM_SIZE)
    ngram_counts = {
        text[start : start + size]: count
        for start, size, count in np.column_stack([starts, sizes, counts[is_shared]]).tolist()
    }
    return {term: count for term, count in ngram_counts.items() if _SEPARATOR not in term} | {
        term: count for term, count in history_counts.items() if count >= min_patients
    }


def _list_history_terms(case: Case, bins: LabBins) -> list[str]:
    terms = []
    for event in case.history:
        if not event.present and (name := event.code or event.title):
            state = bins.classify_abnormality(event) if event.kind in MEASUREMENT_KINDS else ""
            if state not in (None, "normal"):
                terms.append(f"{HISTORY_PREFIX}{event.kind} {name.lower()} {state}")
    return list(dict.fromkeys(terms))


def _hash_ngrams(text: str, sizes: tuple[int, ...]) -> NDArray[np.uint64]:
    code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    parts = np.outer(_HASH_FACTORS[: sizes[-1]], code_points)
    by_size = [parts[0]]
    for offset in range(1, sizes[-1]):
        by_size.append(by_size[-1][:-1] + parts[offset, offset:])
    return np.concatenate(by_size[sizes[0] - 1 :])


@dataclass(frozen=True)
class Lexicon:
    terms: list[str]  # Sorted, so those of the history come first.
    idf: list[float]
    # The defaults are those of release format 1, which does not store these two.
    sizes: tuple[int, ...] = (
        3,
        4,
        5,
        6,
        7,
        8,
    )  # Of the n-grams: consecutive, up to `MAX_NGRAM_SIZE`.
    log_counts: bool = False

    @cached_property
    def history_term_count(self) -> int:
        return bisect_left(self.terms, True, key=lambda term: term[0] != HISTORY_PREFIX)

    def vectorize(self, case: Case, bins: LabBins) -> TfidfVector:
        """Vectorize `case`. The history is normalized separately, so it cannot dominate."""
        known_keys, term_ids, history_ids, idf = self._tables
        all_keys = _hash_ngrams(render_present(case, bins).lower(), self.sizes)
        keys, first, counts = np.unique(all_keys, return_index=True, return_counts=True)
        slots = np.searchsorted(known_keys[:-1], keys)
        known = np.flatnonzero(known_keys[slots] == keys)
        known = known[np.argsort(first[known])]  # The order of a sum decides its last bits.
        ids = term_ids[slots[known]]

        history = _list_history_terms(case, bins)
        past_ids = np.array(
            [history_ids[term] for term in history if term in history_ids], np.int64
        )
        frequencies = 1 + np.log(counts[known]) if self.log_counts else counts[known]
        weights = [
            _scale_to_norm(frequencies * idf[ids], 1),
            _scale_to_norm(idf[past_ids], HISTORY_WEIGHT),
        ]
        term_count = len(keys) + len(history)
        return TfidfVector(
            np.concatenate([ids, past_ids]), np.concatenate(weights), term_count, len(history)
        )

    @cached_property
    def _tables(
        self,
    ) -> tuple[NDArray[np.uint64], NDArray[np.int64], dict[str, int], NDArray[np.float64]]:
        """The sorted n-gram keys, their term IDs, the history terms' IDs, and the IDF weights."""
        history = {
            term: index for index, term in enumerate(self.terms) if term[0] == HISTORY_PREFIX
        }
        padded = np.array(self.terms[len(history) :], f"<U{MAX_NGRAM_SIZE}")
        keys = padded.view("<u4").reshape(-1, MAX_NGRAM_SIZE) @ _HASH_FACTORS
        order = np.argsort(keys)
        # The sentinel key 0 matches no text. It serves the keys that sort after all known ones.
        return (
            np.append(keys[order], np.uint64(0)),
            order + len(history),
            history,
            np.array(self.idf),
        )


def _scale_to_norm(weights: NDArray[np.float64], norm: float) -> NDArray[np.float64]:
    return weights * (norm / np.linalg.norm(weights)) if len(weights) else weights
