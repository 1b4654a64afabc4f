"""`aida evaluate`."""

from argparse import Namespace
from typing import Any

from aida_cli.arguments.common import get_explicit_values
from aida_cli.output import format_percent, format_table, print_result
from aida_evaluation.next_visit.metrics import RECALL_CUTOFFS
from aida_pipelines.diagnosis_evaluation import compare_releases
from aida_pipelines.evaluation import evaluate
from aida_pipelines.options import EvaluationOptions
from aida_release.kinds import Rpc, get_kind
from aida_release.names import ReleaseName


def run_evaluation(arguments: Namespace) -> None:
    options = EvaluationOptions(**get_explicit_values(arguments, EvaluationOptions.model_fields))
    releases = [ReleaseName.parse(name) for name in (arguments.release, *arguments.others)]
    if arguments.others:
        rows = compare_releases(releases, options)
        print_result(arguments, rows, _describe_comparison(rows))
        return
    describe = {
        Rpc.PREDICT: _describe_diagnosis,
        Rpc.FORECAST: _describe_forecast,
        Rpc.DIFFERENTIAL: _describe_differential,
    }[get_kind(releases[0].kind).rpc]
    metrics = evaluate(releases[0], options).metrics
    print_result(arguments, metrics, "" if arguments.json else describe(metrics))


def _describe_forecast(metrics: dict[str, Any]) -> str:
    rows = [
        {
            "method": name,
            **{f"recall@{top}": format_percent(method[f"recall{top}"]) for top in RECALL_CUTOFFS},
            "new@10": format_percent(method["recall10_new"]),
            "R²": None if method["r2"] is None else f"{method['r2']:.2f}",
        }
        for name, method in metrics["methods"].items()
    ]
    gain = {name: f"{100 * value:+.1f}" for name, value in metrics["gain"].items()}
    return (
        f"{metrics['release']} on {metrics['visits']:,} visits of {metrics['patients']:,} patients"
        f"{', trained on synthetic patients' if metrics['synthetic'] else ''}\n"
        f"{format_table(rows)}\n"
        f"Recall@10 against the best baseline, {metrics['best_baseline']}:"
        f" {gain['value']} points ({gain['low']} to {gain['high']}).\n"
        f"It answered {format_percent(metrics['coverage'])}, and its intervals held"
        f" {format_percent(metrics['interval_coverage'])} of those next visits."
    )


def _describe_differential(metrics: dict[str, Any]) -> str:
    lines = [
        *metrics["notes"],
        f"{metrics['release']} on {metrics['cases']:,} cases"
        + (", learned from synthetic patients" if metrics["synthetic"] else ""),
    ]
    titles = {"hit1": "hit@1", "hit3": "hit@3", "coverage": "answered"}
    for name, title in (titles | {"selective_accuracy": "right of those"}).items():
        interval = " to ".join(map(format_percent, metrics["intervals"].get(name, [])))
        lines.append(f"{title:19}{format_percent(metrics[name]):7}{interval and f'({interval})'}")
    lines += [
        f"{name.replace('_', ' '):19}{metrics[name]:.3f}"
        for name in ("precision", "calibration_error", "jaccard", "cosine")
        if metrics[name] is not None
    ]
    if (outside := metrics["outside"])["cases"]:
        lines.append(
            f"{outside['cases']:,} cases have a disease that it lacks, and count as misses."
            f" It abstained on {format_percent(outside['abstention_rate'])} of them."
        )
    return "\n".join(lines)


def _describe_comparison(rows: list[dict[str, Any]]) -> str:
    def format_row(row: dict[str, Any]) -> dict[str, Any]:
        difference = "{value:+.1%} ({low:+.1%} to {high:+.1%})".format(**row["lead1"])
        return {
            "release": row["release"],
            "teacher": row["teacher"],
            "hit@1": format_percent(row["hit1"]),
            "difference": None if row is rows[0] else difference,
            "hit@3": format_percent(row["hit3"]),
            "answered": format_percent(row["coverage"]),
            "right": format_percent(row["selective_accuracy"]),
            "with shortlists": format_percent(row["shortlist_coverage"]),
            "shortlists right": format_percent(row["shortlist_accuracy"]),
            "median ms": f"{row['median_ms']:.1f}",
            "95% ms": f"{row['p95_ms']:.1f}",
            "speed": f"{row['ratio']:.2f}x",
        }

    synthetic_names = ", ".join(row["release"] for row in rows if row["synthetic"])
    lines = [
        f"{rows[0]['cases']:,} cases, of which {rows[0]['timed']:,} were timed through Triton",
        format_table([format_row(row) for row in rows]),
        synthetic_names and f"Trained on synthetic patients: {synthetic_names}",
    ]
    return "\n".join(filter(None, lines))


def _describe_diagnosis(metrics: dict[str, Any]) -> str:
    def format_metric(title: str, name: str, remark: str = "") -> str:
        interval = " to ".join(map(format_percent, metrics["intervals"].get(name, [])))
        interval = f"({interval})" if interval else ""
        return f"{title:10}{format_percent(metrics[name]):7}{interval:18}{remark}"

    def format_baselines(k: int) -> str:
        if not metrics["network_alone"]:
            return ""
        baseline, network_only = (
            format_percent(metrics[key][f"hit{k}"]) for key in ("baseline", "network_alone")
        )
        return f"TF-IDF {baseline}, the network alone {network_only}"

    lines = [
        f"{metrics['release']} on {metrics['cases']:,} cases"
        + (", trained on synthetic patients" if metrics["synthetic"] else ""),
        format_metric("hit@1", "hit1", format_baselines(1)),
        format_metric("hit@3", "hit3", format_baselines(3)),
        format_metric("answered", "coverage"),
        format_metric(
            "right",
            "selective_accuracy",
            f"of those; target {format_percent(metrics['target_accuracy'])}",
        ),
    ]
    if metrics["shortlists"]:
        lines += [
            format_metric("covered", "shortlist_coverage", "by a code or a shortlist"),
            format_metric("listed", "shortlist_accuracy", "of the shortlists hold a right code"),
        ]
    if metrics["returning"] and metrics["first_visit"]:
        returning, first = (
            format_percent(metrics[key]["hit1"]) for key in ("returning", "first_visit")
        )
        lines.append(f"hit@1 is {returning} for returning patients and {first} at first visits")
    lines += [
        f"UNDER THE TARGET: {miss['group']}, {format_percent(miss['selective_accuracy'])} right"
        f" of {miss['answered']:,} answered"
        for miss in metrics["under_target"]
        if miss["beyond_chance"] or miss["group"] in ("all answers", "shortlists")
    ]
    if metrics["doctors"]:
        accuracy = metrics["doctors"]["with_synonyms"]["accuracy"]["all"]
        doctor, model = format_percent(accuracy["doctor"]), format_percent(accuracy["model"])
        lines.append(
            f"doctors   {doctor} right on {accuracy['cases']:,} cases, and the model {model}"
        )
    if metrics["left_out"]:
        lines.append(f"left out  {metrics['left_out']:,}, which lack an input that it needs")
    return "\n".join(map(str.rstrip, lines))
