"""The evaluator of the kinds that answer Predict, and the comparison of several releases."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aida_core import settings
from aida_core.errors import InvalidInputError
from aida_evaluation.diagnosis.ablation import run_ablation
from aida_evaluation.diagnosis.comparison import compare_side_by_side
from aida_evaluation.diagnosis.metrics import list_missed_targets, summarize
from aida_evaluation.diagnosis.model_card import render_report
from aida_evaluation.diagnosis.results import run_cases
from aida_history.database.connections import Connection
from aida_pipelines.cases import build_columns, read_table
from aida_pipelines.held_out_visits import read_listed_examples, read_test_examples
from aida_pipelines.options import EvaluationOptions, FindingTableOptions, TableOptions
from aida_preprocess.examples import Example, select_one_per_visit
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.schema.codes import Code
from aida_registry.connections import keep_loaded, open_rollout
from aida_release.manifest import Manifest, require_diagnosis_manifest
from aida_release.names import ReleaseName
from aida_release.synonyms import Synonyms

_FINDING_FIELDS = FindingTableOptions.model_fields.keys() - TableOptions.model_fields
_SUPPORTED_FIELDS = EvaluationOptions.model_fields.keys() - _FINDING_FIELDS


def evaluate_release(release: ReleaseName, options: EvaluationOptions) -> dict[str, Any]:
    options.reject_all_except(_SUPPORTED_FIELDS, "is only for a bayesian release")
    if options.report and not options.report.parent.is_dir():
        raise InvalidInputError(f"--report: there is no directory {options.report.parent}")
    rules = load_rules(settings.load_settings().safety_rules)
    with open_rollout() as rollout:
        manifest = require_diagnosis_manifest(rollout.register(release))
        target_accuracy = manifest.guarantee.target_accuracy
        examples = _read_examples(options, rollout.connection, {release: manifest})[release]
        with keep_loaded(rollout, {release: manifest}) as triton:
            if not (results := run_cases(triton, release, manifest, rules, examples)):
                required = ", ".join(sorted(manifest.required_inputs))
                raise InvalidInputError(f"no case has all that {release} needs: {required}")
            metrics = {
                "release": str(release),
                "synthetic": manifest.synthetic,
                "target_accuracy": target_accuracy,
                "left_out": len(examples) - len(results),
                "calibrated_under_these_rules": manifest.safety_rules == rules.digest,
                **summarize(results, manifest),
            }
            metrics["under_target"] = list_missed_targets(metrics, target_accuracy)
            if options.report:
                metrics["ablation"] = run_ablation(triton, release, manifest, rules, results)
                options.report.write_text(render_report(metrics, manifest), "utf-8")
    return metrics


def compare_releases(
    releases: Sequence[ReleaseName], options: EvaluationOptions
) -> list[dict[str, Any]]:
    """Return each release's accuracy and latency on the cases that all `releases` accept."""
    options.reject_all_except(_SUPPORTED_FIELDS, "is only for a bayesian release")
    if options.report:
        raise InvalidInputError("--report: a model card is of one release")
    if len(set(releases)) < len(releases):
        raise InvalidInputError("a release is named twice")
    rules = load_rules(settings.load_settings().safety_rules)
    with open_rollout() as rollout:
        manifests = {
            release: require_diagnosis_manifest(rollout.register(release)) for release in releases
        }
        examples = _read_examples(options, rollout.connection, manifests)
        with keep_loaded(rollout, manifests) as triton:
            return compare_side_by_side(triton, manifests, rules, examples)


def _read_examples(
    options: EvaluationOptions, connection: Connection, manifests: dict[ReleaseName, Manifest]
) -> dict[ReleaseName, list[Example]]:
    """Return the same cases for each release. Stored ones use that release's history window."""
    if options.cases and options.patients:
        raise InvalidInputError("--patients: lists stored patients, so it can't go with --cases")
    if options.patients:
        examples = {
            release: read_listed_examples(
                connection,
                manifest,
                options.patients,
                issuer=options.issuer,
                encoding=options.encoding,
                are_new=options.new_patients,
            )
            for release, manifest in manifests.items()
        }
    elif options.cases:
        columns = build_columns(options, next(iter(manifests.values())).training.get("columns"))
        columns = replace(columns, doctor=options.doctor_column or columns.doctor)
        examples = dict.fromkeys(manifests, read_table(options.cases, columns).examples)
    else:
        held_out = {name: read_test_examples(connection, manifests[name]) for name in manifests}
        common = set.intersection(*(set(map(_get_case_key, cases)) for cases in held_out.values()))
        if not common:
            raise InvalidInputError("these releases share no held-out patient: give --cases")
        examples = {
            release: [example for example in cases if _get_case_key(example) in common]
            for release, cases in held_out.items()
        }
    for release, manifest in manifests.items():
        labels = {example.code for example in examples[release]}
        agree = Synonyms(manifest.synonyms).agree
        if not any(agree(Code(label.system, label.code), labels) for label in manifest.classes):
            raise InvalidInputError(
                f"no label is one of the codes of {release}: see --label-column and --code-system"
            )
    return {release: select_one_per_visit(cases) for release, cases in examples.items()}


def _get_case_key(example: Example) -> object:
    return example.patient, example.diagnosed_at, example.code
