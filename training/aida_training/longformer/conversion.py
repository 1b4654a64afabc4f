"""Convert a BERT or RoBERTa-family checkpoint to a Longformer classifier."""

import re
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import LongformerConfig, LongformerForSequenceClassification

from aida_core.errors import InvalidInputError
from aida_preprocess.text.tokenization import CaseTokenizer, TokenRules

ATTENTION_WINDOW = 512
FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert", "longformer")

_COPIED_CONFIG_FIELDS = (
    "vocab_size",
    "hidden_size",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "layer_norm_eps",
    "type_vocab_size",
)
_POSITIONS = "embeddings.position_embeddings.weight"


def load_encoder(name: str) -> tuple[Any, Any]:
    """Load the model and tokenizer of a hub name or directory, offline if cached."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        try:
            return _load_pretrained(name, local_files_only=True)
        except (OSError, ValueError):
            return _load_pretrained(name, local_files_only=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInputError(f"--encoder: can't load {name}: {cause}") from None


def _load_pretrained(name: str, **options: Any) -> tuple[Any, Any]:
    family = transformers.AutoConfig.from_pretrained(name, **options).model_type
    if family not in FAMILIES:
        raise InvalidInputError(
            f"--encoder: {name} is a {family}, not one of {', '.join(FAMILIES)}"
        )
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **options)
    return model, transformers.AutoTokenizer.from_pretrained(name, **options)


def build_case_tokenizer(tokenizer: Any, max_tokens: int) -> CaseTokenizer:
    """Wrap the backend of `tokenizer`, turning off its padding and truncation.

    It is shared, not copied: a multilingual vocabulary takes 300 MB.
    """
    rules = TokenRules(
        max_tokens,
        first_id=tokenizer.cls_token_id,
        separator_id=tokenizer.sep_token_id,
        padding_id=tokenizer.pad_token_id,
        unknown_id=tokenizer.unk_token_id,
    )
    return CaseTokenizer(tokenizer.backend_tokenizer, rules)


def convert_to_longformer(
    source: Any, rules: TokenRules, labels: list[str], layers: int | None = None
) -> LongformerForSequenceClassification:
    """Keep the first `layers`, tile the positions, and copy the projections to the global ones."""
    source_config = source.config
    layers = layers or source_config.num_hidden_layers
    if not 2 <= layers <= source_config.num_hidden_layers:
        raise InvalidInputError(
            f"--layers: must be 2 to {source_config.num_hidden_layers} for this encoder"
        )
    was_longformer = source_config.model_type == "longformer"
    config = LongformerConfig(
        **{name: getattr(source_config, name) for name in _COPIED_CONFIG_FIELDS},
        num_hidden_layers=layers,
        attention_window=source_config.attention_window[:layers]
        if was_longformer
        else ATTENTION_WINDOW,
        # Longformer counts positions from just after the padding id, as RoBERTa does.
        max_position_embeddings=rules.padding_id + 1 + rules.max_tokens,
        pad_token_id=rules.padding_id,
        bos_token_id=rules.first_id,
        eos_token_id=rules.separator_id,
        sep_token_id=rules.separator_id,
        attention_probs_dropout_prob=0.0,
        hidden_dropout_prob=0.1,
        id2label=dict(enumerate(labels)),
    )
    model: Any = LongformerForSequenceClassification(config)

    weights = dict(source.state_dict())
    learned = weights[_POSITIONS][
        0 if source_config.model_type == "bert" else source_config.pad_token_id + 1 :
    ]
    weights[_POSITIONS] = _tile_positions(learned, rules)
    model.longformer.load_state_dict(
        {
            name: weights[name if name in weights else re.sub("_global", "", name)]
            for name in model.longformer.state_dict()
        }
    )
    if not was_longformer or layers < source_config.num_hidden_layers:
        _init_mean_pooling(model.longformer.encoder.layer[-1])
    return model  # type: ignore[no-any-return]


def _tile_positions(learned: Tensor, rules: TokenRules) -> Tensor:
    unused = learned.new_zeros(rules.padding_id + 1, learned.shape[1])
    return torch.cat([unused, learned[torch.arange(rules.max_tokens) % len(learned)]])


@torch.no_grad()
def _init_mean_pooling(layer: Any) -> None:
    """Initialize the last layer so that the first token is the mean of all tokens.

    That layer computes only the first token, a poor summary in a pretrained encoder. On small
    datasets, mean pooling gains several points of accuracy.
    """
    attention, output = layer.attention.self, layer.attention.output
    identity = torch.eye(attention.embed_dim)
    for linear, weight in (
        (attention.query_global, 0 * identity),  # Uniform attention.
        (attention.value_global, identity),
        (output.dense, 4 * identity),  # Outweighs the first token's own residual.
        (layer.output.dense, 0 * layer.output.dense.weight),
    ):
        linear.weight.copy_(weight)
        linear.bias.zero_()
    output.LayerNorm.reset_parameters()
    layer.output.LayerNorm.reset_parameters()
