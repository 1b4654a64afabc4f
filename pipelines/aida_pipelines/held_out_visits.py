"""The stored visits on which a release may be evaluated: those of patients that it never saw."""

import math
from collections.abc import Sequence
from pathlib import Path

from aida_core import settings
from aida_core.errors import InvalidInputError, NotFoundError
from aida_history.audit.patient_reads import log_patient_read
from aida_history.database.connections import Connection
from aida_history.datasets.diagnosed_visits import (
    describe_patient,
    find_renamed_patients,
    read_stored_examples,
)
from aida_history.formats.tabular.rows import read_line_groups
from aida_pipelines.identifiers import resolve_stored_identifier
from aida_preprocess.examples import Example, compute_split_position
from aida_release.manifest import Manifest

MAX_LINES_IN_MESSAGE = 5


def read_test_examples(connection: Connection, manifest: Manifest) -> list[Example]:
    """Return the visits that the release's training held out for evaluation."""
    if examples := _select_test_examples(
        connection, _read_examples(connection, manifest), manifest
    ):
        return examples
    raise InvalidInputError(
        "no stored patients were held out to test this release: give --cases or --patients"
    )


def read_listed_examples(
    connection: Connection,
    manifest: Manifest,
    path: Path,
    *,
    issuer: str | None,
    encoding: str | None,
    are_new: bool,
) -> list[Example]:
    """Return the visits of the patients listed in `path`, one identifier a line.

    Unless `are_new`, raise InvalidInputError if the release may have seen any of them.
    """
    patients = {}
    lines = [
        line for group in read_line_groups(path, encoding) for line in group if line[1].strip()
    ]
    for line_number, value in lines:
        try:
            identifier = resolve_stored_identifier(connection, value.strip().strip('"'), issuer)
        except NotFoundError as error:
            raise NotFoundError(f"{path}, line {line_number}: {error}") from None
        patients[line_number] = describe_patient(connection, identifier)
    names = {name for name, _ in patients.values()}
    examples = [item for item in _read_examples(connection, manifest) if item.patient in names]
    if not examples:
        raise InvalidInputError(f"{path}: no listed patient has a visit with a final diagnosis")
    if are_new:
        return examples
    if not (marks := manifest.training.get("identifiers")):
        raise InvalidInputError(
            "--patients: this release was trained on a table, so its patients can't be recognized"
            " in the store. If the table held none of the listed patients, add --new-patients"
        )
    # A release names no patient. It may have seen any who was stored by then and not held out.
    new_patients = {name for name, first_id in patients.values() if first_id > marks[-1]}
    test_examples = _select_test_examples(
        connection, [item for item in examples if item.patient not in new_patients], manifest
    )
    unsafe = {example.patient for example in examples} - new_patients
    unsafe -= _find_held_out_patients(test_examples, manifest)
    seen_lines = [line_number for line_number, (name, _) in patients.items() if name in unsafe]
    if seen_lines:
        raise InvalidInputError(
            f"{path}: the release was trained or calibrated on {len(seen_lines):,} of these"
            f" patients (first on lines {', '.join(map(str, seen_lines[:MAX_LINES_IN_MESSAGE]))}),"
            " so its scores on them would be too high. List only patients who were loaded after it"
            " was trained, or whom it held out"
        )
    return [example for example in examples if example.patient in new_patients] + test_examples


def _read_examples(connection: Connection, manifest: Manifest) -> list[Example]:
    log_patient_read(connection, None, settings.get_user_name(), "evaluation")
    is_demo = manifest.training.get("demo", False)
    return list(read_stored_examples(connection, manifest.window_days, demo=is_demo))


def _select_test_examples(
    connection: Connection, examples: Sequence[Example], manifest: Manifest
) -> list[Example]:
    """Return the visits in the test range of the split order, none of which was trained on."""
    options, start = manifest.training["options"], manifest.training["test_from"]
    by_time = options["split_by"] == "time"
    # A merge or a new identifier can move a training patient's hash into the test range.
    marks = [] if by_time else manifest.training.get("identifiers", [])
    renamed = set[str]().union(*(find_renamed_patients(connection, mark) for mark in marks))
    return [
        example
        for example in examples
        if start
        and compute_split_position(example, options["seed"], by_time=by_time) >= start
        and example.patient not in renamed
    ]


def _find_held_out_patients(test_examples: Sequence[Example], manifest: Manifest) -> set[str]:
    """Return the patients of `test_examples` that were in no other split.

    A time split holds a patient out by their last usable visit at the time of training. A training
    patient who has returned since also has a visit in the test range.
    """
    if manifest.training["options"]["split_by"] != "time":
        return {example.patient for example in test_examples}
    until = manifest.training.get("seen", {}).get("until") or -math.inf
    return {
        example.patient
        for example in test_examples
        if compute_split_position(example, 0, by_time=True) <= until
        and manifest.required_inputs <= example.read().get_provided_inputs()
    }
