"""Pack a release into one archive, for transfer from a training host to a serving host."""

import errno
import shutil
import tarfile
from pathlib import Path
from typing import BinaryIO

from aida_core.errors import DamagedReleaseError, InvalidInputError
from aida_release.manifest import MANIFEST, BaseManifest, compute_checksums, verify_files

MAX_BYTES = 16 * 2**30
MAX_FILES = 1000
_BAD_NAMES = (errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


def pack(directory: Path, target: BinaryIO) -> None:
    """Write the manifest in `directory`, and the files that it lists, to `target` as tar."""
    with tarfile.open(fileobj=target, mode="w|", dereference=True) as archive:
        for name in (MANIFEST, *verify_files(directory).checksums):
            archive.add(directory / name, name)


def unpack(source: BinaryIO, directory: Path) -> BaseManifest:
    """Extract `source` into the empty `directory`; reject links and path traversal."""
    size = 0
    try:
        with tarfile.open(fileobj=source, mode="r|") as archive:
            for count, member in enumerate(archive):
                path, size = (directory / member.name).resolve(), size + abs(member.size)
                if size > MAX_BYTES or count >= MAX_FILES:
                    raise InvalidInputError("the pack holds more than 16 GiB or 1,000 files")
                if not member.isfile() or not path.is_relative_to(directory.resolve()):
                    raise InvalidInputError("the pack holds a link, or a file outside its root")
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type]
    except (tarfile.TarError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _BAD_NAMES:
            raise
        raise InvalidInputError("not a whole file of `aida release pack`") from None
    if not (directory / MANIFEST).is_file():
        raise InvalidInputError(f"the pack holds no {MANIFEST}")
    manifest = verify_files(directory)
    if compute_checksums(directory) != manifest.checksums:
        raise DamagedReleaseError("the pack holds files that its manifest does not list")
    return manifest
