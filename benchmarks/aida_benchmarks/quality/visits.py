"""The lexical kind on real outpatient visits: RuMedPrime by patient, and RuMedTop3."""

import csv
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from aida_benchmarks.harness import get_data_directory, start_scratch_service
from aida_core import settings
from aida_evaluation.diagnosis.metrics import compute_hits, list_patients, summarize
from aida_evaluation.diagnosis.results import Result, run_cases
from aida_history.datasets.case_tables import Columns, read_case_table
from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_pipelines.options import DiagnosisOptions
from aida_pipelines.training import train
from aida_preprocess.safety.rules import load_rules
from aida_registry.connections import keep_loaded, open_rollout
from aida_release.abstention import Reason, compute_min_probability
from aida_release.intervals import compute_difference_interval
from aida_release.manifest import Manifest, require_diagnosis_manifest
from aida_release.names import ReleaseName
from aida_release.threshold import Outcomes, certify_outcomes

SOURCES = {
    "rumedprime": "zenodo.org/records/5765873 as visits.tsv, and its mapping.toml",
    "rumedtop3": "data/RuMedTop3 of github.com/sb-ai-lab/MedBench",
}
RESAMPLE_COUNT = 200
TOP3_TARGET = 0.65
_FIGURES = ("hit1", "hit3", "coverage", "selective_accuracy", "shortlist_coverage")


def run() -> list[dict[str, Any]]:
    data_directory = get_data_directory(SOURCES)
    with start_scratch_service():
        return [
            measure_longitudinal_visits(data_directory / "rumedprime"),
            measure_complaints(data_directory / "rumedtop3"),
        ]


def measure_longitudinal_visits(directory: Path) -> dict[str, Any]:
    """Train before a fifth of the patients is loaded. `ratio` is with history against without."""
    with (directory / "visits.tsv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))

    def ingest_rows(*, held_out: bool) -> None:
        path = settings.get_home_directory() / f"visits-{held_out}.tsv"
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t")
            writer.writeheader()
            writer.writerows(row for row in rows if is_held_out(row["new_patient_id"]) == held_out)
        command = ["ingest", str(path), "--mapping", str(directory / "mapping.toml")]
        subprocess.run([sys.executable, "-m", "aida_cli", *command], check=True, stdout=sys.stderr)

    ingest_rows(held_out=False)
    release, cpu_seconds = train_lexical(DiagnosisOptions())
    ingest_rows(held_out=True)
    with open_rollout() as rollout:
        manifest = require_diagnosis_manifest(rollout.register(release))
        examples = [
            example
            for example in read_stored_examples(
                rollout.connection, manifest.window_days, demo=False
            )
            if is_held_out(example.patient.partition("|")[2])
        ]
        with keep_loaded(rollout, {release: manifest}) as triton:
            score = partial(run_cases, triton, release, manifest, load_rules())
            results = score(examples)
            returning = [result for result in results if result.is_returning]
            without_history = score(
                [result.example for result in returning],
                "Without history",
                lambda case: replace(case, history=[]),
            )
    with_hits, without_hits = compute_hits(returning, 1), compute_hits(without_history, 1)
    return {
        "case": "RuMedPrime, unseen patients",
        "ratio": sum(with_hits) / sum(without_hits),
        "training_cpu_seconds": cpu_seconds,
        "history_gain": compute_difference_interval(
            with_hits, without_hits, list_patients(returning)
        )._asdict(),
        **select_figures(results, manifest),
    }


def measure_complaints(directory: Path) -> dict[str, Any]:
    """`ratio` is the 10th percentile of coverage over resampled splits, against the median."""
    release, cpu_seconds = train_lexical(
        DiagnosisOptions(
            cases=directory / "train_v1.jsonl",
            text_column="symptoms",
            independent_rows=True,
            target_accuracy=TOP3_TARGET,
        )
    )
    examples = read_case_table(directory / "dev_v1.jsonl", Columns(text="symptoms")).examples
    with open_rollout() as rollout:
        manifest = require_diagnosis_manifest(rollout.register(release))
        with keep_loaded(rollout, {release: manifest}) as triton:
            results = run_cases(triton, release, manifest, load_rules(), examples)
    low, median = np.quantile(compute_resampled_coverages(results), [0.1, 0.5]).tolist()
    return {
        "case": "RuMedTop3 dev",
        "ratio": low / median,
        "training_cpu_seconds": cpu_seconds,
        "coverage_10th_percentile": low,
        "coverage_median": median,
        **select_figures(results, manifest),
    }


def is_held_out(patient_id: str) -> bool:
    return int(sha256(f"holdout {patient_id}".encode()).hexdigest(), 16) % 5 == 0


def train_lexical(options: DiagnosisOptions) -> tuple[ReleaseName, float]:
    """Return the new release, and the CPU seconds that this process spent on it."""
    start = time.process_time()
    result = train("lexical", options)
    assert result
    return result.release, time.process_time() - start


def select_figures(results: list[Result], manifest: Manifest) -> dict[str, Any]:
    figures = summarize(results, manifest)
    names = ("cases", *_FIGURES, "shortlist_accuracy", "alert_rate", "intervals")
    return {name: figures[name] for name in (*names, "shortlists", "returning", "first_visit")}


def compute_resampled_coverages(results: list[Result]) -> list[float]:
    """Return the coverage of `results` under thresholds certified on random splits of them.

    As with `--holdout` for a network, a third tunes and the rest calibrates.
    """
    is_eligible = [
        result.abstention in (None, Reason.UNCERTAIN)
        and result.probability >= compute_min_probability(TOP3_TARGET)
        for result in results
    ]
    uncertainty = np.where(is_eligible, [result.uncertainty for result in results], np.inf)
    correct, random = np.array(compute_hits(results, 1)), np.random.default_rng(0)
    coverages = []
    for _ in range(RESAMPLE_COUNT):
        tuning, calibration = (
            Outcomes(uncertainty[part], correct[part])
            for part in np.split(random.permutation(len(results)), [len(results) // 3])
        )
        threshold = certify_outcomes(tuning, calibration, TOP3_TARGET, 0.9).threshold
        coverages.append(0.0 if threshold is None else float(np.mean(uncertainty <= threshold)))
    return coverages
