"""Kills each server, and stalls the database, under load and with no operator action.

`wrong` counts answers that differ from the same request's before any fault, and `hung` the calls
that exceeded their deadline. `ratio` is the fraction of calls that were not wrong, hung, or
answered and missing from the log.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from random import Random
from typing import Any

import psutil

from aida_benchmarks.harness import create_patient_request, start_scratch_service
from aida_benchmarks.longformer_releases import train_live_release
from aida_benchmarks.service.load import Result, generate_load
from aida_cli.local import postgres, stack, triton
from aida_cli.local.processes import Service
from aida_client import Client, PredictResponse
from aida_core import settings
from aida_core.terminal import print_stderr
from aida_history.database.connections import connect

RATE, DEADLINE = 30, 10.0
STALL_SECONDS = 12
RECOVERY_CALL_COUNT = 60
RECOVERY_TIMEOUT_SECONDS = 120


def run() -> list[dict[str, Any]]:
    with start_scratch_service() as connection:
        release, random, now = (
            train_live_release(connection, layers=2, patients=800),
            Random(1),
            datetime.now(UTC),
        )
        requests = [
            create_patient_request(connection, release, n % 8, random, now) for n in range(40)
        ]
        with Client(settings.get_gateway_address()) as client:
            expected = [_get_comparable_fields(client.predict(request)) for request in requests]

        def kill_stub() -> None:
            network = release.get_step_model_name("network")
            _kill(
                [
                    item
                    for item in _list_process_tree(triton.SERVICE)
                    if network in " ".join(item.cmdline())
                ]
            )

        faults: dict[str, Callable[[], None]] = {
            "kill Postgres": lambda: _kill(_list_process_tree(postgres.SERVICE)),
            "kill Triton": lambda: _kill(_list_process_tree(triton.SERVICE)[:1]),
            "kill a stub": kill_stub,
            "kill the gateway": lambda: _kill(_list_process_tree(stack.GATEWAY)),
            "stall the database": _suspend_database,
        }
        rows = []
        for name, fault in faults.items():
            print_stderr(f"Under load: {name}")
            with generate_load(requests, rate=RATE, deadline=DEADLINE) as results:
                _wait_for_recovery(results)
                fault()
                fault_ended_at = time.monotonic()
                _wait_for_recovery(results)
            rows.append({"case": name, **_summarize_results(results, expected, fault_ended_at)})
    return rows


def _get_comparable_fields(response: PredictResponse) -> object:
    used = response.history.events_used
    return response.release, response.uncertainty, response.diagnosis, response.abstention, used


def _list_process_tree(service: Service) -> list[psutil.Process]:
    main = psutil.Process(service.get_pid())
    return [main, *main.children(recursive=True)]


def _kill(processes: list[psutil.Process]) -> None:
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _suspend_database() -> None:
    """Suspend Postgres, so that its sockets stay open without responding."""
    processes = _list_process_tree(postgres.SERVICE)
    try:
        for process in processes:
            process.suspend()
        time.sleep(STALL_SECONDS)
    finally:
        for process in processes:
            process.resume()


def _wait_for_recovery(results: list[Result]) -> None:
    started_at = time.monotonic()
    while time.monotonic() < started_at + RECOVERY_TIMEOUT_SECONDS:
        time.sleep(0.2)
        if (
            sum(
                item.status == "OK" and item.started_at > started_at
                for item in results[-RECOVERY_CALL_COUNT:]
            )
            == RECOVERY_CALL_COUNT
        ):
            return
    raise TimeoutError("the service did not come back")


def _summarize_results(
    results: list[Result], expected: list[object], fault_ended_at: float
) -> dict[str, Any]:
    with connect(settings.get_database_url()) as connection:
        logged = {
            str(prediction_id)
            for (prediction_id,) in connection.execute("SELECT id FROM prediction")
        }
    answers = [
        (result.request_index, result.response) for result in results if result.response is not None
    ]
    failed = [result for result in results if result.response is None]
    faults = {
        "unlogged": sum(response.prediction_id not in logged for _, response in answers),
        "wrong": sum(
            _get_comparable_fields(response) != expected[request_index]
            for request_index, response in answers
        ),
        "hung": sum(result.status == "DEADLINE_EXCEEDED" for result in failed),
    }
    return {
        "ratio": 1 - sum(faults.values()) / len(results),
        "calls": len(results),
        "answered": len(answers),
        **faults,
        "statuses": dict(Counter(result.status for result in failed)),
        "longest_seconds": max(result.ended_at - result.started_at for result in results),
        "back_after_seconds": max([0, *(result.started_at - fault_ended_at for result in failed)]),
    }
