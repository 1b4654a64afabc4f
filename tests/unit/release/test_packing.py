import io
import json
import tarfile

import pytest

from aida_cli.demo.tiny_releases import write_tiny_release
from aida_core.errors import AidaError, DamagedReleaseError
from aida_model_repository import layout
from aida_release import archive as packing
from aida_release.manifest import compute_checksums

NETWORK = "network/model.onnx"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    write_tiny_release(directory := tmp_path_factory.mktemp("release"))
    packing.pack(directory, file := io.BytesIO())
    return file.getvalue()


def rewrite_archive(packed, files=None, **extra):
    """Replace `files` (None deletes one), and prepend a member with attributes `extra`."""
    with tarfile.open(fileobj=io.BytesIO(packed)) as old:
        contents = {member.name: old.extractfile(member).read() for member in old} | (files or {})
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as new:
        if extra:
            member = tarfile.TarInfo("extra")
            for name, value in extra.items():
                setattr(member, name, value)
            file.write(member.tobuf())
        for name, content in contents.items():
            if content is not None:
                (member := tarfile.TarInfo(name)).size = len(content)
                new.addfile(member, io.BytesIO(content))
    return file.getvalue()


def with_manifest(packed, **changes):
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        manifest = json.load(archive.extractfile("release.json"))
    return rewrite_archive(packed, {"release.json": json.dumps(manifest | changes).encode()})


BAD = {
    "cut short": (lambda p: p[: len(p) // 2 + 1], "not a whole file|missing"),
    "empty": (lambda p: b"", "not a whole file"),
    "no archive": (lambda p: b"code,title\n" * 100, "not a whole file"),
    "a changed file": (lambda p: rewrite_archive(p, {NETWORK: b"x"}), "checksum differs"),
    "a missing file": (lambda p: rewrite_archive(p, {NETWORK: None}), "is missing"),
    "no manifest": (lambda p: rewrite_archive(p, {"release.json": None}), "no release.json"),
    "an unlisted file": (lambda p: rewrite_archive(p, {"model.py": b"1"}), "does not list"),
    "a path upward": (lambda p: rewrite_archive(p, {"../escaped": b"1"}), "outside its root"),
    "a file as a directory": (
        lambda p: rewrite_archive(p, {f"{NETWORK}/x": b"1"}),
        "not a whole file",
    ),
    "a long name": (lambda p: rewrite_archive(p, {"x" * 300: b"1"}), "not a whole file"),
    "a link": (lambda p: rewrite_archive(p, type=tarfile.SYMTYPE, linkname=".."), "a link"),
    "a hard link": (lambda p: rewrite_archive(p, type=tarfile.LNKTYPE, linkname="../x"), "a link"),
    "a pipe": (lambda p: rewrite_archive(p, type=tarfile.FIFOTYPE), "a link"),
    "too large": (lambda p: rewrite_archive(p, size=2**35), "more than 16 GiB"),
    "too many": (
        lambda p: rewrite_archive(p, dict.fromkeys(map(str, range(1000)), b"")),
        "1,000 files",
    ),
    "a path as its kind": (lambda p: with_manifest(p, kind="../escaped"), "unknown model kind"),
    "a newer format": (lambda p: with_manifest(p, format=99), "upgrade"),
    "no probes": (lambda p: with_manifest(p, probes=[]), "damaged"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_pack_is_refused_and_leaves_nothing(packed, tmp_path, name):
    corrupt, cause = BAD[name]
    with (
        pytest.raises(AidaError, match=cause),
        layout.create_staging_directory(tmp_path, "run") as directory,
    ):
        packing.unpack(io.BytesIO(corrupt(packed)), directory)
    assert not list(tmp_path.iterdir())


def test_an_absolute_path_is_not_written(packed, tmp_path):
    corrupted = rewrite_archive(packed, {str(tmp_path / "escaped"): b"1"})
    with pytest.raises(AidaError, match="outside its root"):
        packing.unpack(io.BytesIO(corrupted), tmp_path / "release")
    assert not (tmp_path / "escaped").exists()


def test_a_network_that_is_not_onnx_takes_no_version_though_its_checksum_matches(packed, tmp_path):
    with layout.create_staging_directory(tmp_path, "run") as directory:
        manifest = packing.unpack(io.BytesIO(packed), directory)
        (directory / NETWORK).write_bytes((directory / NETWORK).read_bytes()[:500])
        manifest.model_copy(update={"checksums": compute_checksums(directory)}).write(directory)
        with pytest.raises(DamagedReleaseError, match="not a whole ONNX file"):
            layout.publish(directory, tmp_path)
    assert not list(tmp_path.iterdir())
