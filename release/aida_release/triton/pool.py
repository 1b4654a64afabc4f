"""A pool of Triton servers. A release's requests go only to servers that passed its probes."""

import logging
import math
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Self

from aida_core.errors import (
    AidaError,
    DeadlineExceededError,
    ReleaseVerificationError,
    UnavailableError,
)
from aida_release.manifest import BaseManifest
from aida_release.names import ReleaseName, parse_ensemble_name
from aida_release.steps.runtimes import Tensors
from aida_release.triton.client import INFER_TIMEOUT_SECONDS, NotLoadedError, Triton

DNS_PREFIX = "dns:///"
"""An address with this prefix expands to one server for each IPv4 address of its host name."""

RETRY_SECONDS = 10
"""The backoff after a failed load. Each attempt starts processes beside the live ones."""

_LOG = logging.getLogger("aida.triton")


class RecentLoadFailureError(ReleaseVerificationError):
    """Repeats the last load's failure, which is too recent to retry."""


class TritonServer:
    def __init__(self, address: str, key: str | None, before_load: Callable[[], None]) -> None:
        self._before_load = before_load
        self.triton = Triton(address, key)
        self.is_healthy = True
        self.in_flight_count = 0
        self.verified_ensembles: set[str] = (
            set()
        )  # Ensembles that passed their probes since it last failed.
        self._failures: dict[str, tuple[float, bool, str]] = {}  # Time, is loaded, message.
        self._load_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def ensure_ready(
        self, release: ReleaseName, manifest: BaseManifest, timeout: float = -1
    ) -> None:
        lock = self._load_locks[release.ensemble]
        if not lock.acquire(timeout=timeout):
            raise DeadlineExceededError(f"{release} is still being loaded")
        try:
            name, loaded = release.ensemble, self.triton.is_loaded(release)
            if loaded and name in self.verified_ensembles:
                return
            self.verified_ensembles.discard(name)
            failed_at, was_loaded, message = self._failures.get(name, (-math.inf, False, ""))
            # A change in the loaded state means that the fault may have been repaired.
            if time.monotonic() - failed_at < RETRY_SECONDS and loaded == was_loaded:
                raise RecentLoadFailureError(message)
            try:
                self._before_load()
                self._make_ready(release, manifest)
            except ReleaseVerificationError as error:
                self._failures[name] = time.monotonic(), self.triton.is_loaded(release), str(error)
                raise
            self.verified_ensembles.add(name)
            _LOG.info("%s is loaded and passed its probes on %s", name, self.triton.address)
        finally:
            lock.release()

    def clear_probe_results(self) -> None:
        """Discard the cached probe results and load failures."""
        self.verified_ensembles.clear()
        self._failures.clear()

    def _make_ready(self, release: ReleaseName, manifest: BaseManifest) -> None:
        try:
            self.triton.make_ready(release, manifest)
        except UnavailableError as error:
            # It answers, and a step does not: that step's process has died.
            if not isinstance(error, NotLoadedError):
                models = (
                    model
                    for model in self.triton.list_loaded_models()
                    if parse_ensemble_name(model) == release.ensemble
                )
                self.triton.unload(models)
            self.triton.make_ready(release, manifest)


class TritonPool:
    """Safe to share between threads."""

    def __init__(
        self,
        addresses: Sequence[str],
        key: str | None,
        before_load: Callable[[], None] = lambda: None,
    ) -> None:
        self._addresses, self._key, self._before_load = addresses, key, before_load
        self._servers: dict[str, TritonServer] = {}
        self._count_lock = threading.Lock()
        self.refresh()

    def refresh(self) -> list[TritonServer]:
        """Resolve the addresses again, and return the healthy servers."""
        addresses = (resolved for address in self._addresses for resolved in self._resolve(address))
        self._servers = {
            address: self._servers.get(address)
            or TritonServer(address, self._key, self._before_load)
            for address in addresses
        }
        for server in self._servers.values():
            server.is_healthy = server.triton.is_up()
            if not server.is_healthy:  # It may come back on another processor.
                server.clear_probe_results()
        return self.healthy_servers

    @property
    def healthy_servers(self) -> list[TritonServer]:
        return [server for server in self._servers.values() if server.is_healthy]

    def is_ready(self, release: ReleaseName) -> bool:
        return any(release.ensemble in server.verified_ensembles for server in self.healthy_servers)

    def verify(
        self, release: ReleaseName, manifest: BaseManifest, *, require_all: bool = True
    ) -> None:
        """Load, warm and probe `release` on the healthy servers; with `require_all`, on all."""
        servers = self.refresh()
        for address, server in self._servers.items():
            if not server.is_healthy and (require_all or not servers):
                raise UnavailableError(f"Triton does not answer at {address}")
        if not servers:
            raise UnavailableError("no Triton server has this address")
        for server in servers:
            try:
                server.clear_probe_results()
                server.ensure_ready(release, manifest)
            except ReleaseVerificationError as error:
                raise ReleaseVerificationError(f"{error} (on {server.triton.address})") from None

    def filter_loaded(self, ensembles: set[str]) -> set[str]:
        """Return the subset of `ensembles` that is loaded on any server."""
        loaded = set()
        for server in self.healthy_servers if ensembles else ():
            with suppress(AidaError):
                loaded |= set(map(parse_ensemble_name, server.triton.list_loaded_models()))
        return ensembles & loaded

    def unload(self, ensembles: Collection[str], *, invert: bool = False) -> None:
        for server in self.healthy_servers:
            with suppress(AidaError):  # A Triton that manages its own models refuses.
                loaded = server.triton.list_loaded_models()
                server.triton.unload(
                    model for model in loaded if (parse_ensemble_name(model) in ensembles) != invert
                )

    def infer(
        self,
        release: ReleaseName,
        manifest: BaseManifest,
        inputs: Mapping[str, bytes],
        timeout: float = INFER_TIMEOUT_SECONDS,
    ) -> Tensors:
        """Run `release` on the least busy ready server, failing over to each of the others."""
        deadline, name = time.monotonic() + timeout, release.ensemble
        failure: AidaError = UnavailableError("no Triton server has this address")
        tried: list[TritonServer] = []
        for _ in range(len(self._servers) + 1 if self._servers else 0):
            with self._count_lock:
                server = min(
                    self._servers.values(),
                    key=lambda candidate: (
                        not candidate.is_healthy,
                        tried.count(candidate),
                        name not in candidate.verified_ensembles,
                        candidate.in_flight_count,
                    ),
                )
                server.in_flight_count += 1
            tried.append(server)
            try:
                if name not in server.verified_ensembles:
                    server.ensure_ready(release, manifest, max(deadline - time.monotonic(), 0))
                return server.triton.infer(release, inputs, deadline - time.monotonic())
            except (UnavailableError, ReleaseVerificationError) as error:
                server.verified_ensembles.discard(name)
                failure = error
            finally:
                with self._count_lock:
                    server.in_flight_count -= 1
        raise failure

    def _resolve(self, address: str) -> list[str]:
        if not address.startswith(DNS_PREFIX):
            return [address]
        host, _, port = address.removeprefix(DNS_PREFIX).rpartition(":")
        try:
            return [f"{ip}:{port}" for ip in socket.gethostbyname_ex(host)[2]]
        except OSError:  # Keep the healthy servers through a transient DNS failure.
            return [
                address_key for address_key, server in self._servers.items() if server.is_healthy
            ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers.values():
            server.triton.close()
