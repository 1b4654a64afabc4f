"""HL7 v2 into Postgres: `aida ingest`, beside the `hl7` library and `executemany`.

`aida ingest` is timed as a whole command. The peer is timed after its imports, and writes one plain
table with no versions. To compare with other installations of aida on the same file:

    python -m aida_benchmarks.service.hl7 /path/to/other/venv/bin/aida
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any
from urllib.parse import quote, urlencode

import hl7
import orjson
from psycopg.conninfo import conninfo_to_dict

from aida_benchmarks.harness import start_scratch_service
from aida_cli.demo.conditions import CONDITIONS, LABS
from aida_core import settings
from aida_history.database.connections import Connection

PATIENT_COUNTS = (200, 2000)
VISITS_PER_PATIENT, LABS_PER_VISIT = 8, 7
MESSAGES_PER_VISIT = 3


def run(baselines: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Compare with the peer, or else with each `aida` executable in `baselines`."""
    rows = []
    with start_scratch_service() as connection, tempfile.TemporaryDirectory() as directory:
        for patient_count in PATIENT_COUNTS:
            path = Path(directory, f"{patient_count}.hl7")
            path.write_text("".join(generate_messages(patient_count)), "utf-8", newline="")
            message_count = patient_count * VISITS_PER_PATIENT * MESSAGES_PER_VISIT
            seconds, cpu_seconds = _time_ingest(
                connection, [sys.executable, "-m", "aida_cli"], path
            )
            peers = {name: _time_ingest(connection, [name], path) for name in baselines}
            peers = peers or {"hl7 library": _time_peer(connection, path)}
            rows += [
                {
                    "case": f"{message_count:,} messages, against {name}",
                    "ratio": peer_seconds / seconds,
                    "python_cpu_ratio": peer_cpu_seconds / cpu_seconds,
                    "ours_per_s": round(message_count / seconds),
                    "peer_per_s": round(message_count / peer_seconds),
                }
                for name, (peer_seconds, peer_cpu_seconds) in peers.items()
            ]
    return rows


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _time_ingest(connection: Connection, command: list[str], path: Path) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of loading `path` into a new database."""
    connection.execute("DROP DATABASE IF EXISTS ingest WITH (FORCE)")
    connection.execute("CREATE DATABASE ingest")
    parameters = conninfo_to_dict(settings.get_database_url()) | {"dbname": "ingest"}
    url = f"postgresql://?{urlencode(parameters, quote_via=quote)}"
    options: dict[str, Any] = {"env": os.environ | {"AIDA_DATABASE_URL": url}, "check": True}
    subprocess.run([*command, "migrate"], stdout=subprocess.PIPE, **options)
    connection.execute("CHECKPOINT")
    started, cpu_before = time.perf_counter(), _get_child_cpu_seconds()
    result = subprocess.run([*command, "ingest", path, "--json"], stdout=subprocess.PIPE, **options)
    assert orjson.loads(result.stdout)["stored"]
    return time.perf_counter() - started, _get_child_cpu_seconds() - cpu_before


def _time_peer(connection: Connection, path: Path) -> tuple[float, float]:
    connection.execute(
        "DROP TABLE IF EXISTS peer; CREATE TABLE peer (patient text, at timestamp, code text,"
        " title text, value text); CREATE INDEX ON peer (patient); CHECKPOINT"
    )
    started, cpu_before = time.perf_counter(), time.process_time()
    messages = map(hl7.parse, hl7.split_file(path.read_bytes().decode()))
    rows = (row for message in messages for row in _extract_rows(message))
    with connection.cursor() as cursor:
        while batch := list(islice(rows, 2000)):
            with connection.transaction():
                cursor.executemany("INSERT INTO peer VALUES (%s, %s, %s, %s, %s)", batch)
    return time.perf_counter() - started, time.process_time() - cpu_before


def _extract_rows(message: Any) -> Iterator[tuple[Any, ...]]:
    head = message["PID.3"], hl7.parse_datetime(message["MSH.7"])
    for segment in message:
        if (name := str(segment[0])) in ("OBX", "DG1", "PV2"):
            code, title = (segment.extract_field(1, 3, 1, component) for component in (1, 2))
            yield *head, code, title, str(segment[5]) if name == "OBX" else None


def generate_messages(patient_count: int) -> Iterator[str]:
    """Yield an admission, a result and a discharge for each visit of synthetic patients."""
    random = Random(patient_count)
    for visit in range(patient_count * VISITS_PER_PATIENT):
        start = datetime(2022, 1, 1, tzinfo=UTC) + timedelta(minutes=40 * visit)
        admitted, taken, issued, discharged = (
            f"{start + timedelta(hours=hours):%Y%m%d%H%M%S}" for hours in (0, 1, 3, 6)
        )
        pid = (
            f"PID|1||{visit % patient_count + 1}^^^NORTH^MR||Doe^Jane||19600402|F|||1 Elm St^^Town"
        )
        pv1 = f"PV1|1|E|ED^1^2||||1^Roe^Max|||MED{'|' * 9}V{visit}{'|' * 25}{admitted}"
        code = random.choice(CONDITIONS).code
        pv2, dg1 = "PV2|||^Cough and fever for three days", f"DG1|1||{code}^Diagnosis^I10|||"
        results = [
            f"OBX|{index}|NM|{lab.code}^{lab.title}^LN||{random.uniform(0, 2 * lab.high):.2f}"
            f"|{lab.unit}|{lab.low}-{lab.high}|N|||F|||{taken}"
            for index, lab in enumerate(random.sample(LABS, k=LABS_PER_VISIT), 1)
        ]
        obr = f"OBR|1||O{visit}|P^Panel^L|||{taken}{'|' * 15}{issued}|||F"
        for kind, sent, segments in (
            ("ADT^A04", admitted, [f"EVN|A04|{admitted}", pid, pv1, pv2, f"{dg1}A"]),
            ("ORU^R01", issued, [pid, pv1, obr, *results]),
            ("ADT^A03", discharged, [pid, f"{pv1}|{discharged}", pv2, f"{dg1}F"]),
        ):
            msh = f"MSH|^~\\&|HIS|NORTH|AIDA|H|{sent}||{kind}|{visit}-{kind[-3:]}|P|2.5.1"
            yield "\r".join([msh, *segments, ""])


if __name__ == "__main__":
    print(orjson.dumps(run(sys.argv[1:]), option=orjson.OPT_INDENT_2).decode())
