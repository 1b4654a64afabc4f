from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aida_preprocess.labs.bins import LabBins
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Kind
from aida_preprocess.text.ngrams import (
    HISTORY_PREFIX,
    HISTORY_WEIGHT,
    NGRAM_SIZES,
    Lexicon,
    count_terms,
)
from aida_preprocess.text.rendering import render_present
from support import build_history_event

BINS = LabBins()
CASES = st.builds(
    Case,
    complaints=st.text("abİя痛😀 .\n\x00\ud800", max_size=40),
    history=st.lists(
        st.sampled_from([build_history_event(Kind.DIAGNOSIS, code=c) for c in ("I10", "J06", "K2")])
    ),
)


def list_terms(case):
    text = render_present(case, BINS).lower()
    ngrams = [text[start : start + n] for n in NGRAM_SIZES for start in range(len(text) - n + 1)]
    codes = dict.fromkeys(item.code.lower() for item in case.history)
    return ngrams + [f"{HISTORY_PREFIX}diagnosis {code} " for code in codes]


@given(st.lists(st.lists(CASES, min_size=1, max_size=3), min_size=1, max_size=4))
def test_terms_are_counted_once_for_each_patient(patients):
    counts = Counter(
        term for cases in patients for term in {t for case in cases for t in list_terms(case)}
    )
    assert count_terms(patients, BINS, 2) == {t: count for t, count in counts.items() if count > 1}


@given(CASES, st.lists(CASES, max_size=3), st.booleans())
def test_a_vector_is_exactly_what_counting_strings_gives(case, others, known):
    words = sorted(
        {term for source_case in [*others, *[case] * known] for term in list_terms(source_case)}
    )
    lexicon = Lexicon(words, [1 + number / 7 for number in range(len(words))], NGRAM_SIZES, True)
    counts = Counter(list_terms(case))
    ids = np.array([words.index(term) for term in counts if term in words], np.int64)
    weights = np.array(
        [(1 + np.log(counts[words[term_id]])) * lexicon.idf[term_id] for term_id in ids]
    )
    past = np.array([words[term_id][0] == HISTORY_PREFIX for term_id in ids], bool)
    for part, length in ((past, HISTORY_WEIGHT), (~past, 1)):
        if part.any():
            weights[part] *= length / np.linalg.norm(weights[part])

    actual = lexicon.vectorize(case, BINS)
    assert (actual.ids.tolist(), actual.weights.tolist()) == (ids.tolist(), weights.tolist())
    assert (actual.term_count, actual.history) == (
        len(counts),
        len({item.code for item in case.history}),
    )
