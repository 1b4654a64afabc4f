"""Train from a parent release: a teacher, or the initial encoder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from aida_core.errors import InvalidInputError
from aida_core.terminal import print_stderr
from aida_history.database.connections import Connection
from aida_history.datasets.diagnosed_visits import find_renamed_patients
from aida_pipelines.options import BaseOptions, DiagnosisOptions
from aida_pipelines.releases import get_release_directory
from aida_release.kinds import CHECKPOINT_DIRECTORY, ModelKind, get_kind, list_kinds
from aida_release.manifest import MANIFEST, BaseManifest, verify_files
from aida_release.names import ReleaseName
from aida_training.data.lineage import NEW_PATIENTS_HINT, ParentLineage, TrainingProvenance

STUDENT_LAYERS = 2

_SPLIT_FIELDS = ("seed", "split_by")
_TEACHER_FIELDS = {
    *("target_accuracy", "confidence", "code_accuracy", "classes", "class_coverage"),
    *("include", "exclude", "without", "window_days", "max_tokens"),
}

OptionsT = TypeVar("OptionsT", bound=BaseOptions)


class ParentRelease(NamedTuple):
    name: str
    manifest: BaseManifest


def inherit_options(
    kind: ModelKind, options: DiagnosisOptions
) -> tuple[DiagnosisOptions, ParentRelease | None]:
    """Return `options` completed from the parent release, if any, and that release."""
    flag = "--teacher" if options.teacher else "--encoder"
    explicit_fields = options.model_fields_set
    if options.teacher and (kind.network_input != "tokens" or "encoder" in explicit_fields):
        raise InvalidInputError("--teacher: a student is a longformer, and needs no --encoder")
    if not kind.has_network or not (location := _locate_parent(options, flag)):
        return options, None
    name, directory = location
    if get_kind((manifest := verify_files(directory)).kind).network_input != "tokens":
        raise InvalidInputError(f"{flag}: only a longformer release holds a checkpoint")

    parent_options = manifest.training["options"]
    if not options.new_patients:
        split_options = {field: parent_options[field] for field in _SPLIT_FIELDS}
        options = inherit_split_options(options, name, split_options)
    inherited: dict[str, object] = {"encoder": str(directory / CHECKPOINT_DIRECTORY)}
    if options.teacher:
        inherited["synthetic"] = options.synthetic or manifest.synthetic
        inherited["layers"] = options.layers or STUDENT_LAYERS
        inherited |= {field: parent_options[field] for field in _TEACHER_FIELDS - explicit_fields}
    return options.model_copy(update=inherited), ParentRelease(name, manifest)


def inherit_split_options(
    options: OptionsT, parent_name: str, parent_options: Mapping[str, Any]
) -> OptionsT:
    """Return `options` updated with `parent_options`, which no explicit field may contradict."""
    for field, expected in parent_options.items():
        if field in options.model_fields_set and getattr(options, field) != expected:
            raise InvalidInputError(
                f"--{field.replace('_', '-')}: must be {expected}, as for {parent_name}, or its"
                f" training patients would be tuned and calibrated on. {NEW_PATIENTS_HINT}"
            )
    return options.model_copy(update=parent_options)


def read_parent_provenance(
    parent: ParentRelease, options: DiagnosisOptions, connection: Connection, *, is_demo: bool
) -> ParentLineage | None:
    """Describe the training patients of `parent`, or return None if this run can include none."""
    training = parent.manifest.training
    if options.new_patients or training.get("demo", False) != is_demo:
        return None  # The demo's patients are disjoint from a site's.
    if "seen" not in training:
        raise InvalidInputError(
            f"{parent.name} is too old to tell which patients it learnt from: train it again."
            f" {NEW_PATIENTS_HINT}"
        )
    provenance = TrainingProvenance(**training["seen"])
    if provenance.until is not None:
        print_stderr(f"{parent.name} was split by time, so cases later than its own are left out.")
    if options.cases or provenance.below is None:
        return ParentLineage(parent.name, provenance)
    renamed = (find_renamed_patients(connection, mark) for mark in training["identifiers"])
    return ParentLineage(parent.name, provenance, set().union(*renamed))


def _locate_parent(options: DiagnosisOptions, flag: str) -> tuple[str, Path] | None:
    reference = options.teacher or options.encoder
    if options.teacher or (":" in reference and reference.partition(":")[0] in list_kinds()):
        release = ReleaseName.parse(reference, flag)
        return str(release), get_release_directory(release, flag)
    # The path of a release's checkpoint also refers to that release.
    path = Path(reference).resolve()
    if path.name == CHECKPOINT_DIRECTORY and (path.parent / MANIFEST).is_file():
        return path.parents[1].name.replace("_", ":"), path.parent
    return None
