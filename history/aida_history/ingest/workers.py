"""Load batches in parallel, with the same result as a sequential load.

Each process converts a batch and then stores it. It waits between the two steps only if an earlier
batch in flight has a version of one of its records, states one of its patients, or comes from
another FHIR server.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

from aida_core.errors import AidaError
from aida_history.database.connections import Connection, connect, translate_database_errors
from aida_history.ingest.loader import (
    LoadItem,
    LoadOptions,
    LoadResult,
    convert_chunks,
    list_servers,
    load_items,
)
from aida_history.records import Drug, FhirServer, InputChunk, Record


class _AccessSet(NamedTuple):
    writes: set[object]
    reads: set[object]
    servers: set[FhirServer]

    def depends_on(self, earlier: "_AccessSet") -> bool:
        return not self.reads.isdisjoint(earlier.writes) or any(
            server.issuer == other.issuer and server.base_url != other.base_url
            for server in self.servers
            for other in earlier.servers
        )


class _Job(NamedTuple):
    worker: ProcessPoolExecutor
    access_set: Future[_AccessSet]
    load_result: Future[LoadResult]


def load_in_parallel(
    url: str, batches: Iterable[Sequence[InputChunk]], options: LoadOptions, worker_count: int
) -> Iterator[LoadResult]:
    """Load `batches` in up to `worker_count` processes, and yield their results in order."""
    context = multiprocessing.get_context("spawn")
    running: deque[_Job] = deque()
    try:
        with ExitStack() as pools, ThreadPoolExecutor(worker_count) as waiters:
            for batch in batches:
                if len(running) < worker_count:
                    worker = pools.enter_context(
                        ProcessPoolExecutor(1, context, _initialize_worker)
                    )
                else:
                    worker, _, oldest = running.popleft()
                    yield oldest.result()
                access_set = worker.submit(_convert_batch, batch)
                result = waiters.submit(
                    _store_after_dependencies, worker, access_set, list(running), url, options
                )
                running.append(_Job(worker, access_set, result))
            for job in running:
                yield job.load_result.result()
    except BrokenProcessPool:
        raise AidaError("a loading process was killed; run the command again to resume") from None


def load_in_process(
    connection: Connection, batch: Sequence[InputChunk], options: LoadOptions
) -> LoadResult:
    """Convert and store `batch` with the cyclic garbage collector paused, as a worker does."""
    gc.disable()
    try:
        return load_items(connection, convert_chunks(batch), options)
    finally:
        gc.enable()


def _store_after_dependencies(
    worker: ProcessPoolExecutor,
    access_set: Future[_AccessSet],
    earlier_jobs: list[_Job],
    url: str,
    options: LoadOptions,
) -> LoadResult:
    accesses = access_set.result()
    for job in earlier_jobs:
        if accesses.depends_on(job.access_set.result()):
            job.load_result.result()
    return worker.submit(_store_batch, url, options).result()


# What follows runs in the worker processes.

_converted: list[LoadItem] = []
_exit_stack = ExitStack()


def _initialize_worker() -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles interrupts.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    gc.freeze()
    gc.disable()  # A batch is many small objects, all alive until `_store_batch` collects.


def _convert_batch(batch: Sequence[InputChunk]) -> _AccessSet:
    """Convert `batch` into `_converted`, and return its access set."""
    _converted[:] = convert_chunks(batch)
    parts = [converted for item in _converted for _, converted in item.document.parts]
    records = [converted for converted in parts if isinstance(converted, Record)]
    keys: set[object] = {record.key for record in records}
    keys.update(converted.reference for converted in parts if isinstance(converted, Drug))
    return _AccessSet(
        keys
        | {identifier for record in records if record.person for identifier in record.identifiers},
        keys | {record.subject for record in records},
        set(list_servers(_converted)),
    )


@cache
def _get_connection(url: str) -> Connection:
    return _exit_stack.enter_context(connect(url))


def _store_batch(url: str, options: LoadOptions) -> LoadResult:
    try:
        with translate_database_errors():
            return load_items(_get_connection(url), _converted, options)
    finally:
        _converted.clear()
        gc.collect()
