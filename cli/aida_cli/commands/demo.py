"""`aida demo`: the whole service on a synthetic cohort."""

import json
import shlex
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from aida_cli.commands.inference.predict import describe_prediction
from aida_cli.commands.performance.perf_input import build_analyzer_command, write_input
from aida_cli.demo.clinic import send_visits
from aida_cli.demo.cohort import (
    Line,
    generate_cohort,
    generate_example_patient,
    generate_new_visits,
)
from aida_cli.gateway_client import convert_response_to_dict
from aida_cli.local import stack
from aida_cli.output import print_result
from aida_client import Client, PatientIdentifier, PredictRequest
from aida_core import settings
from aida_core.errors import AidaError, SyntheticModelError
from aida_core.terminal import print_stderr
from aida_history.audit.outcomes import has_outcomes
from aida_history.database.connections import Connection, connect
from aida_history.database.release_states import list_release_rows, read_live_versions
from aida_history.datasets.diagnosed_visits import DEMO_SOURCE
from aida_history.ingest.files import ingest_paths
from aida_history.ingest.loader import LoadOptions, Rejection
from aida_history.patients.lookup import has_other_sources
from aida_history.records import Site
from aida_pipelines.options import DiagnosisOptions
from aida_pipelines.training import train
from aida_registry.connections import open_rollout
from aida_release.kinds import Rpc, list_kinds
from aida_release.manifest import parse_manifest
from aida_release.names import ReleaseName

PATIENT_COUNT = 2000
NEW_VISIT_COUNT = 400
KIND = "longformer"
TRAINING_OPTIONS = DiagnosisOptions(
    encoder="sentence-transformers/all-MiniLM-L6-v2", layers=2, epochs=2, max_tokens=512
)
EXAMPLE_COMPLAINTS = "Shortness of breath and a cough at night for a week"
EXAMPLE_PATIENTS = {"demo-asthma": "J45.9", "demo-heart": "I50.9"}
CALLS = (
    ("An answer", "demo-asthma", EXAMPLE_COMPLAINTS),
    ("The same complaints, another patient's history", "demo-heart", EXAMPLE_COMPLAINTS),
    (
        "An emergency sign: an alert, and no diagnosis",
        "demo-heart",
        "Sudden slurred speech and a drooping face",
    ),
)


def run_demo(arguments: Namespace) -> None:
    print_stderr("Starting Postgres, Triton and the gateway")
    stack.start_services()
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    with connect(settings.get_database_url()) as connection:
        release = _find_demo_release(connection) or _load_and_train(connection, today)
        for patient, code in EXAMPLE_PATIENTS.items():
            load_lines(connection, generate_example_patient(patient, code, today))
        # Synthetic visits must not affect the monitoring metrics of real patients.
        is_unused = not has_outcomes(connection) and not has_other_sources(connection, DEMO_SOURCE)

    calls, lines = [], []
    with Client(settings.get_gateway_address()) as client:
        if is_unused:
            print_stderr(
                f"Sending {NEW_VISIT_COUNT} synthetic visits and their diagnoses, for the console"
            )
            send_visits(client, str(release), generate_new_visits(NEW_VISIT_COUNT, 0, today))
        for title, patient, complaints in CALLS:
            identifier = PatientIdentifier(value=patient)
            request = PredictRequest(patient=identifier, complaints=complaints, model=str(release))
            response = client.predict(request)
            calls.append(
                {"patient": patient, "complaints": complaints, **convert_response_to_dict(response)}
            )
            command_line = (
                f"aida predict --patient {patient} --complaints {shlex.quote(complaints)}"
            )
            lines += [
                "",
                title,
                f"  $ {command_line}",
                *(f"  {line}" for line in describe_prediction(response).split("\n")),
            ]
    commands = _build_next_commands(release)
    lines += ["", "These patients are synthetic, and the answers have no clinical meaning."]
    lines += ["", "Next, try:", *(f"  {command}" for command in commands)]
    status = stack.get_status()
    lines += ["", f"The console, to watch the model and try a case: {status['console']}"]
    lines += ["  Any user name will do. The password is what `aida token` prints."]
    result = {"release": str(release), **status, "calls": calls, "next": commands}
    print_result(arguments, result, "\n".join(lines))


def _find_demo_release(connection: Connection) -> ReleaseName | None:
    """Find an earlier run's release, and promote it if that run was killed before promotion."""
    for row in list_release_rows(connection):
        manifest = parse_manifest(row.manifest)
        if manifest.training.get("demo") and row.kind == KIND and manifest.shortfall is None:
            release = ReleaseName(row.kind, row.version)
            if read_live_versions(connection).keys().isdisjoint(list_kinds(Rpc.PREDICT)):
                with open_rollout(connection) as rollout:
                    rollout.promote_if_unserved(release)
            return release
    return None


def _load_and_train(connection: Connection, today: datetime) -> ReleaseName:
    if has_other_sources(connection, DEMO_SOURCE):
        raise SyntheticModelError(
            "this database holds other patients, and the demo would put a synthetic model before"
            " them. Use a separate home: AIDA_DATABASE_URL= AIDA_HOME=~/.aida-demo aida demo"
        )
    print_stderr(f"Loading {PATIENT_COUNT:,} synthetic patients")
    lines = (
        line | {"updated_at": today.isoformat()}
        for line in generate_cohort(PATIENT_COUNT, 0, today)
    )
    load_lines(connection, lines)
    print_stderr("Training a small release; this takes a few minutes, once")
    result = train(KIND, TRAINING_OPTIONS)
    assert result is not None
    return result.release


def load_lines(connection: Connection, lines: Iterable[Line]) -> None:
    def raise_rejection(rejection: Rejection) -> None:
        raise AidaError(f"the demo's own record was rejected: {rejection.reason}")

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "cohort.jsonl")
        path.write_text("\n".join(map(json.dumps, lines)), "utf-8")
        ingest_paths(
            connection,
            [path],
            Site(settings.load_settings().default_issuer, UTC),
            raise_rejection,
            LoadOptions(DEMO_SOURCE),
        )


def _build_next_commands(release: ReleaseName) -> list[str]:
    if not (perf_file := settings.get_home_directory() / f"{release.ensemble}-perf.json").exists():
        write_input(perf_file, release, 200)
    request = json.dumps({"patient": {"value": "demo-heart"}, "complaints": EXAMPLE_COMPLAINTS})
    scripts = Path(sys.executable).parent
    on_path = shutil.which("aida") == str(scripts / "aida")
    return [
        *([] if on_path else [f'export PATH={shlex.quote(str(scripts))}:"$PATH"']),
        "aida history demo-heart",
        "aida predict --age 30 --sex female --complaints 'Burning when passing urine' --json",
        f"aida evaluate {release}",
        "aida monitor --by age-band",
        f"grpcurl -plaintext -H \"authorization: Bearer $(aida token)\" -d '{request}'"
        f" {settings.get_gateway_address()}"
        " aida.v1.DiagnosisService/Predict",
        build_analyzer_command(release, perf_file),
        "aida down",
    ]
