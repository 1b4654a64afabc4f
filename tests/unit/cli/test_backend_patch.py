import pytest

from aida_cli.local.triton import _patch_shared_memory_permissions
from aida_core.errors import ServerStartError


def test_patch_replaces_the_symbol(tmp_path):
    (library := tmp_path / "backend.so").write_bytes(b"open\0fchmod\0close")
    _patch_shared_memory_permissions(library)
    assert library.read_bytes() == b"open\0fchdir\0close"


@pytest.mark.parametrize("content", [b"open\0fchmodat\0", b"\0fchmod\0open\0fchmod\0"])
def test_patch_rejects_an_unexpected_library(tmp_path, content):
    (library := tmp_path / "backend.so").write_bytes(content)
    with pytest.raises(ServerStartError, match="expected 1 `fchmod` symbol"):
        _patch_shared_memory_permissions(library)
