"""fp16 graphs beside their fp32 originals.

On a CPU, ONNX Runtime does most of their arithmetic in fp32. ONNX's reference evaluator rounds
every result to fp16, as a GPU does.
"""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from transformers import LongformerConfig, LongformerForSequenceClassification

from aida_export.half_precision import convert_to_fp16
from aida_export.onnx_graph import export_longformer, export_multimodal
from aida_preprocess.sequence import SLOTS, Vocabulary
from aida_release.steps.runtimes import open_network
from aida_training.longformer.network import FastLongformer
from aida_training.multimodal.network import Multimodal


def export_tiny_longformer(path, random):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LongformerConfig(
        vocab_size=50, num_hidden_layers=2, attention_window=64, initializer_range=0.2, **sizes
    )
    model = LongformerForSequenceClassification(config)
    model.longformer.embeddings.word_embeddings.weight.data *= 5000  # Its squares overflow fp16.
    export_longformer(FastLongformer(model), path)
    mask = (np.arange(300) < [[300], [2]]).astype(np.int64)  # Some queries see only padding.
    return {"input_ids": random.integers(3, 50, mask.shape), "attention_mask": mask}


def export_tiny_multimodal(path, random):
    export_multimodal(Multimodal(Vocabulary(["a", "b"], ["c", "d"]), 8, 3), path)
    return {
        **{name: random.integers(0, 3, (1, 40)) for name in ("roles", "texts")},
        **{name: random.integers(0, 3, (1, 40, SLOTS)) for name in ("categories", "labs")},
        **{name: random.standard_normal((2, 8), np.float32) for name in ("cached", "vectors")},
        "log_days": 7 * random.random((1, 40), np.float32),
    }


@pytest.mark.parametrize(
    ("export", "external"), [(export_tiny_longformer, True), (export_tiny_multimodal, False)]
)
def test_fp16_stays_close_with_fp32_inputs_and_outputs(export, external, tmp_path, monkeypatch):
    if external:
        monkeypatch.setattr("aida_export.onnx_files.MAX_INLINE_BYTES", 0)
    torch.manual_seed(0)
    inputs = export(path := tmp_path / "model.onnx", np.random.default_rng(0))
    expected = open_network(path, "onnxruntime")(inputs)
    convert_to_fp16(path)
    assert (tmp_path / "model.onnx.data").exists() == external

    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    tables = [tensor for tensor in model.graph.initializer if len(tensor.dims) > 1]
    assert onnx.TensorProto.FLOAT not in {tensor.data_type for tensor in tables}

    rounded = dict(zip(expected, ReferenceEvaluator(model).run(None, inputs), strict=True))
    for actual in (open_network(path, "onnxruntime")(inputs), rounded):
        for name, values in expected.items():
            assert actual[name].dtype == np.float32
            np.testing.assert_allclose(actual[name], values, atol=0.02)
