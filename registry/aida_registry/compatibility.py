"""Detect release changes that would make currently successful calls fail."""

from collections.abc import Mapping

from aida_registry.states import sort_by_precedence
from aida_release.manifest import BaseManifest
from aida_release.names import ReleaseName

Manifests = Mapping[ReleaseName, BaseManifest]


def find_breaking_change(old: ReleaseName, new: ReleaseName, manifests: Manifests) -> str | None:
    """Describe why `new` would refuse calls that `old` accepts, or return None."""
    if added_inputs := manifests[new].required_inputs - manifests[old].required_inputs:
        return f"{new} needs {', '.join(sorted(added_inputs))}, which the live {old} does not"
    if manifests[new].synthetic and not manifests[old].synthetic:
        return f"{new} is synthetic and refuses stored patients, which the live {old} does not"
    return None


def find_promotion_breaking_change(
    release: ReleaseName, manifest: BaseManifest, live: Manifests
) -> str | None:
    """Describe the first breaking change that promoting `release` causes, or return None.

    `live` holds the live releases of its RPC. Two routes can change: requests that name the kind,
    and requests that name no model, which may move to another kind.
    """
    if not live:
        return None
    replaced = [name for name in live if name.kind == release.kind]
    live_after = {name: live[name] for name in live if name not in replaced} | {release: manifest}
    routes = [(name, release) for name in replaced]
    routes.append((sort_by_precedence(live)[0], sort_by_precedence(live_after)[0]))
    changes = (find_breaking_change(old, new, {**live, **live_after}) for old, new in routes)
    return next(filter(None, changes), None)
