"""Starts, stops and inspects the three local servers."""

import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import grpc
from filelock import FileLock
from grpc_health.v1 import health_pb2, health_pb2_grpc

from aida_cli.gateway_client import load_tls_credentials
from aida_cli.local import devices, postgres, triton
from aida_cli.local.processes import Service, find_free_address
from aida_core import settings
from aida_core.errors import AidaError, SchemaVersionError
from aida_core.terminal import print_stderr
from aida_history.database.connections import check_schema_version, connect, migrate_schema
from aida_history.database.release_states import read_live_versions
from aida_preprocess.safety.rules import load_rules
from aida_registry.connections import connect_triton
from aida_release.names import ReleaseName
from aida_release.steps.runtime_selection import get_loaded_runtime
from aida_release.triton.pool import TritonPool

GATEWAY = Service("gateway")
SUPERVISOR = Service("supervisor")
POLL_INTERVAL_SECONDS = 0.25


def start_services(*, restart: bool = True) -> None:
    """Start whatever is not running. If one fails, those that this call started stop again."""
    if rules_path := settings.load_settings().safety_rules:
        load_rules(rules_path)  # An invalid file is reported here, before any server starts.
    with _create_lock():
        already_running = {service for service in _list_services() if service.get_pid()}
        try:
            _start_missing()
            if not restart:
                SUPERVISOR.stop()
            elif not SUPERVISOR.get_pid():
                command = [sys.executable, "-m", "aida_cli.local"]
                SUPERVISOR.start(command, "", lambda: True, env=_build_environment())
        except BaseException:
            for service in _list_services():
                if service not in already_running:
                    service.stop()
            raise


def stop_services() -> None:
    if settings.get_home_directory().is_dir():
        with _create_lock():
            for service in _list_services():
                service.stop()


def supervise_services() -> None:
    """Restart crashed servers until the home directory is deleted."""
    delay_seconds, required = POLL_INTERVAL_SECONDS, _get_required_services()
    while settings.get_state_path(GATEWAY.name).exists():
        time.sleep(delay_seconds)
        if all(service.get_pid() for service in required):
            delay_seconds = POLL_INTERVAL_SECONDS
            continue
        try:
            with _create_lock():
                _start_missing()
        except AidaError as error:
            print_stderr(f"{datetime.now(UTC):%F %T} {error}")
            delay_seconds = min(2 * delay_seconds, 30)


def get_status() -> dict[str, Any]:
    """Return the live releases and each server's address, which is None if it is unreachable."""
    result: dict[str, Any] = dict.fromkeys(["gateway", "triton", "postgres", "console"])
    result["schema_error"], config = None, settings.load_settings()
    result |= {"live": [], "ensembles": [], "devices": {}, "runtimes": {}}
    result["home"] = str(settings.get_home_directory())
    with suppress(AidaError):
        address = settings.get_gateway_address()
        result["gateway"] = address if _is_gateway_healthy(address) else None
    if GATEWAY.get_pid() and (http := GATEWAY.get_last_http_address()):
        result["console"] = f"http://{http}/"
    external_urls = config.triton_url
    with (
        suppress(AidaError),
        TritonPool(external_urls or [settings.get_triton_address()], None) as fleet,
    ):
        result["triton"] = (
            ",".join(server.triton.address for server in fleet.healthy_servers) or None
        )
    with (
        suppress(AidaError),
        connect(settings.get_database_url(), require_current_schema=False) as connection,
    ):
        database_address = (
            f"{connection.info.host}:{connection.info.port}"  # Never the URL, with its password.
        )
        result["postgres"] = (
            database_address
            if config.database_url
            else str(settings.get_home_directory() / "postgres")
        )
        try:
            check_schema_version(connection)
        except SchemaVersionError as error:
            return result | {"schema_error": str(error)}
        live = [ReleaseName(*item) for item in sorted(read_live_versions(connection).items())]
        result |= {
            "live": [str(release) for release in live],
            "ensembles": [release.ensemble for release in live],
        }
        result["devices"] = _get_devices(live)
        # Only the local Triton records its runtimes.
        result["runtimes"] = {
            str(release): runtime
            for release in live
            if not external_urls and result["devices"][str(release)] == ["cpu"]
            if (runtime := get_loaded_runtime(release.get_step_model_name("network")))
        }
    return result


def _get_devices(releases: list[ReleaseName]) -> dict[str, list[str]]:
    """Return each release's distinct devices, over the Triton servers that have it loaded."""
    with TritonPool(settings.get_triton_addresses(), None) as fleet:
        servers = [server.triton for server in fleet.healthy_servers]
        return {
            str(release): sorted({s.get_device(release) for s in servers if s.is_loaded(release)})
            for release in releases
        }


def _list_services() -> list[Service]:
    return [SUPERVISOR, GATEWAY, triton.SERVICE, postgres.SERVICE]


def _get_required_services() -> list[Service]:
    config = settings.load_settings()
    external_urls = {triton.SERVICE: config.triton_url, postgres.SERVICE: config.database_url}
    return [GATEWAY, *(service for service, url in external_urls.items() if not url)]


def _build_environment() -> dict[str, object]:
    """Return overrides for a process that runs in `/`, so each path must be absolute."""
    config = settings.load_settings()
    return {
        "AIDA_HOME": config.home,
        "AIDA_MODEL_REPOSITORY": config.get_repository(),
        "AIDA_SAFETY_RULES": config.safety_rules or "",
        "AIDA_ACCESS": "",  # The local gateway is for this user, on loopback.
    }


def _start_missing() -> None:
    config = settings.load_settings()
    missing = [service for service in _get_required_services() if not service.get_pid()]
    if postgres.SERVICE in missing:
        postgres.start()
    if triton.SERVICE in missing:
        triton.start()
    migrate_schema(settings.get_database_url())
    with connect_triton():
        pass
    if not GATEWAY.get_pid():
        address, http = (
            find_free_address(GATEWAY.get_last_address()),
            find_free_address(GATEWAY.get_last_http_address()),
        )
        command = [sys.executable, "-m", "aida_cli", "serve", "--listen", address, "--http", http]
        environment = _build_environment()
        has_default_slots = "triton_slots" not in config.model_fields_set
        if has_default_slots and not config.triton_url and devices.is_gpu_selected():
            environment["AIDA_TRITON_SLOTS"] = str(devices.GPU_TRITON_SLOTS)
        GATEWAY.start(command, address, lambda: _is_gateway_healthy(address), http, env=environment)


def _is_gateway_healthy(address: str) -> bool:
    options, secure = [("grpc.enable_http_proxy", 0)], load_tls_credentials()
    with (
        grpc.secure_channel(address, secure, options)
        if secure and address != GATEWAY.get_last_address()
        else grpc.insecure_channel(address, options)
    ) as channel:
        try:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            stub.Check(health_pb2.HealthCheckRequest(), timeout=2)
        except grpc.RpcError:
            return False
    return True


def _create_lock() -> FileLock:
    settings.get_home_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    (settings.get_home_directory() / "run").mkdir(mode=0o700, exist_ok=True)
    return FileLock(settings.get_home_directory() / "run" / "lock")
