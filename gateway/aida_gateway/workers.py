"""Worker processes that serve gRPC on the primary process's ports, so a gateway uses more cores.

The kernel assigns each connection to one process. Only the primary serves HTTP, so each worker
sends it a snapshot of its metrics. If any process exits, the others drain and exit too.
"""

import multiprocessing
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from aida_core.errors import ServerStartError
from aida_gateway.monitoring import metrics

REPORT_INTERVAL_SECONDS = 1.0

_WORKER_EXITED = "a gateway worker process exited unexpectedly; see the log above"


class WorkerGroup:
    """The primary's side. `run_worker` must be picklable, and call `report_metrics` when ready."""

    def __init__(self, run_worker: Callable[[Connection], None], worker_count: int) -> None:
        self._run_worker, self._worker_count = run_worker, worker_count
        self._processes: list[BaseProcess] = []
        self._has_failed = False

    def start(self, stopping: threading.Event) -> None:
        """Return once every worker serves. `stopping` is set when one exits."""
        context, pipes = multiprocessing.get_context("spawn"), []  # gRPC does not survive a fork.
        for _ in range(self._worker_count):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=self._run_worker, args=[sender])
            process.start()
            sender.close()
            self._processes.append(process)
            pipes.append(receiver)
        for index, pipe in enumerate(pipes):
            try:
                metrics.WORKER_SNAPSHOTS[index] = pipe.recv()
            except EOFError:
                raise ServerStartError(_WORKER_EXITED) from None
            arguments = [index, pipe, stopping]
            threading.Thread(target=self._receive_metrics, args=arguments, daemon=True).start()

    def terminate(self) -> None:
        """Send SIGTERM to each worker, which then drains."""
        for process in self._processes:
            process.terminate()

    def join(self) -> None:
        """Wait for the workers to exit. Raise if one of them caused the shutdown."""
        for process in self._processes:
            process.join()
        if self._has_failed:
            raise ServerStartError(_WORKER_EXITED)

    def _receive_metrics(self, index: int, pipe: Connection, stopping: threading.Event) -> None:
        with suppress(EOFError, OSError):
            while True:
                metrics.WORKER_SNAPSHOTS[index] = pipe.recv()
        self._has_failed |= not stopping.is_set()
        stopping.set()


def report_metrics(pipe: Connection, stopping: threading.Event) -> None:
    """Send snapshots to the primary until `stopping` is set, and set it if the primary exits."""
    with suppress(BrokenPipeError):
        while not stopping.is_set():
            pipe.send(metrics.take_snapshot())
            stopping.wait(REPORT_INTERVAL_SECONDS)
    stopping.set()
