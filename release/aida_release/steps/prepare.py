"""The ensemble's first step: a case as each kind's tensors. Training calls the same code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from aida_core.errors import InvalidInputError
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.sequence import build_event_sequence, hash_text
from aida_preprocess.state import PreprocessorState, load_preprocessor_state
from aida_preprocess.text.tokenization import CaseTokenizer
from aida_preprocess.text.word_coverage import compute_vocabulary_coverage
from aida_release.arrays import load_arrays
from aida_release.kinds import LEXICAL_OUTPUTS, get_kind
from aida_release.manifest import read_manifest
from aida_release.steps.lexical import LexicalScorer
from aida_release.steps.runtimes import Step, Tensors
from aida_release.steps.score import Blend

PREPARE = "prepare"
LEXICAL = "prepare/lexical.npz"
SHAPE = "prepare/shape.npz"


def load_prepare_step(release_directory: Path) -> Step:
    kind, blend = read_manifest(release_directory).kind, Blend.load(release_directory)
    return open_prepare(release_directory, kind, blended=bool(blend.lexical))


def open_prepare(directory: Path, kind: str, *, blended: bool) -> Step:
    """Return the prepare step. It runs the lexical model if `blended`, or given `baseline`."""
    fitted = load_preprocessor_state(directory / PREPARE)
    lexical = LexicalScorer(fitted, load_arrays(directory / LEXICAL))
    tokenizer = CaseTokenizer.load(directory / PREPARE) if get_kind(kind).has_network else None
    reads_events = get_kind(kind).network_input == "events"
    width = int(load_arrays(directory / SHAPE)["text_width"]) if reads_events else 0
    unused = np.zeros((1, lexical.class_count), np.float32)

    def prepare(tensors: Mapping[str, NDArray[Any]]) -> Tensors:
        case = read_case(tensors["case"].item()).restrict_to_inputs(fitted.inputs)
        has_text = case.complaints or case.anamnesis or case.examination
        words = compute_vocabulary_coverage(case, fitted.stems) if has_text else (-1, 1)
        outputs: Tensors = dict.fromkeys(LEXICAL_OUTPUTS, unused)
        if blended or "baseline" in tensors:
            outputs = lexical.score(case)
        if tokenizer and reads_events:
            cache = tensors["cache"].item() if "cache" in tensors else b""
            outputs |= _build_event_tensors(
                case, fitted, tokenizer, _read_cache(cache, width), width
            )
        elif tokenizer:
            ids, *usage = tokenizer.encode(case, fitted.bins)
            outputs |= {**tokenizer.pad([ids]), "usage": np.array([len(ids), *usage], np.int32)}
        return outputs | {"words": np.array(words, np.float64)}

    return prepare


def _read_cache(cache: bytes, width: int) -> dict[bytes, NDArray[np.float32]]:
    entry = np.dtype([("key", f"V{len(hash_text(''))}"), ("vector", "<f4", width)])
    if len(cache) % entry.itemsize:
        raise InvalidInputError("cache: not embeddings of this release's text encoder")
    entries = np.frombuffer(cache, entry)
    return dict(zip(entries["key"].tolist(), entries["vector"], strict=True))


def _build_event_tensors(
    case: Case,
    fitted: PreprocessorState,
    tokenizer: CaseTokenizer,
    cache: dict[bytes, NDArray[np.float32]],
    width: int,
) -> Tensors:
    """The network reads `cached` with the encoder's new vectors below it, as one table."""
    items, *usage = build_event_sequence(case, fitted.bins)
    keys = {item.text: hash_text(item.text) for item in items if item.text}
    cached_texts = [text for text, key in keys.items() if key in cache]
    # A graph can't take an empty batch, so there is always a text to encode.
    uncached_texts = [text for text, key in keys.items() if key not in cache] or [""]
    rows = {text: row for row, text in enumerate([*cached_texts, *uncached_texts], 1) if text}
    to_store = {
        (item.origin, keys[item.text].hex(), rows[item.text] - len(cached_texts) - 1)
        for item in items
        if item.origin and keys[item.text] not in cache
    }
    return {
        **fitted.vocabulary.build_tensors(items, rows),
        **tokenizer.pad([tokenizer.encode_text(text)[0] for text in uncached_texts]),
        "cached": np.stack(
            [np.zeros(width, np.float32), *(cache[keys[text]] for text in cached_texts)]
        ),
        "to_store": np.array([orjson.dumps(sorted(to_store))], object),
        "usage": np.array([len(items), *usage], np.int32),
    }
