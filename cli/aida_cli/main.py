"""The `aida` command: runs one command, and turns its result or error into output."""

import os
import sys
from importlib import import_module

from aida_cli.arguments import build_parser
from aida_core.errors import AidaError
from aida_core.terminal import print_stderr

_EXTRAS = {"torch": "train", "transformers": "train", "onnx": "train", "accelerate": "train"}


def main() -> None:
    arguments = build_parser().parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # We fork only to run programs.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    module, _, function = arguments.run.partition(":")
    try:
        getattr(import_module(f"aida_cli.commands.{module}"), function)(arguments)
    except AidaError as error:
        print_stderr(f"aida: {error}")
        sys.exit(error.exit_code)
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get(error.name or "", "train" if module in ("train", "demo") else "serve")
        sys.exit(f"aida: {error.name} is missing: install aida-triton with its [{extra}] extra")
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        sys.exit(f"aida: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
