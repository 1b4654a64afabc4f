"""Access existing releases: their files, and their ensembles in Triton."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from aida_core import settings
from aida_core.errors import InvalidInputError, NotFoundError
from aida_registry.connections import keep_loaded, open_rollout
from aida_release.manifest import BaseManifest, verify_files
from aida_release.names import ReleaseName
from aida_release.steps.runtimes import Tensors


def get_release_directory(release: ReleaseName, option: str) -> Path:
    """Return the directory of `release`, which the flag `option` named."""
    if not (directory := release.get_directory(settings.get_repository_directory())).is_dir():
        raise NotFoundError(f"{option}: there is no release {release}: see `aida release list`")
    return directory


def verify_release(name: str, kind: str, option: str) -> Path:
    """Check the kind and checksums of the release `name`, and return its directory."""
    if (release := ReleaseName.parse(name, option)).kind != kind:
        raise InvalidInputError(f"{option}: must be a {kind} release")
    verify_files(directory := get_release_directory(release, option))
    return directory


@contextmanager
def load_release(release: ReleaseName) -> Iterator[tuple[BaseManifest, Callable[[bytes], Tensors]]]:
    """Yield the manifest of `release`, and a function that runs its ensemble on one case."""
    with open_rollout() as rollout:
        manifest = rollout.register(release)
        with keep_loaded(rollout, {release: manifest}) as triton:
            yield manifest, lambda case: triton.infer(release, {"case": case})
