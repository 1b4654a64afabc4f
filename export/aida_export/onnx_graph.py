"""Export networks as standard fp32 ONNX graphs with dynamic input shapes."""

import copy
import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from aida_export.onnx_files import save_model
from aida_preprocess.sequence import SLOTS
from aida_release.kinds import CHECKPOINT_DIRECTORY
from aida_training.longformer.network import BLOCK, FastLongformer
from aida_training.multimodal.network import Multimodal

OPSET = 18


class _TextEncoder(nn.Module):
    def __init__(self, network: FastLongformer) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.network.extract_features(input_ids, attention_mask)


def export_longformer(network: FastLongformer, path: Path) -> None:
    export_graph(network, _make_token_inputs(), ["logits", "features"], path)


def export_text_encoder(network: FastLongformer, path: Path) -> None:
    """Write the graph to `path`, and beside it the fp16 weights that a GPU server loads."""
    export_graph(_TextEncoder(network), _make_token_inputs(), ["vectors"], path)
    checkpoint = path.with_name(CHECKPOINT_DIRECTORY)
    # As the memo of `deepcopy`, these replace the parameters, so no fp32 copy is made.
    parameters = {
        id(weight): nn.Parameter(weight.data.half()) for weight in network.model.parameters()
    }
    save_checkpoint(copy.deepcopy(network.model, parameters), checkpoint)


def save_checkpoint(pretrained: Any, directory: Path) -> None:
    """Save a Transformers model or tokenizer, with file modes that follow the umask."""
    pretrained.save_pretrained(directory)
    for path in directory.glob("*.safetensors"):  # The library creates these with mode 0600.
        shutil.copymode(directory / "config.json", path)


def export_multimodal(network: Multimodal, path: Path) -> None:
    def make_input(*slots: int, dtype: torch.dtype = torch.int64) -> tuple[Tensor, dict[int, str]]:
        return torch.ones((1, 7, *slots), dtype=dtype), {1: "events"}

    inputs = {
        "roles": make_input(),
        "log_days": make_input(dtype=torch.float32),
        "categories": make_input(SLOTS),
        "labs": make_input(SLOTS),
        "texts": make_input(),
        "cached": (torch.zeros(3, network.text.in_features), {0: "known"}),
        "vectors": (torch.zeros(5, network.text.in_features), {0: "fresh"}),
    }
    for name in ("categories", "labs"):
        inputs[name][0].zero_()  # A vocabulary may be empty.
    export_graph(network, inputs, ["logits", "features"], path)


def _make_token_inputs() -> dict[str, tuple[Tensor, dict[int, str]]]:
    # Sizes of 0 and 1 would be traced as constants, so the example has two rows and two blocks.
    shape, dynamic_axes = (2, BLOCK + 9), {0: "batch", 1: "length"}
    return {
        "input_ids": (torch.full(shape, 5), dynamic_axes),
        "attention_mask": (torch.full(shape, 1), dynamic_axes),
    }


def export_graph(
    module: nn.Module,
    inputs: dict[str, tuple[Tensor, dict[int, str]]],
    outputs: list[str],
    path: Path,
) -> None:
    """Export `module`. `inputs` maps each name to an example tensor and its dynamic axes."""
    examples, dynamic_axes = zip(*inputs.values(), strict=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # After one export, torch keeps a GRU that unrolls, and the next one's length would be fixed.
    torch.ops.aten.gru.input._dispatch_cache.clear()
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.cpu().eval(),
            examples,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=dynamic_axes,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the training machine's paths.
    save_model(program.model, path)
