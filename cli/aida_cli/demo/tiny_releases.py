"""Synthetic releases that take a second to make, for what tests the serving and not the model.

They have a longformer's steps and are calibrated like any other. The ONNX network in the middle
is a logistic regression over the tokens.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import onnx
from sklearn.linear_model import LogisticRegression
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS
from aida_export.diagnosis.builder import finalize_release, write_model
from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import Code
from aida_preprocess.text.tokenization import CaseTokenizer, TokenRules
from aida_registry.connections import open_rollout
from aida_release.manifest import Manifest
from aida_release.names import ReleaseName
from aida_release.steps.prepare import PREPARE
from aida_training.data.plan import make_plan
from aida_training.data.preprocessing import fit_preprocessing
from aida_training.options import Options

CASE_COUNT = 700
_SPECIAL_TOKENS = ("[CLS]", "[SEP]", "[PAD]", "[UNK]")
_GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
tokens (int64[batch, length] input_ids, int64[batch, length] attention_mask)
    => (float[batch, {classes}] logits, float[batch, {classes}] features)
    <int64[1] along = {{1}}> {{
    vectors = Gather(weights, input_ids)
    features = ReduceSum<keepdims = 0>(vectors, along)
    logits = Add(features, bias)
}}"""


def build_tiny_release(variant: int = 0) -> ReleaseName:
    """Build and register a release in the configured repository, without loading it."""
    with open_rollout(triton=False) as rollout:
        return rollout.build(partial(write_tiny_release, variant=variant))


def sample_complaint_texts(count: int, seed: int = 0) -> list[str]:
    """Sample complaints of diseases that all variants know, and of some that few know."""
    random = Random(f"asked {seed}")
    return [
        generate_complaints(condition, random)
        for condition in random.choices(CONDITIONS[-10:], k=count)
    ]


def write_tiny_release(directory: Path, variant: int = 0) -> Manifest:
    """Variants 0 to 4 differ in vocabulary, in their classes and their order, and in target."""
    random = Random(variant)
    conditions = random.choices(CONDITIONS[-6 - variant % 5 :], k=CASE_COUNT)
    texts = [generate_complaints(condition, random) for condition in conditions]
    examples = [
        Example(str(number), Code("icd-10", condition.code), partial(Case, complaints=text))
        for number, (condition, text) in enumerate(zip(conditions, texts, strict=True))
    ]
    target = (80 - 2 * (variant % 5)) / 100
    options = Options(kind="longformer", precision="fp32", target_accuracy=target)
    plan = make_plan(examples, None, options, stored=False)
    preprocessor = fit_preprocessing(plan)
    write_model(directory, preprocessor, None)

    word_tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    word_tokenizer.normalizer, word_tokenizer.pre_tokenizer = (
        normalizers.Lowercase(),
        pre_tokenizers.Whitespace(),
    )
    trainer = trainers.WordLevelTrainer(special_tokens=list(_SPECIAL_TOKENS), show_progress=False)
    word_tokenizer.train_from_iterator(
        [example.read().complaints for example in plan.splits.train], trainer
    )
    ids = dict(zip(("first_id", "separator_id", "padding_id", "unknown_id"), range(4), strict=True))
    tokenizer = CaseTokenizer(word_tokenizer, TokenRules(options.max_tokens, **ids))
    tokenizer.save(directory / PREPARE)
    tokens = [
        tokenizer.encode(example.read(), preprocessor.bins).ids for example in plan.splits.train
    ]
    network = _fit_network(
        tokens, plan.encode_labels(plan.splits.train).tolist(), word_tokenizer.get_vocab_size()
    )
    (directory / "network").mkdir()
    onnx.save(network, directory / "network" / "model.onnx")
    return finalize_release(
        directory, plan, preprocessor, synthetic=True, notes={"title": "bag of tokens"}
    )


def _fit_network(
    tokens: Sequence[Sequence[int]], labels: list[int], vocabulary_size: int
) -> onnx.ModelProto:
    counts = [np.bincount(token_ids, minlength=vocabulary_size) for token_ids in tokens]
    classifier = LogisticRegression(max_iter=1000).fit(counts, labels)
    model = onnx.parser.parse_model(_GRAPH.format(classes=len(classifier.classes_)))
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(values.astype(np.float32), name)
        for name, values in (("weights", classifier.coef_.T), ("bias", classifier.intercept_))
    )
    return model
