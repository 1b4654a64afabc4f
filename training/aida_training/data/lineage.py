"""Exclude a release's training patients from the held-out splits of derived releases.

A network initialized or distilled from a release is overly accurate on that release's training
patients, so calibrating on them would void the guarantee. A release stores no patient identifier,
only one digest of them all and their upper bound in the split order.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from hashlib import blake2b

import orjson

from aida_core.errors import InvalidInputError
from aida_preprocess.examples import (
    MIN_PATIENTS,
    Example,
    Splits,
    compute_split_position,
    hash_to_unit_interval,
)
from aida_training.options import Options

NEW_PATIENTS_HINT = "If it learnt from none of these patients, say --new-patients"


@dataclass(frozen=True)
class TrainingProvenance:
    """Identifies the patients that a release's weights may have been trained on."""

    digest: str
    below: float | None = None  # Store split by patient: upper bound of the patients' hashes.
    until: float | None = None  # Split by time: timestamp of the newest case.


@dataclass(frozen=True)
class ParentLineage:
    """The release used as a run's teacher or encoder. The run reuses its seed and split order."""

    name: str
    seen: TrainingProvenance
    renamed: Set[str] = frozenset()  # Stored patients whose split hash may have changed since.

    def is_before_cutoff(self, example: Example) -> bool:
        """Exclude later visits, which a time split would hold out even for a training patient."""
        until, time = self.seen.until, example.diagnosed_at
        return until is None or time is None or time.timestamp() <= until


def compute_provenance(
    splits: Splits, examples: Sequence[Example], options: Options, *, stored: bool
) -> TrainingProvenance:
    """Record every patient who is not held out, since a parent may have trained on them."""
    by_time = options.split_by == "time"
    split_keys = [
        compute_split_position(example, options.seed, by_time=by_time) for example in examples
    ]
    held_out = {example.patient for example in (*splits.tuning, *splits.calibration)}
    unseen = held_out | {
        example.patient
        for example, split_key in zip(examples, split_keys, strict=True)
        if splits.test_from is not None and split_key >= splits.test_from
    }
    # Codes are hashed too, to distinguish tables that use the same patient numbers.
    trained_pairs = sorted(
        {(example.patient, *example.code) for example in examples if example.patient not in unseen}
    )
    digest = blake2b(orjson.dumps(trained_pairs), digest_size=16).hexdigest()
    if by_time:
        held_out_keys = (
            compute_split_position(example, 0, by_time=True)
            for example in (*splits.tuning, *splits.calibration)
        )
        return TrainingProvenance(digest, until=max(*split_keys, *held_out_keys))
    return TrainingProvenance(
        digest,
        below=min(hash_to_unit_interval(example, options.seed) for example in held_out)
        if stored
        else None,
    )


def exclude_parent_patients(
    parent: ParentLineage,
    splits: Splits,
    examples: Sequence[Example],
    options: Options,
    *,
    stored: bool,
) -> Splits:
    """Return `splits` with only patients unseen by `parent` in the held-out splits."""
    if compute_provenance(splits, examples, options, stored=stored).digest == parent.seen.digest:
        return splits
    if not stored or (below := parent.seen.below) is None:
        raise InvalidInputError(
            f"these are not the cases that {parent.name} was trained on, so its training patients"
            " can't be kept out of tuning and calibration. Give the same --cases and --holdout, or"
            f" none if it came from the history store. {NEW_PATIENTS_HINT}"
        )

    def filter_unseen(split: list[Example]) -> list[Example]:
        return [
            example
            for example in split
            if hash_to_unit_interval(example.patient, options.seed) >= below
            and example.patient not in parent.renamed
        ]

    tuning, calibration = filter_unseen(splits.tuning), filter_unseen(splits.calibration)
    pairs = ((tuning, splits.tuning), (calibration, splits.calibration))
    if any(len(kept) < min(MIN_PATIENTS, len(original) / 2) for kept, original in pairs):
        raise InvalidInputError(
            f"too few stored patients are sure to be new to {parent.name}, since many have been"
            " merged, erased or given new identifiers. Train it again first"
        )
    return Splits(splits.train, tuning, calibration, max(splits.test_from or 1, below))
