"""Run the `aida` command in the test's process, which avoids the cost of its imports."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

from fork_server import call_main


def run_command(*arguments, **variables):
    """Run `aida *arguments` with `variables` added to the environment, and capture its output."""
    command = ["aida", *map(str, arguments)]
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with (
        patch.dict(os.environ, variables),
        patch.object(sys, "argv", command),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        exit_code = call_main(command[1:])
    output = stdout.buffer.getvalue().decode()
    return subprocess.CompletedProcess(command, exit_code, output, stderr.getvalue())


def run_json_command(*arguments, **variables):
    """Run `aida *arguments --json`, require exit code 0, and return the parsed output."""
    result = run_command(*arguments, "--json", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
