"""`aida perf-input`: synthetic perf_analyzer cases with a release's length distribution."""

import json
import shlex
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np

from aida_cli.demo.sized_cases import generate_case_of_length
from aida_cli.output import print_result
from aida_core import settings
from aida_export.probes import build_forecast_probe
from aida_gateway.inference.release_router import ReleaseRouter
from aida_history.database.connections import connect
from aida_preprocess.knowledge.files import read_knowledge_base
from aida_preprocess.knowledge.query import Answer, Query
from aida_preprocess.next_visit.tensors import VisitVocabulary
from aida_preprocess.schema.cases import Case
from aida_registry.connections import open_rollout
from aida_release.bayesian.differential import KNOWLEDGE_FILE, Differential
from aida_release.kinds import Rpc, get_kind, list_kinds
from aida_release.manifest import read_manifest, require_diagnosis_manifest
from aida_release.names import ReleaseName
from aida_release.steps.forecast import build_case_tensors
from aida_release.triton.ensembles import load_step

MAX_QUESTIONS = 20

Cases = Iterator[tuple[bytes, int]]
"""An infinite iterator of serialized cases and their lengths."""


def write_perf_input(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection, open_rollout(connection) as rollout:
        if arguments.release:
            release = ReleaseName.parse(arguments.release, "--release")
        else:
            router = ReleaseRouter()
            live = {route.kind for route in router.get_live_manifests(connection)}
            kinds = list_kinds(None if live.isdisjoint(list_kinds(Rpc.PREDICT)) else Rpc.PREDICT)
            release = router.select_release(connection, "", kinds).release
        rollout.fleet.verify(release, rollout.register(release), require_all=False)
    lengths = write_input(arguments.file, release, arguments.count)
    command = build_analyzer_command(release, arguments.file)
    result = {"file": str(arguments.file), "release": str(release), "lengths": lengths}
    text = f"Wrote {len(lengths)} cases, {min(lengths)} to {max(lengths)} long. Run:\n  {command}"
    print_result(arguments, result | {"command": command}, text)


def build_analyzer_command(release: ReleaseName, path: Path) -> str:
    return (
        f"perf_analyzer -m {release.ensemble} -i grpc -u {settings.get_triton_address()}"
        f" --input-data {shlex.quote(str(path))} --concurrency-range 1:2 --percentile 95"
    )


def write_input(path: Path, release: ReleaseName, count: int) -> list[int]:
    """Write `count` cases to `path`. Return their lengths in the kind's unit, such as tokens."""
    generators = {
        Rpc.PREDICT: _generate_diagnosis_cases,
        Rpc.FORECAST: _generate_forecast_cases,
        Rpc.DIFFERENTIAL: _generate_differential_cases,
    }
    generate_cases = generators[get_kind(release.kind).rpc]
    cases = list(
        islice(
            generate_cases(release.get_directory(settings.get_repository_directory()), Random(0)),
            count,
        )
    )
    path.write_text(json.dumps({"data": [{"case": [case.decode()]} for case, _ in cases]}), "utf-8")
    return [length for _, length in cases]


def _generate_diagnosis_cases(directory: Path, random: Random) -> Cases:
    manifest, prepare = (
        require_diagnosis_manifest(read_manifest(directory)),
        load_step(directory, "prepare"),
    )
    history = get_kind(manifest.kind).has_network and "history" in manifest.used_inputs

    def measure_length(case: Case) -> int:
        return int(prepare(build_case_tensors(case))["usage"][0])

    for target_length in _sample_lengths(manifest.length_deciles, random):
        case = generate_case_of_length(target_length, measure_length, random, history=history)
        yield case.to_json(), measure_length(case)


def _generate_forecast_cases(directory: Path, random: Random) -> Cases:
    classes = VisitVocabulary.load(directory).classes
    for visits in map(
        round, _sample_lengths(read_manifest(directory).training["visit_deciles"], random)
    ):
        yield build_forecast_probe(random.sample(classes, len(classes)), visits).to_json(), visits


def _generate_differential_cases(directory: Path, random: Random) -> Cases:
    """Yield each step of simulated interviews, with answers sampled from the knowledge base."""
    model = Differential(read_knowledge_base(directory / KNOWLEDGE_FILE))
    while True:
        disease, query = random.choice(list(model.base.diseases)), Query(findings=[])
        for question_count in range(MAX_QUESTIONS + 1):
            yield query.model_dump_json(exclude_defaults=True).encode(), question_count
            result = model(query)[1]
            if checklist := result["danger_questions"]:
                query.findings.extend(
                    Answer(name=item["name"], state="absent") for item in checklist
                )
                continue
            if not (question := result.get("next_question")):
                break
            finding = model.base.findings[question["name"]]
            is_present = random.random() < finding.chance.get(disease, finding.usual)
            query.findings.append(
                Answer(name=question["name"], state="present" if is_present else "absent")
            )


def _sample_lengths(deciles: list[int], random: Random) -> Iterator[float]:
    """Sample lengths by interpolating between `deciles`."""
    while True:
        yield float(np.interp(random.uniform(0, len(deciles) - 1), range(len(deciles)), deciles))
