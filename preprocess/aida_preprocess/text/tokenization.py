"""A case as one sequence of token ids, for the Longformer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from tokenizers import Tokenizer

from aida_preprocess.labs.bins import LabBins
from aida_preprocess.schema.cases import Case
from aida_preprocess.text.rendering import is_shown, render_history, render_present


@dataclass(frozen=True)
class TokenRules:
    max_tokens: int
    first_id: int
    separator_id: int
    padding_id: int
    unknown_id: int


class EncodedCase(NamedTuple):
    ids: list[int]
    events_used: int
    history_truncated: bool
    visit_too_long: bool  # If so, the ids are truncated and the release must abstain.


_RULES_ADAPTER = TypeAdapter(TokenRules)


class CaseTokenizer:
    def __init__(self, tokenizer: Tokenizer, rules: TokenRules) -> None:
        self.rules = rules
        self._tokenizer = tokenizer
        # Checkpoints often ship with truncation on, some of them at 128 tokens.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        self._reserved = {rules.first_id, rules.separator_id, rules.padding_id}

    @classmethod
    def load(cls, directory: Path) -> Self:
        rules = _RULES_ADAPTER.validate_json((directory / "rules.json").read_bytes())
        return cls(Tokenizer.from_file(str(directory / "tokenizer.json")), rules)

    def save(self, directory: Path) -> None:
        (directory / "rules.json").write_bytes(_RULES_ADAPTER.dump_json(self.rules))
        self._tokenizer.save(str(directory / "tokenizer.json"), pretty=False)

    def encode(self, case: Case, bins: LabBins) -> EncodedCase:
        """Encode the first token, the present visit, a separator, and the history that fits."""
        limit = self.rules.max_tokens
        ids, too_long = self.encode_text(render_present(case, bins))
        used_count = sum(
            event.present and is_shown(event, bins) for event in case.list_present_events()
        )
        for passage in render_history(case, bins):
            ids += self.tokenize(passage)
            if len(ids) > limit:
                break
            used_count += 1
        return EncodedCase(ids[:limit], used_count, len(ids) > limit, too_long)

    def encode_text(self, text: str) -> tuple[list[int], bool]:
        """Return the IDs of `text` with its special tokens, and whether it was truncated."""
        ids, capacity = self.tokenize(text), self.rules.max_tokens - 2
        return [self.rules.first_id, *ids[:capacity], self.rules.separator_id], len(ids) > capacity

    def pad(self, rows: Sequence[Sequence[int]]) -> dict[str, NDArray[np.int64]]:
        """Return the network's inputs, right-padded to the longest of `rows`."""
        ids = np.full((len(rows), max(map(len, rows))), self.rules.padding_id, np.int64)
        for target, row in zip(ids, rows, strict=True):
            target[: len(row)] = row
        return {"input_ids": ids, "attention_mask": (ids != self.rules.padding_id).astype(np.int64)}

    def tokenize(self, text: str) -> list[int]:
        # A patient's "</s>" stays text. SentencePiece vocabularies would still match it.
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [self.rules.unknown_id if token in self._reserved else token for token in ids]
