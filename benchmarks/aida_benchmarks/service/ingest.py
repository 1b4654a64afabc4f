"""FHIR NDJSON into Postgres: `aida ingest`, beside fhir.resources and `executemany`.

aida is the whole command, from its start. The peer is timed once its imports are done, writes one
plain table with one index, and keeps no ledger.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any
from uuid import UUID

import orjson
import psutil
from fhir.resources.R4B import get_fhir_model_class

from aida_benchmarks.harness import start_scratch_service
from aida_cli.demo.conditions import CONDITIONS, LABS
from aida_history.database.connections import Connection, fetch_scalar
from aida_preprocess.schema.codes import ICD10, LOINC

PATIENTS = (400, 4000)
VISITS, LABS_PER_VISIT = 16, 5

Json = dict[str, Any]


def run() -> list[dict[str, Any]]:
    rows = []
    with (
        start_scratch_service() as connection,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        for patients in PATIENTS:
            (directory := Path(temporary_directory, str(patients))).mkdir()
            count = _write_export(directory, patients)
            connection.execute("TRUNCATE identifier, record, event CASCADE")
            connection.execute("CHECKPOINT")
            aida_seconds, memory = _time_ingest(directory, count)
            size = fetch_scalar(connection, _SIZE)
            connection.execute("CHECKPOINT")
            peer_seconds = _time_peer(connection, directory)
            rows.append(
                {
                    "case": f"{count:,} resources",
                    "ratio": peer_seconds / aida_seconds,
                    "ours_per_s": round(count / aida_seconds),
                    "peer_per_s": round(count / peer_seconds),
                    "peak_mb": round(memory / 1e6),
                    "disk_bytes_a_resource": round(size / count),
                }
            )
    return rows


_SIZE = """
SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
WHERE relkind = 'r' AND relname ~ '^(event_[0-9]+|record|identifier|link|demographics)$'
"""


def _time_ingest(directory: Path, count: int) -> tuple[float, int]:
    """Return the seconds of `aida ingest`, and the peak total RSS of its processes."""
    started_at, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "aida_cli", "ingest", str(directory), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        main = psutil.Process(process.pid)
        while process.returncode is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (main, *main.children())))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - started_at
        assert orjson.loads(process.communicate()[0])["stored"] == count
    return seconds, peak


def _time_peer(connection: Connection, directory: Path) -> float:
    connection.execute("DROP TABLE IF EXISTS peer")
    connection.execute(
        "CREATE TABLE peer (id text, patient text, at timestamptz, code text, title text,"
        " value float8, unit text); CREATE INDEX ON peer (patient)"
    )
    models = {path: get_fhir_model_class(path.stem) for path in directory.iterdir()}
    started_at = time.perf_counter()
    for path, model in models.items():
        with path.open("rb") as lines, connection.cursor() as cursor:
            while rows := [
                _extract_row(model.model_validate_json(line)) for line in islice(lines, 2000)
            ]:
                with connection.transaction():
                    cursor.executemany("INSERT INTO peer VALUES (%s, %s, %s, %s, %s, %s, %s)", rows)
    return time.perf_counter() - started_at


def _extract_row(resource: Any) -> tuple[Any, ...]:
    kind = type(resource).__name__
    if kind == "Patient":
        return resource.id, resource.id, resource.birthDate, resource.gender, None, None, None
    head = (resource.id, resource.subject.reference)
    if kind == "Encounter":
        return *head, resource.period.start, None, resource.type[0].text, None, None
    coding = (resource.code.coding[0].code, resource.code.text)
    if kind == "Condition":
        return *head, resource.recordedDate, *coding, None, None
    quantity = resource.valueQuantity
    return *head, resource.effectiveDateTime, *coding, quantity.value, quantity.code


def _write_export(directory: Path, patients: int) -> int:
    """Write a synthetic bulk export, one file per resource type. Return the resource count."""
    kinds = ("Patient", "Encounter", "Condition", "Observation")
    files = {kind: (directory / f"{kind}.ndjson").open("wb") for kind in kinds}
    random, count = Random(patients), 0
    for _ in range(patients):
        for resource in _generate_patient_resources(random):
            files[resource["resourceType"]].write(orjson.dumps(resource) + b"\n")
            count += 1
    for file in files.values():
        file.close()
    return count


def _generate_patient_resources(random: Random) -> Iterator[Json]:
    def build_resource(kind: str, **fields: Any) -> Json:
        return {"resourceType": kind, "id": str(UUID(int=random.getrandbits(128))), **fields}

    def build_concept(system: str, code: str, title: str) -> Json:
        return {"coding": [{"system": system, "code": code, "display": title}], "text": title}

    terminology_url = "http://terminology.hl7.org/CodeSystem/"
    number = {"system": "http://hospital.example/mrn", "value": str(random.getrandbits(40))}
    yield (
        patient := build_resource(
            "Patient", identifier=[number], gender="male", birthDate="1960-04-02"
        )
    )
    subject = {"reference": f"Patient/{patient['id']}"}
    for _ in range(VISITS):
        started_at = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=random.randrange(10**6))
        start, end = started_at.isoformat(), (started_at + timedelta(hours=1)).isoformat()
        visit = build_resource(
            "Encounter",
            status="finished",
            type=[build_concept("http://snomed.info/sct", "185349003", "Encounter for check up")],
            subject=subject,
            period={"start": start, "end": end},
        )
        yield visit | {"class": {"system": terminology_url + "v3-ActCode", "code": "AMB"}}
        references = {"subject": subject, "encounter": {"reference": f"Encounter/{visit['id']}"}}
        condition = random.choice(CONDITIONS)
        yield build_resource(
            "Condition",
            clinicalStatus=build_concept(
                terminology_url + "condition-clinical", "active", "Active"
            ),
            verificationStatus=build_concept(
                terminology_url + "condition-ver-status", "confirmed", "Confirmed"
            ),
            code=build_concept(ICD10, condition.code, condition.code),
            onsetDateTime=start,
            recordedDate=end,
            **references,
        )
        for lab in random.choices(LABS, k=LABS_PER_VISIT):
            amount = {"value": round(random.uniform(0, 2 * lab.high), 2), "unit": lab.unit}
            yield build_resource(
                "Observation",
                status="final",
                category=[
                    build_concept(
                        terminology_url + "observation-category", "laboratory", "Laboratory"
                    )
                ],
                code=build_concept(LOINC, lab.code, lab.title),
                effectiveDateTime=start,
                issued=end,
                valueQuantity=amount | {"system": "http://unitsofmeasure.org", "code": lab.unit},
                **references,
            )
