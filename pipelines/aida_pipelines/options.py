"""The options of `train` and `evaluate`. Each field is the command-line flag of the same name."""

from collections.abc import Set
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from aida_core.errors import InvalidInputError
from aida_preprocess.schema.cases import Input
from aida_release.kinds import Precision, Rpc
from aida_training.options import Options

Fraction = Annotated[float, Field(gt=0, lt=1)]


class BaseOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    encoding: str | None = None

    def reject_all_except(self, allowed_fields: Set[str], reason: str) -> None:
        """Raise InvalidInputError if a field outside `allowed_fields` differs from its default."""
        if rejected := self.model_dump(exclude_defaults=True).keys() - allowed_fields:
            raise InvalidInputError(f"--{min(rejected).replace('_', '-')}: {reason}")


class TableOptions(BaseOptions):
    cases: Path | None = None
    label_column: str | None = None
    patient_column: str | None = None


class CaseTableOptions(TableOptions):
    text_column: str | None = None
    visit_column: str | None = None
    age_column: str | None = None
    sex_column: str | None = None
    code_system: str | None = None


class FindingTableOptions(TableOptions):
    ignore_column: list[str] = []
    rename_column: list[tuple[str, str]] = []
    rename_label: list[tuple[str, str]] = []
    blank_is_absent: bool = False


class TrainingOptions(BaseOptions):
    synthetic: bool = False
    no_promote: bool = False


class DiagnosisOptions(TrainingOptions, CaseTableOptions):
    """For the kinds that answer Predict. A field that is not set may be the parent release's."""

    independent_rows: bool = False
    holdout: Path | None = None
    date_column: str = "date"
    target_accuracy: Fraction = Options.target_accuracy
    confidence: Fraction = Options.confidence
    code_accuracy: Fraction | None = None
    synonyms: Path | None = None
    classes: Annotated[int, Field(ge=2)] | None = None
    class_coverage: Fraction | None = None
    include: list[str] = []
    exclude: list[str] = []
    without: list[Input] = []
    window_days: PositiveInt = Options.window_days
    split_by: Literal["patient", "time"] = "patient"
    seed: NonNegativeInt = Options.seed
    encoder: str = Options.encoder
    teacher: str | None = None
    new_patients: bool = False
    layers: Annotated[int, Field(ge=2)] | None = None
    max_tokens: Annotated[int, Field(ge=16, le=8192)] = Options.max_tokens
    pretrain_epochs: NonNegativeInt = Options.pretrain_epochs
    epochs: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    precision: Precision | None = None


class NextVisitOptions(TrainingOptions):
    group: list[str] = []
    no_skip_gram: bool = False
    start_from: str | None = None
    seed: NonNegativeInt = Options.seed
    new_patients: bool = False


class BayesianOptions(TrainingOptions, FindingTableOptions):
    knowledge: Path | None = None
    alone: bool = False
    independent_rows: bool = False
    use_column: list[str] = []


class EvaluationOptions(CaseTableOptions, FindingTableOptions):
    report: Path | None = None
    patients: Path | None = None
    issuer: str | None = None
    new_patients: bool = False
    doctor_column: str | None = None


TRAINING_OPTION_TYPES: dict[Rpc, type[TrainingOptions]] = {
    Rpc.PREDICT: DiagnosisOptions,
    Rpc.FORECAST: NextVisitOptions,
    Rpc.DIFFERENTIAL: BayesianOptions,
}
