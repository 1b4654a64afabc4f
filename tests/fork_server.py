"""Run each `aida` command in a fork of a process that has already imported its modules.

A command still gets its own process, environment, standard streams and exit code. It saves the
imports, which take 1 second for most commands and 10 seconds for those that need torch.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path

COMMAND_PACKAGES = ("aida_cli.commands",)
NETWORK_PACKAGES = (*COMMAND_PACKAGES, "aida_training", "aida_export")
NETWORK_KINDS = {"longformer", "multimodal", "next-visit"}


def run_forked(arguments, environment, timeout_seconds):
    """Run `aida *arguments`, and return what `subprocess.run` would with captured text output."""
    needs_torch = arguments[0] == "train" and not NETWORK_KINDS.isdisjoint(arguments)
    socket_path = start_server(NETWORK_PACKAGES if needs_torch else COMMAND_PACKAGES)
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as connection:
        outputs = [Path(directory, name) for name in ("stdout", "stderr")]
        request = [arguments, environment, str(Path.cwd()), list(map(str, outputs))]
        connection.settimeout(timeout_seconds)
        connection.connect(socket_path)
        connection.sendall(json.dumps(request).encode() + b"\n")
        with connection.makefile() as replies:
            pid = int(replies.readline())
            try:
                exit_code = replies.readline()
            except BaseException:
                os.kill(pid, signal.SIGKILL)
                raise
        stdout, stderr = (path.read_text("utf-8") for path in outputs)
    assert exit_code, f"the process of `aida {arguments[0]}` crashed: {stderr}"
    return subprocess.CompletedProcess(["aida", *arguments], int(exit_code), stdout, stderr)


@cache
def start_server(packages):
    """Start a server that has imported every module of `packages`, and return its socket's path."""
    directory = tempfile.TemporaryDirectory(prefix="aida-fork-")
    socket_path = f"{directory.name}/socket"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AIDA_")}
    # `aida_cli.main` sets these before it imports gRPC, which reads them on import.
    environment |= {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}
    server = subprocess.Popen(
        [sys.executable, "-P", __file__, socket_path, *packages],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )

    @atexit.register
    def stop_server():
        with server, directory:
            server.kill()

    assert server.stdout.readline() == b"ready\n", "the fork server did not start"
    return socket_path


class CommandHandler(socketserver.StreamRequestHandler):
    """Runs in the forked process. It replies with its pid, and then with the exit code."""

    def handle(self):
        arguments, environment, working_directory, outputs = json.loads(self.rfile.readline())
        for descriptor, path in enumerate(outputs, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
        self.wfile.write(b"%d\n" % os.getpid())
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(working_directory)
        try:
            exit_code = call_main(arguments)
        except Exception:
            traceback.print_exc()
            exit_code = 1
        sys.stdout.flush()
        sys.stderr.flush()
        self.wfile.write(b"%d\n" % exit_code)


def call_main(arguments):
    """Run `aida *arguments` in this process, and return the code that it would exit with."""
    from aida_cli.main import main

    sys.argv = ["aida", *arguments]
    try:
        main()
    except SystemExit as error:
        if not isinstance(error.code, str):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    return 0


class ForkServer(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    def service_actions(self):
        super().service_actions()
        if os.getppid() != self.parent_pid:  # pytest was killed before it could stop us.
            sys.exit()


def serve_commands(socket_path, *packages):
    for package in map(importlib.import_module, packages):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.freeze()  # Or each fork would copy and scan the imported objects.
    with ForkServer(socket_path, CommandHandler) as server:
        server.parent_pid = os.getppid()
        print("ready", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    serve_commands(*sys.argv[1:])
