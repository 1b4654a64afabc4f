from types import SimpleNamespace

import pytest

from aida_registry.compatibility import find_promotion_breaking_change
from aida_release.names import ReleaseName

MANIFESTS = {
    "plain": SimpleNamespace(required_inputs={"complaints"}, synthetic=False),
    "needs_age": SimpleNamespace(required_inputs={"complaints", "age"}, synthetic=False),
    "synthetic": SimpleNamespace(required_inputs={"complaints"}, synthetic=True),
}


@pytest.mark.parametrize(
    ("live", "kind", "manifest", "expected"),
    [
        ({}, "lexical", "needs_age", None),
        ({"lexical": "needs_age"}, "lexical", "plain", None),
        ({"lexical": "plain"}, "lexical", "needs_age", "lexical:2 needs age"),
        ({"lexical": "plain"}, "longformer", "needs_age", "longformer:2 needs age"),
        ({"longformer": "plain"}, "lexical", "needs_age", None),
        (
            {"longformer": "needs_age", "lexical": "plain"},
            "lexical",
            "needs_age",
            "lexical:2 needs",
        ),
        ({"longformer": "synthetic"}, "lexical", "needs_age", "lexical:2 needs age"),
        ({"lexical": "plain"}, "lexical", "synthetic", "lexical:2 is synthetic"),
        ({"lexical": "plain"}, "longformer", "synthetic", None),
    ],
)
def test_a_promotion_breaks_only_the_routes_that_it_changes(live, kind, manifest, expected):
    live_manifests = {ReleaseName(live_kind, 1): MANIFESTS[key] for live_kind, key in live.items()}
    change = find_promotion_breaking_change(
        ReleaseName(kind, 2), MANIFESTS[manifest], live_manifests
    )
    assert change is None if expected is None else change.startswith(expected)
