"""Shared test helpers. They run real servers, not mocks."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest

from aida_client import Client, PredictRequest
from aida_client.tokens import get_local_token_path
from aida_history.feeds.dead_letter import Message
from aida_history.feeds.receiver import receive
from aida_history.ingest.files import ingest_paths
from aida_history.patients.lookup import find_patient
from aida_history.patients.timeline import read_timeline
from aida_history.records import Identifier, Site, SourceConfig
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.schema.events import Event
from fork_server import run_forked

ROOT = Path(__file__).parents[1]
SCRIPTS = Path(sys.executable).parent
NOW = datetime(2025, 6, 1, 12, tzinfo=UTC)
COMMAND_TIMEOUT_SECONDS = 900


def require_public_data(name):
    path = Path(os.environ.get("AIDA_TEST_DATA") or ROOT.parent / "shared" / "data") / name
    if not path.exists():
        report_missing = pytest.fail if os.environ.get("AIDA_REQUIRE_TEST_DATA") else pytest.skip
        report_missing(f"{path} does not exist: set AIDA_TEST_DATA to the directory with {name}")
    return path


@dataclass
class Home:
    """An AIDA_HOME directory, controlled through the `aida` command."""

    path: Path
    variables: dict = field(default_factory=dict)
    use_fork_server: bool = False  # Otherwise each command starts the installed `aida` script.

    @property
    def environment(self):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("AIDA_")}
        return {**inherited, "AIDA_HOME": str(self.path), **self.variables}

    def run(self, *arguments, **variables):
        arguments = list(map(str, arguments))
        environment = {name: str(value) for name, value in (self.environment | variables).items()}
        if self.use_fork_server:
            return run_forked(arguments, environment, COMMAND_TIMEOUT_SECONDS)
        return subprocess.run(
            [SCRIPTS / "aida", *arguments],
            env=environment,
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )

    def __call__(self, *arguments, **variables):
        result = self.run(*arguments, "--json", **variables)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def read_token(self):
        port = self.read_state("gateway")["address"].rpartition(":")[2]
        return get_local_token_path(port, self.path).read_text()

    def open_client(self, kind=Client):
        return kind(self.read_state("gateway")["address"], token=self.read_token)

    def get_database_url(self, name="postgres"):
        return f"postgresql://aida@/{name}?host={quote(str(self.path / 'postgres'))}"

    def read_state(self, service):
        return json.loads((self.path / "run" / f"{service}.json").read_text())

    def get_release_directory(self, release):
        return self.path / "models" / release.replace(":", "_") / "1"


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")
    return path


class Store:
    """A test database with helpers to load events and read histories."""

    def __init__(self, connection, directory):
        self.connection, self.directory, self.rejections = connection, directory, []

    def load(self, *lines, issuer="local", zone=UTC):
        return self.load_paths(
            write_lines(self.directory / "in.jsonl", lines), issuer=issuer, zone=zone
        )

    def load_paths(self, *paths, issuer="local", zone=UTC, **options):
        return ingest_paths(
            self.connection, paths, Site(issuer, zone), self.rejections.append, **options
        )

    def load_text(self, text, name="in.txt", **options):
        (self.directory / name).write_text(text, "utf-8", newline="")
        return self.load_paths(self.directory / name, **options)

    def feed(self, *texts):
        messages = [Message("t", "0", text.encode()) for text in texts]
        return receive(self.connection, "feed", SourceConfig("local", "UTC"), messages)

    def read_values(self, patient):
        return sorted(stored_event.value for stored_event in self.read_events(patient, "H"))

    def find_patient(self, value="p", issuer="local"):
        return find_patient(self.connection, Identifier(issuer, value))

    def read_events(self, value="p", issuer="local", as_of=NOW, **options):
        subject_ids = self.find_patient(value, issuer).subject_ids
        timeline = read_timeline(self.connection, subject_ids, as_of, **options)
        return read_case(Case().to_json(timeline.events)).history


def build_event_line(kind, days_ago=10.0, patient="p", now=NOW, **fields):
    timestamp = (now - timedelta(days=days_ago)).isoformat()
    return {"kind": kind, "patient": patient, "occurred_at": timestamp, **fields}


def build_history_event(kind, days_ago=10.0, **fields):
    timestamp = NOW - timedelta(days=days_ago)
    return Event(kind=kind, occurred_at=timestamp, known_at=timestamp, **fields)


def build_visit_request(
    patient="demo-asthma", complaints="Shortness of breath and wheezing", **fields
):
    return PredictRequest(patient=patient and {"value": patient}, complaints=complaints, **fields)


def wait_until(check, seconds=60):
    """Poll `check` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"timed out after {seconds} s"
        time.sleep(0.1)
    return value


def find_home_processes(home):
    """Return the running processes whose arguments, directory or AIDA_HOME refer to `home`."""
    processes = []
    for process in psutil.process_iter(["cmdline", "cwd", "status"]):
        process_text = " ".join([*(process.info["cmdline"] or []), process.info["cwd"] or ""])
        with suppress(psutil.Error):
            process_text += process.environ().get("AIDA_HOME", "")
        if str(home.path) in process_text and process.info["status"] != psutil.STATUS_ZOMBIE:
            processes.append(process)
    return processes


@contextmanager
def run_home_servers(*options, **variables):
    # The Postgres socket's path must be short, which pytest's temporary directories are not.
    with tempfile.TemporaryDirectory(prefix="aida-") as directory:
        home = Home(Path(directory), variables, use_fork_server=True)
        try:
            home("up", *options)
            yield home
        finally:
            home("down")
