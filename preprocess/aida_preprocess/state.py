"""The preprocessing state fitted on the training cases. A release stores it as one file."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from aida_preprocess.labs.bins import LabBins
from aida_preprocess.schema.cases import Input
from aida_preprocess.sequence import Vocabulary
from aida_preprocess.text.ngrams import Lexicon

_STATE_FILE = "fitted.json"


@dataclass(frozen=True)
class PreprocessorState:
    inputs: frozenset[Input]
    bins: LabBins
    stems: frozenset[str]
    lexicon: Lexicon
    vocabulary: Vocabulary

    def save(self, directory: Path) -> None:
        (directory / _STATE_FILE).write_bytes(_ADAPTER.dump_json(self))


_ADAPTER = TypeAdapter(PreprocessorState)


def load_preprocessor_state(directory: Path) -> PreprocessorState:
    return _ADAPTER.validate_json((directory / _STATE_FILE).read_bytes())
