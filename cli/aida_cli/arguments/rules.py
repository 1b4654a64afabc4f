"""The arguments of `aida rules`."""

from pathlib import Path
from typing import Any

from aida_cli.arguments.common import add_command, add_command_group, make_range_parser


def add_commands(commands: Any) -> None:
    actions = add_command_group(commands, "rules", "export, check or try the safety rules")
    export = add_command(
        actions, "export", "rules:export_rules", "write the shipped rules to a file"
    )
    export.add_argument("file", type=Path)
    check = add_command(actions, "check", "rules:check_rules", "validate a rule file")
    check.add_argument("file", type=Path)
    trial = add_command(actions, "try", "rules:try_rules", "apply the rules to one text")
    trial.add_argument("text")
    trial.add_argument("--rules", type=Path, metavar="FILE", help="default: the shipped rules")
    trial.add_argument("--age", type=make_range_parser(int, 0, 125), metavar="YEARS")
    trial.add_argument("--sex", choices=("female", "male", "other"))
    trial.add_argument(
        "--code", action="append", default=[], help="an ICD-10 code to test for plausibility"
    )
