"""The resolved hyperparameters of a diagnosis model. A release stores them in its manifest."""

from dataclasses import dataclass, field

from aida_release.kinds import ModelKind, get_kind


@dataclass(frozen=True, kw_only=True)
class Options:
    kind: str
    target_accuracy: float = 0.85
    confidence: float = 0.9
    code_accuracy: float | None = None
    precision: str | None = None
    split_by: str = "patient"
    seed: int = 0
    window_days: int = 730
    without: list[str] = field(default_factory=list)
    classes: int | None = None
    class_coverage: float | None = None
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    synonyms: list[list[str]] = field(default_factory=list)
    # With a teacher, the path of its checkpoint.
    encoder: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    teacher: str | None = None
    layers: int | None = None
    max_tokens: int = 8192
    pretrain_epochs: int = 0
    epochs: int | None = None
    learning_rate: float | None = None

    @property
    def model_kind(self) -> ModelKind:
        return get_kind(self.kind)
