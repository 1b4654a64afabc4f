"""Printing a command's result: as JSON, or for people."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from aida_core.errors import InvalidInputError
from aida_core.terminal import replace_control_characters


def print_result(arguments: Namespace, result: Any, text: str) -> None:
    """Print `result` as JSON, or `text` with its control characters replaced."""
    document = json.dumps(result, indent=2, default=lambda time: time.isoformat())
    print(document if arguments.json else replace_control_characters(text))


def write_new_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, which must not exist."""
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise InvalidInputError(f"{path}: exists, and may hold someone's edits") from None


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def format_probability(probability: float) -> str:
    """Format `probability`, never as 100% or 0%, which would claim certainty."""
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [list(rows[0]), *([_format_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _format_cell(value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else str(value).replace("\n", " ")  # Or it could forge a row.
