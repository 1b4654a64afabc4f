"""Which codes a next-visit model reads and forecasts."""

from collections import Counter
from collections.abc import Sequence

from aida_core.errors import InvalidInputError
from aida_preprocess.examples import MIN_PATIENT_SUPPORT, select_supported_features
from aida_preprocess.next_visit.concepts import (
    FORECAST_CONCEPT_TYPES,
    GROUP_SYSTEM,
    Concept,
    Grouping,
)
from aida_preprocess.next_visit.tensors import ForecastClass, VisitVocabulary
from aida_preprocess.next_visit.trajectories import Course
from aida_preprocess.schema.codes import Code, lookup_icd10_title

MAX_CLASSES = 2000
MAX_INPUT_ONLY_CONCEPTS = 20_000


def fit_vocabulary(
    train: Sequence[Course], grouping: Grouping, source: VisitVocabulary | None = None
) -> VisitVocabulary:
    """Select supported concepts by frequency, then those of `source` in the same systems.

    The concepts of `source` cover rare codes for which a small site has too few patients.
    """
    patient_counts = Counter(
        concept
        for course in train
        for concept in {item for visit in course.visits for item in visit.concepts}
    )
    concepts = sorted(
        select_supported_features(patient_counts),
        key=lambda concept: (-patient_counts[concept], concept),
    )
    title_counts = Counter(pair for course in train for pair in course.titles)
    titles = dict(
        sorted(select_supported_features(title_counts), key=lambda pair: (title_counts[pair], pair))
    )
    if source:
        systems = {(concept.sort, concept.system) for concept in concepts}
        inherited = [
            concept
            for concept in source.concept_indices
            if (concept.sort, concept.system) in systems
        ]
        concepts = list(dict.fromkeys(concepts + inherited))
        titles = {
            forecast_class.concept: forecast_class.title for forecast_class in source.classes
        } | titles
    classes = [concept for concept in concepts if concept.sort in FORECAST_CONCEPT_TYPES][
        :MAX_CLASSES
    ]
    if len(classes) < 2:
        raise InvalidInputError(
            f"training needs two diagnoses or drugs that {MIN_PATIENT_SUPPORT}"
            " training patients each"
            f" have at a visit, and there are {len(classes)}; see --group"
        )
    forecast = set(classes)
    return VisitVocabulary(
        grouping,
        [
            ForecastClass(*concept, titles.get(concept) or _lookup_title(concept))
            for concept in classes
        ],
        [concept for concept in concepts if concept not in forecast][:MAX_INPUT_ONLY_CONCEPTS],
    )


def _lookup_title(concept: Concept) -> str:
    if concept.system == GROUP_SYSTEM:
        return concept.code
    return lookup_icd10_title(Code(concept.system, concept.code))
