"""`aida train`."""

from argparse import Namespace

from aida_cli.arguments.common import get_explicit_values
from aida_cli.output import format_percent, print_result
from aida_pipelines.options import TRAINING_OPTION_TYPES
from aida_pipelines.training import TrainingResult, train
from aida_release.kinds import Rpc, get_kind
from aida_release.manifest import Manifest


def run_training(arguments: Namespace) -> None:
    rpc = get_kind(arguments.kind).rpc
    options_type = TRAINING_OPTION_TYPES[rpc]
    options = options_type(**get_explicit_values(arguments, options_type.model_fields))
    if not (result := train(arguments.kind, options)):
        return
    manifest, record = result.manifest, dict(result.manifest.training)
    if isinstance(manifest, Manifest):
        details: dict[str, object] = {"shortfall": manifest.guarantee.shortfall}
        lines = _describe_guarantee(result, manifest)
    elif rpc is Rpc.FORECAST:
        details = {"objection": record.get("objection")}
        lines = [f"{result.release} forecasts {len(manifest.classes):,} diagnoses and drugs."]
        lines.append(describe_next_step(result, " Try: aida forecast --patient ID"))
    else:
        details = {"objection": None, "notice": record.pop("notice", "")}
        lines = [
            f"{result.release}: {record.pop('title', arguments.kind)}.",
            f"{details['notice']}",
        ]
        lines.append(describe_next_step(result, " Try: aida differential"))
    print_result(arguments, result.summary | details | {"training": record}, "\n".join(lines))


def describe_next_step(result: TrainingResult, usage_hint: str = "") -> str:
    if result.state == "live":
        return f"It is live.{usage_hint}"
    command = f"aida release promote {result.release}"
    if objection := result.manifest.training.get("objection"):
        return f"It was not made live. {objection}\nTo overrule that: {command}"
    return f"To make it live: {command}"


def _describe_guarantee(result: TrainingResult, manifest: Manifest) -> list[str]:
    release, guarantee = result.release, manifest.guarantee
    if not manifest.certified:
        return [f"{release} is not certified, and would answer nothing. {guarantee.shortfall}"]
    bound = (
        f"at least {format_percent(guarantee.target_accuracy)} of the time,"
        f" with {format_percent(guarantee.confidence)} confidence."
    )
    lines = [
        f"{release} answers {format_percent(guarantee.coverage)} of calibration cases"
        " with one code,"
        f" which is right {bound}"
        if guarantee.coverage
        else f"{release} is certified for shortlists alone. {guarantee.shortfall}"
    ]
    if manifest.shortlist_coverage:
        lines.append(
            f"{format_percent(manifest.shortlist_coverage)} of the cases get a shortlist,"
            " which holds the"
            f" right code {bound}"
        )
    return [*lines, describe_next_step(result)]
