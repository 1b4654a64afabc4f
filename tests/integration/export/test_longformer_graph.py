"""The fast pass and its ONNX graph, with the transformers class as the oracle."""

import copy
import shutil

import numpy as np
import pytest
import torch
from onnxscript import ir
from transformers import LongformerConfig, LongformerForSequenceClassification

from aida_export.onnx_files import save_model
from aida_export.onnx_graph import export_longformer
from aida_export.quantization import quantize
from aida_release.steps.runtimes import import_onnxruntime, open_network
from aida_training.longformer.network import FastLongformer

EDGES = (128, 256, 384, 512, 640, 768, 1024, 4096)
LENGTHS = [2, 3, *(edge + step for edge in EDGES for step in (-1, 0, 1, 2)), 8191, 8192]


@pytest.fixture(scope="module")
def stock():
    torch.manual_seed(0)
    config = LongformerConfig(
        vocab_size=100,
        hidden_size=48,
        num_attention_heads=3,
        intermediate_size=96,
        num_hidden_layers=4,
        attention_window=[512, 64, 512, 512],
        max_position_embeddings=8194,
        num_labels=5,
        initializer_range=0.2,  # Sharp attention, so that one wrong key shows.
    )
    model = LongformerForSequenceClassification(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.2)
    return model


@pytest.fixture(scope="module")
def path(stock, tmp_path_factory):
    export_longformer(FastLongformer(stock), path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    return path


@pytest.fixture(scope="module")
def graph(path):
    return open_network(path, "onnxruntime")


def make_batch(*lengths):
    ids = np.ones((len(lengths), max(lengths)), np.int64)
    for row, length in zip(ids, lengths, strict=True):
        row[:length] = np.random.default_rng(length).integers(3, 100, length)
    return {"input_ids": ids, "attention_mask": (ids != 1).astype(np.int64)}


def to_torch(inputs):
    return {name: torch.from_numpy(array) for name, array in inputs.items()}


@pytest.mark.parametrize("length", LENGTHS)
def test_one_graph_matches_transformers_at_every_edge(stock, graph, length):
    with torch.no_grad():
        expected = stock(**to_torch(make_batch(length))).logits
    np.testing.assert_allclose(graph(make_batch(length))["logits"], expected, atol=1e-4, rtol=0)


def test_an_answer_in_a_mixed_batch_equals_the_answer_alone(graph):
    lengths = (2, 1500, 129, 700)
    alone = np.concatenate([graph(make_batch(length))["logits"] for length in lengths])
    np.testing.assert_allclose(graph(make_batch(*lengths))["logits"], alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_match_transformers(stock, training, monkeypatch):
    for layer in stock.longformer.encoder.layer:  # Only the attention, or dropout would differ.
        monkeypatch.setattr(layer.attention.self, "training", training)
        monkeypatch.setattr(layer.attention.self, "dropout", 0.0)
    inputs, table = (
        to_torch(make_batch(700, 300)),
        stock.longformer.embeddings.word_embeddings.weight,
    )
    [expected] = torch.autograd.grad(stock(**inputs).logits.square().sum(), table)
    [actual] = torch.autograd.grad(FastLongformer(stock)(**inputs)[0].square().sum(), table)
    torch.testing.assert_close(actual, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)


def test_recomputed_activations_give_the_same_gradients_and_store_less(stock, monkeypatch):
    network, inputs = FastLongformer(copy.deepcopy(stock)).train(), to_torch(make_batch(700))
    table = network.model.longformer.embeddings.word_embeddings.weight

    def compute_gradient(max_stored_tokens):
        monkeypatch.setattr("aida_release.longformer.network.MAX_STORED_TOKENS", max_stored_tokens)
        stored_sizes = []

        def record_size(tensor):
            stored_sizes.append(tensor.numel())
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            loss = network(**inputs)[0].square().sum()
        return torch.autograd.grad(loss, table)[0], sum(stored_sizes)

    (expected, full_size), (actual, size) = compute_gradient(700), compute_gradient(699)
    torch.testing.assert_close(actual, expected)
    assert size < full_size / 5


@pytest.mark.parametrize("external_int8", [False, True])
def test_external_data_is_quantized_like_inline_weights(path, external_int8, tmp_path, monkeypatch):
    samples = [make_batch(100), make_batch(150)]
    quantize(path, expected_path := tmp_path / "expected.onnx", samples)
    source, target = tmp_path / "fp32" / "model.onnx", tmp_path / "int8" / "model.onnx"
    save_model(ir.load(path), source, max_inline_bytes=0)
    assert source.with_suffix(".onnx.data").exists()
    if external_int8:
        monkeypatch.setattr("aida_export.quantization.MAX_INLINE_INT8_BYTES", 0)
    quantize(source, target, samples)
    shutil.rmtree(source.parent)

    assert target.with_suffix(".onnx.data").exists() == external_int8
    actual, expected = (
        open_network(model_path, "onnxruntime")(make_batch(50))["logits"]
        for model_path in (target, expected_path)
    )
    np.testing.assert_array_equal(actual, expected)


def test_the_graph_names_no_path_of_the_machine_that_made_it(path):
    assert b"longformer.py" not in path.read_bytes()


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_int8_stays_close_at_lengths_that_it_was_not_calibrated_on(path, graph, backend, tmp_path):
    quantize(path, tmp_path / "int8.onnx", [make_batch(length) for length in range(100, 400, 10)])
    quantized = open_network(tmp_path / "int8.onnx", backend)
    for length in (50, 700, 3000):
        actual, expected = (
            network(make_batch(length))["features"][0] for network in (quantized, graph)
        )
        assert np.corrcoef(actual, expected)[0, 1] > 0.98


def test_fusion_patterns_keep_the_outputs_and_let_onnxruntime_fuse_gelu(
    path, tmp_path, monkeypatch
):
    quantize(path, rewritten_path := tmp_path / "rewritten.onnx", [make_batch(100)])
    monkeypatch.setattr("aida_export.quantization.rewrite_for_fusion", lambda model: None)
    quantize(path, original_path := tmp_path / "original.onnx", [make_batch(100)])
    assert len(ir.load(rewritten_path).graph) < len(ir.load(original_path).graph)

    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(optimized_path := tmp_path / "optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    [actual] = onnxruntime.InferenceSession(rewritten_path, options).run(["logits"], make_batch(20))
    assert [node.op_type for node in ir.load(optimized_path).graph].count("BiasGelu") == 4
    expected = open_network(original_path, "onnxruntime")(make_batch(20))["logits"]
    # A float rounding difference can move an activation by one int8 step.
    np.testing.assert_allclose(actual, expected, atol=0.02, rtol=0)
