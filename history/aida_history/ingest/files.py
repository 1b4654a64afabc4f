"""Load files and directories into the history store."""

import gzip
import os
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path
from typing import cast

from psycopg.conninfo import make_conninfo
from tqdm import tqdm

from aida_core.errors import InvalidInputError, NotFoundError
from aida_history.database.connections import Connection
from aida_history.formats.fhir.manifests import apply_manifests
from aida_history.formats.tabular.mapped_tables import is_table, list_sources, read_tables
from aida_history.formats.tabular.mapping import Mapping
from aida_history.formats.tabular.rows import UNSUPPORTED_SUFFIXES
from aida_history.ingest.documents import (
    CHUNK_BYTES,
    build_rejected_chunk,
    is_hl7,
    split_into_chunks,
)
from aida_history.ingest.fhir_servers import register_servers
from aida_history.ingest.loader import LoadOptions, Rejection
from aida_history.ingest.workers import load_in_parallel, load_in_process
from aida_history.records import InputChunk, Site

DOCUMENT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".hl7", ".xml")
MAX_WORKERS = 32
"""Cap on the default worker count. Each uses one of Postgres's default 100 connections."""

_MAX_IN_PROCESS_BATCHES = 4
"""Up to this many batches, loading in process is faster than starting workers."""


@dataclass
class IngestReport:
    stored: int = 0
    rejected: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    unread_files: list[str] = field(default_factory=list)


def ingest_paths(
    connection: Connection,
    paths: Sequence[Path],
    site: Site,
    on_rejection: Callable[[Rejection], None],
    options: LoadOptions | None = None,
    *,
    mapping: Mapping | None = None,
    workers: int | None = None,
) -> IngestReport:
    """Load the files under `paths`. Idempotent: loading the same input again changes nothing."""
    options = options or LoadOptions(site.issuer)
    files, tables, unread = _find_files(paths)
    files, site, servers = apply_manifests(files, site)
    sources = list_sources(tables)
    rows, unmapped = read_tables(sources, mapping, site)
    if not files and len(unmapped) == len(sources):
        raise InvalidInputError(
            "no mapping fits these tables: name one with --mapping"
            if tables
            else f"no table, and no file named *{', *'.join(DOCUMENT_SUFFIXES)}, was found"
        )
    with connection.transaction(force_rollback=options.dry_run):
        for reason in register_servers(connection, servers).values():
            raise InvalidInputError(f"Bulk Data manifest: {reason}")
    report = IngestReport(unread_files=sorted(map(str, [*unread, *unmapped])))
    workers = workers or min(len(os.sched_getaffinity(0)), MAX_WORKERS)

    with tqdm(desc="Loading", unit=" records", unit_scale=True, disable=None) as progress:
        batches = _group_into_batches(
            chain(_read_chunks(files, site, progress.set_postfix_str), rows)
        )
        first_batches = deque(islice(batches, _MAX_IN_PROCESS_BATCHES + 1))
        is_small = len(first_batches) <= _MAX_IN_PROCESS_BATCHES
        batches = chain((first_batches.popleft() for _ in range(len(first_batches))), batches)
        if is_small or workers == 1:
            results = (load_in_process(connection, batch, options) for batch in batches)
        else:
            url = make_conninfo(connection.info.dsn, password=connection.info.password)
            results = (result for result in load_in_parallel(url, batches, options, workers))
        for result in results:
            report.stored += result.stored
            report.skipped += result.skipped
            report.rejected += len(result.faults)
            for fault in result.faults:
                on_rejection(fault.rejection)
            progress.update(result.stored + result.skipped.total() + len(result.faults))
    if report.stored >= 2000 and not options.dry_run:
        connection.execute(  # A small sample is enough until autovacuum runs.
            "SET LOCAL default_statistics_target = 5;"
            " ANALYZE identifier, record, demographics, link, event"
        )
    return report


def _get_format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _find_files(paths: Sequence[Path]) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the document files, table files and unrecognized files under `paths`."""
    files: list[Path] = []
    tables: list[Path] = []
    unread: list[Path] = []
    for path in paths:
        if not path.exists():
            raise NotFoundError(f"{path}: no such file or directory")
        for file in _walk_directory(path, set()) if path.is_dir() else [path]:
            if not os.access(file, os.R_OK):
                files.append(file)  # Reading it yields a rejection with the cause.
            elif is_table(file) or (
                file == path and _get_format_suffix(file) in UNSUPPORTED_SUFFIXES
            ):
                tables.append(file)
            elif (
                _get_format_suffix(file) in DOCUMENT_SUFFIXES or file == path or _contains_hl7(file)
            ):
                files.append(file)
            else:
                unread.append(file)
    # Patient files first: an identifier conflict must stop the load before events are misfiled.
    return sorted(files, key=lambda file: "patient" not in file.name.lower()), tables, unread


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield all files and unreadable paths. Unlike `rglob`, follow symlinks and skip nothing."""
    if (resolved := directory.resolve()) in visited:
        return
    visited.add(resolved)
    if not os.access(directory, os.R_OK | os.X_OK):
        yield directory
        return
    for path in sorted(directory.iterdir()):
        if not os.access(path, os.R_OK) or path.is_file():
            yield path
        elif path.is_dir():
            yield from _walk_directory(path, visited)


def _contains_hl7(path: Path) -> bool:
    """Detect HL7 by content, since interface engines use arbitrary file extensions."""
    with suppress(OSError, EOFError, zlib.error), path.open("rb") as raw_stream:
        return is_hl7(_open_decompressed(path, raw_stream).read(64))
    return False


def _open_decompressed(path: Path, raw_stream: BufferedReader) -> BufferedReader:
    return (
        cast(BufferedReader, gzip.GzipFile(fileobj=raw_stream))
        if path.suffix.lower() == ".gz"
        else raw_stream
    )


def _get_file_size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _read_chunks(
    files: Sequence[Path], site: Site, report_progress: Callable[..., None]
) -> Iterator[InputChunk]:
    total_bytes, completed_bytes = sum(_get_file_size(path) for path in files) or 1, 0
    for path in files:
        try:
            with path.open("rb") as raw_stream:
                is_json_lines = _get_format_suffix(path) in (".jsonl", ".ndjson")
                for chunk in split_into_chunks(
                    str(path), _open_decompressed(path, raw_stream), site, lines=is_json_lines
                ):
                    position = completed_bytes + (raw_stream.tell() if raw_stream.seekable() else 0)
                    report_progress(f"{position / total_bytes:.0%} of the documents", refresh=False)
                    yield chunk
        except OSError as error:
            yield build_rejected_chunk(str(path), 1, f"the file can't be read: {error.strerror}")
        completed_bytes += _get_file_size(path)


def _group_into_batches(chunks: Iterable[InputChunk]) -> Iterator[list[InputChunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += chunk.size
        if size >= CHUNK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
