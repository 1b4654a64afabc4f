"""`release.json`: everything about a release that is not weights, and their checksums."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, with_config
from typing_extensions import TypedDict

from aida_core.errors import DamagedReleaseError, InvalidInputError
from aida_preprocess.schema.cases import Input
from aida_preprocess.text.rendering import PREPROCESSING_VERSION
from aida_release.kinds import Precision, Rpc, load_kinds

FORMAT = 2
MANIFEST = "release.json"

AgeRange = tuple[int, int]
"""In years, with both ends included."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Label(_Frozen):
    system: str
    code: str
    title: str
    approved: bool = True  # It may be given as an answer.
    age_range: AgeRange | None = None  # Of its training patients.


class Limits(_Frozen):
    """Out-of-distribution limits. They are fitted without the calibration split."""

    min_known_words: float
    max_distance: float | None
    age_range: AgeRange | None = None  # Of the training patients.
    unapproved_subgroups: frozenset[str] = frozenset()  # Sexes and age bands that miss the target.
    unapproved_shortlist_subgroups: frozenset[str] = frozenset()


class Guarantee(_Frozen):
    """With `confidence`, at least `target_accuracy` of answered cases are correct."""

    target_accuracy: float
    confidence: float
    threshold: float | None  # The maximum uncertainty that is answered. None: uncertified.
    cases: int  # These three count the calibration split.
    answered: int
    wrong: int
    shortfall: str = ""  # Why it is uncertified.

    @property
    def certified(self) -> bool:
        return self.threshold is not None

    @property
    def coverage(self) -> float:
        return self.answered / self.cases if self.cases else 0.0


class Probe(_Frozen):
    """A synthetic case, and its probabilities on the host that calibrated the release."""

    case: str
    probabilities: list[float]


@with_config(ConfigDict(extra="allow"))
class TrainingRecord(TypedDict, total=False):
    """How a release was trained. The keys vary by kind and version, and unlisted ones are kept."""

    demo: bool  # Trained on the demo's patients.
    identifiers: list[int]  # The last patient identifier issued, for each generation of training.
    columns: dict[str, Any]  # How its table was read.
    independent_rows: bool
    cases: int | dict[str, int]  # In total, or by split.
    # Of the kinds that answer Predict:
    options: dict[str, Any]  # The fields of `aida_training.options.Options`.
    seen: dict[str, Any]
    test_from: float | None
    tuning_hit1: float
    parent: str
    new_patients: bool
    processes: int
    blend: dict[str, float]
    fp16: dict[str, Any]
    int8: dict[str, Any]
    # Of a forecast:
    seed: int
    objection: str | None  # Why it is not promoted automatically.
    started_from: str | None
    calibration: list[list[float]]
    visit_deciles: list[int]
    # Of a knowledge base:
    title: str
    notice: str
    alone: bool
    table: str  # The digest of its training table.


class BaseManifest(_Frozen):
    """The fields common to every model kind."""

    format: int = FORMAT
    preprocessing: int = PREPROCESSING_VERSION
    kind: str
    created_at: datetime
    synthetic: bool
    precision: Precision
    max_tokens: int = 0
    window_days: int = 0
    required_inputs: frozenset[Input] = frozenset()
    used_inputs: frozenset[Input] = frozenset()
    classes: list[Label]
    synonyms: list[list[str]] = []  # Groups of codes, also those that are not among the classes.
    text_encoder: str | None = None  # The key of its cached embeddings.
    training: TrainingRecord
    probes: list[Probe] = Field(min_length=1)
    checksums: dict[str, str]  # SHA-256 by path inside the release directory.

    @property
    def shortfall(self) -> str | None:
        """The reason that the release is uncertified, or None."""
        return None

    def write(self, directory: Path) -> None:
        (directory / MANIFEST).write_text(self.model_dump_json(indent=1), "utf-8")


class Manifest(BaseManifest):
    """Of a release that answers Predict, under a threshold with a guarantee."""

    limits: Limits
    guarantee: Guarantee
    # Among the visits that get a shortlist, it holds a correct code at the target.
    shortlist_guarantee: Guarantee | None = None
    safety_rules: str | None = None  # The digest of the rules that it was calibrated under.
    length_deciles: list[int]  # Of the tuning cases, in tokens or events: for realistic load tests.

    @property
    def certified(self) -> bool:
        """Whether it is certified for single codes, for shortlists, or for both."""
        return self.guarantee.certified or self.shortlist_coverage > 0

    @property
    def shortlist_coverage(self) -> float:
        """The fraction of calibration cases that got a shortlist."""
        return self.shortlist_guarantee.coverage if self.shortlist_guarantee else 0.0

    @property
    def shortfall(self) -> str | None:
        return None if self.certified else self.guarantee.shortfall


def require_diagnosis_manifest(manifest: BaseManifest) -> Manifest:
    if not isinstance(manifest, Manifest):
        raise InvalidInputError(f"a {manifest.kind} release does not answer Predict")
    return manifest


def parse_manifest(document: str | bytes) -> BaseManifest:
    try:
        fields = json.loads(document)
        if fields["format"] > FORMAT or fields["preprocessing"] > PREPROCESSING_VERSION:
            raise DamagedReleaseError("this release was made by a newer aida-triton: upgrade")
        if not (kind := load_kinds().get(fields["kind"])):
            raise DamagedReleaseError(f"{MANIFEST}: unknown model kind {fields['kind']!r:.40}")
        return (Manifest if kind.rpc is Rpc.PREDICT else BaseManifest).model_validate(fields)
    except (ValueError, ValidationError, KeyError, TypeError):
        raise DamagedReleaseError(f"{MANIFEST} is damaged") from None


def read_manifest(directory: Path) -> BaseManifest:
    try:
        return parse_manifest((directory / MANIFEST).read_bytes())
    except OSError as error:
        raise DamagedReleaseError(f"{directory / MANIFEST}: {error.strerror}") from None


def compute_checksums(directory: Path) -> dict[str, str]:
    files = sorted(
        path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST
    )
    return {path.relative_to(directory).as_posix(): _hash_file(path) for path in files}


def verify_files(directory: Path) -> BaseManifest:
    """Verify the checksums of the files in `directory`, and return the manifest."""
    manifest = read_manifest(directory)
    for name, expected in manifest.checksums.items():
        if ".." in name or name.startswith("/") or not (directory / name).is_file():
            raise DamagedReleaseError(f"the release's file {name} is missing")
        if _hash_file(directory / name) != expected:
            raise DamagedReleaseError(
                f"the release's file {name} has changed: its checksum differs"
            )
    return manifest


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
