"""The gateway's health state, refreshed once a second."""

from dataclasses import dataclass

from aida_core.errors import AidaError
from aida_gateway.inference.release_router import ReleaseRouter
from aida_history.database.connections import Pool
from aida_release.triton.pool import TritonPool


@dataclass
class Health:
    pool: Pool
    router: ReleaseRouter
    fleet: TritonPool
    connected: bool = False  # Postgres and a Triton server answer.
    ready: bool = False  # Also, a release is live, and each live one has passed its probes.
    empty: bool = False  # No release is live.

    def check(self) -> None:
        servers = self.fleet.refresh()
        try:
            with self.pool.connection() as connection:
                live = self.router.get_live_manifests(connection)
        except AidaError:
            self.connected = self.ready = False
            return
        self.connected, self.empty = bool(servers), not live
        # Once ready, it stays so through a promotion, or every replica would drop out at once.
        passed = self.ready or all(map(self.fleet.is_ready, live))
        self.ready = self.connected and bool(live) and passed
