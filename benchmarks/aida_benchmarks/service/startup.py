"""Startup time of the command and the SDK. `ratio` is the time of `import grpc` over it."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from aida_benchmarks.harness import start_scratch_service
from aida_benchmarks.timing import time_interleaved
from aida_cli.demo.tiny_releases import build_tiny_release, sample_complaint_texts
from aida_registry.connections import open_rollout

PEER = "import grpc"


def run() -> list[dict[str, Any]]:
    aida = str(Path(sys.executable).with_name("aida"))
    commands = {
        PEER: [sys.executable, "-c", PEER],
        "import aida_client": [sys.executable, "-c", "import aida_client"],
        "aida --help": [aida, "--help"],
        "aida predict": [aida, "predict", "--complaints", *sample_complaint_texts(1)],
    }
    with start_scratch_service(), open_rollout() as rollout:
        rollout.promote(build_tiny_release())
        start = partial(subprocess.run, check=True, capture_output=True)
        seconds = time_interleaved(
            {name: partial(start, command) for name, command in commands.items()}, rounds=5
        )
    peer = seconds.pop(PEER)
    return [
        {"case": name, "ratio": peer / duration, "seconds": duration, "peer_seconds": peer}
        for name, duration in seconds.items()
    ]
