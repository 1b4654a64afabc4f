"""Argument types and options that several commands use."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class DeferringParser(ArgumentParser):
    """Calls `populate` only when it parses, so that other commands do not pay for that."""

    populate: Callable[[ArgumentParser], None] | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if populate := self.populate:
            self.populate = None
            populate(self)
        return super().parse_known_args(args, namespace)


def get_explicit_values(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those options in `names` that the command line set."""
    values = {name: getattr(arguments, name) for name in names}
    return {
        name: value
        for name, value in values.items()
        if value is not False and value not in (None, [])
    }


def add_command(commands: Any, name: str, run: str, summary: str) -> ArgumentParser:
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)
    return parser


def make_range_parser(
    number_type: Callable[[str], float], low: float, high: float
) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        if not low <= (value := number_type(text)) <= high:
            raise ArgumentTypeError(f"must be {low:g} to {high:g}")
        return value

    return parse_number


def parse_fraction(text: str) -> float:
    """Parse 0.85, 85% or 85 as a fraction."""
    value = float(text.removesuffix("%"))
    value = value / 100 if text.endswith("%") or value > 1 else value
    if not 0 < value < 1:
        raise ArgumentTypeError("must be above 0% and below 100%")
    return value


def add_issuer(parser: ArgumentParser, description: str) -> None:
    parser.add_argument("--issuer", help=f"{description}; default: AIDA_DEFAULT_ISSUER")


def parse_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ArgumentTypeError("must be a text encoding, such as cp1252 or utf-16") from None
    return name


def add_encoding_argument(parser: Any, scope: str = "text tables") -> None:
    summary = f"of {scope}, such as cp1252; default: UTF-8"
    parser.add_argument("--encoding", type=parse_encoding, metavar="NAME", help=summary)


def add_request_arguments(parser: ArgumentParser, *, needs_patient: bool = False) -> None:
    """Add the options that `calling.get_request_fields` reads."""
    parser.add_argument("--patient", metavar="ID", required=needs_patient)
    add_issuer(parser, "who issued the identifier")
    parser.add_argument("--age", type=make_range_parser(int, -(2**31), 2**31 - 1), metavar="N")
    parser.add_argument("--sex", type=str.lower, choices=["female", "male", "other", "f", "m"])
    parser.add_argument("--model", default="", metavar="KIND[:VERSION]")
    parser.add_argument("--request-id", default="", metavar="ID")


def add_synthetic(parser: ArgumentParser) -> None:
    parser.add_argument("--synthetic", action="store_true", help="mark the patients as synthetic")


def add_independent_rows(parser: Any) -> None:
    parser.add_argument(
        "--independent-rows",
        action="store_true",
        help="declare that no patient has two rows, so that no patient column is needed",
    )


def add_no_promote(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-promote", action="store_true", help="do not go live, even if no release is"
    )


def add_command_group(commands: Any, name: str, summary: str, member: str = "ACTION") -> Any:
    """Add a command that has subcommands."""
    parser = commands.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(required=True, metavar=member)


def parse_duration(text: str) -> timedelta:
    if not (
        text[:-1].isdecimal() and 0 < int(text[:-1]) < 100_000 and text[-1] in _SECONDS_BY_UNIT
    ):
        raise ArgumentTypeError("must be a number and s, m, h or d, such as 15m")
    return timedelta(seconds=int(text[:-1]) * _SECONDS_BY_UNIT[text[-1]])
