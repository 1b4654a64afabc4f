"""Whether int8 answers as fp32 does on a trained release, with VNNI and BF16 and without.

The cases are new synthetic patients, each with many visits for one disease. `ratio` is the share
of answered cases that have fp32's top code.
"""

import os
from random import Random
from typing import Any
from unittest.mock import patch

import numpy as np

from aida_benchmarks.harness import start_scratch_service
from aida_benchmarks.longformer_releases import train_live_release
from aida_cli.demo.conditions import CONDITIONS
from aida_cli.demo.sized_cases import generate_case_of_length
from aida_cli.local import stack
from aida_core import settings
from aida_core.terminal import print_stderr
from aida_export.diagnosis.reference import predict_fp32_classes
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.safety.screening import screen_case
from aida_preprocess.schema.cases import Case
from aida_registry.connections import connect_triton
from aida_release.abstention import find_abstention_reason
from aida_release.manifest import read_manifest, require_diagnosis_manifest
from aida_release.steps.forecast import build_case_tensors
from aida_release.steps.prepare import open_prepare

CASES = {100: 300, 700: 200, 4096: 60, 8000: 40}  # By tokens.
PROCESSORS = {
    "as it is": {},
    "AVX2 only": {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"},  # It needs both.
}


def run() -> list[dict[str, Any]]:
    with start_scratch_service() as connection:
        release, random = train_live_release(connection, layers=3, patients=1200), Random(1)
        directory = release.get_directory(settings.get_repository_directory())
        manifest = require_diagnosis_manifest(read_manifest(directory))
        prepare = open_prepare(directory, release.kind, blended=False)

        def generate_case(tokens: int) -> Case:
            return generate_case_of_length(
                tokens,
                lambda case: int(prepare(build_case_tensors(case))["usage"][0]),
                random,
                history=True,
                conditions=[random.choice(CONDITIONS)],
            )

        print_stderr("Scoring in fp32")
        cases = {
            tokens: [generate_case(tokens) for _ in range(count)] for tokens, count in CASES.items()
        }
        expected = {
            tokens: predict_fp32_classes(directory, batch) for tokens, batch in cases.items()
        }
        rows = []
        for processor, variables in PROCESSORS.items():
            print_stderr(f"Scoring in int8, on the processor {processor}")
            stack.stop_services()
            with patch.dict(os.environ, variables):
                stack.start_services()
            with connect_triton() as triton:
                triton.make_ready(release, manifest)
                for tokens in CASES:
                    scores = [
                        triton.score(release, test_case.to_json()) for test_case in cases[tokens]
                    ]
                    matches = np.equal(
                        [case_scores.rank_classes(1)[0] for case_scores in scores], expected[tokens]
                    )
                    answered = [
                        not find_abstention_reason(
                            case_scores, screen_case(case, load_rules())[1], manifest
                        )
                        for case_scores, case in zip(scores, cases[tokens], strict=True)
                    ]
                    rows.append(
                        {
                            "case": f"{tokens} tokens, {processor}",
                            "ratio": float(matches[answered].mean()) if any(answered) else None,
                            "answered": sum(answered),
                            "cases": len(scores),
                            "same_of_all": float(matches.mean()),
                        }
                    )
    return rows
