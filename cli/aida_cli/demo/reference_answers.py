"""A release's answers computed in this process, to compare the servers' answers with."""

import math
from collections.abc import Sequence

from aida_client import PredictResponse
from aida_core import settings
from aida_export.diagnosis.local_ensemble import Pipeline
from aida_gateway.inference.responses import build_diagnosis_response
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.safety.screening import screen_case
from aida_preprocess.schema.cases import Case
from aida_release.abstention import Scores
from aida_release.manifest import read_manifest, require_diagnosis_manifest
from aida_release.names import ReleaseName
from aida_release.steps.score import open_score

TOLERANCE = 1e-6


def compute_reference_answers(
    release: ReleaseName, texts: Sequence[str]
) -> dict[str, PredictResponse]:
    directory = release.get_directory(settings.get_repository_directory())
    manifest = require_diagnosis_manifest(read_manifest(directory))
    pipeline, score = Pipeline(directory, release.kind), open_score(directory, release.kind)
    answers = {}
    for text in texts:
        case, screening = screen_case(Case(complaints=text), load_rules())
        tensors = pipeline(case)
        scores = Scores.from_tensors(tensors | score(tensors))
        answers[text] = build_diagnosis_response(manifest, case, scores, screening)
    return answers


def is_same_answer(
    first: PredictResponse, second: PredictResponse, tolerance: float = TOLERANCE
) -> bool:
    def split_fields(response: PredictResponse) -> tuple[list[object], list[float]]:
        ranked = response.diagnosis.differential
        labels: list[object] = [response.abstention.reason, response.diagnosis.code]
        labels += [(candidate.system, candidate.code, candidate.title) for candidate in ranked]
        return labels, [response.uncertainty, *(candidate.probability for candidate in ranked)]

    (names, numbers), (other_names, other_numbers) = split_fields(first), split_fields(second)
    return names == other_names and math.dist(numbers, other_numbers) <= tolerance
