"""Read the labelled cases for training and evaluation."""

from pathlib import Path
from typing import Any

from aida_core import settings
from aida_core.errors import InvalidInputError
from aida_core.progress import track_progress, track_stage
from aida_core.terminal import print_stderr
from aida_history.audit.patient_reads import log_patient_read
from aida_history.database.connections import Connection
from aida_history.datasets.case_columns import is_row_identifier
from aida_history.datasets.case_tables import CaseTable, Columns, read_case_table
from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_pipelines.options import CaseTableOptions
from aida_preprocess.examples import Example


def build_columns(options: CaseTableOptions, defaults: dict[str, Any] | None) -> Columns:
    """Merge the table options over `defaults`, the columns that a release was trained with."""
    overrides = {
        "text": options.text_column,
        "label": options.label_column,
        "patient": options.patient_column,
        "visit": options.visit_column,
        "age": options.age_column,
        "sex": options.sex_column,
        "system": options.code_system,
    }
    fields: dict[str, Any] = dict(defaults or {})
    fields |= {field: value for field, value in overrides.items() if value}
    fields["encoding"] = options.encoding  # Never inherited: it describes one file.
    return Columns(**fields)


def read_table(path: Path, columns: Columns) -> CaseTable:
    """Read the cases in `path`, and report which columns were and were not read."""
    with track_stage("Reading the table"):
        table = read_case_table(path, columns)
    if table.role_columns:
        roles = ", ".join(f"{role} from {key!r}" for role, key in table.role_columns.items())
        print_stderr(f"{path}: reading {roles}")
    if table.unread_columns:
        print_stderr(f"{path}: columns not read: {', '.join(map(repr, table.unread_columns))}")
    return table


def read_training_cases(path: Path, columns: Columns, *, independent_rows: bool) -> list[Example]:
    """Read the cases in `path`, refusing a table that cannot be split by patient."""
    table = read_table(path, columns)
    patient_column = table.role_columns.get("patient")
    if not independent_rows:
        require_patient_column(path, patient_column)
        if len({example.patient for example in table.examples}) == len(table.examples):
            print_stderr(
                f"{path}: no value of {patient_column!r} repeats. If it numbers rows or visits and"
                " not patients, the guarantee does not hold."
            )
    return table.examples


def require_patient_column(path: Path, patient_column: str | None) -> None:
    """Raise InvalidInputError unless `patient_column` can identify a returning patient."""
    if patient_column and not is_row_identifier(patient_column):
        return
    cause = (
        f"{patient_column!r} identifies rows or visits, not patients"
        if patient_column
        else "no patient column was found"
    )
    raise InvalidInputError(
        f"{path}: {cause}, so one patient's visits could be both trained and calibrated on, which"
        " overstates accuracy. Name the patient column with --patient-column, or give"
        " --independent-rows if no patient has two rows"
    )


def read_stored_cases(connection: Connection, window_days: int) -> tuple[list[Example], bool]:
    """Return the site's visits or, if it has none, the demo's; and whether they are the demo's."""
    log_patient_read(connection, None, settings.get_user_name(), "training")
    for demo in (False, True):
        stored = read_stored_examples(connection, window_days, demo=demo)
        if examples := list(track_progress(stored, "Listing diagnosed visits")):
            return examples, demo
    raise InvalidInputError(
        "the history store has no visit with a final diagnosis under the same encounter id:"
        " run `aida ingest`, or give --cases"
    )
