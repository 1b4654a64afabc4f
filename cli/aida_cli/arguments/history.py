"""Arguments of the commands that load and maintain the history."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from aida_cli.arguments.common import (
    add_command,
    add_command_group,
    add_encoding_argument,
    add_issuer,
    make_range_parser,
    parse_duration,
)


def add_commands(commands: Any) -> None:
    ingest = add_command(
        commands, "ingest", "history.records:ingest_records", "load records into the history store"
    )
    ingest.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="files and directories")
    _add_source_arguments(ingest)
    _add_same_people_argument(ingest)
    ingest.add_argument("--dry-run", action="store_true", help="report, and store nothing")
    ingest.add_argument(
        "--workers", type=make_range_parser(int, 1, 256), metavar="N", help="default: all cores"
    )

    history = add_command(
        commands, "history", "history.records:print_history", "show what a model would be given"
    )
    _add_patient_arguments(history)
    history.add_argument("--as-of", metavar="TIME", help="ISO 8601; default: now")
    history.add_argument("--encounter", metavar="ID", help="the visit being diagnosed")
    history.add_argument(
        "--days", type=make_range_parser(int, 1, 50_000), help="how far back; default: 730"
    )

    _add_feed_commands(add_command_group(commands, "feed", "keep the history current"))
    _add_patient_commands(add_command_group(commands, "patient", "merge or erase a patient"))
    prune = add_command(
        commands,
        "prune",
        "history.patients:prune_records",
        "delete what is past a retention period",
    )
    prune.add_argument(
        "--keep-days", type=make_range_parser(int, 1, 50_000), required=True, metavar="N"
    )
    prune.add_argument("--log", action="store_true", help="also of the prediction log")
    prune.add_argument("--dry-run", action="store_true", help="count, and delete nothing")


def _add_source_arguments(parser: ArgumentParser, *, tables: bool = True) -> None:
    add_issuer(parser, "the system that the source's own identifiers belong to")
    add_encoding_argument(parser, "text tables, mapping files and HL7 messages without MSH-18")
    if tables:
        parser.add_argument(
            "--mapping", metavar="NAME|FILE", help="of tables: mimic-iv, meds, or TOML"
        )


def _add_same_people_argument(parser: ArgumentParser) -> None:
    summary = "take any change of a patient's sex, birth date or numbers as a correction"
    parser.add_argument("--same-people", action="store_true", help=summary)


def _add_patient_arguments(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("patient", metavar="PATIENT")
    add_issuer(parser, "who issued the identifier")
    return parser


def _add_patient_commands(actions: Any) -> None:
    merge = _add_patient_arguments(
        add_command(
            actions, "merge", "history.patients:merge_patients", "merge a duplicate into a patient"
        )
    )
    merge.add_argument("--into", required=True, metavar="PATIENT", help="the one that stays")
    merge.add_argument("--into-issuer", metavar="ISSUER", help="default: the same issuer")
    merge.add_argument("--force", action="store_true", help="even if sex or birth date differ")
    _add_patient_arguments(
        add_command(actions, "unmerge", "history.patients:unmerge_patient", "undo a merge")
    )
    erase = _add_patient_arguments(
        add_command(
            actions, "erase", "history.patients:erase_patient", "delete a patient permanently"
        )
    )
    erase.add_argument(
        "--yes", action="store_true", help="without it, only count what would be deleted"
    )
    _add_patient_arguments(
        add_command(actions, "reads", "monitor:list_reads", "show who has read a patient")
    )
    _add_patient_arguments(
        add_command(
            actions,
            "readmit",
            "history.patients:readmit_patient",
            "accept an erased identifier again",
        )
    )


def _add_feed_commands(actions: Any) -> None:
    def add_listener_command(name: str, summary: str) -> ArgumentParser:
        parser = add_command(actions, name, f"history.feeds:run_{name}_feed", summary)
        parser.add_argument("--name", default=name, help="of the feed; default: %(default)s")
        for option, default, help_text in (
            ("--stale-after", "15m", "abstain when it is this far behind; default: 15m"),
            ("--quiet-after", None, "abstain when no message came for this long; default: learned"),
        ):
            parser.add_argument(
                option, type=parse_duration, default=default, metavar="TIME", help=help_text
            )
        return parser

    kafka = add_listener_command("kafka", "consume Kafka topics, in the foreground")
    kafka.add_argument("--topic", action="append", required=True, help="may be repeated")
    kafka.add_argument("--brokers", metavar="HOST:PORT,...")
    kafka.add_argument("--config", type=Path, metavar="FILE", help="librdkafka's properties")
    _add_source_arguments(kafka)
    kafka.add_argument(
        "--dictionaries", type=Path, metavar="DIRECTORY", help="that a mapping joins"
    )
    mllp = add_listener_command("mllp", "listen for HL7 v2, in the foreground")
    mllp.add_argument("--listen", default="127.0.0.1:2575", metavar="HOST:PORT")
    summary = "close a connection that sends no message for this long; default: %(default)s"
    mllp.add_argument(
        "--idle-timeout", type=parse_duration, default="1h", metavar="TIME", help=summary
    )
    _add_source_arguments(mllp, tables=False)

    add_command(actions, "list", "history.feeds:list_feeds", "show each feed's lag")
    add_command(
        actions, "remove", "history.feeds:remove_feed", "stop expecting a feed"
    ).add_argument("name")
    summary = "accept a feed's lost offsets or its sender's silence"
    add_command(actions, "accept-gap", "history.feeds:accept_gap", summary).add_argument("name")
    dead_letters = add_command(
        actions, "set-aside", "history.feeds:list_dead_letters", "list the rejected messages"
    )
    dead_letters.add_argument("--name", help="of one feed")
    show = add_command(
        actions, "show", "history.feeds:print_dead_letter", "write out a message that is set aside"
    )
    show.add_argument("id", type=make_range_parser(int, 1, 2**62))
    replay = add_command(
        actions, "replay", "history.feeds:replay_dead_letters", "read set-aside messages again"
    )
    replay.add_argument(
        "ids", nargs="*", type=make_range_parser(int, 1, 2**62), metavar="ID", help="default: all"
    )
    _add_source_arguments(replay)
    _add_same_people_argument(replay)
    discard = add_command(
        actions, "discard", "history.feeds:discard_dead_letters", "delete set-aside messages"
    )
    discard.add_argument("ids", nargs="+", type=make_range_parser(int, 1, 2**62), metavar="ID")
