"""The model kinds' registrations."""

from pkgutil import resolve_name

import pytest

from aida_core.errors import InvalidInputError
from aida_release.kinds import get_kind, list_kinds


@pytest.mark.parametrize("name", list_kinds())
def test_every_lazy_entry_point_resolves(name):
    kind = get_kind(name)
    loaders = [step.loader for step in kind.steps if step.loader]
    assert all(callable(resolve_name(path)) for path in (kind.trainer, kind.evaluator, *loaders))


def test_an_unknown_kind_is_an_error():
    with pytest.raises(InvalidInputError, match="must be one of longformer, multimodal, lexical"):
        get_kind("bert")
