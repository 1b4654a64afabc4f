from hashlib import blake2b

from aida_export.diagnosis.builder import _hash_text_encoder

CHECKSUMS = {"encoder/model.onnx": "a", "prepare/tokenizer.json": "b", "prepare/rules.json": "c"}


def test_encoders_that_differ_only_in_external_data_do_not_share_cached_embeddings():
    first, second = (CHECKSUMS | {"encoder/model.onnx.data": checksum} for checksum in "de")
    assert _hash_text_encoder(first) != _hash_text_encoder(second)


def test_an_encoder_with_inline_weights_is_named_by_its_three_files():
    assert _hash_text_encoder(CHECKSUMS) == blake2b(b"abc", digest_size=8).hexdigest()
