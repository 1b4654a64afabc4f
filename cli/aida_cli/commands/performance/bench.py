"""`aida bench`."""

from argparse import Namespace
from importlib import import_module

from aida_cli.arguments import BENCHMARKS
from aida_cli.output import format_table, print_result
from aida_core.errors import InvalidInputError


def run_benchmark(arguments: Namespace) -> None:
    options = {}
    if arguments.cases or arguments.text_column:
        if arguments.name != "safety" or not arguments.cases:
            raise InvalidInputError("--cases and --text-column: use `aida bench safety --cases`")
        options = {"cases": arguments.cases, "text_columns": arguments.text_column}
    if arguments.quick:
        if arguments.name not in ("gateway", "longformer", "overload"):
            raise InvalidInputError("--quick: applies only to gateway, longformer and overload")
        options["quick"] = True
    # Imported by name, because the benchmarks are a layer above the CLI.
    rows = import_module(f"aida_benchmarks.{BENCHMARKS[arguments.name]}").run(**options)
    # Rows may differ in their columns. Nested values appear only with --json.
    names = dict.fromkeys(k for row in rows for k, v in row.items() if not isinstance(v, dict))
    print_result(
        arguments, rows, format_table([{name: row.get(name) for name in names} for row in rows])
    )
