"""Labelled cases, and splitting them by patient."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeVar

from aida_core.errors import InvalidInputError
from aida_core.progress import track_progress
from aida_preprocess.schema.cases import Case, Input
from aida_preprocess.schema.codes import Code

HELD_OUT_FRACTION = 0.15
"""Half of the fraction of patients that tuning and calibration take together."""

TEST_FRACTION = 0.05
MAX_HELD_OUT = 5000
"""Maximum patients in one held-out split. More would barely narrow the confidence intervals."""

MIN_PATIENT_SUPPORT = 3
"""The minimum number of patients that must have a feature for a release to learn it."""

MIN_PATIENTS = 20
_ESSENTIAL_INPUTS: frozenset[Input] = frozenset({"complaints", "age", "sex"})

Feature = TypeVar("Feature")


@dataclass(frozen=True, slots=True)
class Example:
    patient: str
    code: Code
    read: Callable[[], Case]  # A stored case stays in Postgres until it is needed.
    title: str = ""
    diagnosed_at: datetime | None = None
    doctor: Code | None = None  # A doctor's own answer, where `code` is a reviewed one.
    # Every code that is correct for this visit, `code` included. Empty means `code` alone.
    # A visit has one example for each of them.
    reference_codes: tuple[Code, ...] = ()
    asserted_case: Case | None = None  # Cached `remove_unasserted_findings` of the case.

    @property
    def correct_codes(self) -> tuple[Code, ...]:
        return self.reference_codes or (self.code,)


class Splits(NamedTuple):
    train: list[Example]
    tuning: list[Example]
    calibration: list[Example]  # One case a patient.
    test_from: float | None  # Cases at or above this split position are in none of the three.


class Inputs(NamedTuple):
    used: frozenset[Input]
    required: frozenset[Input]


def compute_split_position(example: Example, seed: int, *, by_time: bool) -> float:
    """Return the sort key of `example` for splitting, so a release need not list test cases."""
    if not by_time:
        return hash_to_unit_interval(example.patient, seed)
    if example.diagnosed_at is None:
        raise InvalidInputError("--split-by time: the cases need a column named date")
    return example.diagnosed_at.timestamp()


def hash_to_unit_interval(name: str, seed: int) -> float:
    """Hash `name` and `seed` to a deterministic, uniform float in [0, 1)."""
    return int.from_bytes(blake2b(f"{seed} {name}".encode(), digest_size=6).digest()) / 2**48


def select_one_per_visit(examples: Iterable[Example]) -> list[Example]:
    """Drop the extra examples of visits with several reference codes, so each is scored once."""
    return [example for example in examples if example.code == example.correct_codes[0]]


def choose_inputs(provided_inputs: Sequence[Set[Input]]) -> Inputs:
    """Use the inputs present in at least 1% of cases; require essential ones present in most."""
    counts = Counter(name for case in provided_inputs for name in case)
    used = frozenset(name for name, count in counts.items() if count * 100 >= len(provided_inputs))
    return Inputs(
        used,
        frozenset(name for name in _ESSENTIAL_INPUTS if counts[name] * 2 > len(provided_inputs)),
    )


def split_by_patient(
    examples: Sequence[Example],
    seed: int,
    *,
    holdout: Sequence[Example] | None = None,
    keep_test: bool = False,
    by_time: bool = False,
) -> Splits:
    """Split `examples` with no patient in two splits. `holdout` supplies tuning and calibration.

    With `by_time`, hold out the most recent patients, and only their cases after all training ones.
    """
    source = examples if holdout is None else holdout
    positions = [compute_split_position(example, seed, by_time=by_time) for example in source]
    last_positions = {
        example.patient: position
        for position, example in sorted(zip(positions, source, strict=True), key=itemgetter(0))
    }
    patients = sorted(
        last_positions,
        key=lambda name: (last_positions[name], hash_to_unit_interval(name, seed)),
        reverse=True,
    )
    if len(patients) < MIN_PATIENTS:
        raise InvalidInputError(
            f"{'cases' if holdout is None else '--holdout'}: only {len(patients)} patients have a"
            f" usable case, and training needs {MIN_PATIENTS}; certifying a target takes hundreds"
        )
    test_count, unit_size = 0, (len(patients) + 1) // 2
    if holdout is None:
        test_count = min(round(len(patients) * TEST_FRACTION), MAX_HELD_OUT) if keep_test else 0
        unit_size = min(round(len(patients) * HELD_OUT_FRACTION), MAX_HELD_OUT)
    held_out = patients[: test_count + 2 * unit_size]
    # Interleaved, so that tuning and calibration come from the same period.
    # Calibration takes two of three, since its size decides whether a target can be certified.
    tuning = set(held_out[test_count + 1 :: 3])
    calibration = set(held_out[test_count:]) - tuning
    min_position = last_positions[held_out[-1]]
    recent = select_one_per_visit(
        example
        for example, position in zip(source, positions, strict=True)
        if position >= min_position
    )
    held_out_patients = set(held_out)
    return Splits(
        [example for example in examples if example.patient not in held_out_patients],
        [example for example in recent if example.patient in tuning],
        select_one_per_patient(
            (example for example in recent if example.patient in calibration), seed
        ),
        math.nextafter(last_positions[patients[test_count]], math.inf) if test_count else None,
    )


def select_one_per_patient(examples: Iterable[Example], seed: int) -> list[Example]:
    """Select one random case per patient, so that the cases are independent samples."""
    shuffled = sorted(
        enumerate(examples), key=lambda item: hash_to_unit_interval(f"case {item[0]}", seed)
    )
    return list({example.patient: example for _, example in shuffled}.values())


def count_patients_by_feature(
    examples: Sequence[Example], extract_features: Callable[[int], Iterable[Feature]], title: str
) -> Counter[Feature]:
    """Count the patients with each feature that `extract_features` yields for a case index."""
    counts: Counter[Feature] = Counter()
    order = sorted(range(len(examples)), key=lambda index: examples[index].patient)
    tracked = track_progress(order, title)
    for _, indices in groupby(tracked, lambda index: examples[index].patient):
        counts.update(set[Feature]().union(*map(extract_features, indices)))
    return counts


def select_supported_features(counts: Counter[Feature]) -> list[Feature]:
    return [
        feature for feature, patient_count in counts.items() if patient_count >= MIN_PATIENT_SUPPORT
    ]
