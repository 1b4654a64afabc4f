"""Arguments of the `next-visit` kind's commands."""

from argparse import ArgumentParser
from typing import Any

from aida_cli.arguments.common import (
    add_command,
    add_encoding_argument,
    add_request_arguments,
    add_synthetic,
    make_range_parser,
)


def add_training_arguments(train: ArgumentParser) -> None:
    train.add_argument(
        "--group",
        action="append",
        default=[],
        metavar="icd10-category|FILE",
        help="forecast groups of codes; default: those of --start-from, or none",
    )
    add_encoding_argument(train, "the --group files")
    start = train.add_mutually_exclusive_group()
    start.add_argument("--no-skip-gram", action="store_true", help="start from random embeddings")
    start.add_argument("--start-from", metavar="next-visit:VERSION", help="start from its weights")
    train.add_argument(
        "--seed",
        type=make_range_parser(int, 0, 2**31),
        help="of the splits and the training; default: that of --start-from, or 0",
    )
    train.add_argument(
        "--new-patients",
        action="store_true",
        help="declare that the --start-from release was trained on none of these patients",
    )
    add_synthetic(train)


def add_commands(commands: Any) -> None:
    forecast = add_command(
        commands,
        "forecast",
        "inference.forecast:run_forecast",
        "forecast a stored patient's next visit",
    )
    add_request_arguments(forecast, needs_patient=True)
    forecast.add_argument("--as-of", metavar="TIME", help="ISO 8601; default: now")
    forecast.add_argument(
        "--top",
        type=make_range_parser(int, 1, 30),
        default=5,
        metavar="N",
        help="codes shown; default: 5",
    )
