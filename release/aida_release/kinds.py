"""The model kinds. Code elsewhere reads a kind's fields and never compares its name.

Code is referenced by `module:function` strings, so this module imports only the standard library.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from typing import Literal, NamedTuple

from aida_core.errors import InvalidInputError

ENTRY_POINT_GROUP = "aida.model_kinds"
CHECKPOINT_DIRECTORY = "checkpoint"
KIND_NAME_PATTERN = "[a-z-]+"

Precision = Literal["fp32", "fp16", "int8"]


class Rpc(StrEnum):
    """The RPC that a kind answers, which also selects its training options."""

    PREDICT = "Predict"
    FORECAST = "ForecastNextVisit"
    DIFFERENTIAL = "Differential"


class TensorSpec(NamedTuple):
    data_type: str  # Triton's name without `TYPE_`.
    dims: Sequence[int]


class StepSpec(NamedTuple):
    name: str  # Lowercase letters. Also the release's subdirectory for its files.
    inputs: list[str]
    outputs: list[str]
    loader: str = ""  # `(release_directory) -> Step`. If empty, the step is `NAME/model.onnx`.
    backend: str = "python"  # `get_ensemble_steps` sets an ONNX step's.


class BatchedStep(NamedTuple):
    """The step that a GPU server runs in PyTorch behind the dynamic batcher."""

    name: str
    checkpoint: str  # A directory within the release.


LEXICAL_OUTPUTS = ["lexical_logits", "chapter_logits"]
STANDARD_TENSORS = {
    name: TensorSpec(data_type, dims)
    for names, data_type, dims in (
        ("case baseline cache to_store result", "STRING", [1]),
        ("input_ids attention_mask roles texts", "INT64", [-1, -1]),
        ("categories labs visit_codes", "INT64", [-1, -1, -1]),
        ("log_days cached vectors features person gap_logits", "FP32", [-1, -1]),
        ("logits lexical_logits chapter_logits", "FP32", [-1, -1]),
        ("visit_times own_codes code_logits", "FP32", [-1, -1, -1]),
        ("usage", "INT32", [4]),
        ("words", "FP64", [2]),
        ("probabilities standing", "FP64", [-1]),
        ("uncertainty distance gap_days", "FP64", [1]),
    )
    for name in names.split()
}


@dataclass(frozen=True, kw_only=True)
class ModelKind:
    name: str
    summary: str  # For `aida train --help`.
    rpc: Rpc
    steps: Sequence[StepSpec]
    outputs: Sequence[str]  # Of the ensemble.
    tensors: Mapping[str, TensorSpec]
    trainer: str  # `(kind, options, connection) -> TrainedModel | None`.
    evaluator: str  # `(release, options) -> dict`, the metrics.
    precisions: Sequence[Precision] = ("fp32",)
    network_input: Literal["tokens", "events", "visits"] | None = None
    batched_step: BatchedStep | None = None

    @property
    def has_network(self) -> bool:
        return self.network_input is not None


_TOKENS = ["input_ids", "attention_mask"]
_EVENTS = ["roles", "log_days", "categories", "labs", "texts", "cached"]
_VISITS = ["visit_codes", "visit_times", "person", "own_codes"]
_NETWORK_OUTPUTS = ["logits", "features"]
_PREPARE = StepSpec(
    "prepare",
    ["case", "baseline"],
    ["usage", "words", *LEXICAL_OUTPUTS],
    "aida_release.steps.prepare:load_prepare_step",
)
_SCORE = StepSpec(
    "score",
    [*LEXICAL_OUTPUTS, *_NETWORK_OUTPUTS],
    ["probabilities", "uncertainty", "distance"],
    "aida_release.steps.score:load_score_step",
)

_LEXICAL = ModelKind(
    name="lexical",
    summary="learn to diagnose a visit",
    rpc=Rpc.PREDICT,
    steps=[_PREPARE, _SCORE._replace(inputs=LEXICAL_OUTPUTS)],
    outputs=[*_SCORE.outputs, "usage", "words", "lexical_logits"],
    tensors=STANDARD_TENSORS,
    trainer="aida_pipelines.diagnosis_training:train_model",
    evaluator="aida_pipelines.diagnosis_evaluation:evaluate_release",
)
_LONGFORMER = replace(
    _LEXICAL,
    name="longformer",
    steps=[
        _PREPARE._replace(outputs=[*_PREPARE.outputs, *_TOKENS]),
        StepSpec("network", _TOKENS, _NETWORK_OUTPUTS),
        _SCORE,
    ],
    outputs=[*_LEXICAL.outputs, "logits"],
    precisions=("fp32", "fp16", "int8"),
    network_input="tokens",
    batched_step=BatchedStep("network", CHECKPOINT_DIRECTORY),
)
_MULTIMODAL = replace(
    _LEXICAL,
    name="multimodal",
    steps=[
        _PREPARE._replace(
            inputs=[*_PREPARE.inputs, "cache"],
            outputs=[*_PREPARE.outputs, *_TOKENS, *_EVENTS, "to_store"],
        ),
        StepSpec("encoder", _TOKENS, ["vectors"]),
        StepSpec("network", [*_EVENTS, "vectors"], _NETWORK_OUTPUTS),
        _SCORE,
    ],
    outputs=[*_LEXICAL.outputs, "logits", "vectors", "to_store"],
    precisions=("fp32", "fp16"),
    network_input="events",
    batched_step=BatchedStep("encoder", f"encoder/{CHECKPOINT_DIRECTORY}"),
)
_NEXT_VISIT = ModelKind(
    name="next-visit",
    summary="learn from the stored visits",
    rpc=Rpc.FORECAST,
    steps=[
        StepSpec(
            "prepare",
            ["case"],
            [*_VISITS, "standing"],
            "aida_release.steps.forecast:open_visits_prepare",
        ),
        StepSpec("network", _VISITS, ["code_logits", "gap_logits"]),
        StepSpec(
            "score",
            ["own_codes", "standing", "code_logits", "gap_logits"],
            ["probabilities", "gap_days", "result"],
            "aida_release.steps.forecast:open_visits_score",
        ),
    ],
    outputs=["probabilities", "gap_days", "result"],
    tensors=STANDARD_TENSORS,
    trainer="aida_pipelines.next_visit:train_model",
    evaluator="aida_pipelines.next_visit:evaluate_release",
    network_input="visits",
)
_BAYESIAN = ModelKind(
    name="bayesian",
    summary="release a knowledge base; needs no data",
    rpc=Rpc.DIFFERENTIAL,
    steps=[
        StepSpec(
            "reason",
            ["case"],
            ["probabilities", "result"],
            "aida_release.bayesian.differential:open_differential",
        )
    ],
    outputs=["probabilities", "result"],
    tensors=STANDARD_TENSORS,
    trainer="aida_pipelines.bayesian:train_model",
    evaluator="aida_pipelines.bayesian:evaluate_release",
)


@cache
def load_kinds() -> Mapping[str, ModelKind]:
    """Return the built-in kinds and then the installed plugins', in order of precedence."""
    from importlib.metadata import entry_points  # Slow to import.

    kinds = {
        kind.name: kind for kind in (_LONGFORMER, _MULTIMODAL, _LEXICAL, _NEXT_VISIT, _BAYESIAN)
    }
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda item: item.name):
        kind: ModelKind = entry_point.load()
        if kind.name in kinds or not re.fullmatch(KIND_NAME_PATTERN, kind.name):
            raise InvalidInputError(
                f"{entry_point.value}: kind name {kind.name!r} must be unique and match"
                f" {KIND_NAME_PATTERN}"
            )
        kinds[kind.name] = kind
    return kinds


def get_kind(name: str) -> ModelKind:
    """Return the kind called `name`, or raise InvalidInputError."""
    if name not in load_kinds():  # The message omits `name`, which a request may have supplied.
        raise InvalidInputError(f"kind: must be one of {', '.join(load_kinds())}, with no version")
    return load_kinds()[name]


@cache
def list_kinds(rpc: Rpc | None = None) -> tuple[str, ...]:
    """Return the names of the kinds that answer `rpc`, or of all, in order of precedence."""
    return tuple(name for name, kind in load_kinds().items() if rpc in (None, kind.rpc))
