"""The gateway's HTTP application. A route that declares no permission is denied."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flask import Blueprint, Flask, Response, current_app, g, jsonify, request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug.exceptions import HTTPException

from aida_core.errors import (
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
)
from aida_gateway.auth.access import Access, LocalAccess, Permission
from aida_gateway.failures import sanitize_error
from aida_gateway.http.cds.clients import authenticate_client
from aida_gateway.http.cds.settings import Cds
from aida_gateway.inference.predictor import Predictor
from aida_gateway.monitoring.collector import MonitoringCollector
from aida_gateway.monitoring.health import Health
from aida_gateway.monitoring.metrics import CALLS, REGISTRY
from aida_gateway.request_context import RequestContext

MAX_BODY_BYTES = 16 * 2**20
MAX_HTTP_CALLS = 48
"""Concurrent requests. The server has more threads, so health probes are always served."""

REQUEST_TIMEOUT_SECONDS = 30.0
PUBLIC = "open"

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; form-action 'self';"
    " frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

View = TypeVar("View", bound=Callable[..., Any])


@dataclass(frozen=True)
class Gateway:
    """The services available to routes."""

    predictor: Predictor
    access: Access | LocalAccess
    health: Health
    collector: MonitoringCollector
    cds: Cds = field(default_factory=Cds)
    semaphore: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(MAX_HTTP_CALLS)
    )


def get_gateway() -> Gateway:
    instance: Gateway = current_app.extensions["aida"]
    return instance


def require_permission(permission: Permission | str) -> Callable[[View], View]:
    """Declare a route's `permission`. Its `RequestContext` is then in `flask.g.call`."""

    def mark(view: View) -> View:
        view.required_permission = permission  # type: ignore[attr-defined]
        return view

    return mark


operations = Blueprint("operations", __name__)


@operations.get("/livez")
@require_permission(PUBLIC)
def check_liveness() -> str:
    return "alive\n"


@operations.get("/readyz")
@require_permission(PUBLIC)
def check_readiness() -> tuple[str, int]:
    """Connected is enough where no release is live yet, or none could be added through it."""
    health = get_gateway().health
    ready = health.ready or (health.connected and health.empty)
    return ("ready\n", 200) if ready else ("not ready\n", 503)


@operations.get("/metrics")
@require_permission(Permission.MONITOR)
def export_metrics() -> Response:
    return Response(generate_latest(REGISTRY), content_type=CONTENT_TYPE_LATEST)


def create_app(services: Gateway, *blueprints: Blueprint) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=MAX_BODY_BYTES, MAX_FORM_MEMORY_SIZE=2**21)
    app.extensions["aida"] = services
    for blueprint in (operations, *blueprints):
        app.register_blueprint(blueprint)
    app.before_request(_authorize_request)
    app.after_request(_finalize_response)
    app.teardown_request(_release_slot)
    app.register_error_handler(Exception, _handle_error)
    return app


def _authorize_request() -> None:
    view = current_app.view_functions.get(request.endpoint or "")
    permission = getattr(view, "required_permission", None)
    if permission == PUBLIC or request.routing_exception:
        return
    g.has_slot = get_gateway().semaphore.acquire(blocking=False)
    if not g.has_slot:
        raise ResourceExhaustedError(f"too many requests (limit {MAX_HTTP_CALLS}); retry later")
    # A browser is asked for the token as a password. A cookie would go to every port of the host.
    header = request.authorization
    token = None if header is None else header.password if header.type == "basic" else header.token
    cds = get_gateway().cds if request.blueprint == "cds" else None
    ehr = cds and authenticate_client(cds, token, request.path, get_gateway().predictor.pool)
    caller = ehr or get_gateway().access.identify(token, request.environ.get("SSL_CLIENT_CERT"))
    if permission is None:
        raise PermissionDeniedError("no permission grants access to this route")
    # CSRF check: a browser sends that password, or a certificate, with any site's form.
    same_origins = (None, f"https://{request.host}", f"{request.scheme}://{request.host}")
    if request.origin not in same_origins and not (cds and request.origin in cds.origins):
        raise PermissionDeniedError("a page of another site may not send this")
    deadline, trace = time.monotonic() + REQUEST_TIMEOUT_SECONDS, request.headers.get("traceparent")
    g.call = RequestContext(
        caller.require(permission).name, deadline, caller.expires, traceparent=trace
    )


def _release_slot(_: BaseException | None) -> None:
    if g.pop("has_slot", False):
        get_gateway().semaphore.release()


def _finalize_response(response: Response) -> Response:
    response.headers.update(_HEADERS)
    if request.endpoint and not request.endpoint.startswith(operations.name):
        CALLS.labels(request.endpoint, g.get("status", "OK")).inc()
    return response


def _handle_error(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        g.status, code, message = "INVALID_ARGUMENT", error.code or 400, error.name
    else:
        failure = sanitize_error(error)
        g.status, code, message = failure.status, failure.http_status, str(failure)
    response = jsonify(error=message)
    response.status_code = code
    if isinstance(error, UnauthenticatedError):
        response.headers.add("WWW-Authenticate", 'Basic realm="aida"')
        response.headers.add("WWW-Authenticate", 'Bearer realm="aida"')
    return response
