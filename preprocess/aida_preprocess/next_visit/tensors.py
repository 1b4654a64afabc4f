"""Visits as the next-visit network's tensors. Training and Triton both call this."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from aida_preprocess.next_visit.concepts import Concept, ConceptType, Grouping
from aida_preprocess.next_visit.trajectories import Course
from aida_preprocess.next_visit.visits import DAY, Visit
from aida_preprocess.schema.cases import Sex

VISIT_VOCABULARY_FILE = "prepare/visits.json"

GAP_EDGES = np.log(0.5) + np.log(2) / 2 * np.arange(31)
"""The edges of the forecast's gap bins, in log days: from half a day to 45 years."""

GAP_BIN_COUNT = len(GAP_EDGES) - 1
TIME_FEATURE_COUNT = 3
HISTORY_FEATURE_COUNT = 7
EVER, VISIT_FRACTION, COUNT, LAST, RECENT, MONTHS, YEARS = range(HISTORY_FEATURE_COUNT)
"""The rows of the `own_codes` tensor. The last five are log counts with different decay rates."""

_AGE_KNOTS = (0, 2, 6, 12, 18, 25, 35, 45, 55, 65, 80, 100)
DEMOGRAPHIC_FEATURE_COUNT = len(_AGE_KNOTS) + 2

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ForecastClass:
    sort: ConceptType
    system: str
    code: str
    title: str

    @property
    def concept(self) -> Concept:
        return Concept(self.sort, self.system, self.code)


@dataclass(frozen=True)
class VisitVocabulary:
    grouping: Grouping
    classes: list[ForecastClass]  # Read and forecast.
    others: list[Concept]  # Only read.

    @cached_property
    def concept_indices(self) -> dict[Concept, int]:
        """Each concept's index, classes first. Its token is the index plus 1; 0 is padding."""
        concepts = (*(forecast_class.concept for forecast_class in self.classes), *self.others)
        return {concept: index for index, concept in enumerate(concepts)}

    def lookup_indices(self, concepts: Iterable[Concept]) -> list[int]:
        return sorted(
            self.concept_indices[concept] for concept in concepts if concept in self.concept_indices
        )

    def build_forecast_tensors(
        self, visits: Sequence[Visit], age: int | None, sex: Sex | None
    ) -> Arrays:
        """Return the inputs for one forecast from the last of `visits`."""
        [history] = deque(self.iter_history_features(visits, len(self.classes)), maxlen=1)
        return self.encode_visits(visits) | {
            "person": _encode_demographics(age, sex)[None],
            "own_codes": history[None],
        }

    def build_course_tensors(self, course: Course, width: int | None = None) -> Arrays:
        """Return `person`, `own_codes` and the targets for each forecast of `course`."""
        visits, classes = course.visits[: len(course.outcomes)], len(self.classes)
        labels = np.zeros((len(visits), classes), np.float32)
        for row, outcome in zip(labels, course.outcomes, strict=True):
            row[[index for index in self.lookup_indices(outcome.concepts) if index < classes]] = 1
        return {
            "person": np.stack(
                [_encode_demographics(outcome.age, course.sex) for outcome in course.outcomes]
            ),
            "own_codes": np.stack(list(self.iter_history_features(visits, width or classes))),
            "labels": labels,
            "log_gaps": np.log([outcome.days for outcome in course.outcomes], dtype=np.float32),
        }

    def encode_visits(self, visits: Sequence[Visit]) -> Arrays:
        rows = [self.lookup_indices(visit.concepts) for visit in visits]
        codes = np.zeros((1, len(rows), max(1, *map(len, rows))), np.int64)
        for visit_index, row in enumerate(rows):
            codes[0, visit_index, : len(row)] = [index + 1 for index in row]
        times = [
            (math.log1p(gap) / 2 - 2 if visit_index else 0, visit_index == 0, visit.attended)
            for visit_index, (visit, gap) in enumerate(
                zip(visits, _compute_gap_days(visits), strict=True)
            )
        ]
        return {"visit_codes": codes, "visit_times": np.array([times], np.float32)}

    def iter_history_features(
        self, visits: Sequence[Visit], width: int
    ) -> Iterator[NDArray[np.float32]]:
        """Yield, after each visit, the frequency and recency of the first `width` concepts."""
        counts = np.zeros((HISTORY_FEATURE_COUNT - 2, width), np.float32)
        for visit_count, (visit, gap) in enumerate(
            zip(visits, _compute_gap_days(visits), strict=True), 1
        ):
            counts *= np.array([[1, 0, 0.7, math.exp(-gap / 90), math.exp(-gap / 730)]], "f").T
            counts[
                :, [index for index in self.lookup_indices(visit.concepts) if index < width]
            ] += 1
            counts[counts < 1e-6] = 0  # Arithmetic on denormal numbers is many times slower.
            yield np.concatenate([counts[:1] > 0, counts[:1] / visit_count, np.log1p(counts)])

    def save(self, release: Path) -> None:
        (release / VISIT_VOCABULARY_FILE).parent.mkdir(parents=True, exist_ok=True)
        (release / VISIT_VOCABULARY_FILE).write_bytes(TypeAdapter(type(self)).dump_json(self))

    @classmethod
    def load(cls, release: Path) -> Self:
        return TypeAdapter(cls).validate_json((release / VISIT_VOCABULARY_FILE).read_bytes())


def discretize_gaps(log_gaps: NDArray[Any]) -> NDArray[np.int64]:
    return np.searchsorted(GAP_EDGES[1:-1], log_gaps, side="right")


def _compute_gap_days(visits: Sequence[Visit]) -> list[float]:
    return [
        (visit.at - visits[max(visit_index - 1, 0)].at) / DAY
        for visit_index, visit in enumerate(visits)
    ]


def _encode_demographics(age: int | None, sex: Sex | None) -> NDArray[np.float32]:
    """Interpolate `age` between its two nearest `_AGE_KNOTS`. Unknown values encode as zeros."""
    position = -1.0 if age is None else np.interp(age, _AGE_KNOTS, range(len(_AGE_KNOTS)))
    ages = np.maximum(1 - np.abs(np.arange(len(_AGE_KNOTS)) - position), 0)
    return np.array([*ages, sex == "female", sex == "male"], np.float32)
