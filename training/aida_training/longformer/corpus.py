"""A tokenized corpus with a bounded cache."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from aida_preprocess.examples import Example, count_patients_by_feature, select_supported_features

MAX_CACHED_TOKENS = 100_000_000
"""Beyond this limit, a text is re-encoded on every access."""


class Corpus:
    """Token ids by example index, computed by `encode`."""

    def __init__(self, examples: Sequence[Example], encode: Callable[[int], list[int]]) -> None:
        self._encode = encode
        self._cache: dict[int, NDArray[np.int32]] = {}
        self._remaining_tokens = MAX_CACHED_TOKENS
        self.lengths = np.zeros(len(examples), np.int64)
        self.shared_tokens = sorted(
            select_supported_features(
                count_patients_by_feature(examples, self._encode_and_cache, "Tokenizing")
            )
        )

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        return (
            self._cache[index] if index in self._cache else np.array(self._encode(index), np.int32)
        )

    def _encode_and_cache(self, index: int) -> list[int]:
        ids = self._encode(index)
        self.lengths[index] = len(ids)
        self._remaining_tokens -= len(ids)
        if self._remaining_tokens > 0:
            self._cache[index] = np.array(ids, np.int32)
        return ids
