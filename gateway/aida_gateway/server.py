"""The gateway process: its listeners, periodic maintenance and graceful shutdown."""

import errno
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import grpc
from cheroot import wsgi
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from aida_client.v1 import (
    diagnosis_pb2_grpc,
    differential_pb2_grpc,
    forecast_pb2_grpc,
    history_pb2_grpc,
    release_pb2_grpc,
)
from aida_core.errors import InvalidInputError, ServerStartError
from aida_gateway.application import Application
from aida_gateway.auth.access import Access, LocalAccess, parse_listen_address
from aida_gateway.failures import log_and_suppress_errors, sanitize_error
from aida_gateway.grpc.interceptors import MAX_PUBLIC_STREAMS, METHOD_PERMISSIONS, AuthInterceptor
from aida_gateway.grpc.model_service import ModelServices
from aida_gateway.http import tls as https
from aida_gateway.http.app import MAX_BODY_BYTES, MAX_HTTP_CALLS, Gateway, create_app
from aida_gateway.http.cds import routes as cds
from aida_gateway.http.console import routes as console
from aida_gateway.monitoring import tracing
from aida_gateway.monitoring.metrics import REGISTRY
from aida_gateway.workers import WorkerGroup, report_metrics

DEFAULT_MAX_CALLS = 256
"""Calls and streams at once, unless admission control holds more. Past that, RESOURCE_EXHAUSTED."""

MAX_MESSAGE_BYTES = 32 * 2**20
"""Well past the limits on fields, so that an oversized field is still refused by its name."""

MAX_CONNECTION_AGE_SECONDS = 300
"""Clients then reconnect, so that a new replica receives load. Calls in flight continue."""

HTTP_THREADS = MAX_HTTP_CALLS + 16
MAINTENANCE_INTERVAL_SECONDS = 1.0
DRAIN_SECONDS = 25.0

_LOG = logging.getLogger("aida.gateway")


class Addresses(NamedTuple):
    grpc: str
    # gRPC has no optional client certificates: a port requires one of every caller or of none.
    grpc_tokens: str | None
    http: str | None


def serve(
    application: Application,
    addresses: Addresses,
    on_listening: Callable[[], None],
    workers: WorkerGroup | None = None,
    primary_pipe: Connection | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, then let in-flight calls finish.

    With several processes, the primary passes `workers` and each worker its `primary_pipe`.
    """
    gateway, history, releases = application
    for address in filter(None, addresses):
        host, port = parse_listen_address(address, secured=bool(gateway.access.tls))
        if workers and address != addresses.http:
            _check_port_is_free(host, port)
    predictor, stopping = gateway.predictor, threading.Event()
    status = health.HealthServicer()
    interceptor = AuthInterceptor(gateway.access, predictor.admission)
    max_calls = max(DEFAULT_MAX_CALLS, predictor.admission.get_capacity() + MAX_PUBLIC_STREAMS)
    server = _create_grpc_server(interceptor, max_calls, reuse_port=bool(workers or primary_pipe))
    _add_services(server, ModelServices(predictor), history, releases, status)
    _bind_grpc_ports(server, gateway.access, addresses)
    web = _create_http_server(gateway, addresses.http) if addresses.http else None
    on_listening()
    REGISTRY.register(gateway.collector)
    tracing.start_tracing()

    def report_health() -> None:
        gateway.health.check()
        states = health_pb2.HealthCheckResponse
        health_by_service = {
            "": gateway.health.connected,
            "aida.v1.DiagnosisService": gateway.health.ready,
        }
        for service, is_healthy in (health_by_service | {"liveness": True}).items():
            status.set(service, states.SERVING if is_healthy else states.NOT_SERVING)

    def run_periodically(task: Callable[[], None]) -> None:
        while not stopping.wait(MAINTENANCE_INTERVAL_SECONDS):
            with log_and_suppress_errors():
                task()

    with log_and_suppress_errors():  # Before the first call.
        predictor.router.sync_loaded_models(predictor.pool, predictor.fleet, ["live", "canary"])
    report_health()
    gc.freeze()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stopping.set())
    if workers:
        workers.start(stopping)
    server.start()
    if primary_pipe:
        threading.Thread(target=report_metrics, args=[primary_pipe, stopping], daemon=True).start()
    for task in (
        report_health,
        lambda: predictor.router.sync_loaded_models(predictor.pool, predictor.fleet),
    ):
        threading.Thread(target=run_periodically, args=[task], daemon=True).start()
    if web:
        threading.Thread(target=web.serve, daemon=True).start()
    listeners = ", ".join(f"{name} {value}" for name, value in addresses._asdict().items() if value)
    _LOG.info("process %d started, version %s: %s", os.getpid(), version("aida-triton"), listeners)
    stopping.wait()
    _LOG.info("process %d is draining", os.getpid())
    if workers:
        workers.terminate()
    status.enter_graceful_shutdown()
    drained = server.stop(DRAIN_SECONDS)
    if web:
        web.stop()
    while not drained.wait(
        MAINTENANCE_INTERVAL_SECONDS
    ):  # Health watchers have been notified by then.
        interceptor.cancel_public_streams()


def _check_port_is_free(host: str, port: int) -> None:
    """With SO_REUSEPORT, gRPC would silently share the port with another gateway."""
    if port == 0:
        raise InvalidInputError("AIDA_GATEWAY_PROCESSES: more than 1 requires a port other than 0")
    with suppress(socket.gaierror):  # Reported when gRPC binds.
        for family, *_, socket_address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            try:
                socket.create_server(socket_address, family=family).close()
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    message = f"can't listen on {host}:{port}: the port is in use"
                    raise ServerStartError(message) from None


def _create_grpc_server(
    interceptor: AuthInterceptor, max_calls: int, *, reuse_port: bool
) -> grpc.Server:
    return grpc.server(
        ThreadPoolExecutor(max_calls),
        interceptors=[interceptor],
        maximum_concurrent_rpcs=max_calls,
        options=[
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.so_reuseport", int(reuse_port)),
            ("grpc.max_connection_age_ms", 1000 * MAX_CONNECTION_AGE_SECONDS),
        ],
    )


def _add_services(
    server: grpc.Server, models: Any, history: Any, releases: Any, status: Any
) -> None:
    diagnosis_pb2_grpc.add_DiagnosisServiceServicer_to_server(models, server)
    differential_pb2_grpc.add_DifferentialServiceServicer_to_server(models, server)
    forecast_pb2_grpc.add_ForecastServiceServicer_to_server(models, server)
    history_pb2_grpc.add_HistoryServiceServicer_to_server(history, server)
    release_pb2_grpc.add_ReleaseServiceServicer_to_server(releases, server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    service_names = sorted({method.split("/")[1] for method in METHOD_PERMISSIONS})
    reflection.enable_server_reflection(
        [*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )


def _bind_grpc_ports(
    server: grpc.Server, access: Access | LocalAccess, addresses: Addresses
) -> None:
    if addresses.grpc_tokens and not (isinstance(access, Access) and access.tokens):
        raise InvalidInputError("--listen-tokens: needs [[tokens]] in the file of AIDA_ACCESS")
    for address, is_mutual_tls in ((addresses.grpc, True), (addresses.grpc_tokens, False)):
        try:
            if address and (tls := access.tls):
                key_pairs = [(tls.key.read_bytes(), tls.certificate.read_bytes())]
                client_ca = tls.client_ca.read_bytes() if tls.client_ca and is_mutual_tls else None
                server.add_secure_port(
                    address, grpc.ssl_server_credentials(key_pairs, client_ca, bool(client_ca))
                )
            elif address:
                server.add_insecure_port(address)
        except RuntimeError:
            raise ServerStartError(f"can't listen on {address}: is the port in use?") from None


class _HttpServer(wsgi.Server):
    def error_log(self, msg: str = "", level: int = 0, traceback: bool = False) -> None:
        """Omit `msg`, which may quote the request."""
        if traceback and (error := sys.exception()) and isinstance(error, Exception):
            sanitize_error(error)


def _create_http_server(gateway: Gateway, address: str) -> wsgi.Server:
    server = _HttpServer(
        parse_listen_address(address, secured=True),
        create_app(gateway, console.blueprint, cds.blueprint),
        numthreads=HTTP_THREADS,
        server_name="aida",
        request_queue_size=128,
        shutdown_timeout=int(DRAIN_SECONDS),
        accepted_queue_size=HTTP_THREADS,
        accepted_queue_timeout=1,  # Then 503. Nothing is accepted while it waits.
    )
    server.max_request_header_size = 65_536
    # Cheroot reads a rejected request's whole body into memory, even if unauthenticated.
    server.max_request_body_size = MAX_BODY_BYTES
    if tls := gateway.access.tls:
        https.configure_tls(server, tls)
    try:
        server.prepare()
    except OSError:
        raise ServerStartError(f"can't listen on {address}: is the port in use?") from None
    return server
