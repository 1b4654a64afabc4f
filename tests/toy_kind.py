"""A sixth model kind, as a plugin would define it: each word votes for the codes it occurred with.

Its guarantee is declared and not calibrated, so it is fit only for tests.
"""

import json
from collections import defaultdict
from datetime import UTC, datetime

import numpy as np

from aida_preprocess.schema.cases import Case, read_case
from aida_release.kinds import STANDARD_TENSORS, ModelKind, Rpc, StepSpec, TensorSpec
from aida_release.manifest import Guarantee, Label, Limits, Manifest, Probe, compute_checksums

OUTPUTS = ["probabilities", "uncertainty", "distance", "usage", "words"]
KIND = ModelKind(
    name="word-vote",
    summary="count the words of each code's complaints",
    rpc=Rpc.PREDICT,
    steps=[
        StepSpec("count", ["case"], ["votes"], "toy_kind:load_count_step"),
        StepSpec("score", ["votes"], OUTPUTS, "toy_kind:load_score_step"),
    ],
    outputs=OUTPUTS,
    tensors=STANDARD_TENSORS | {"votes": TensorSpec("FP64", [-1])},
    trainer="toy_kind:train_model",
    evaluator="toy_kind:evaluate_release",
)


def load_count_step(release_directory):
    counts = json.loads((release_directory / "counts.json").read_bytes())

    def count_votes(tensors):
        words = read_case(tensors["case"].item()).complaints.split()
        return {"votes": np.sum([counts[word] for word in words if word in counts], 0, np.float64)}

    return count_votes


def load_score_step(release_directory):
    def score_votes(tensors):
        probabilities = tensors["votes"] / tensors["votes"].sum()
        return {
            "probabilities": probabilities,
            "uncertainty": np.array([1 - probabilities.max()]),
            "distance": np.zeros(1),
            "usage": np.array([1, 0, 0, 0], np.int32),
            "words": np.array([20.0, 1.0]),
        }

    return score_votes


def train_model(kind, options, connection):
    from aida_pipelines.cases import build_columns, read_table
    from aida_pipelines.training import TrainedModel

    examples = read_table(options.cases, build_columns(options, None)).examples
    codes = sorted({example.code for example in examples})
    counts = defaultdict(lambda: [0] * len(codes))
    for example in examples:
        for word in example.read().complaints.split():
            counts[word][codes.index(example.code)] += 1

    def write_release(directory):
        (directory / "counts.json").write_text(json.dumps(counts))
        word, votes = next(iter(counts.items()))
        probe_case = Case(complaints=word).to_json().decode()
        manifest = Manifest(
            kind=kind.name,
            created_at=datetime.now(UTC),
            synthetic=True,
            precision="fp32",
            used_inputs={"complaints"},
            classes=[Label(system=code.system, code=code.code, title="") for code in codes],
            training={"cases": len(examples)},
            probes=[Probe(case=probe_case, probabilities=[vote / sum(votes) for vote in votes])],
            checksums=compute_checksums(directory),
            limits=Limits(min_known_words=0, max_distance=None),
            guarantee=Guarantee(
                target_accuracy=0.8, confidence=0.9, threshold=0.3, cases=1, answered=1, wrong=0
            ),
            length_deciles=[1],
        )
        manifest.write(directory)
        return manifest

    return TrainedModel(write_release)


def evaluate_release(release, options):
    from aida_pipelines.cases import build_columns, read_table
    from aida_pipelines.releases import load_release

    examples = read_table(options.cases, build_columns(options, None)).examples
    with load_release(release) as (manifest, infer):
        outputs = [infer(example.read().to_json()) for example in examples]
    threshold = manifest.guarantee.threshold
    return {"coverage": np.mean([output["uncertainty"] <= threshold for output in outputs])}
