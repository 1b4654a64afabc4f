"""Predictions from a longformer release's fp32 checkpoint, to compare its int8 network with."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import LongformerForSequenceClassification

from aida_preprocess.schema.cases import Case
from aida_release.steps.forecast import build_case_tensors
from aida_release.steps.prepare import open_prepare
from aida_release.steps.score import Blend
from aida_training.longformer.network import FastLongformer


def predict_fp32_classes(release_directory: Path, cases: Sequence[Case]) -> list[int]:
    """Return each case's top class index, with the checkpoint in place of the exported network."""
    model = LongformerForSequenceClassification.from_pretrained(release_directory / "checkpoint")
    network = torch.inference_mode()(FastLongformer(model))
    prepare = open_prepare(release_directory, "longformer", blended=True)
    blend = Blend.load(release_directory)

    def predict_class(case: Case) -> int:
        tensors = prepare(build_case_tensors(case))
        logits, _ = network(
            *(torch.from_numpy(tensors[name]) for name in ("input_ids", "attention_mask"))
        )
        return int(blend.compute_probabilities(tensors | {"logits": logits.numpy()}).argmax())

    return [predict_class(case) for case in cases]
