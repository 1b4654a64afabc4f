"""The argument parser. It imports no heavy module, so `--help` is fast."""

from argparse import ArgumentParser
from pathlib import Path

from aida_cli.arguments import history, models, releases, rules
from aida_cli.arguments.common import DeferringParser, add_command, make_range_parser

BENCHMARKS = {
    "longformer": "longformer",
    "gpu": "gpu",
    "training": "training",
    "multimodal": "multimodal",
    "gateway": "service.gateway",
    "ingest": "service.ingest",
    "hl7": "service.hl7",
    "history": "service.history",
    "swap": "service.swap",
    "alarms": "quality.alarms",
    "faults": "service.faults",
    "overload": "service.overload",
    "accuracy": "quality.accuracy",
    "visits": "quality.visits",
    "explanations": "quality.explanations",
    "precision": "quality.precision",
    "startup": "service.startup",
    "safety": "quality.safety",
}
"""Each benchmark's module in `aida_benchmarks`."""


def build_parser() -> ArgumentParser:
    parser = DeferringParser(prog="aida", description="A second opinion on a diagnosis.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_command(
        commands, "demo", "demo:run_demo", "start everything on a synthetic cohort, and show it"
    )
    up = add_command(
        commands, "up", "servers:start_servers", "start Postgres, Triton and the gateway"
    )
    up.add_argument("--no-restart", action="store_true", help="do not restart crashed servers")
    add_command(commands, "down", "servers:stop_servers", "stop what `up` started")
    add_command(
        commands, "status", "servers:print_status", "show the addresses and the live releases"
    )
    token = add_command(
        commands, "token", "servers:print_token", "print the local gateway's bearer token"
    )
    token.add_argument("--port", help="of a gateway that `serve` runs")
    serve = add_command(
        commands, "serve", "serve:serve_gateway", "run the gateway in the foreground"
    )
    serve.add_argument("--listen", default="127.0.0.1:50051", metavar="HOST:PORT", help="for gRPC")
    serve.add_argument("--listen-tokens", metavar="HOST:PORT", help="for gRPC without certificates")
    serve.add_argument("--http", metavar="HOST:PORT", help="for CDS Hooks, metrics and the console")
    add_command(
        commands, "migrate", "servers:run_migrations", "bring the database's schema up to date"
    )
    history.add_commands(commands)
    models.add_commands(commands)
    releases.add_commands(commands)
    rules.add_commands(commands)

    perf = add_command(
        commands,
        "perf-input",
        "performance.perf_input:write_perf_input",
        "write perf_analyzer's input file",
    )
    perf.add_argument("file", type=Path)
    perf.add_argument("--release", metavar="KIND:VERSION", help="default: the live one")
    perf.add_argument(
        "--count", type=make_range_parser(int, 1, 100_000), default=200, help="default: 200"
    )
    relay = add_command(
        commands,
        "perf-gateway",
        "performance.perf_gateway:run_perf_gateway",
        "run perf_analyzer against the gateway",
    )
    relay.add_argument(
        "--model", default="", metavar="KIND[:VERSION]", help="default: the live one"
    )
    relay.add_argument(
        "analyzer", nargs="+", metavar="ARGUMENT", help="after --: perf_analyzer and its options"
    )
    bench = add_command(
        commands, "bench", "performance.bench:run_benchmark", "run a side-by-side benchmark"
    )
    bench.add_argument("name", choices=BENCHMARKS)
    bench.add_argument("--cases", type=Path, metavar="FILE", help="safety: count its alerts")
    bench.add_argument(
        "--text-column", action="append", default=[], metavar="NAME", help="default: complaints"
    )
    bench.add_argument(
        "--quick", action="store_true", help="gateway, longformer, overload: a shorter run"
    )
    return parser
