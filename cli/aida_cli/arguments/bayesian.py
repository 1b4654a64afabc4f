"""Arguments of the `bayesian` kind's commands."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from pathlib import Path
from typing import Any

from aida_cli.arguments.common import (
    add_command,
    add_command_group,
    add_encoding_argument,
    add_independent_rows,
    add_request_arguments,
    add_synthetic,
    make_range_parser,
)


def add_commands(commands: Any) -> None:
    _add_differential_arguments(
        add_command(
            commands,
            "differential",
            "inference.differential:run_differential",
            "rank diseases from findings",
        )
    )
    actions = add_command_group(
        commands, "knowledge", "write out, check or list a bayesian knowledge base"
    )
    export = add_command(
        actions, "export", "knowledge:export_base", "write one to a new file, to edit"
    )
    export.add_argument("file", type=Path)
    export.add_argument("--release", metavar="bayesian:VERSION", help="default: the shipped base")
    check = add_command(
        actions, "check", "knowledge:check_base", "say whether a file can be released"
    )
    check.add_argument("file", type=Path)
    findings = add_command(
        actions, "findings", "knowledge:list_findings", "list what can be sent to one"
    )
    findings.add_argument("--release", metavar="bayesian:VERSION", help="default: the shipped base")


def add_table_options(parser: ArgumentParser) -> Any:
    options = parser.add_argument_group("a table of findings, for the bayesian kind")
    options.add_argument(
        "--ignore-column", action="append", default=[], metavar="NAME", help="* is any text"
    )
    for name, summary in (
        ("--rename-column", "read a column as if it had this name, and perhaps (unit)"),
        ("--rename-label", "likewise a label; with no NEW, its rows are left out"),
    ):
        options.add_argument(
            name, action="append", default=[], type=_parse_pair, metavar="OLD=NEW", help=summary
        )
    options.add_argument("--blank-is-absent", action="store_true", help="in columns of yes and no")
    return options


def add_training_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--knowledge", type=Path, metavar="FILE", help="default: the shipped base")
    parser.add_argument("--cases", type=Path, metavar="FILE", help="to update its numbers from")
    parser.add_argument("--alone", action="store_true", help="take no number from the base")
    add_synthetic(parser)
    options = add_table_options(parser)
    options.add_argument("--label-column", metavar="NAME", help="default: code")
    options.add_argument("--patient-column", metavar="NAME", help="default: found by its header")
    add_independent_rows(options)
    add_encoding_argument(options)
    options.add_argument(
        "--use-column",
        action="append",
        default=[],
        metavar="NAME",
        help="learn from it, though the base lacks it or it looks unsafe",
    )


def _add_differential_arguments(parser: ArgumentParser) -> None:
    options = parser.add_argument_group("findings; `aida knowledge findings` lists their names")
    for state in ("present", "absent", "unknown"):
        options.add_argument(
            f"--{state}", action="extend", default=[], type=_parse_names, metavar="NAME,NAME"
        )
    for name, metavar in (
        ("--days", "NAME=NUMBER"),
        ("--severity", "NAME=mild|moderate|severe"),
        ("--value", "'NAME=NUMBER UNIT'"),
    ):
        options.add_argument(name, action="append", default=[], type=_parse_pair, metavar=metavar)
    add_request_arguments(parser)
    parser.add_argument("--first-visit", action="store_true", help="the patient may be unknown")
    parser.add_argument("--encounter", default="", metavar="ID")
    parser.add_argument("--date", metavar="YYYY-MM-DD", help="for the season; default: today")
    parser.add_argument("--region", default="", metavar="NAME")
    parser.add_argument("--doctor-diagnosis", metavar="CODE", help="to compare the answer with")
    parser.add_argument(
        "--ask",
        action=BooleanOptionalAction,
        help="ask questions interactively; default: at a terminal, without --json or --request-id",
    )
    parser.add_argument(
        "--top",
        type=make_range_parser(int, 1, 1000),
        default=5,
        metavar="N",
        help="diseases; default: 5",
    )


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise ArgumentTypeError("needs a name, then = and what goes with it")
    return name.strip(), value.strip()
