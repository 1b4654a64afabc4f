"""Temporary servers and synthetic patients for the benchmarks."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

from aida_cli.commands.demo import load_lines
from aida_cli.demo.cohort import Line, generate_cohort, generate_complaints
from aida_cli.demo.conditions import CONDITIONS, LABS, NOTES
from aida_cli.local import stack
from aida_client import PatientIdentifier, PredictRequest
from aida_core import settings
from aida_core.errors import NotFoundError
from aida_history.database.connections import Connection, connect
from aida_history.datasets.diagnosed_visits import read_stored_examples
from aida_history.patients.lookup import find_patient
from aida_history.patients.timeline import read_timeline
from aida_history.records import Identifier
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.schema.demographics import compute_age
from aida_release.names import ReleaseName
from aida_training.data.plan import Plan, make_plan
from aida_training.options import Options


@contextmanager
def use_scratch_home() -> Iterator[Path]:
    """Point the settings at a temporary home. A benchmark never touches the user's own."""
    for name in [name for name in os.environ if name.startswith("AIDA_")]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that servers are stopped too.
    with tempfile.TemporaryDirectory(prefix="aida-bench-") as home:
        os.environ["AIDA_HOME"] = home
        os.environ["AIDA_DEVICE"] = "cpu"
        yield Path(home)


@contextmanager
def start_scratch_service() -> Iterator[Connection]:
    """Start the servers in a temporary home, on the CPU."""
    with use_scratch_home():
        try:
            stack.start_services()
            with connect(settings.get_database_url()) as connection:
                yield connection
        finally:
            stack.stop_services()


def get_data_directory(sources: Mapping[str, str]) -> Path:
    """Return the public data's directory. `sources` maps each needed subdirectory to its origin."""
    directory = Path(os.environ.get("AIDA_TEST_DATA") or "../shared/data").resolve()
    if missing := [
        f"{name}/ with {source}"
        for name, source in sources.items()
        if not (directory / name).is_dir()
    ]:
        raise NotFoundError(
            f"{directory} lacks the public data. Set AIDA_TEST_DATA to a directory that holds "
            + "; and ".join(missing)
        )
    return directory


def plan_cohort_training(connection: Connection, options: Options, patients: int = 150) -> Plan:
    """Load a small synthetic cohort, and plan a training run with `options` on it."""
    load_lines(connection, generate_cohort(patients, 0, datetime.now(UTC)))
    examples = list(read_stored_examples(connection, options.window_days, demo=True))
    return make_plan(examples, None, options, stored=False)


def generate_long_record(
    patient: str, events: int, random: Random, now: datetime, *, texts: bool = True
) -> Iterator[Line]:
    """Yield a patient with labs and diagnoses. With `texts`, half of the events are visits."""
    yield {"kind": "patient", "patient": patient, "sex": "female", "birth_date": "1960"}
    for number in range(events):
        condition, lab = random.choice(CONDITIONS), random.choice(LABS)
        occurred_at = (now - timedelta(days=20 + 2 * number)).isoformat()
        common_fields = {"patient": patient, "id": str(number), "occurred_at": occurred_at}
        if texts and number % 2 == 0:
            yield common_fields | {
                "kind": "visit",
                "complaints": generate_complaints(condition, random),
                "anamnesis": f"{generate_complaints(condition, random)}. Takes {condition.drug}.",
                "examination": f"{condition.sign}. {random.choice(NOTES)}",
            }
        elif number % 4 != 3:
            yield common_fields | {
                "kind": "lab",
                **lab._asdict(),
                "value": random.uniform(0, 2 * lab.high),
            }
        else:
            yield common_fields | {"kind": "diagnosis", "code": condition.code}


def create_patient_request(
    connection: Connection,
    release: ReleaseName,
    events: int,
    random: Random,
    now: datetime,
    *,
    texts: bool = True,
) -> PredictRequest:
    """Store a new patient with `events` events, and build a request for them."""
    patient = PatientIdentifier(value=f"{random.getrandbits(64):x}")
    load_lines(connection, generate_long_record(patient.value, events, random, now, texts=texts))
    complaints_text = generate_complaints(random.choice(CONDITIONS), random)
    request = PredictRequest(patient=patient, complaints=complaints_text, model=str(release))
    request.as_of.FromDatetime(now)
    return request


def read_stored_case(
    connection: Connection, patient: str, complaints_text: str, now: datetime
) -> Case:
    """Read the case that the gateway would send to Triton for `patient`."""
    stored_patient = find_patient(
        connection, Identifier(settings.load_settings().default_issuer, patient)
    )
    assert stored_patient is not None
    age = compute_age(stored_patient.birth_date or "", now.date())
    case = Case(complaints=complaints_text, age=age, sex=stored_patient.sex, as_of=now)
    return read_case(
        case.to_json(read_timeline(connection, stored_patient.subject_ids, now).events)
    )
