"""The fraction of a visit's text that the training vocabulary covers."""

import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from aida_preprocess.schema.cases import Case

STEM_LENGTH = 5
"""The length of the prefix by which words are compared, to ignore inflections."""

MAX_SHORT_WORD_LENGTH = 3
"""Words up to this length occur in any text, and count only when there are no longer ones."""

# Chinese and Japanese put no spaces between words, so there each character is one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+")


class VocabularyCoverage(NamedTuple):
    letters: int
    known: float  # The fraction of the letters that are in known words.


def extract_stems(case: Case) -> Iterator[str]:
    text = f"{case.complaints} {case.anamnesis} {case.examination}"
    return (word[:STEM_LENGTH] for word in _WORD.findall(text.casefold()))


def compute_vocabulary_coverage(case: Case, known: Set[str]) -> VocabularyCoverage:
    text = case.complaints or f"{case.anamnesis} {case.examination}"
    words = _WORD.findall(text.casefold())
    scored_words = [word for word in words if len(word) > MAX_SHORT_WORD_LENGTH] or words
    known_letter_count = sum(len(word) for word in scored_words if word[:STEM_LENGTH] in known)
    return VocabularyCoverage(
        sum(map(len, words)),
        known_letter_count / sum(map(len, scored_words)) if scored_words else 1.0,
    )
