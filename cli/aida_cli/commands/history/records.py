"""`aida ingest` and `aida history`."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict
from datetime import UTC, datetime

from aida_cli.output import format_table, print_result
from aida_core import settings
from aida_core.errors import InvalidInputError, NotFoundError
from aida_core.terminal import print_stderr
from aida_core.validation import check_name
from aida_history.audit.patient_reads import log_patient_read
from aida_history.database.connections import connect
from aida_history.database.release_states import list_release_rows
from aida_history.formats.tabular.mapped_tables import load_mapping
from aida_history.formats.times import read_time
from aida_history.ingest import files as loading
from aida_history.ingest.loader import MAX_LISTED_REJECTIONS, LoadOptions, Rejection
from aida_history.patients.lookup import find_patient
from aida_history.patients.timeline import WINDOW_DAYS, read_timeline, read_undated
from aida_history.records import Identifier
from aida_pipelines.identifiers import build_source_config, resolve_stored_identifier
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.text.rendering import render_event


def ingest_records(arguments: Namespace) -> None:
    site = build_source_config(arguments.issuer, arguments.encoding).site
    mapping = load_mapping(arguments.mapping, site.encoding) if arguments.mapping else None
    load_options = LoadOptions(site.issuer, arguments.dry_run, arguments.same_people)
    rejections: list[Rejection] = []

    def record_rejection(rejection: Rejection) -> None:
        print_stderr(str(rejection))
        if len(rejections) < MAX_LISTED_REJECTIONS:
            rejections.append(rejection)

    with connect(settings.get_database_url()) as connection:
        report = loading.ingest_paths(
            connection,
            arguments.paths,
            site,
            record_rejection,
            load_options,
            mapping=mapping,
            workers=arguments.workers,
        )
        for row in list_release_rows(connection):
            if row.state == "live" and json.loads(row.manifest)["training"].get("demo"):
                print_stderr(
                    f"The demo's {row.kind}:{row.version} is live here."
                    " Keep real patients in another AIDA_HOME."
                )
    result = {
        "stored": report.stored,
        "skipped": report.skipped.total(),
        "rejected": report.rejected,
        "skipped_by_reason": dict(report.skipped),
        "rejections": [rejection._asdict() for rejection in rejections],
        "unread_files": report.unread_files,
        "dry_run": arguments.dry_run,
    }
    verb = "Would store" if arguments.dry_run else "Stored"
    lines = ["{} {stored:,}, skipped {skipped:,}, rejected {rejected:,}.".format(verb, **result)]
    lines += [f"  skipped {count:,}: {reason}" for reason, count in report.skipped.most_common()]
    lines += [f"  not read, as no format or mapping fits: {name}" for name in report.unread_files]
    lines += ["This was a dry run: nothing was stored."] if arguments.dry_run else []
    print_result(arguments, result, "\n".join(lines))
    if report.rejected:
        sys.exit(InvalidInputError.exit_code)


def print_history(arguments: Namespace) -> None:
    as_of, zone = datetime.now(UTC), settings.get_time_zone()
    if arguments.as_of:
        as_of = read_time(arguments.as_of, zone, "--as-of").first
    with connect(settings.get_database_url()) as connection:
        issuer, value = resolve_stored_identifier(connection, arguments.patient, arguments.issuer)
        if not (patient := find_patient(connection, Identifier(issuer, value))):
            raise NotFoundError("no record has this identifier")
        log_patient_read(connection, patient.subject_id, settings.get_user_name(), "history")
        undated = read_undated(connection, patient.subject_ids)
        days = arguments.days or WINDOW_DAYS
        timeline = read_timeline(
            connection,
            patient.subject_ids,
            as_of,
            encounter_id=arguments.encounter and check_name(arguments.encounter, "--encounter"),
            window_days=days,
        )
    events = read_case(Case().to_json(timeline.events)).history
    result = {
        "issuer": issuer,
        "sex": patient.sex,
        "birth_date": patient.birth_date,
        "as_of": as_of,
        "truncated": timeline.is_truncated,
        "events": [asdict(event) for event in events],
        "undated": undated,
    }
    rows = [
        {
            "when": f"{event.occurred_at.astimezone(zone):%Y-%m-%d %H:%M}",
            "what": render_event(event),
        }
        for event in events
    ]
    title = f"{issuer}|{value}: {patient.sex or 'sex unknown'}, born {patient.birth_date or '?'}"
    day = as_of.astimezone(zone).date()
    empty_message = f"No events in the {days} days before {day}. See --as-of and --days."
    undated_message = (
        f"\nNo model sees {len(undated)} more, which have no date: see --json." if undated else ""
    )
    print_result(
        arguments,
        result,
        f"{title}\n{format_table(rows) if rows else empty_message}{undated_message}",
    )
