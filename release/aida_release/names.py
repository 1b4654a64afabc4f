"""Release names, and their model names and paths in a Triton repository."""

import re
from pathlib import Path
from typing import NamedTuple, Self

from aida_core.errors import InvalidInputError
from aida_release.kinds import KIND_NAME_PATTERN, list_kinds

SHADOW = "-shadow"


class ReleaseName(NamedTuple):
    kind: str
    version: int

    @classmethod
    def parse(cls, text: str, field: str = "release") -> Self:
        match = re.fullmatch(rf"({KIND_NAME_PATTERN}):([1-9][0-9]{{0,8}})", text)
        if not match or match[1] not in list_kinds():
            raise InvalidInputError(
                f"{field}: a release is KIND:VERSION, such as longformer:1;"
                f" the kinds are {', '.join(list_kinds())}"
            )
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return f"{self.kind}:{self.version}"

    @property
    def ensemble(self) -> str:
        """The Triton model to call. Its steps are models of this release alone."""
        return f"{self.kind}_{self.version}"

    def get_step_model_name(self, step: str) -> str:
        return f"{self.ensemble}_{step}"

    def get_directory(self, repository: Path) -> Path:
        """Return the directory of the release's files: the ensemble's only version."""
        return repository / f"{self.kind}_{self.version}" / "1"


class ShadowName(ReleaseName):
    """A release's second set of Triton models, which run only on cores that are idle."""

    @property
    def ensemble(self) -> str:
        return super().ensemble + SHADOW


def parse_ensemble_name(model: str) -> str | None:
    """Return the ensemble that `model` is or belongs to, or None for an external model."""
    match = re.fullmatch(rf"((?:{'|'.join(list_kinds())})_[0-9]+(?:{SHADOW})?)(_[a-z]+)?", model)
    return match[1] if match else None


def list_repository_releases(repository: Path) -> list[ReleaseName]:
    name_parts = (path.name.rpartition("_") for path in repository.glob("*_*"))
    return sorted(
        ReleaseName(kind, int(version))
        for kind, _, version in name_parts
        if kind in list_kinds() and re.fullmatch("[1-9][0-9]{0,8}", version)
    )
