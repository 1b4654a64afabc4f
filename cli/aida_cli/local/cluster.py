"""Several gateways and Triton servers on one database and repository, in a temporary directory."""

import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil

from aida_cli.local import postgres, stack, triton
from aida_cli.local.processes import Service
from aida_client import Client
from aida_client.tokens import get_local_token_path
from aida_core import settings
from aida_history.database.connections import migrate_schema


@dataclass
class Node:
    """One unsupervised server with a separate home. `start` restarts it on the same port.

    Its methods set AIDA_HOME while they run: call them, and whatever else reads the settings,
    from one thread.
    """

    home: Path
    service: Service
    launch: Callable[[], None]
    address: str = ""
    http: str | None = None

    def start(self) -> None:
        with self._use_home():
            self.launch()
            self.address, self.http = (
                self.service.get_last_address() or "",
                self.service.get_last_http_address(),
            )

    def stop(self) -> None:
        """Stop gracefully, so that in-flight calls finish."""
        with self._use_home():
            self.service.stop()

    def kill(self) -> None:
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.stop()

    def list_processes(self) -> list[psutil.Process]:
        """Return the server's process and its descendants, or [] if it is stopped."""
        with self._use_home():
            pid = self.service.get_pid()
        if not pid:
            return []
        main = psutil.Process(pid)
        return [main, *main.children(recursive=True)]

    def read_token(self) -> str:
        """Read the gateway's token, which changes at each start."""
        return get_local_token_path(self.address.rpartition(":")[2], self.home).read_text("ascii")

    def create_client(self) -> Client:
        return Client(self.address, token=self.read_token)

    @contextmanager
    def _use_home(self) -> Iterator[None]:
        previous_home, os.environ["AIDA_HOME"] = os.environ["AIDA_HOME"], str(self.home)
        try:
            yield
        finally:
            os.environ["AIDA_HOME"] = previous_home


@dataclass
class Cluster:
    postgres: Node
    tritons: list[Node]
    gateways: list[Node]


@contextmanager
def start_cluster(gateways: int = 2, tritons: int = 2, **variables: str) -> Iterator[Cluster]:
    """Start a cluster, and point the AIDA_* variables at it while the context is open."""
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="aida-cluster-")))
        base_environment = {k: v for k, v in os.environ.items() if not k.startswith("AIDA_")}
        cleanup.enter_context(patch.dict(os.environ, base_environment | variables, clear=True))
        previous_handler = signal.signal(
            signal.SIGTERM, lambda *_: sys.exit(143)
        )  # Stop them then too.
        cleanup.callback(signal.signal, signal.SIGTERM, previous_handler)
        key = secrets.token_hex(24)

        def start_node(name: str, service: Service, launch: Callable[[], None]) -> Node:
            node = Node(root / name, service, launch)
            (node.home / "run").mkdir(parents=True)
            (node.home / "run" / "triton.key").write_text(key, "ascii")
            cleanup.callback(node.stop)
            node.start()
            return node

        os.environ["AIDA_HOME"] = str(root / "database")
        os.environ["AIDA_MODEL_REPOSITORY"] = str(root / "models")
        database = start_node("database", postgres.SERVICE, postgres.start)
        os.environ["AIDA_DATABASE_URL"] = settings.get_database_url()
        migrate_schema(settings.get_database_url())
        servers = [start_node(f"triton-{n}", triton.SERVICE, triton.start) for n in range(tritons)]
        os.environ["AIDA_TRITON_URL"] = ",".join(server.address for server in servers)
        os.environ["AIDA_TRITON_KEY"] = key
        serve = partial(stack.start_services, restart=False)
        gateway_nodes = [start_node(f"gateway-{n}", stack.GATEWAY, serve) for n in range(gateways)]
        if gateway_nodes:
            os.environ["AIDA_HOME"] = str(gateway_nodes[0].home)
        yield Cluster(database, servers, gateway_nodes)
