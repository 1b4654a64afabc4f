"""Write the protos' Python stubs into `aida_client.v1`, or into the directory in argv[1]."""

import os
import re
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

PROTOS = Path(__file__).parent


def generate_stubs(output_directory: Path) -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        outputs = [
            f"--{kind}_out={temporary_directory}" for kind in ("python", "grpc_python", "mypy")
        ]
        includes = [f"-I{PROTOS}", f"-I{files('grpc_tools') / '_proto'}"]
        sources = sorted(str(path) for path in PROTOS.rglob("*.proto"))
        if protoc.main(
            ["protoc", *includes, *outputs, f"--mypy_grpc_out={temporary_directory}", *sources]
        ):
            sys.exit("protoc failed")
        # The proto package is `aida.v1`, but the modules live in the client's package.
        for path in Path(temporary_directory, "aida", "v1").iterdir():
            code = path.read_text("utf-8").replace("from aida.v1 ", "from aida_client.v1 ")
            code = re.sub(r"'aida\.v1\.(\w+_pb2)'", r"'aida_client.v1.\1'", code)
            (output_directory / path.name).write_text(code, "utf-8")


if __name__ == "__main__":
    generate_stubs(Path(sys.argv[1]) if sys.argv[1:] else PROTOS.parent / "client/aida_client/v1")
