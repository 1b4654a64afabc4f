"""The application factory: builds one gateway process's services from the settings."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from aida_core import settings
from aida_core.server_settings import ServerSettings
from aida_gateway.auth.access import Access, LocalAccess
from aida_gateway.grpc.history_service import MAX_CONCURRENT_DOCUMENTS, HistoryService
from aida_gateway.grpc.release_service import ReleaseService
from aida_gateway.http.app import Gateway
from aida_gateway.http.cds.settings import Cds
from aida_gateway.inference.admission import AdmissionController
from aida_gateway.inference.embedding_cache import EmbeddingCache
from aida_gateway.inference.predictor import Predictor
from aida_gateway.inference.release_router import ReleaseRouter
from aida_gateway.inference.shadowing import ShadowScorer
from aida_gateway.inference.tasks import Diagnosis, Differential
from aida_gateway.monitoring.collector import MonitoringCollector
from aida_gateway.monitoring.health import Health
from aida_history.database.connections import Pool, migrate_schema
from aida_history.group_commit import LogWriter
from aida_history.records import SourceConfig
from aida_preprocess.safety.rules import load_rules
from aida_registry.connections import open_fleet, open_rollout

POOL_SIZE, MIN_PROCESS_POOL_SIZE = 16, 4


class Application(NamedTuple):
    gateway: Gateway
    history_service: HistoryService
    release_service: ReleaseService


@contextmanager
def create_application(config: ServerSettings, local_token: str) -> Iterator[Application]:
    """Migrate the schema, and yield services that use one process's slots and connections.

    `local_token` is the only credential accepted when `config` names no access file.
    """
    path = config.access
    access = Access.read(path) if path else LocalAccess(local_token, settings.get_user_name())
    cds = Cds.read(access, path) if path and isinstance(access, Access) else Cds()
    rules = load_rules(config.safety_rules)
    reading = SourceConfig(
        config.default_issuer,
        config.timezone,
        aliases=config.issuer_aliases,
        record_number_systems=config.record_number_systems,
    )
    slot_count = math.ceil(config.triton_slots / config.gateway_processes)
    pool_size = max(POOL_SIZE // config.gateway_processes, MIN_PROCESS_POOL_SIZE)
    router, url = ReleaseRouter(), config.get_database_url()
    migrate_schema(url)
    with (
        closing(Pool(url, pool_size)) as pool,
        closing(Pool(url, MAX_CONCURRENT_DOCUMENTS, reads=False)) as write_pool,
        open_fleet(config) as fleet,
        EmbeddingCache(pool, router, fleet, config.embedding_cache, rules) as embedding_cache,
    ):
        predictor = Predictor(
            pool,
            LogWriter(pool),
            router,
            fleet,
            AdmissionController(lambda: len(fleet.healthy_servers), slot_count),
            embedding_cache,
            ShadowScorer(pool, router, fleet),
            reading.site,
            Diagnosis(rules),
            Differential(rules),
        )
        yield Application(
            Gateway(
                predictor,
                access,
                Health(pool, router, fleet),
                MonitoringCollector(pool, url, fleet),
                cds,
            ),
            HistoryService(write_pool, reading),
            ReleaseService(lambda actor: open_rollout(actor=actor, config=config)),
        )
