"""Whether explanations are faithful: the fall in the answer's probability without the history
events that they name, beside the change without as many others. The patients are synthetic.
"""

from datetime import UTC, datetime
from typing import Any

from aida_benchmarks.harness import start_scratch_service
from aida_cli.commands.demo import PATIENT_COUNT, TRAINING_OPTIONS, load_lines
from aida_cli.demo.cohort import generate_cohort
from aida_core import settings
from aida_core.terminal import print_stderr
from aida_evaluation.diagnosis.faithfulness import measure_faithfulness
from aida_history.database.connections import Connection
from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_pipelines.options import DiagnosisOptions
from aida_pipelines.training import train
from aida_preprocess.examples import compute_split_position
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.safety.screening import screen_case
from aida_registry.connections import connect_triton
from aida_release.abstention import find_abstention_reason
from aida_release.manifest import read_manifest, require_diagnosis_manifest
from aida_release.names import ReleaseName

MULTIMODAL_OPTIONS = DiagnosisOptions(encoder=TRAINING_OPTIONS.encoder, layers=2, epochs=4)


def run() -> list[dict[str, Any]]:
    with start_scratch_service() as connection:
        load_lines(connection, generate_cohort(PATIENT_COUNT, 0, datetime.now(UTC)))
        rows = []
        for kind, options in (("longformer", TRAINING_OPTIONS), ("multimodal", MULTIMODAL_OPTIONS)):
            trained = train(kind, options)
            assert trained is not None
            rows.append(measure(connection, trained.release))
    return rows


def measure(connection: Connection, release: ReleaseName) -> dict[str, Any]:
    """Measure faithfulness on the held-out patients' visits that `release` answers."""
    print_stderr(f"Explaining the answers of {release}")
    manifest = require_diagnosis_manifest(
        read_manifest(release.get_directory(settings.get_repository_directory()))
    )
    seed, start = manifest.training["options"]["seed"], manifest.training["test_from"] or 0
    examples = read_stored_examples(connection, manifest.window_days, demo=True)
    cases = [
        example.read()
        for example in examples
        if compute_split_position(example, seed, by_time=False) >= start
    ]
    with connect_triton() as triton:
        triton.make_ready(release, manifest)
        answered = [
            case
            for case, screening in (screen_case(case, load_rules()) for case in cases)
            if not find_abstention_reason(
                triton.score(release, case.to_json()), screening, manifest
            )
        ]
        metrics = measure_faithfulness(
            answered, lambda case: triton.score(release, case.to_json()).probabilities
        )
    return {"case": f"{release.kind}, synthetic patients", **metrics}
