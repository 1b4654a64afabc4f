"""Connect to the database, model repository and Triton servers that the settings name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

from aida_core import settings
from aida_core.errors import UnavailableError
from aida_core.server_settings import ServerSettings
from aida_history.database.connections import Connection, connect
from aida_model_repository.layout import regenerate_model_files
from aida_registry.rollout import Rollout
from aida_release.manifest import BaseManifest
from aida_release.names import ReleaseName
from aida_release.triton.client import Triton
from aida_release.triton.pool import TritonPool


def open_fleet(config: ServerSettings | None = None) -> TritonPool:
    """Connect to every Triton server. Generated model files are updated before each load."""
    config = config or settings.load_settings()
    before_load = partial(regenerate_model_files, config.get_repository())
    return TritonPool(config.get_triton_addresses(), config.get_triton_key(), before_load)


@contextmanager
def connect_triton() -> Iterator[Triton]:
    """Yield a client of one healthy Triton server."""
    with open_fleet() as fleet:
        if not fleet.healthy_servers:
            raise UnavailableError(f"Triton does not answer at {settings.get_triton_address()}")
        yield fleet.healthy_servers[0].triton


@contextmanager
def open_rollout(
    connection: Connection | None = None,
    *,
    actor: str | None = None,
    triton: bool = True,
    config: ServerSettings | None = None,
) -> Iterator[Rollout]:
    """Yield a Rollout. With `triton=False` it only lists and adds releases, without Triton."""
    config = config or settings.load_settings()
    with (
        nullcontext(connection) if connection else connect(config.get_database_url()) as database,
        open_fleet(config) if triton else TritonPool([], None) as fleet,
    ):
        yield Rollout(database, fleet, config.get_repository(), actor or settings.get_user_name())


@contextmanager
def keep_loaded(
    rollout: Rollout, manifests: Mapping[ReleaseName, BaseManifest]
) -> Iterator[Triton]:
    """Yield a Triton client with the releases in `manifests` loaded, whatever their states."""
    with connect_triton() as triton:
        try:
            for release, manifest in manifests.items():
                rollout.pin_release(release)
                triton.make_ready(release, manifest)
            yield triton
        finally:
            rollout.unload_idle()
