"""Training data for forecasts: a patient's visits, each paired with the next visit."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

from aida_preprocess.examples import HELD_OUT_FRACTION, hash_to_unit_interval
from aida_preprocess.next_visit.concepts import FORECAST_CONCEPT_TYPES, Concept, Grouping
from aida_preprocess.next_visit.visits import (
    DAY,
    VISIT_MERGE_WINDOW,
    Visit,
    group_into_visits,
    index_visits_by_id,
)
from aida_preprocess.schema.cases import Case, Sex
from aida_preprocess.schema.demographics import compute_age
from aida_preprocess.schema.events import Event, Kind

TEST_FRACTION = 0.2


@dataclass(frozen=True, slots=True)
class PatientRecord:
    patient: str
    birth_date: str | None
    complete_at: datetime  # Every event was known by this time.
    read: Callable[[datetime], Case]  # The case as of that time.


class NextVisitOutcome(NamedTuple):
    """The first visit to begin after `visits[after]` closed."""

    after: int
    age: int | None  # When the forecast is made.
    days: float  # From `visits[after].at`.
    concepts: frozenset[Concept]


class Course(NamedTuple):
    record: PatientRecord
    sex: Sex | None
    visits: list[Visit]
    outcomes: list[NextVisitOutcome]
    titles: set[tuple[Concept, str]]


class Cohort(NamedTuple):
    train: list[Course]
    validation: list[Course]
    test: list[Course]


def split_records(records: Iterable[PatientRecord], grouping: Grouping, seed: int) -> Cohort:
    """Split the patients who have a follow-up visit, by a hash of their ID and `seed`."""
    cohort = Cohort([], [], [])
    for record in records:
        position = hash_to_unit_interval(record.patient, seed)
        if (course := build_course(record, grouping)).outcomes:
            cohort[
                (position >= 1 - TEST_FRACTION - HELD_OUT_FRACTION)
                + (position >= 1 - TEST_FRACTION)
            ].append(course)
    return cohort


def build_course(record: PatientRecord, grouping: Grouping) -> Course:
    case = record.read(record.complete_at)
    visits, get_start_time = group_into_visits(case, grouping), attrgetter("occurred_at")
    encounters = sorted(
        (event for event in case.history if event.kind is Kind.VISIT), key=get_start_time
    )
    labels = _collect_visit_labels(case.history, encounters, grouping)
    outcomes = []
    for index, visit in enumerate(visits):
        if (first := bisect_left(encounters, visit.closed_at, key=get_start_time)) == len(
            encounters
        ):
            break
        start = encounters[first].occurred_at
        merged_encounters = encounters[
            first : bisect_left(encounters, start + VISIT_MERGE_WINDOW, key=get_start_time)
        ]
        concepts = frozenset(
            label for encounter in merged_encounters for label in labels[id(encounter)]
        )
        age = compute_age(record.birth_date, visit.closed_at.date()) if record.birth_date else None
        outcomes.append(NextVisitOutcome(index, age, (start - visit.at) / DAY, concepts))
    titles = {
        (concept, event.title)
        for event in case.history
        if event.title
        and (concept := grouping.map_to_concept(event))
        and (not event.code or concept.code == event.code)  # A member's title is not its group's.
    }
    return Course(record, case.sex, visits, outcomes, titles)


def _collect_visit_labels(
    history: list[Event], encounters: list[Event], grouping: Grouping
) -> dict[int, set[Concept]]:
    """Map each encounter's `id()` to its final diagnoses and drugs, linked by ID or by time."""
    encounters_by_id = index_visits_by_id(history)
    labels: dict[int, set[Concept]] = defaultdict(set)
    for event in history:
        concept = grouping.map_to_concept(event)
        if not concept or concept.sort not in FORECAST_CONCEPT_TYPES or event.provisional:
            continue
        enclosing = (
            candidate
            for candidate in encounters[::-1]
            if candidate.occurred_at <= event.known_at < candidate.known_at + VISIT_MERGE_WINDOW
        )
        if (
            encounter := encounters_by_id.get(event.encounter_id)
            if event.encounter_id
            else next(enclosing, None)
        ):
            labels[id(encounter)].add(concept)
    return labels
