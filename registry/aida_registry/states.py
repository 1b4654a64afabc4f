"""Which releases stay loaded, and which one answers a request that names no model."""

from collections.abc import Mapping, Sequence

from aida_history.database.release_states import ServingState
from aida_release.kinds import get_kind, list_kinds
from aida_release.manifest import BaseManifest
from aida_release.names import ReleaseName, ShadowName

LOADED_STATES = ("live", "canary", "previous", "shadow")
"""The states whose releases stay loaded, in order of priority."""


def get_serving_name(row: ServingState) -> ReleaseName:
    """Return the name under which Triton serves the release in `row`."""
    return (ShadowName if row.state == "shadow" else ReleaseName)(row.kind, row.version)


def get_rpc_kinds(kind: str) -> Sequence[str]:
    """Return every kind that answers the same RPC as `kind`."""
    return list_kinds(get_kind(kind).rpc)


def sort_by_precedence(manifests: Mapping[ReleaseName, BaseManifest]) -> list[ReleaseName]:
    """Sort releases as a request without `model` selects them: synthetic ones last."""
    kinds = list_kinds()
    return sorted(manifests, key=lambda name: (manifests[name].synthetic, kinds.index(name.kind)))
