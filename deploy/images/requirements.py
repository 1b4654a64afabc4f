"""Print what an image needs of the extras: `requirements.py gateway|triton|triton-gpu`."""

import re
import sys
import tomllib
from pathlib import Path

LOCAL_TRITON = {"nvidia-pytriton", "openvino"}
"""Only `aida up` needs these. In an image, NVIDIA's own server and backends run the networks."""

STEPS = {
    "orjson",
    "pydantic",
    "scipy",
    "simple-icd-10",
    "tokenizers",
    "tqdm",
    "typing-extensions",
    "tzdata",
}
"""What the steps in Triton's Python backend import, but for NumPy, which comes with it."""

GPU_STEPS = {"torch", "transformers"}


def get_requirements(image: str, pyproject: Path) -> dict[str, str]:
    project = tomllib.loads(pyproject.read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    lines = [*project["dependencies"], *extras["serve"], *extras["gpu"]]
    lines_by_name = {re.split(r"[^\w.-]", line)[0]: line for line in lines}
    required = {
        "gateway": lines_by_name.keys() - LOCAL_TRITON - GPU_STEPS - {project["name"]},
        "triton": STEPS,
        "triton-gpu": STEPS | GPU_STEPS,
    }[image]
    return {name: lines_by_name[name] for name in sorted(required)}


if __name__ == "__main__":
    print(*get_requirements(sys.argv[1], Path("pyproject.toml")).values(), sep="\n")
