"""A release's Longformer as a Triton step that runs several requests at once."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers import LongformerForSequenceClassification

from aida_release.longformer.runner import PackedRunner


class BatchedLongformerStep:
    def __init__(self, checkpoint: Path, device: str, output_names: Sequence[str]) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = LongformerForSequenceClassification.from_pretrained(
            checkpoint, local_files_only=True, use_safetensors=True
        )
        self._runner = PackedRunner(model, torch.device(device))
        self._output_names = output_names

    def __call__(
        self, requests: Sequence[Mapping[str, NDArray[Any]]]
    ) -> list[dict[str, NDArray[Any]]]:
        """Return each request's outputs, with one row for each of its right-padded sequences."""
        sequences = [
            token_ids[mask != 0]
            for request in requests
            for token_ids, mask in zip(request["input_ids"], request["attention_mask"], strict=True)
        ]
        logits, features = self._runner.classify(sequences)
        outputs = {"logits": logits, "features": features, "vectors": features}
        ends = np.cumsum([len(request["input_ids"]) for request in requests])
        return [
            {name: outputs[name][start:end].copy() for name in self._output_names}
            for start, end in zip([0, *ends], ends, strict=False)
        ]
