"""Promotions and rollbacks under steady load, on two gateways and two Triton servers.

Each answer is compared with what the release that it names gives in this process, with no Triton.
Calls are not retried. `ratio` is the fraction of correct calls, or memory before / memory after.
"""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from typing import Any, NamedTuple

import grpc
import numpy as np
import psutil

from aida_cli.demo.reference_answers import compute_reference_answers, is_same_answer
from aida_cli.demo.tiny_releases import build_tiny_release, sample_complaint_texts
from aida_cli.local.cluster import Node, start_cluster
from aida_client import PredictRequest, PredictResponse
from aida_client.v1.diagnosis_pb2_grpc import DiagnosisServiceStub
from aida_core.terminal import print_stderr
from aida_registry.connections import open_rollout

MOVES = (1, 2, None, None, 3, 1, None, 2, None, 0)
"""The release to promote, or None to roll back. Most load one release and unload another."""

CALLERS = 2
"""For each gateway."""

CALL_SECONDS = 0.05
"""From the start of a caller's call to that of its next, unless the first takes longer."""

SETTLE_SECONDS = 3.0


class Outcome(NamedTuple):
    text: str
    started_at: float
    ended_at: float
    response: PredictResponse | grpc.StatusCode


def run(swaps: int = 20) -> list[dict[str, Any]]:
    texts = sample_complaint_texts(100)
    with start_cluster(gateways=2, tritons=2) as servers, open_rollout() as rollout:
        print_stderr("Making four releases")
        releases = [build_tiny_release(variant) for variant in range(4)]
        reference_answers = {
            str(release): compute_reference_answers(release, texts) for release in releases
        }
        rollout.promote(releases[0])
        groups = {"Triton": servers.tritons, "gateway": servers.gateways}
        stop, moves = threading.Event(), cycle(MOVES)
        with ThreadPoolExecutor(CALLERS * len(servers.gateways)) as threads:
            try:
                callers = [
                    threads.submit(_run_caller, gateway, texts[number:] + texts[:number], stop)
                    for number, gateway in enumerate(servers.gateways * CALLERS)
                ]
                time.sleep(SETTLE_SECONDS)
                before = {name: _measure_private_megabytes(nodes) for name, nodes in groups.items()}
                peak, live, spans = dict(before), releases[0], []
                for number in range(swaps):
                    if (move := next(moves)) is None:
                        live = rollout.roll_back(None)
                    else:
                        rollout.promote(live := releases[move])
                    print_stderr(f"{number + 1} of {swaps}: {live} is live")
                    started_at = time.monotonic()
                    time.sleep(1)
                    spans.append((started_at, time.monotonic(), str(live)))
                    peak = {
                        name: max(peak[name], _measure_private_megabytes(nodes))
                        for name, nodes in groups.items()
                    }
                for release in set(releases) - {live}:
                    rollout.retire(release)
                time.sleep(SETTLE_SECONDS)
                after = {name: _measure_private_megabytes(nodes) for name, nodes in groups.items()}
            finally:
                stop.set()
    outcomes = [outcome for caller in callers for outcome in caller.result()]
    counts = _count_outcomes(outcomes, reference_answers, spans)
    seconds = [outcome.ended_at - outcome.started_at for outcome in outcomes]
    correct_fraction = 1 - (counts["failed"] + counts["mixed"] + counts["stale"]) / counts["calls"]
    rows: list[dict[str, Any]] = [
        {"case": f"{swaps} promotions and rollbacks", "ratio": correct_fraction}
    ]
    rows[0] |= counts | {"p99_seconds": np.quantile(seconds, 0.99), "longest_seconds": max(seconds)}
    for name in groups:
        sizes = {"before_mb": before[name], "peak_mb": peak[name], "after_mb": after[name]}
        case = f"{name} memory after retiring"
        rows.append({"case": case, "ratio": before[name] / after[name], **counts, **sizes})
    columns = dict.fromkeys(key for row in rows for key in row)
    return [columns | row for row in rows]


def _run_caller(gateway: Node, texts: Sequence[str], stop: threading.Event) -> list[Outcome]:
    """Call Predict on the raw stub, because the client's retries would hide a failure."""
    outcomes, token = [], [("authorization", f"Bearer {gateway.read_token()}")]
    with grpc.insecure_channel(gateway.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub: Any = DiagnosisServiceStub(channel)
        for text in cycle(texts):
            started_at = time.monotonic()
            try:
                response = stub.Predict(PredictRequest(complaints=text), timeout=30, metadata=token)
            except grpc.RpcError as error:
                response = error.code()
                print_stderr(f"A call failed: {error.details()}")
            outcomes.append(Outcome(text, started_at, time.monotonic(), response))
            if stop.wait(started_at + CALL_SECONDS - time.monotonic()):
                break
    return outcomes


def _count_outcomes(
    outcomes: Sequence[Outcome],
    reference_answers: dict[str, dict[str, PredictResponse]],
    spans: Sequence[tuple[float, float, str]],
) -> dict[str, int]:
    """A call is `stale` if it ran wholly between two swaps, and another release answered it."""
    counts = Counter(calls=len(outcomes), failed=0, mixed=0, stale=0)
    for text, started_at, ended_at, response in outcomes:
        if isinstance(response, grpc.StatusCode):
            counts["failed"] += 1
        elif not is_same_answer(response, reference_answers[response.release][text]):
            counts["mixed"] += 1
        else:
            expected = (live for start, end, live in spans if start < started_at and ended_at < end)
            counts["stale"] += next(expected, response.release) != response.release
    return dict(counts)


def _measure_private_megabytes(nodes: Sequence[Node]) -> float:
    """Return resident memory, excluding mapped files such as libraries."""
    total = 0
    for process in (child for node in nodes for child in node.list_processes()):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total / 1e6
