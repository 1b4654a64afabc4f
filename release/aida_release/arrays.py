"""A release's numeric tables: NumPy archives, from which nothing is ever unpickled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from aida_release.steps.runtimes import Tensors


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **arrays)


def load_arrays(path: Path) -> Tensors:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)
