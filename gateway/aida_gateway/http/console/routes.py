"""The console's pages: server-rendered, with no scripts or third-party resources."""

from dataclasses import replace
from datetime import UTC
from importlib.resources import files
from typing import Any

from flask import Blueprint, Response, g, request
from jinja2 import Environment, PackageLoader, StrictUndefined

from aida_core.errors import AidaError
from aida_gateway.auth.access import Permission
from aida_gateway.http.app import PUBLIC, get_gateway, require_permission
from aida_gateway.http.console.charts import build_signal_chart, summarize_latencies
from aida_gateway.http.console.form import SEXES, read_form
from aida_gateway.monitoring.metrics import get_recent_timings
from aida_history.database.release_states import read_serving_states
from aida_history.feeds.freshness import list_feed_statuses
from aida_release.kinds import Rpc, list_kinds
from aida_release.manifest import BaseManifest, Manifest
from aida_release.names import ReleaseName

# Endpoint names are metric labels, so they are explicit.
blueprint = Blueprint("console", __name__)

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined
)
_TEMPLATES.filters["utc"] = lambda time, time_format="%Y-%m-%d %H:%M:%S": format(
    time.astimezone(UTC), time_format
)
_STYLE = files(__package__).joinpath("console.css").read_bytes()


@blueprint.get("/", endpoint="overview")
@require_permission(Permission.MONITOR)
def render_overview() -> tuple[str, int]:
    predictor = get_gateway().predictor
    try:
        with predictor.pool.connection(g.call.is_abandoned) as connection:
            feeds = list_feed_statuses(connection)
            rows = {
                ReleaseName(row.kind, row.version): row for row in read_serving_states(connection)
            }
            manifests = {
                str(name): predictor.router.get_manifest(connection, name) for name in rows
            }
    except AidaError as error:
        return _render_page("layout.html", error)
    report = get_gateway().collector.get_report()
    trend = report["trend"] if report else []
    expected = (
        _get_expected_rates([manifests.get(name) for name in trend[-1]["releases"]])
        if trend
        else {}
    )
    return _render_page(
        "overview.html",
        report=report,
        charts={
            signal: build_signal_chart(trend, signal, expected.get(signal))
            for signal in ("abstention", "agreement")
        },
        latencies=summarize_latencies(get_recent_timings()),
        releases={str(name): row for name, row in rows.items()},
        manifests=manifests,
        stalled=[feed["name"] for feed in feeds if feed["stalled"]],
        triton_up=bool(predictor.fleet.healthy_servers),
    )


@blueprint.route("/try", methods=["GET", "POST"], endpoint="trial")
@require_permission(Permission.PREDICT)
def render_trial() -> tuple[str, int]:
    predictor, models, answer, failure = get_gateway().predictor, [], None, None
    try:
        models = [
            model
            for model in predictor.list_live_models(g.call)
            if model.kind in list_kinds(Rpc.PREDICT)
        ]
        if request.method == "POST":
            answer = predictor.predict(read_form(request.form), replace(g.call, trial=True))
    except AidaError as error:
        failure = error
    return _render_page(
        "trial.html",
        failure,
        form=request.form,
        sexes=SEXES,
        models=models,
        answer=answer,
        zone=predictor.site.zone,
    )


@blueprint.get("/console.css", endpoint="style")
@require_permission(PUBLIC)  # Shared by pages that require different permissions.
def serve_stylesheet() -> Response:
    return Response(_STYLE, mimetype="text/css")


def _get_expected_rates(manifests: list[BaseManifest | None]) -> dict[str, float]:
    """Return the calibrated rates if `manifests` holds exactly one calibrated release."""
    if len(manifests) > 1 or not isinstance(manifest := manifests[0], Manifest):
        return {}
    guarantee = manifest.guarantee
    return {"abstention": 1 - guarantee.coverage, "agreement": guarantee.target_accuracy}


def _render_page(name: str, error: AidaError | None = None, **values: Any) -> tuple[str, int]:
    if error:
        g.status = error.status
    page = _TEMPLATES.get_template(name).render(error=error, path=request.path, **values)
    return page, error.http_status if error else 200
