"""The training plan: inputs, splits and classes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from hashlib import blake2b
from itertools import chain, groupby
from operator import attrgetter
from typing import cast

import numpy as np
import orjson
from numpy.typing import NDArray

from aida_core.progress import track_progress
from aida_preprocess.examples import (
    Example,
    Inputs,
    Splits,
    choose_inputs,
    hash_to_unit_interval,
    select_one_per_patient,
    select_one_per_visit,
    select_supported_features,
    split_by_patient,
)
from aida_preprocess.safety.rules import SafetyRules, load_rules
from aida_preprocess.safety.screening import remove_unasserted_findings
from aida_preprocess.schema.cases import Case, Input
from aida_preprocess.schema.codes import Code, lookup_icd10_title
from aida_training.data.age_ranges import estimate_age_range
from aida_training.data.classes import choose_classes, find_implied_pairs, select_labels
from aida_training.data.lineage import (
    ParentLineage,
    TrainingProvenance,
    compute_provenance,
    exclude_parent_patients,
)
from aida_training.options import Options

MAX_CACHED_BYTES = 200 * 2**20
"""The case cache's size, as JSON. Other cases are re-read from Postgres on each pass."""

LEXICAL_TUNING_CASES = 2000
"""A lexical release tunes on the leave-one-patient-out scores of about this many cases."""

MAX_TUNING_CASES = 5000
"""Bounds the memory and time of tuning, which keeps several scores for each case and class."""

MAX_VISITS_PER_PATIENT = 1000
"""For the lexical model, whose memory is quadratic in one patient's visits, and for tuning."""

UNKNOWN_CLASS = -1
"""The label of a case whose code the model lacks. Such cases occur in service, and are errors."""


@dataclass(frozen=True)
class Plan:
    options: Options
    inputs: Inputs
    splits: Splits  # Only training cases are limited to the classes.
    classes: list[Code]
    titles: list[str]
    excluded_count: int  # Cases that lack a required input.
    fingerprint: str  # Of the options and the cases: identifies a resumable checkpoint.
    provenance: TrainingProvenance
    rules: SafetyRules
    age_range: tuple[int, int] | None
    class_age_ranges: list[tuple[int, int] | None]
    implied_pairs: frozenset[tuple[Code, Code]]
    # What the lexical model is fitted on: one example a visit, by patient, the tuning cases last.
    lexical_examples: list[Example]

    @cached_property
    def class_indices(self) -> dict[Code, int]:
        return {code: index for index, code in enumerate(self.classes)}

    def get_target_indices(self, example: Example) -> list[int]:
        """Return the classes that the visit of `example` is trained on."""
        labels = select_labels(example, self.implied_pairs)
        return [self.class_indices[code] for code in labels if code in self.class_indices]

    def encode_labels(self, examples: Sequence[Example]) -> NDArray[np.int64]:
        index = self.class_indices
        return np.array([index.get(example.code, UNKNOWN_CLASS) for example in examples], np.int64)

    def mark_correct_classes(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        """Return a matrix of examples by classes, true for each of an example's correct codes."""
        index = self.class_indices
        is_right = np.zeros((len(examples), len(self.classes)), np.bool_)
        for row, example in zip(is_right, examples, strict=True):
            row[[index[code] for code in example.correct_codes if code in index]] = True
        return is_right

    def read_case(self, example: Example) -> Case:
        """Return the case as the model reads it."""
        case = example.asserted_case or remove_unasserted_findings(example.read(), self.rules)
        return case.restrict_to_inputs(self.inputs.used)


def make_plan(
    examples: Sequence[Example],
    holdout: Sequence[Example] | None,
    options: Options,
    *,
    stored: bool,
    parent: ParentLineage | None = None,
    rules: SafetyRules | None = None,
) -> Plan:
    """Build the plan. With `stored`, also hold out a test split, as there is no test file."""
    rules = rules or load_rules()
    if parent:
        examples = list(filter(parent.is_before_cutoff, examples))
        holdout = holdout and list(filter(parent.is_before_cutoff, holdout))
    digest = blake2b(orjson.dumps(asdict(options)), digest_size=12)
    digest.update(rules.digest.encode())
    ages: dict[tuple[str, Code], int | None] = {}
    all_examples, available_inputs, remaining_bytes = (
        [*examples, *(holdout or [])],
        [],
        MAX_CACHED_BYTES,
    )
    for index, example in enumerate(track_progress(all_examples, "Reading cases")):
        case = example.read()
        digest.update(document := case.to_json() + orjson.dumps([example.patient, *example.code]))
        available_inputs.append(
            frozenset(case.get_provided_inputs()) - cast(set[Input], set(options.without))
        )
        ages[example.patient, example.code] = case.age
        if (remaining_bytes := remaining_bytes - len(document)) > 0:
            all_examples[index] = replace(
                example,
                read=lambda case=case: case,  # type: ignore[misc]
                asserted_case=remove_unasserted_findings(case, rules),
            )

    inputs = choose_inputs(available_inputs[: len(examples)])
    # Predict would refuse the others, so they are excluded from training and the guarantee.
    usable = [inputs.required <= available for available in available_inputs]
    usable_examples = [
        example
        for example, is_usable in zip(all_examples[: len(examples)], usable, strict=False)
        if is_usable
    ]
    usable_holdout = [
        example
        for example, is_usable in list(zip(all_examples, usable, strict=True))[len(examples) :]
        if is_usable
    ]
    splits = split_by_patient(
        usable_examples,
        options.seed,
        holdout=None if holdout is None else usable_holdout,
        keep_test=stored,
        by_time=options.split_by == "time",
    )
    if parent:
        splits = exclude_parent_patients(parent, splits, usable_examples, options, stored=stored)
    seen = compute_provenance(splits, usable_examples, options, stored=stored)
    # Leave-one-patient-out scoring lets the lexical model train on the tuning cases. A holdout
    # file is never trained on, since users evaluate on it.
    tuning = _shuffle_patients(splits.tuning, options.seed)
    lexical_examples = _shuffle_patients(select_one_per_visit(splits.train), options.seed)
    lexical_examples += tuning if holdout is None else []
    if not options.model_kind.has_network:
        splits = _make_out_of_fold_splits(
            splits, usable_examples, lexical_examples, has_holdout=holdout is not None
        )
    elif len(splits.tuning) > len(tuning := tuning[-MAX_TUNING_CASES:]):
        splits = splits._replace(tuning=tuning)
    allowed = set(choose_classes(splits.train, options))
    implied_pairs = find_implied_pairs([item for item in splits.train if item.code in allowed])
    train = [item for item in splits.train if item.code in select_labels(item, implied_pairs)]
    known = allowed.intersection(choose_classes(train, options))
    train = [example for example in train if example.code in known]
    ages_by_code = defaultdict(list)
    for example in train:
        ages_by_code[example.code].append((example.patient, ages[example.patient, example.code]))
    classes = sorted(ages_by_code)
    titles = _choose_titles(train, classes)
    splits = splits._replace(train=train)
    return Plan(
        options,
        inputs,
        splits,
        classes,
        titles,
        excluded_count=usable.count(False),
        fingerprint=digest.hexdigest(),
        provenance=seen,
        rules=rules,
        age_range=estimate_age_range(chain.from_iterable(ages_by_code.values())),
        class_age_ranges=[estimate_age_range(ages_by_code[code]) for code in classes],
        implied_pairs=implied_pairs,
        lexical_examples=lexical_examples,
    )


def _shuffle_patients(examples: list[Example], seed: int) -> list[Example]:
    """Group `examples` by patient in a seeded order, keeping each one's last visits."""
    ordered = sorted(
        examples,
        key=lambda item: (hash_to_unit_interval(f"block {item.patient}", seed), item.patient),
    )
    return [
        example
        for _, visits in groupby(ordered, attrgetter("patient"))
        for example in list(visits)[-MAX_VISITS_PER_PATIENT:]
    ]


def _make_out_of_fold_splits(
    splits: Splits, examples: list[Example], lexical_examples: list[Example], *, has_holdout: bool
) -> Splits:
    """Return the splits of a lexical release, whose tuning cases are training cases too."""
    out_of_fold = lexical_examples[-LEXICAL_TUNING_CASES:]
    if has_holdout:
        calibration = splits.calibration + select_one_per_patient(splits.tuning, 0)
        return splits._replace(tuning=out_of_fold, calibration=calibration)
    tuning_patients = {example.patient for example in splits.tuning}
    train = splits.train + [item for item in examples if item.patient in tuning_patients]
    return splits._replace(train=train, tuning=out_of_fold)


def _choose_titles(train: Sequence[Example], classes: list[Code]) -> list[str]:
    """Use library titles, else source titles common to several patients (they are free text)."""
    title_counts: defaultdict[Code, Counter[str]] = defaultdict(Counter)
    for code, title, _ in sorted(
        {(example.code, example.title, example.patient) for example in train}
    ):
        title_counts[code][title] += 1
    return [
        lookup_icd10_title(code)
        or max(
            select_supported_features(title_counts[code]),
            key=title_counts[code].__getitem__,
            default="",
        )
        for code in classes
    ]
