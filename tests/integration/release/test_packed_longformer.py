"""The packed forward pass and its batching, with the transformers class as the oracle."""

import copy

import numpy as np
import pytest
import torch
from transformers import LongformerConfig, LongformerForSequenceClassification

from aida_release.longformer import fusion, runner
from aida_release.longformer.network import classify_sequences
from aida_release.longformer.runner import PackedRunner, list_buckets
from aida_training.longformer import network as longformer
from aida_training.longformer.network import FastLongformer

MAX_LENGTH = 300
PADDING_ID = 1
# Around each window's reach (4 and 16), the CPU's query block (128), and a bucket's size (64).
LENGTHS = [1, 2, 5, 6, 300, 17, 18, 19, 64, 65, 128, 129, 145, 146]


@pytest.fixture(scope="module")
def reference_model():
    torch.manual_seed(0)
    config = LongformerConfig(
        vocab_size=100,
        hidden_size=48,
        num_attention_heads=3,
        intermediate_size=96,
        num_hidden_layers=4,
        attention_window=[32, 8, 32, 32],
        max_position_embeddings=MAX_LENGTH + PADDING_ID + 1,
        num_labels=5,
        initializer_range=0.2,  # Sharp attention, so that one wrong key changes the logits.
    )
    model = LongformerForSequenceClassification(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.2)
    return model


@pytest.fixture
def packed_runner(reference_model):
    return PackedRunner(copy.deepcopy(reference_model), torch.device("cpu"))


def generate_sequences(lengths):
    random = np.random.default_rng(0)
    return [random.integers(3, 99, length) for length in lengths]


def pad_sequences(sequences):
    rows = [torch.from_numpy(sequence) for sequence in sequences]
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, True, PADDING_ID)
    return input_ids, (input_ids != PADDING_ID).long()


@torch.no_grad()
def compute_expected_logits(model, sequences):
    return model(*pad_sequences(sequences)).logits.numpy()


@pytest.mark.parametrize(
    "lengths",
    [LENGTHS, [1], [64], [300], [60, 4], [3] * 7, [2] * 31, [2] * 32, [5, 40] * 35],
    ids=lambda lengths: f"{len(lengths)} sequences, {sum(lengths)} tokens",
)
def test_packed_batch_matches_transformers(reference_model, packed_runner, lengths):
    sequences = generate_sequences(lengths)
    logits, features = packed_runner.classify(sequences)
    expected = compute_expected_logits(reference_model, sequences)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
    assert features.shape == (len(lengths), 48)


def test_batch_is_split_at_the_token_limit(reference_model, monkeypatch):
    monkeypatch.setattr(runner, "MAX_BATCH_TOKENS", 256)
    sequences = generate_sequences(LENGTHS)
    logits, _ = PackedRunner(copy.deepcopy(reference_model), torch.device("cpu")).classify(
        sequences
    )
    expected = compute_expected_logits(reference_model, sequences)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


@torch.compiler.set_stance("force_eager")
@torch.no_grad()
def test_fused_layers_match_transformers(reference_model):
    fusion.fuse_layers(model := copy.deepcopy(reference_model))
    sequences = generate_sequences([100, 30])
    layout = fusion.FusedPackedLayout(torch.tensor([0, 100, 130], dtype=torch.int32), 130, 100)
    logits, _ = classify_sequences(model, torch.from_numpy(np.concatenate(sequences)), layout)
    expected = compute_expected_logits(reference_model, sequences)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


def test_overflow_in_one_sequence_leaves_the_others_unchanged(reference_model):
    model = copy.deepcopy(reference_model)
    model.longformer.embeddings.word_embeddings.weight.data[99] = torch.inf
    first, last = generate_sequences([20, 30])
    logits, _ = PackedRunner(model, torch.device("cpu")).classify([first, np.array([5, 99]), last])
    expected = compute_expected_logits(reference_model, [first, last])
    np.testing.assert_allclose(logits[[0, 2]], expected, atol=1e-4, rtol=0)
    assert np.isnan(logits[1]).all()


@pytest.mark.parametrize("sequence", [[], [5] * (MAX_LENGTH + 1), [5, 100], [5, -1]])
def test_out_of_range_input_is_rejected(packed_runner, sequence):
    with pytest.raises(ValueError, match="input_ids"):
        packed_runner.classify([np.array(sequence, np.int64)])


@pytest.mark.parametrize("max_length", [16, 128, 300, 4096, 8192, 40_000])
def test_every_batch_has_a_bucket_whose_filler_fits_the_position_table(max_length):
    buckets = list_buckets(max_length)
    for sequence_count in (1, 2, 7, 8, 31):
        sizes = np.array([b.token_count for b in buckets if b.slot_count > sequence_count])
        totals = np.arange(1, min(sequence_count * max_length, buckets[-1].token_count) + 1)
        assert (sizes[np.searchsorted(sizes, totals)] - totals).max() < max_length


def test_packed_gradients_match_transformers(reference_model, monkeypatch):
    monkeypatch.setattr(longformer, "should_pack", lambda _: True)
    inputs = pad_sequences(generate_sequences([200, 3, 18, 70]))
    weights = list(reference_model.parameters())
    expected, actual = (
        torch.autograd.grad(network(*inputs)[0].square().sum(), weights, materialize_grads=True)
        for network in (reference_model, FastLongformer(reference_model))
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_packed_token_states_equal_padded_ones(reference_model, monkeypatch):
    input_ids, attention_mask = pad_sequences(generate_sequences([40, 3, 150]))
    expected = FastLongformer(reference_model).encode_hidden_states(input_ids, attention_mask)
    monkeypatch.setattr(longformer, "should_pack", lambda _: True)
    actual = FastLongformer(reference_model).encode_hidden_states(input_ids, attention_mask)
    torch.testing.assert_close(actual, expected * attention_mask[:, :, None], atol=1e-4, rtol=0)
