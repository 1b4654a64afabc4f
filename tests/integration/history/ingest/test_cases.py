"""Each case of cases.toml runs `commands`, and then `aida history HISTORY --json`.

Each table in `present` must match an event, and no table in `absent` may. With `may_reject`, a
non-zero exit code of the last command replaces the `present` checks.
"""

import json
import shlex
import tomllib
from pathlib import Path

import pytest

from in_process import run_command

CASE_DIRECTORY = Path(__file__).parents[3] / "cases"
CASES = tomllib.loads((CASE_DIRECTORY / "cases.toml").read_text("utf-8"))
PREREQUISITES = {"unmerge-restores-each-history": "merge-keeps-visits-with-different-starts"}
NOT_FOUND_EXIT_CODE = 3


def select_matches(events, patterns):
    return [p for p in patterns if any(p.items() <= event.items() for event in events)]


@pytest.mark.parametrize("name", CASES)
def test_case(name, database_url, monkeypatch):
    case = CASES[name]
    monkeypatch.chdir(CASE_DIRECTORY)
    monkeypatch.setenv("AIDA_DATABASE_URL", database_url)
    monkeypatch.setenv("AIDA_TIMEZONE", "UTC")
    setup_commands = CASES[PREREQUISITES[name]]["commands"] if name in PREREQUISITES else []
    for command in (*setup_commands, *case["commands"]):
        result = run_command(*shlex.split(command))

    # Without a fixed time, the events would leave the default window as the clock advances.
    options = [] if "--as-of" in case["history"] else ["--as-of", "2027-01-01"]
    history = run_command("history", *shlex.split(case["history"]), *options, "--json")
    assert history.returncode in (0, NOT_FOUND_EXIT_CODE), history.stderr
    events = json.loads(history.stdout)["events"] if history.returncode == 0 else []
    assert select_matches(events, case.get("absent", [])) == []
    if not (result.returncode and case.get("may_reject")):
        assert result.returncode == 0, result.stderr
        assert select_matches(events, case.get("present", [])) == case.get("present", [])
