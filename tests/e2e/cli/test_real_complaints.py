"""RuMedTop3: real outpatient complaints. Trained on its train split, asked about its dev."""

import json

import numpy as np

from aida_client import PredictRequest
from aida_export.diagnosis.reference import predict_fp32_classes
from aida_preprocess.schema.cases import Case
from aida_release.manifest import read_manifest
from support import require_public_data, run_home_servers


def test_a_longformer_meets_its_target_on_real_complaints_in_int8():
    train, dev = (require_public_data(f"rumedtop3/{split}_v1.jsonl") for split in ("train", "dev"))
    rows = [json.loads(line) for line in dev.read_text("utf-8").splitlines()]
    with run_home_servers() as home:
        options = ["--text-column", "symptoms", "--layers", 2, "--target-accuracy", 0.6]
        options += ["--independent-rows", "--epochs", 2]
        release = home("train", "longformer", "--cases", train, *options, "--precision", "int8")[
            "release"
        ]
        with home.open_client() as client:
            responses = [client.predict(PredictRequest(complaints=row["symptoms"])) for row in rows]
        metrics = home("evaluate", release, "--cases", dev)
        answered = [
            (row, response.diagnosis.code)
            for row, response in zip(rows, responses, strict=True)
            if response.HasField("diagnosis")
        ]
        cases = [Case(complaints=row["symptoms"]) for row, _ in answered]
        classes = read_manifest(home.get_release_directory(release)).classes
        exact = [
            classes[top].code
            for top in predict_fp32_classes(home.get_release_directory(release), cases)
        ]

    accuracy = np.mean([row["code"] == code for row, code in answered])
    agreement = np.mean([code == other for (_, code), other in zip(answered, exact, strict=True)])
    print(f"{len(answered)=} {accuracy=:.3f} {agreement=:.4f} {metrics['hit1']=:.3f}")
    assert (metrics["cases"], metrics["coverage"]) == (848, len(answered) / 848)
    assert len(answered) >= 0.35 * 848
    assert accuracy == metrics["selective_accuracy"]
    # The guarantee bounds the true accuracy. A sample of about 450 answers has a standard error of
    # 2.3 points, so the floor lies less than one standard error below the 60% target.
    assert accuracy >= 0.58
    assert metrics["intervals"]["selective_accuracy"][1] >= 0.6
    assert metrics["hit1"] >= 0.43
    assert agreement >= 0.99
