"""Arguments of the rollout and monitoring commands."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from aida_cli.arguments.common import (
    add_command,
    add_command_group,
    make_range_parser,
    parse_fraction,
)


def add_commands(commands: Any) -> None:
    actions = add_command_group(
        commands, "release", "check releases, and move traffic between them"
    )

    def add_action(name: str, summary: str, run: str = "apply_action") -> ArgumentParser:
        parser = add_command(actions, name, f"releases:{run}", summary)
        parser.add_argument("release", metavar="KIND:VERSION")
        parser.set_defaults(action=name)
        return parser

    add_command(actions, "list", "releases:list_releases", "show every release and its state")
    add_action("verify", "check its files, and its probes on every Triton server")
    add_action("shadow", "have it score calls in the background")
    canary = add_action("canary", "have it answer for a fraction of the patients")
    canary.add_argument(
        "--share", type=parse_fraction, default=0.05, help="such as 10%%; default: 5%%"
    )
    promote = add_action("promote", "make it live")
    promote.add_argument(
        "--force", action="store_true", help="even if it refuses calls that the live one accepts"
    )
    rollback = add_command(
        actions, "rollback", "releases:roll_back", "end a canary, or restore the previous release"
    )
    rollback.add_argument("kind", nargs="?", metavar="KIND", help="needed if several could")
    add_action("stop", "end its shadow or canary")
    retire = add_action("retire", "unload it, and refuse requests that name it")
    retire.add_argument("--even-if-live", action="store_true")
    add_action("pack", "write it as one file", "pack_release").add_argument("file", type=Path)
    add = add_command(actions, "add", "releases:add_release", "import a file from `pack`")
    add.add_argument("file", type=Path)
    add_command(actions, "log", "releases:print_log", "show who did what to which release")

    monitor = add_command(
        commands, "monitor", "monitor:print_report", "show abstention and doctors' agreement"
    )
    monitor.add_argument(
        "--days", type=make_range_parser(int, 1, 50_000), default=90, help="default: 90"
    )
    monitor.add_argument("--release", metavar="KIND:VERSION", help="default: all")
    monitor.add_argument("--period", choices=["hour", "day", "week", "month"], default="day")
    groups = ["release", "period", "code", "doctor-code", "sex", "age-band", "shown"]
    monitor.add_argument("--by", choices=groups, default="release", help="--json has them all")
