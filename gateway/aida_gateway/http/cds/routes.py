"""HTTP routes of the CDS Hooks service."""

from flask import Blueprint, Response, g, request
from werkzeug.exceptions import UnsupportedMediaType

from aida_core.errors import InvalidInputError, NotFoundError
from aida_gateway.auth.access import Permission
from aida_gateway.http.app import PUBLIC, get_gateway, require_permission
from aida_gateway.http.cds.feedback import read_feedback
from aida_gateway.http.cds.messages import Hook, Json, parse_json_object
from aida_gateway.http.cds.opinions import build_cards
from aida_gateway.http.cds.resources import PREFETCH
from aida_history.audit.cds_hooks import record_feedback
from aida_history.formats.fhir import structures as fhir

# Endpoint names are metric labels, so they are explicit.
blueprint = Blueprint("cds", __name__, url_prefix="/cds-services")

_OPINION = "A second opinion on the open encounter's diagnosis, from its complaints and the history"
_DESCRIPTIONS = {
    "patient-view": f"{_OPINION}.",
    "order-select": f"{_OPINION}, unless a selected order already gives it as its reason.",
}
_SERVICES = {f"aida-{hook}": hook for hook in _DESCRIPTIONS}


@blueprint.get("", provide_automatic_options=False, endpoint="discovery")
@require_permission(Permission.PREDICT)
def list_services() -> Json:
    services = [
        {
            "id": service,
            "hook": hook,
            "title": "Second opinion on the diagnosis",
            "description": _DESCRIPTIONS[hook],
            "prefetch": PREFETCH,
            "usageRequirements": "FHIR R4. The patient's history must have been loaded.",
        }
        for service, hook in _SERVICES.items()
    ]
    return {"services": services}


@blueprint.post("/<service>", provide_automatic_options=False, endpoint="call")
@require_permission(Permission.PREDICT)
def call_service(service: str) -> Json:
    hook = fhir.parse_element(Hook, _read_body(service))
    if hook.hook != _SERVICES[service]:
        raise InvalidInputError(f"hook: this service is for {_SERVICES[service]}")
    if hook.hook == "order-select" and not (hook.context.selections and hook.context.draft_orders):
        raise InvalidInputError("context: order-select needs selections and draftOrders")
    return {"cards": build_cards(hook, get_gateway().cds, get_gateway().predictor, g.call)}


@blueprint.post("/<service>/feedback", provide_automatic_options=False, endpoint="feedback")
@require_permission(Permission.PREDICT)
def submit_feedback(service: str) -> Json:
    items = read_feedback(_read_body(service))
    with get_gateway().predictor.pool.connection(g.call.is_abandoned) as connection:
        return dict(record_feedback(connection, items, g.call.caller))


@blueprint.route("", methods=["OPTIONS"], endpoint="preflight")
@blueprint.route("/<service>", methods=["OPTIONS"], endpoint="preflight")
@blueprint.route("/<service>/feedback", methods=["OPTIONS"], endpoint="preflight")
@require_permission(PUBLIC)
def handle_preflight(service: str = "") -> tuple[str, int]:
    """Answer a CORS preflight, which browsers send without credentials."""
    return "", 204


@blueprint.after_request
def _add_cors_headers(response: Response) -> Response:
    """Add CORS headers, never Allow-Credentials: a page must send its own bearer token."""
    response.vary.add("Origin")
    if request.origin in get_gateway().cds.origins:
        response.access_control_allow_origin = request.origin
        if request.method == "OPTIONS":
            response.headers["Access-Control-Allow-Methods"] = "GET, POST"
            response.headers["Access-Control-Allow-Headers"] = "Authorization, Content-Type"
            response.access_control_max_age = 600
    return response


def _read_body(service: str) -> Json:
    if service not in _SERVICES:
        raise NotFoundError("no service has this id; /cds-services lists them")
    if not request.is_json:  # Other content types can bypass the CORS preflight.
        raise UnsupportedMediaType
    return parse_json_object(request.get_data(), "body")
