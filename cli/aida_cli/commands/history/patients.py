"""`aida patient` and `aida prune`."""

import json
import sys
from argparse import Namespace
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from aida_cli.output import print_result
from aida_core import settings
from aida_core.errors import InvalidInputError, NotFoundError, RolloutStateError
from aida_history.audit.patient_reads import log_patient_read
from aida_history.database.connections import connect
from aida_history.database.release_states import list_release_rows
from aida_history.patients import erasure, merging, pruning
from aida_history.patients.lookup import find_issuers, find_patient, read_identifiers
from aida_pipelines.identifiers import parse_patient_identifier, resolve_stored_identifier


def merge_patients(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        retired = resolve_stored_identifier(connection, arguments.patient, arguments.issuer)
        issuer = arguments.into_issuer or retired.issuer
        survivor = resolve_stored_identifier(connection, arguments.into, issuer)
        merging.merge_patients(connection, retired, survivor, force=arguments.force)
    print_result(arguments, {"merged": True}, "Merged. Both identifiers give the joint history.")


def unmerge_patient(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        retired = resolve_stored_identifier(connection, arguments.patient, arguments.issuer)
        count = merging.unmerge_patient(connection, retired)
    print_result(arguments, {"undone": count}, "Parted. Each has the events that were sent for it.")


def erase_patient(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        # Erasure is irreversible, so the issuer is never inferred.
        identifier = parse_patient_identifier(arguments.patient, arguments.issuer)
        issuers = find_issuers(connection, identifier.value)
        if issuers and identifier.issuer not in issuers and not arguments.issuer:
            raise NotFoundError(
                f"name this identifier's issuer with --issuer: {', '.join(issuers)}"
            )
        patient = find_patient(connection, identifier)  # It refuses what may be two people's.
        identifiers = read_identifiers(connection, patient.subject_ids) if patient else [identifier]
        counts = erasure.erase_patient(connection, identifier, dry_run=not arguments.yes)
        if patient and not arguments.yes:  # It shows their other identifiers.
            log_patient_read(
                connection, patient.subject_id, settings.get_user_name(), "preview of erasure"
            )
    verdict = "Erased" if arguments.yes else "With --yes, this would erase for good"
    text = f"{verdict}: {_format_row_counts(counts)}."
    if identifiers[1:]:
        text += "\nUnder these identifiers:"
        text += "".join(f"\n  {value} --issuer {issuer}" for issuer, value in identifiers)
    has_records = any(counts.values())
    if not has_records:
        text += "\nNo record has this identifier: check it, and its --issuer."
        if arguments.yes:
            text += "\nWhatever arrives for it is skipped, until `aida patient readmit`."
    names = [item._asdict() for item in identifiers]
    print_result(arguments, {"erased": arguments.yes, "rows": counts, "identifiers": names}, text)
    if not arguments.yes:
        sys.exit(InvalidInputError.exit_code)
    if not has_records:  # Or a script would take a mistyped patient for erased.
        sys.exit(NotFoundError.exit_code)


def readmit_patient(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        if not erasure.readmit_patient(
            connection, parse_patient_identifier(arguments.patient, arguments.issuer)
        ):
            raise NotFoundError("this identifier was not erased: check it, and its --issuer")
    print_result(
        arguments, {"readmitted": True}, "Readmitted. The patient's records can be loaded again."
    )


def prune_records(arguments: Namespace) -> None:
    cutoff = datetime.now(UTC) - timedelta(days=arguments.keep_days)
    with connect(settings.get_database_url()) as connection:
        for row in list_release_rows(connection):
            manifest = json.loads(row.manifest)
            days = manifest["window_days"] if "history" in manifest["used_inputs"] else 0
            if row.state == "live" and days > arguments.keep_days:
                raise RolloutStateError(
                    f"--keep-days: {row.kind}:{row.version} is live, and reads {days} days"
                )
        counts = pruning.prune_history(
            connection, cutoff, log=arguments.log, dry_run=arguments.dry_run
        )
    verdict = "Would delete" if arguments.dry_run else "Deleted"
    result = {"before": cutoff, "dry_run": arguments.dry_run, "rows": counts}
    print_result(
        arguments,
        result,
        f"{verdict}, from before {cutoff:%Y-%m-%d}: {_format_row_counts(counts)}.",
    )


def _format_row_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {table}" for table, count in counts.items()) + " rows"
