"""The `next-visit` and `bayesian` kinds on public data, each beside its best baseline."""

from datetime import UTC
from typing import Any

from aida_benchmarks.harness import get_data_directory, start_scratch_service
from aida_benchmarks.quality import bayesian_accuracy, next_visit_accuracy
from aida_core import settings
from aida_core.terminal import print_stderr
from aida_history.ingest.files import ingest_paths
from aida_history.records import Site

SOURCES = {
    "synthea-r4": "the FHIR R4 patients of github.com/smart-on-fhir/generated-sample-data",
    "fever-manila": "the supporting data of doi:10.1371/journal.pntd.0010414, as patients.csv",
}


def run() -> list[dict[str, Any]]:
    data = get_data_directory(SOURCES)
    with start_scratch_service() as connection:
        site = Site(settings.load_settings().default_issuer, UTC)
        ingest_paths(
            connection,
            [data / "synthea-r4"],
            site,
            lambda rejection: print_stderr(f"Rejected: {rejection.reason}"),
        )
        rows = next_visit_accuracy.run(connection)
    return [format_summary_row(row) for row in rows + bayesian_accuracy.run(data / "fever-manila")]


def format_summary_row(row: dict[str, Any]) -> dict[str, Any]:
    """Put the two metrics behind `ratio` first, and nest the others under `figures`."""
    figures = dict(row)
    head = {name: figures.pop(name) for name in ("case", "ratio")}
    if "chosen_steps" in row:
        comparison = "questions", row["chosen_steps"], row["random_steps"]
    elif "hit3" in row:
        comparison = "top-3", row["hit3"], row["baseline_hit3"]
    elif " against " in row["case"]:  # Its figures are the baseline's.
        comparison = "recall@10, synthetic", row["recall10"] * row["ratio"], row["recall10"]
    else:
        comparison = "recall@10, synthetic", row["recall10"], row["recall10"] / row["ratio"]
    return (
        head
        | dict(zip(("measure", "ours", "peer"), comparison, strict=True))
        | {"figures": figures}
    )
