"""One module and one entry point add a model kind to the CLI, Triton and the gateway."""

import json
import shutil
import site
import subprocess
import tempfile
import venv
from pathlib import Path

import pytest

from support import Home


@pytest.fixture
def run_aida(tmp_path):
    """Run `aida` from a virtual environment that extends this one with the `toy_kind` plugin."""
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "parent.pth").write_text("".join(lines))
    shutil.copy(Path(__file__).parents[2] / "toy_kind.py", packages)
    (metadata := packages / "toy_kind-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: toy-kind\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[aida.model_kinds]\nword-vote = toy_kind:KIND\n")

    with tempfile.TemporaryDirectory(prefix="aida-") as home:

        def run(*arguments):
            command = [tmp_path / "bin" / "python", "-m", "aida_cli", *arguments, "--json"]
            environment = Home(Path(home)).environment
            process = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert process.returncode == 0, process.stderr
            return json.loads(process.stdout)

        try:
            run("up", "--no-restart")
            yield run
        finally:
            run("down")


def test_a_plugin_kind_is_trained_and_served(run_aida, tmp_path):
    rows = ["sore throat,J02.9", "itchy rash,L30.9", "sore rash,L30.9"]
    (table := tmp_path / "cases.csv").write_text("\n".join(["complaints,code", *rows]))
    result = run_aida("train", "word-vote", "--cases", table)
    assert (result["release"], result["state"]) == ("word-vote:1", "live")

    response = run_aida("predict", "--complaints", "a sore and itchy rash")
    assert (response["release"], response["diagnosis"]["code"]) == ("word-vote:1", "L30.9")
    assert response["diagnosis"]["probability"] == pytest.approx(4 / 5)
    assert "abstention" in run_aida("predict", "--complaints", "everything is sore")
    # "sore throat" gets two of three votes, which is below the threshold.
    assert run_aida("evaluate", "word-vote:1", "--cases", table)["coverage"] == 2 / 3
