"""Store converted documents and report each record's outcome, for both files and feeds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from psycopg import errors

from aida_core.errors import InvalidInputError
from aida_history.database.connections import Connection
from aida_history.ingest.backfill import backfill_events, resolve_drug_references, upsert_drugs
from aida_history.ingest.fhir_servers import register_servers
from aida_history.ingest.writer import DifferentPersonError, Outcome, store_records
from aida_history.records import (
    Document,
    Drug,
    FhirServer,
    Identifier,
    InputChunk,
    Record,
    Rejected,
    Skipped,
)

MAX_LISTED_REJECTIONS = 1000
"""Maximum number of rejections listed in one result. All are counted."""

_MAX_ATTEMPTS = 10


class Rejection(NamedTuple):
    file: str
    line: int
    part: str  # Inside the document that starts at that line.
    reason: str

    def __str__(self) -> str:
        location = ", ".join(filter(None, [self.file, f"line {self.line}", self.part]))
        return f"{location}: {self.reason}"


class LoadItem(NamedTuple):
    file: str
    self_contained: bool
    document: Document


class Fault(NamedTuple):
    item: int  # Its index in the batch.
    rejection: Rejection
    subject: Identifier | None
    disputed: bool = False  # `subject` may now hold a conflicting patient's events.


@dataclass
class LoadResult:
    stored: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    faults: list[Fault] = field(default_factory=list)


@dataclass(frozen=True)
class LoadOptions:
    source: str
    dry_run: bool = False
    same_people: bool = False
    # Stop a file of single resources at a conflicting patient, whose events may follow.
    stop_on_conflict: bool = True


def convert_chunks(chunks: Sequence[InputChunk]) -> list[LoadItem]:
    return [
        LoadItem(chunk.file, chunk.self_contained, document)
        for chunk in chunks
        for document in chunk.convert()
    ]


def list_servers(items: Sequence[LoadItem]) -> list[FhirServer]:
    """Return the distinct FHIR servers of `items`, in order of appearance."""
    servers = {
        server: None
        for item in items
        for _, converted in item.document.parts
        for server in getattr(converted, "servers", ())
    }
    return list(servers)


def load_items(
    connection: Connection, items: Sequence[LoadItem], options: LoadOptions
) -> LoadResult:
    """Store `items` and commit, retrying after a conflict with a concurrent writer."""
    conflicts: dict[int, str] = {}
    remaining_attempts = _MAX_ATTEMPTS
    servers = list_servers(items)
    while True:
        try:
            with connection.transaction(force_rollback=options.dry_run):
                refused_servers = register_servers(connection, servers)
                load_result, locations, records, drugs = _partition_items(
                    items, conflicts, refused_servers
                )
                store_result = store_records(
                    connection, records, options.source, same_people=options.same_people
                )
                stored_drug_count = upsert_drugs(connection, drugs)
            if not options.dry_run:
                backfill_events(connection, store_result.incomplete_subject_ids)
                resolve_drug_references(connection, records, drugs)
            break
        except (errors.UniqueViolation, errors.DeadlockDetected):
            # A concurrent writer stored one of these records; the retry reads it from the ledger.
            if not (remaining_attempts := remaining_attempts - 1):
                raise
        except DifferentPersonError as error:
            for index, part in (locations[record_index] for record_index in error.indices):
                item = items[index]
                if options.stop_on_conflict and not item.self_contained:
                    rejection = Rejection(item.file, item.document.line, part, str(error))
                    raise InvalidInputError(f"stopped at {rejection}") from None
                conflicts[index] = str(error)

    load_result.stored += stored_drug_count
    load_result.skipped += Counter({Outcome.DUPLICATE.value: len(drugs) - stored_drug_count})
    for (index, part), record, outcome in zip(
        locations, records, store_result.outcomes, strict=True
    ):
        if record.snapshot:
            continue  # It is derived from records that are counted.
        if record.skip_reason and outcome not in (Outcome.OTHER_PATIENT, Outcome.ERASED):
            load_result.skipped[record.skip_reason] += 1
        elif outcome is Outcome.STORED:
            load_result.stored += 1
        elif outcome is Outcome.OTHER_PATIENT:
            load_result.faults.append(
                _build_fault(items, index, part, outcome.value, record.subject)
            )
        else:
            load_result.skipped[outcome.value] += 1
    load_result.faults.sort(key=lambda fault: fault.item)
    return load_result


def _partition_items(
    items: Sequence[LoadItem], conflicts: dict[int, str], refused_servers: dict[FhirServer, str]
) -> tuple[LoadResult, list[tuple[int, str]], list[Record], list[Drug]]:
    """Return the skips and faults, each record's location, the records, and the drugs."""
    load_result, locations, records, drugs = LoadResult(), [], [], []
    for index, item in enumerate(items):
        for part, converted in item.document.parts:
            if refused_servers and (
                refused := refused_servers.keys() & getattr(converted, "servers", ())
            ):
                reason = f"fullUrl: {refused_servers[min(refused)]}"
                subject = converted.subject if isinstance(converted, Record) else None
                load_result.faults.append(_build_fault(items, index, part, reason, subject))
            elif isinstance(converted, Record) and index not in conflicts:
                locations.append((index, part))
                records.append(converted)
            elif isinstance(converted, Record) and converted.snapshot:
                continue
            elif isinstance(converted, Record):
                reason = (
                    conflicts[index] if converted.person else "its patient's record was rejected"
                )
                fault = _build_fault(items, index, part, reason, converted.subject)
                load_result.faults.append(
                    fault._replace(disputed=bool(converted.person) and not item.self_contained)
                )
            elif isinstance(converted, Skipped):
                load_result.skipped[converted.reason] += 1
            elif isinstance(converted, Rejected):
                load_result.faults.append(
                    _build_fault(items, index, part, converted.reason, converted.subject)
                )
            else:
                drugs.append(converted)
    return load_result, locations, records, drugs


def _build_fault(
    items: Sequence[LoadItem], index: int, part: str, reason: str, subject: Identifier | None
) -> Fault:
    item = items[index]
    return Fault(index, Rejection(item.file, item.document.line, part, reason), subject)
