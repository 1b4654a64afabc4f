"""Arguments of the commands that train, evaluate and query a model."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from aida_cli.arguments import bayesian, next_visit
from aida_cli.arguments.common import (
    add_command,
    add_encoding_argument,
    add_independent_rows,
    add_no_promote,
    add_request_arguments,
    make_range_parser,
    parse_fraction,
)

_OPTIONAL_INPUTS = ("anamnesis", "examination", "age", "sex", "specialty", "labs", "history")
_SPLITS = ("patient", "time")


def add_commands(commands: Any) -> None:
    _add_predict_arguments(
        add_command(
            commands,
            "predict",
            "inference.predict:run_prediction",
            "ask the gateway about one visit",
        )
    )
    summary = "train, export and calibrate a release"
    commands.add_parser("train", help=summary, description=summary).populate = _add_kind_commands
    next_visit.add_commands(commands)
    bayesian.add_commands(commands)
    evaluate = add_command(
        commands, "evaluate", "evaluate:run_evaluation", "score a release through Triton"
    )
    _add_evaluation_arguments(evaluate)
    bayesian.add_table_options(evaluate)


def _add_kind_commands(parser: ArgumentParser) -> None:
    from aida_release.kinds import Rpc, load_kinds  # Scans the installed packages for plugins.

    add_arguments = {
        Rpc.PREDICT: _add_training_arguments,
        Rpc.FORECAST: next_visit.add_training_arguments,
        Rpc.DIFFERENTIAL: bayesian.add_training_arguments,
    }
    commands = parser.add_subparsers(required=True, metavar="KIND")
    for name, kind in load_kinds().items():
        add_arguments[kind.rpc](
            kind_parser := add_command(commands, name, "train:run_training", kind.summary)
        )
        add_no_promote(kind_parser)
        kind_parser.set_defaults(kind=name)


def _add_predict_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--complaints", default="", metavar="TEXT")
    parser.add_argument("--anamnesis", default="", metavar="TEXT")
    parser.add_argument("--examination", default="", metavar="TEXT")
    add_request_arguments(parser)
    parser.add_argument("--first-visit", action="store_true", help="the patient may be unknown")
    parser.add_argument("--encounter", default="", metavar="ID")
    parser.add_argument("--specialty", default="")
    parser.add_argument("--visit-type", default="")
    parser.add_argument("--as-of", metavar="TIME", help="ISO 8601; default: now")
    parser.add_argument("--doctor-diagnosis", metavar="CODE", help="to compare the answer with")
    parser.add_argument("--explain", action="store_true", help="show the evidence for the answer")


def _add_table_arguments(parser: ArgumentParser, default_description: str) -> Any:
    group = parser.add_argument_group("a table of cases (CSV, TSV, JSON Lines, Parquet or .xlsx)")
    group.add_argument("--cases", type=Path, metavar="FILE", help=f"default: {default_description}")
    group.add_argument("--text-column", metavar="NAME", help="default: complaints")
    group.add_argument("--label-column", metavar="NAME", help="default: code")
    for role in ("patient", "visit", "age", "sex"):
        group.add_argument(f"--{role}-column", metavar="NAME", help="default: found by its header")
    add_encoding_argument(group, "the tables and code lists")
    group.add_argument("--code-system", metavar="NAME", help="of the labels; default: icd-10")
    return group


def _add_training_arguments(parser: ArgumentParser) -> None:
    from aida_training.options import Options

    def add_option(name: str, value_type: Any, summary: str, **overrides: Any) -> None:
        default = getattr(Options, name[2:].replace("-", "_"), None)
        suffix = "" if default is None else f"; default: {default}"
        overrides.setdefault("metavar", None if "choices" in overrides else "X")
        group.add_argument(name, type=value_type, help=summary + suffix, **overrides)

    group = _add_table_arguments(parser, "the diagnosed visits in the history store")
    add_independent_rows(group)
    add_option("--holdout", Path, "a second table, to tune and calibrate on", metavar="FILE")
    add_option("--date-column", str, "read only for --split-by time; default: date", metavar="NAME")

    group = parser.add_argument_group("when it answers")
    add_option("--target-accuracy", parse_fraction, "among answered cases")
    add_option("--confidence", parse_fraction, "with which the target must hold")
    add_option(
        "--code-accuracy", parse_fraction, "that a code needs to be shown; default: target - 0.1"
    )
    add_option("--synonyms", Path, "codes that count as one, a group a line", metavar="FILE")

    group = parser.add_argument_group("what it learns from")
    add_option("--classes", make_range_parser(int, 2, 100_000), "keep the X most frequent codes")
    add_option(
        "--class-coverage", parse_fraction, "keep the most frequent codes that cover this fraction"
    )
    add_option("--include", str, "only these codes: J06,K,C00-C97 or @FILE", action="append")
    add_option("--exclude", str, "not these codes", action="append")
    add_option("--without", str, "leave an input out", action="append", choices=_OPTIONAL_INPUTS)
    add_option("--window-days", make_range_parser(int, 1, 50_000), "how much history is read")
    add_option("--split-by", str, "time holds out the patients seen last", choices=_SPLITS)
    add_option("--seed", make_range_parser(int, 0, 2**31), "of the splits and the training")

    group.add_argument("--synthetic", action="store_true", help="mark the patients as synthetic")

    group = parser.add_argument_group("the network")
    add_option("--encoder", str, "a BERT-family hub name or directory, or a longformer release")
    add_option("--teacher", str, "distil this longformer release", metavar="RELEASE")
    group.add_argument(
        "--new-patients",
        action="store_true",
        help="declare that the teacher or encoder release learnt from none of these patients",
    )
    add_option(
        "--layers",
        make_range_parser(int, 2, 100),
        "keep the first X; default: all, or a student's 2",
    )
    add_option("--max-tokens", make_range_parser(int, 16, 8192), "a longformer's longest input")
    add_option(
        "--pretrain-epochs", make_range_parser(int, 0, 1000), "of masked-language pretraining"
    )
    add_option(
        "--epochs", make_range_parser(int, 1, 1000), "default: 4 for longformer, 12 for multimodal"
    )
    add_option(
        "--learning-rate",
        make_range_parser(float, 1e-7, 1),
        "default: 1e-4; student 2e-4; multimodal 2e-3",
    )
    add_option("--precision", str, "default: int8 if it agrees", choices=["int8", "fp16", "fp32"])


def _add_evaluation_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("release", metavar="KIND:VERSION")
    parser.add_argument(
        "others", nargs="*", metavar="OTHER", help="releases to compare with it, with their latency"
    )
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="also write the HTML model card"
    )
    parser.add_argument(
        "--patients",
        type=Path,
        metavar="FILE",
        help="score the stored visits of these patients, one identifier a line",
    )
    parser.add_argument("--issuer", help="of the identifiers in --patients")
    parser.add_argument(
        "--new-patients",
        action="store_true",
        help="the release is from a table or another site, and saw none of --patients",
    )
    table = _add_table_arguments(parser, "the stored patients that training left untouched")
    table.add_argument(
        "--doctor-column", metavar="NAME", help="a doctor's code, to compare with the model's"
    )
