import os
import shutil

import pytest
import torch
import transformers

from aida_core.errors import InvalidInputError
from aida_export.onnx_graph import save_checkpoint
from aida_preprocess.text.tokenization import TokenRules
from aida_training.longformer.conversion import convert_to_longformer, load_encoder
from aida_training.longformer.embeddings import limit_trainable_rows
from aida_training.longformer.network import FastLongformer

RULES = TokenRules(8192, first_id=0, separator_id=2, padding_id=1, unknown_id=3)
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}


def build_encoder(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, intermediate_size=64, **SIZES)
    return transformers.AutoModel.from_config(config).eval()


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_within_the_window_a_converted_encoder_computes_what_it_did(family):
    original, ids = build_encoder(family), torch.randint(4, 50, (2, 200))
    network = FastLongformer(convert_to_longformer(original, RULES, ["a", "b"])).eval()
    with torch.no_grad():
        expected = original(ids, output_hidden_states=True).hidden_states[-2]
        torch.testing.assert_close(
            network.encode_hidden_states(ids, torch.ones_like(ids)), expected
        )


def test_a_converted_model_is_a_transformers_checkpoint_of_8192_tokens(tmp_path):
    network = FastLongformer(convert_to_longformer(build_encoder("bert"), RULES, ["a", "b"])).eval()
    network.model.save_pretrained(tmp_path)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).eval()
    again = FastLongformer(convert_to_longformer(reference.longformer, RULES, ["c", "d"])).eval()
    ids = torch.randint(4, 50, (1, 8192))
    with torch.no_grad():
        logits, features = network(ids, torch.ones_like(ids))
        torch.testing.assert_close(logits, reference(ids).logits)
        torch.testing.assert_close(again.extract_features(ids, torch.ones_like(ids)), features)


def test_checkpoint_file_modes_follow_the_umask(tmp_path):
    previous_umask = os.umask(0o022)
    try:
        save_checkpoint(build_encoder("bert"), tmp_path)
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o644


def test_only_shared_token_embeddings_are_trained():
    network = FastLongformer(convert_to_longformer(build_encoder("bert"), RULES, ["a", "b"]))
    embeddings, ids = network.model.longformer.embeddings, torch.tensor([[0, 7, 8, 2]])
    before = embeddings.word_embeddings.weight.detach().clone()
    with limit_trainable_rows(embeddings, torch.tensor([7])):
        network(ids, torch.ones_like(ids))[0].sum().backward()
        torch.optim.SGD(network.parameters(), 1).step()
    assert (embeddings.word_embeddings.weight != before).any(dim=1).nonzero().tolist() == [[7]]


def test_another_family_is_refused(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(InvalidInputError, match="gpt2, not one of"):
        load_encoder(str(tmp_path))


def test_a_cached_encoder_is_loaded_with_no_connection(tiny_encoder, tmp_path, monkeypatch):
    attempts = []

    def reject_connection(*arguments, **_):
        attempts.append(arguments)
        raise OSError

    cached, commit = tmp_path / "models--some--encoder", "0" * 40
    shutil.copytree(tiny_encoder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("socket.getaddrinfo", reject_connection)
    monkeypatch.setattr("socket.socket.connect", reject_connection)
    model, tokenizer = load_encoder("some/encoder")
    assert (model.config.vocab_size, attempts) == (len(tokenizer), [])
