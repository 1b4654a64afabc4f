"""The self-contained HTML report, which is also the release's model card."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from aida_release.kinds import get_kind
from aida_release.manifest import Manifest


def render_report(figures: dict[str, Any], manifest: Manifest) -> str:
    environment = Environment(
        loader=PackageLoader("aida_evaluation"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["percent"] = lambda fraction: "-" if fraction is None else f"{fraction:.1%}"
    environment.filters["points"] = lambda change: f"{100 * change:+.1f}"
    environment.globals["has_network"] = get_kind(manifest.kind).has_network
    labels = {label.code: label for label in manifest.classes}
    template = environment.get_template("report.html")
    return template.render(report=figures, manifest=manifest, labels=labels)
