"""The trainer of the kinds that answer Predict."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from aida_core import settings
from aida_core.errors import InvalidInputError
from aida_core.progress import track_stage
from aida_core.terminal import print_stderr
from aida_export.diagnosis.builder import finalize_release, write_model
from aida_history.database.connections import Connection
from aida_history.datasets.diagnosed_visits import read_identifier_watermark
from aida_pipelines.cases import build_columns, read_stored_cases, read_training_cases
from aida_pipelines.code_lists import read_code_list, read_synonyms
from aida_pipelines.options import DiagnosisOptions
from aida_pipelines.parents import inherit_options, read_parent_provenance
from aida_pipelines.training import TrainedModel, get_progress_directory, is_main_process
from aida_preprocess.examples import Example
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.state import PreprocessorState
from aida_release.kinds import ModelKind
from aida_release.manifest import Manifest, TrainingRecord
from aida_training.data.plan import Plan, make_plan
from aida_training.data.preprocessing import fit_preprocessing
from aida_training.options import Options

if TYPE_CHECKING:  # A kind without a network needs no torch.
    from aida_training.models import Networks


class PlannedRun(NamedTuple):
    plan: Plan
    is_synthetic: bool
    record: TrainingRecord


def train_model(kind: ModelKind, options: DiagnosisOptions, connection: Connection) -> TrainedModel:
    plan, is_synthetic, record = plan_run(kind, options, connection)
    if is_main_process():
        print_stderr(
            "{:,} training, {:,} tuning and {:,} calibration cases".format(
                *map(len, plan.splits[:3])
            )
            + f"; {len(plan.classes)} codes; reading {', '.join(sorted(plan.inputs.used))}"
            + (
                f"; {plan.excluded_count:,} cases lack a needed input"
                if plan.excluded_count
                else ""
            )
        )
    fitted, networks = fit_preprocessing(plan), None
    if kind.has_network:
        with track_stage("Loading PyTorch"):
            from aida_training.loop import get_accelerator
            from aida_training.models import train_networks

        networks = train_networks(plan, fitted, get_progress_directory(plan.fingerprint))
        record["processes"] = get_accelerator().num_processes
    return package_model(
        PlannedRun(plan, is_synthetic, record), fitted, networks, free_weights=True
    )


def package_model(
    run: PlannedRun,
    fitted: PreprocessorState,
    networks: "Networks | None",
    *,
    free_weights: bool = False,
) -> TrainedModel:
    """Return a publishable model. `free_weights` saves memory, but leaves `networks` unusable."""

    def write_release(directory: Path) -> Manifest:
        print_stderr("Exporting and calibrating")
        with track_stage("Exporting"):
            write_model(directory, fitted, networks)
        if networks and free_weights:
            networks.longformer.to("meta")
        return finalize_release(
            directory, run.plan, fitted, synthetic=run.is_synthetic, notes=run.record
        )

    return TrainedModel(write_release, run.plan.fingerprint)


def plan_run(kind: ModelKind, options: DiagnosisOptions, connection: Connection) -> PlannedRun:
    """Read the cases that `options` names, and choose their splits and classes."""
    if options.precision not in (None, *kind.precisions):
        raise InvalidInputError(f"--precision: {kind.name} supports {', '.join(kind.precisions)}")
    if options.holdout and (not options.cases or options.holdout.samefile(options.cases)):
        raise InvalidInputError("--holdout: goes with --cases, and must be another file")
    options, parent = inherit_options(kind, options)
    parent_record = parent.manifest.training if parent else TrainingRecord()
    holdout, is_demo = None, False
    if options.cases:
        columns = build_columns(options, parent_record.get("columns") if options.teacher else None)
        columns = replace(columns, ignored=tuple(options.without) or columns.ignored)
        dated = replace(columns, date=options.date_column if options.split_by == "time" else None)
        # A teacher's declaration holds for its student, which must train on the same cases.
        independent_rows = options.independent_rows or (
            not options.new_patients and parent_record.get("independent_rows", False)
        )
        read_cases = partial(read_training_cases, columns=dated, independent_rows=independent_rows)
        examples = read_cases(options.cases)
        holdout = read_cases(options.holdout) if options.holdout else None
        record = TrainingRecord(columns=asdict(columns), independent_rows=independent_rows)
    else:
        marks = [*parent_record.get("identifiers", []), read_identifier_watermark(connection)]
        examples, is_demo = read_stored_cases(connection, options.window_days)
        record = TrainingRecord(identifiers=marks, demo=is_demo)
    resolved, provenance = _resolve_options(kind, options, examples), None
    if parent:
        record.update({"parent": parent.name, "new_patients": options.new_patients})
        provenance = read_parent_provenance(parent, options, connection, is_demo=is_demo)
        if options.teacher and not options.synonyms:
            resolved = replace(resolved, synonyms=parent.manifest.synonyms)
    rules = load_rules(settings.load_settings().safety_rules)
    plan = make_plan(
        examples, holdout, resolved, stored=not options.cases, parent=provenance, rules=rules
    )
    return PlannedRun(plan, is_demo or options.synthetic, record)


def _resolve_options(
    kind: ModelKind, options: DiagnosisOptions, examples: Sequence[Example]
) -> Options:
    codes, encoding = {example.code.code for example in examples}, options.encoding
    values = options.model_dump(include={field.name for field in fields(Options)})
    return replace(
        Options(kind=kind.name, **values),
        include=read_code_list("--include", options.include, codes, encoding),
        exclude=read_code_list("--exclude", options.exclude, codes, encoding),
        synonyms=read_synonyms(options.synonyms, codes, encoding),
    )
