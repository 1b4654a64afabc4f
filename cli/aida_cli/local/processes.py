"""Background processes that outlive the command that started them."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from aida_core import settings
from aida_core.errors import ServerStartError

START_TIMEOUT_SECONDS = 300
STOP_TIMEOUT_SECONDS = 30  # Longer than the gateway drains.
MARKER_VARIABLE = "AIDA_SERVICE"
"""In the environment of a service and all that it starts, so that orphans can be found."""


@dataclass(frozen=True)
class _State:
    pid: int
    started: str | None
    address: str
    http: str | None = None


class Service:
    def __init__(self, name: str, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        self.name = name
        self._stop_signal = stop_signal

    @property
    def log(self) -> Path:
        return settings.get_home_directory() / "logs" / f"{self.name}.log"

    def get_pid(self) -> int | None:
        state = self._read_state()
        return (
            state.pid
            if state and settings.read_process_start_id(state.pid) == state.started
            else None
        )

    def get_last_address(self) -> str | None:
        state = self._read_state()
        return state.address if state else None

    def get_last_http_address(self) -> str | None:
        state = self._read_state()
        return state.http if state else None

    def start(
        self,
        command: Sequence[str],
        address: str,
        is_ready: Callable[[], bool],
        http: str | None = None,
        **options: Any,
    ) -> None:
        self.stop()  # Removes processes orphaned by a crash.
        self.log.parent.mkdir(exist_ok=True)
        environment = {**os.environ, **options.pop("env", {}), MARKER_VARIABLE: self._mark}
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                cwd="/",
                start_new_session=True,
                **options,
            )
        state = _State(process.pid, settings.read_process_start_id(process.pid), address, http)
        (temporary_path := settings.get_state_path(self.name).with_suffix(".new")).write_text(
            json.dumps(asdict(state)), "utf-8"
        )
        temporary_path.replace(settings.get_state_path(self.name))
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                log_tail = "\n".join(self.log.read_text("utf-8", "replace").splitlines()[-5:])
                raise ServerStartError(f"{self.name} did not start. {self.log} ends:\n{log_tail}")
            time.sleep(0.05)
        process.returncode = 0  # It is meant to outlive us, so Popen need not warn of that.

    def stop(self) -> None:
        """Send the stop signal, then kill any remaining processes."""
        process_tree = {process for process in psutil.process_iter() if self._is_marked(process)}
        if pid := self.get_pid():
            with suppress(psutil.NoSuchProcess):
                main = psutil.Process(pid)
                process_tree |= {main, *main.children(recursive=True)}
                main.send_signal(self._stop_signal)
                _wait_for_exit([main])
        for process in process_tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _wait_for_exit(list(process_tree))

    @property
    def _mark(self) -> str:
        return f"{self.name}:{settings.get_home_directory()}"

    def _is_marked(self, process: psutil.Process) -> bool:
        try:
            return process.environ().get(MARKER_VARIABLE) == self._mark
        except psutil.Error:
            return False

    def _read_state(self) -> _State | None:
        path = settings.get_state_path(self.name)
        return _State(**json.loads(path.read_bytes())) if path.exists() else None


def find_free_address(preferred_address: str | None = None) -> str:
    """Return a free loopback address, reusing the port of `preferred_address` if possible."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(
                ("127.0.0.1", int(preferred_address.rpartition(":")[2]) if preferred_address else 0)
            )
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _wait_for_exit(processes: list[psutil.Process]) -> None:
    # A zombie counts as exited: a container without init never reaps it.
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while time.monotonic() < deadline and any(
        settings.read_process_start_id(p.pid) for p in processes
    ):
        time.sleep(0.02)
