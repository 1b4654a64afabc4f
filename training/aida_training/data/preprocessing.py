"""Fitting of the preprocessor state. Features need `MIN_PATIENT_SUPPORT` patients."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from aida_core.progress import track_progress
from aida_preprocess.examples import (
    MIN_PATIENT_SUPPORT,
    Example,
    count_patients_by_feature,
    select_supported_features,
)
from aida_preprocess.labs.bins import LabBins
from aida_preprocess.schema.events import Event
from aida_preprocess.sequence import Vocabulary, build_event_sequence
from aida_preprocess.state import PreprocessorState
from aida_preprocess.text.ngrams import NGRAM_SIZES, Lexicon, count_terms
from aida_preprocess.text.rendering import render_present
from aida_preprocess.text.word_coverage import extract_stems
from aida_training.data.lab_bins import fit_lab_bins
from aida_training.data.plan import Plan

MAX_CASES = 100_000
"""Vocabularies and bins are fitted on an even sample of this many."""

LEXICON_CHARACTERS = 3_000_000
MAX_TERMS = 200_000


def sample_evenly(examples: Sequence[Example], count: int) -> Sequence[Example]:
    return examples[:: math.ceil(len(examples) / max(count, 1))]


def fit_preprocessing(plan: Plan) -> PreprocessorState:
    sample = sample_evenly(plan.splits.train, MAX_CASES)
    bins = fit_lab_bins(_iter_distinct_events(plan, sample))
    stem_counts = count_patients_by_feature(
        sample, lambda i: extract_stems(plan.read_case(sample[i])), "Counting words"
    )
    multimodal = plan.options.model_kind.network_input == "events"
    return PreprocessorState(
        plan.inputs.used,
        bins,
        frozenset(select_supported_features(stem_counts)),
        _fit_lexicon(plan, sample, bins),
        _fit_event_vocabulary(plan, sample, bins) if multimodal else Vocabulary([], []),
    )


def _iter_distinct_events(plan: Plan, sample: Sequence[Example]) -> Iterator[tuple[str, Event]]:
    """Yield each (patient, event) once, though it recurs in the history of later cases."""
    patient = None
    seen: set[object] = set()
    for example in track_progress(sample, "Fitting lab bins"):
        if example.patient != patient:
            patient, seen = example.patient, set()
        for event in plan.read_case(example).history:
            if (key := (event.code, event.title, event.occurred_at)) not in seen:
                seen.add(key)
                yield example.patient, event


def _fit_lexicon(plan: Plan, sample: Sequence[Example], bins: LabBins) -> Lexicon:
    length_sample = sample_evenly(sample, 200)
    length = (
        sum(len(render_present(plan.read_case(example), bins)) for example in length_sample)
        // len(length_sample)
        + 1
    )
    sample = sample_evenly(sample, LEXICON_CHARACTERS // length)
    ordered = track_progress(sorted(sample, key=attrgetter("patient")), "Counting n-grams")
    cases = (
        map(plan.read_case, examples) for _, examples in groupby(ordered, attrgetter("patient"))
    )
    counts = count_terms(cases, bins, MIN_PATIENT_SUPPORT)
    terms = sorted(sorted(counts, key=lambda term: (-counts[term], term))[:MAX_TERMS])
    patients = len({example.patient for example in sample})
    idf = [round(math.log((1 + patients) / (1 + counts[term])) + 1, 4) for term in terms]
    return Lexicon(terms, idf, NGRAM_SIZES, log_counts=True)


def _fit_event_vocabulary(plan: Plan, sample: Sequence[Example], bins: LabBins) -> Vocabulary:
    def iter_tokens(index: int) -> Iterator[tuple[bool, str]]:
        for item in build_event_sequence(plan.read_case(sample[index]), bins).items:
            yield from ((False, token) for token in item.categories)
            yield from ((True, token) for token in item.labs)

    supported = sorted(
        select_supported_features(count_patients_by_feature(sample, iter_tokens, "Counting codes"))
    )
    return Vocabulary(
        [token for is_lab, token in supported if not is_lab],
        [token for is_lab, token in supported if is_lab],
    )
