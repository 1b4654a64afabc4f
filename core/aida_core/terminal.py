"""Print text without letting a record's control characters reach the terminal."""

import re
import sys

_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Includes line separators and bidirectional overrides, which can disguise text."""


def replace_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(" ", text)


def print_stderr(text: str) -> None:
    print(replace_control_characters(text), file=sys.stderr, flush=True)
