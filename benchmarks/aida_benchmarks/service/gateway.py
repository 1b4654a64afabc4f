"""What the gateway adds through each interface, with the history read and the log committed.

The peer is perf_analyzer on the bare ensemble with the same case, and `ratio` is of calls a second.
The release is of the default encoder. `--quick` times only the shortest case.
"""

import asyncio
import csv
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from random import Random
from typing import Any
from uuid import uuid4

from aida_benchmarks.harness import create_patient_request, read_stored_case, start_scratch_service
from aida_benchmarks.longformer_releases import build_untrained_release
from aida_benchmarks.service.gateway_cpu import measure_cpu_times
from aida_benchmarks.service.load import measure_throughput
from aida_benchmarks.timing import time_interleaved
from aida_cli.local import stack
from aida_client import AsyncClient, Client, PredictRequest
from aida_client.tokens import get_local_token_path
from aida_core import settings
from aida_core.terminal import print_stderr
from aida_registry.connections import connect_triton
from aida_release.names import ReleaseName

RECORDS = {
    "0 events": (0, True),
    "10 events": (10, True),
    "200 coded events": (200, False),
    "200 events, half of them texts": (200, True),
}
MIXED = (0, 0, 2, 2, 5, 10, 10, 20, 40, 200)  # Events.
ROUNDS = 3
SECONDS = 2.0


def run(quick: bool = False) -> list[dict[str, Any]]:
    with start_scratch_service() as connection, connect_triton() as triton:
        release, random, now = (
            build_untrained_release(connection).release,
            Random(0),
            datetime.now(UTC),
        )
        rows = []
        for name, (events, texts) in list(RECORDS.items())[: 1 if quick else None]:
            print_stderr(f"Timing {name}")
            request = create_patient_request(connection, release, events, random, now, texts=texts)
            case = read_stored_case(
                connection, request.patient.value, request.complaints, now
            ).to_json()
            tokens = triton.score(release, case).length
            rates = _measure_interleaved(
                {
                    "ensemble": partial(_run_perf_analyzer, release, case),
                    **_build_interface_benchmarks(request),
                }
            )
            peer_rate = rates.pop("ensemble")
            rows += [
                _build_row(f"{interface}, {name}, {tokens} tokens", interface_rate, peer_rate)
                for interface, interface_rate in rates.items()
            ]

        print_stderr("Measuring the gateway's CPU time")
        rows += measure_cpu_times(connection, release)
        if quick:
            return rows

        print_stderr("Timing eight callers")
        mixed = [create_patient_request(connection, release, n, random, now) for n in MIXED * 4]
        random.shuffle(mixed)
        rates = _measure_interleaved(
            {str(n): partial(measure_throughput, mixed, n) for n in (1, 8)}
        )
    return [
        *rows,
        _build_row("eight callers with mixed lengths, against one", rates["8"], rates["1"]),
    ]


def _build_row(case: str, aida_rate: float, peer_rate: float) -> dict[str, Any]:
    return {
        "case": case,
        "ratio": aida_rate / peer_rate,
        "per_second": aida_rate,
        "peer_per_second": peer_rate,
    }


def _measure_interleaved(measurements: dict[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: rate() for name, rate in measurements.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(rates[name] for rates in rounds) for name in measurements}


def _run_perf_analyzer(release: ReleaseName, case: bytes) -> float:
    input_path, result = (
        settings.get_home_directory() / "input.json",
        settings.get_home_directory() / "result.csv",
    )
    input_path.write_text(json.dumps({"data": [{"case": [case.decode()]}]}), "utf-8")
    command: list[Any] = [Path(sys.executable).with_name("perf_analyzer"), "-i", "grpc"]
    command += ["-m", release.ensemble, "-u", settings.get_triton_addresses()[0], "-f", result]
    command += [
        "--input-data",
        input_path,
        "--measurement-interval",
        "1000",
        "--stability-percentage",
        "999",
    ]
    subprocess.run(command, check=True, capture_output=True)
    [row] = csv.DictReader(result.read_text("utf-8").splitlines())
    # With one caller this is its throughput, without a window's part of a slow call lost.
    return 1e6 / float(row["p50 latency"])


def _build_interface_benchmarks(request: PredictRequest) -> dict[str, Callable[[], float]]:
    def measure_rate(call: Callable[[], object]) -> float:
        return 1 / time_interleaved({"": call}, rounds=1, seconds=SECONDS)[""]

    def predict() -> float:
        with Client(settings.get_gateway_address()) as client:
            return measure_rate(partial(client.predict, request))

    def predict_async() -> float:
        async def open_client() -> AsyncClient:
            return AsyncClient(settings.get_gateway_address())

        with asyncio.Runner() as loop:
            client = loop.run(open_client())
            try:
                return measure_rate(lambda: loop.run(client.predict(request)))
            finally:
                loop.run(client.close())

    def stream() -> float:
        with Client(settings.get_gateway_address()) as client:
            responses = client.predict_stream([request] * max(int(predict() * SECONDS), 4))
            started_at = time.perf_counter()
            return len(list(responses)) / (time.perf_counter() - started_at)

    def call_hook() -> float:
        port = settings.get_gateway_address().rpartition(":")[2]
        token = get_local_token_path(port, settings.get_home_directory()).read_text("ascii")
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        body = json.dumps(_build_patient_view_request(request)).encode()

        def post() -> None:
            server.request("POST", "/cds-services/aida-patient-view", body, headers)
            assert "cards" in (answer := json.load(server.getresponse())), answer

        with closing(HTTPConnection(stack.GATEWAY.get_last_http_address() or "")) as server:
            return measure_rate(post)

    return {
        "Predict": predict,
        "Predict, async": predict_async,
        "PredictStream": stream,
        "CDS Hooks": call_hook,
    }


def _build_patient_view_request(request: PredictRequest) -> dict[str, Any]:
    patient = request.patient.value
    number = {"system": settings.load_settings().default_issuer, "value": patient}
    encounter = {
        "resourceType": "Encounter",
        "id": "open",
        "status": "in-progress",
        "subject": {"reference": f"Patient/{patient}"},
        "reasonCode": [{"text": request.complaints}],
    }
    return {
        "hook": "patient-view",
        "hookInstance": str(uuid4()),
        "context": {"userId": "Practitioner/1", "patientId": patient, "encounterId": "open"},
        "prefetch": {
            "patient": {"resourceType": "Patient", "id": patient, "identifier": [number]},
            "encounter": encounter,
            "notes": None,
        },
    }
