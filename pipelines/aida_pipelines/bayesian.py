"""The trainer and evaluator of the bayesian kind. Neither needs torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import orjson
from tqdm import tqdm

from aida_core import settings
from aida_core.errors import InvalidInputError
from aida_core.terminal import print_stderr
from aida_evaluation.bayesian.metrics import Outcome, summarize_differentials
from aida_export.bayesian import write_bayesian
from aida_history.database.connections import Connection
from aida_history.datasets.case_columns import find_column
from aida_history.datasets.finding_tables import FindingColumns, read_finding_table
from aida_history.formats.tabular.rows import normalize_column_name, read_rows
from aida_pipelines.cases import require_patient_column
from aida_pipelines.options import BayesianOptions, EvaluationOptions, FindingTableOptions
from aida_pipelines.releases import load_release
from aida_pipelines.training import TrainedModel
from aida_preprocess.knowledge.files import SHIPPED_BASE_PATH, read_knowledge_base
from aida_preprocess.knowledge.schema import KnowledgeBase
from aida_release.bayesian.differential import KNOWLEDGE_FILE
from aida_release.kinds import ModelKind
from aida_release.manifest import TrainingRecord
from aida_release.names import ReleaseName


def train_model(kind: ModelKind, options: BayesianOptions, connection: Connection) -> TrainedModel:
    if not options.cases:
        options.reject_all_except({"knowledge", "no_promote"}, "goes with --cases")
    base, record = read_knowledge_base(options.knowledge or SHIPPED_BASE_PATH), TrainingRecord()
    if options.cases:
        base, record = _fit_base(base, options.cases, options)
    return TrainedModel(
        partial(write_bayesian, base=base, synthetic=options.synthetic, notes=record)
    )


def _fit_base(
    base: KnowledgeBase, path: Path, options: BayesianOptions
) -> tuple[KnowledgeBase, TrainingRecord]:
    from aida_training.bayesian.learning import fit_knowledge_base  # Slow to import.

    columns = _build_columns(path, options, {}, options.use_column)
    patient_column = _find_patient_column(path, options, columns.label)
    if not options.independent_rows:
        require_patient_column(path, patient_column)
    columns = replace(columns, patient=patient_column)
    cases, warnings = read_finding_table(
        path, base, columns, learn_new=options.alone, encoding=options.encoding
    )
    for warning in warnings:
        print_stderr(warning)
    learned = fit_knowledge_base(base, cases, alone=options.alone)
    for warning in learned.notes:
        print_stderr(warning)
    return learned.base, {
        "cases": len(cases),
        "alone": options.alone,
        "independent_rows": options.independent_rows,
        "table": _hash_file(path),
        "columns": {"label": columns.label, "names": columns.names, "labels": columns.labels},
    }


def _find_patient_column(path: Path, options: BayesianOptions, label_column: str) -> str | None:
    if options.patient_column:
        return normalize_column_name(options.patient_column)
    rows = [row for _, row in read_rows(path, [label_column], options.encoding)]
    return find_column("patient", dict.fromkeys(key for row in rows for key in row), rows)


def evaluate_release(release: ReleaseName, options: EvaluationOptions) -> dict[str, Any]:
    supported_fields = FindingTableOptions.model_fields.keys() - {"patient_column"}
    options.reject_all_except(supported_fields, f"is not for a {release.kind} release")
    if not (path := options.cases):
        raise InvalidInputError("--cases: is needed, as the history store holds no findings")
    with load_release(release) as (manifest, infer):
        base = read_knowledge_base(
            release.get_directory(settings.get_repository_directory()) / KNOWLEDGE_FILE
        )
        columns = _build_columns(path, options, manifest.training.get("columns", {}))
        cases, notes = read_finding_table(path, base, columns, encoding=options.encoding)
        if not any(map(base.find_disease, {case.label for case in cases})):
            raise InvalidInputError(
                f"no label is one of the diseases of {release}: see --label-column"
            )
        if manifest.training.get("table") == _hash_file(path):
            notes.append("It learned from this very table, so these figures are too good.")
        regions = [case.query.region for case in cases if case.query.region]
        if unknown_count := sum(not base.region_names.get(region) for region in regions):
            notes.append(
                f"Rows whose region it does not know, and so did not use: {unknown_count}."
            )
        outcomes = []
        for case in tqdm(cases, "Evaluating", leave=False, disable=None):
            outputs = infer(case.restrict_query(base).model_dump_json().encode())
            abstained = "abstention" in orjson.loads(outputs["result"].item())
            outcomes.append(Outcome.from_case(base, case, outputs["probabilities"], abstained))
    metrics = summarize_differentials(list(base.diseases), outcomes)
    return {"synthetic": manifest.synthetic, **metrics, "notes": notes}


def _build_columns(
    path: Path,
    options: FindingTableOptions,
    trained: dict[str, Any],
    used_columns: Sequence[str] = (),
) -> FindingColumns:
    """Merge `options` over `trained`, the column and label renames of the release's training."""
    label = options.label_column or trained.get("label", FindingColumns.label)
    names = trained.get("names", {})
    if names:
        rows = read_rows(path, [label], options.encoding)
        header = {key for _, row in rows for key in row}
        names = {old: new for old, new in names.items() if normalize_column_name(old) in header}
    if not all(new for _, new in options.rename_column):
        raise InvalidInputError("--rename-column: needs a new name; see --ignore-column")
    return FindingColumns(
        label,
        options.ignore_column,
        used_columns,
        names | dict(options.rename_column),
        trained.get("labels", {}) | dict(options.rename_label),
        options.blank_is_absent,
    )


def _hash_file(path: Path) -> str:
    return blake2b(path.read_bytes(), digest_size=8).hexdigest()
