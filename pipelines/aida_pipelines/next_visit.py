"""The trainer and evaluator of the next-visit kind. Only training needs torch."""

from hashlib import blake2b
from pathlib import Path
from typing import Any, cast

from aida_core import settings
from aida_core.errors import InvalidInputError
from aida_core.terminal import print_stderr
from aida_evaluation.next_visit.forecasts import evaluate_forecasts, find_promotion_blocker
from aida_history.audit.patient_reads import log_patient_read
from aida_history.database.connections import Connection, connect
from aida_history.datasets.code_groups import read_grouping
from aida_history.datasets.diagnosed_visits import find_renamed_patients, read_identifier_watermark
from aida_history.datasets.patient_records import read_stored_records
from aida_pipelines.options import EvaluationOptions, NextVisitOptions
from aida_pipelines.parents import inherit_split_options
from aida_pipelines.releases import load_release, verify_release
from aida_pipelines.training import TrainedModel, get_progress_directory
from aida_preprocess.next_visit.concepts import Grouping
from aida_preprocess.next_visit.tensors import VisitVocabulary
from aida_preprocess.next_visit.trajectories import Cohort, Course, split_records
from aida_release.kinds import ModelKind
from aida_release.manifest import BaseManifest, TrainingRecord, compute_checksums, read_manifest
from aida_release.names import ReleaseName
from aida_release.steps.forecast import build_case_tensors, open_forecast


def train_model(kind: ModelKind, options: NextVisitOptions, connection: Connection) -> TrainedModel:
    from aida_export.next_visit import write_next_visit, write_next_visit_manifest
    from aida_training.next_visit.fitting import fit_next_visit
    from aida_training.next_visit.transfer import VisitModel

    parent_name = options.start_from or ""
    parent = verify_release(parent_name, kind.name, "--start-from") if parent_name else None
    grouping = read_grouping(options.group, encoding=options.encoding)
    if parent and not options.group:  # Otherwise none of its grouped codes would match.
        grouping = VisitVocabulary.load(parent).grouping
    parent_marks: list[int] = []
    if parent and not options.new_patients:
        parent_record = read_manifest(parent).training
        options = inherit_split_options(options, parent_name, {"seed": parent_record["seed"]})
        parent_marks = parent_record.get("identifiers", [0])  # Mark 0 still finds merged patients.
    marks = [*parent_marks, read_identifier_watermark(connection)]
    cohort, is_demo = _read_cohort(connection, grouping, options.seed)
    cohort = _move_renamed_to_training(connection, cohort, parent_marks)
    print_stderr(
        "{:,} training, {:,} validation and {:,} held-back patients".format(*map(len, cohort))
    )
    run_id = _compute_run_id(
        cohort, options.seed, options.no_skip_gram, parent and compute_checksums(parent)
    )
    model, fit_record = fit_next_visit(
        cohort,
        grouping,
        options.seed,
        get_progress_directory(run_id),
        skip_gram=not options.no_skip_gram,
        source=VisitModel.load(parent) if parent else None,
    )

    def write_release(directory: Path) -> BaseManifest:
        if parent:
            print_stderr(
                "{} knew {inherited_codes:,} of {codes:,} codes".format(parent_name, **fit_record)
            )
        print_stderr("Exporting, calibrating and testing")
        exported, forecast = write_next_visit(directory, model, cohort), open_forecast(directory)
        record = cast(TrainingRecord, fit_record) | TrainingRecord(
            objection=find_promotion_blocker(
                lambda case: forecast(build_case_tensors(case)), model.vocabulary, cohort
            ),
            demo=is_demo,
            started_from=options.start_from,
            identifiers=marks,
        )
        is_synthetic = is_demo or options.synthetic
        return write_next_visit_manifest(directory, exported, synthetic=is_synthetic, notes=record)

    return TrainedModel(write_release, run_id)


def evaluate_release(release: ReleaseName, options: EvaluationOptions) -> dict[str, Any]:
    options.reject_all_except(set(), f"is not for a {release.kind} release")
    with (
        load_release(release) as (manifest, infer),
        connect(settings.get_database_url()) as connection,
    ):
        vocabulary = VisitVocabulary.load(
            release.get_directory(settings.get_repository_directory())
        )
        log_patient_read(connection, None, settings.get_user_name(), "evaluation")
        records = read_stored_records(connection, demo=manifest.training["demo"])
        cohort = split_records(records, vocabulary.grouping, manifest.training["seed"])
        parent_marks = manifest.training.get("identifiers", [])[:-1]
        cohort = _move_renamed_to_training(connection, cohort, parent_marks)
        return {"synthetic": manifest.synthetic, **evaluate_forecasts(infer, vocabulary, cohort)}


def _read_cohort(connection: Connection, grouping: Grouping, seed: int) -> tuple[Cohort, bool]:
    """Return the site's patients or, with none, the demo's; and whether they are the demo's."""
    log_patient_read(connection, None, settings.get_user_name(), "training")
    for demo in (False, True):
        if any(cohort := split_records(read_stored_records(connection, demo=demo), grouping, seed)):
            return cohort, demo
    raise InvalidInputError("no stored patient has two visits: run `aida ingest`")


def _move_renamed_to_training(connection: Connection, cohort: Cohort, marks: list[int]) -> Cohort:
    """Hold out no patient who was merged or renamed since an ancestor release's mark in `marks`.

    The split is a hash of the identifier, so the ancestor may have been trained on that patient.
    """
    renamed = {name for mark in marks for name in find_renamed_patients(connection, mark)}
    train, validation, test = list(cohort.train), list[Course](), list[Course]()
    for courses, held_out in ((cohort.validation, validation), (cohort.test, test)):
        for course in courses:
            (train if course.record.patient in renamed else held_out).append(course)
    return Cohort(train, validation, test)


def _compute_run_id(cohort: Cohort, *options: object) -> str:
    """Hash `cohort` and `options`: a run resumes only from checkpoints with the same hash."""
    digest = blake2b(repr(options).encode(), digest_size=8)
    for course in (*cohort.train, *cohort.validation):
        visits = [(visit.at, sorted(visit.concepts)) for visit in course.visits]
        outcomes = [(item.age, item.days, sorted(item.concepts)) for item in course.outcomes]
        digest.update(repr((course.sex, visits, outcomes)).encode())
    return digest.hexdigest()
