"""Storing a batch of records: append the new versions, then recompute which are current."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from datetime import datetime
from enum import Enum
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple
from zlib import crc32

import orjson

from aida_core.errors import InvalidInputError
from aida_history.database.connections import Connection, copy_rows, encode_json, force_index_plans
from aida_history.database.embeddings import ACTIVE_PATIENT_WINDOW, mark_active
from aida_history.ingest.backfill import can_backfill_events
from aida_history.ingest.ledger import Ledger
from aida_history.ingest.links import (
    Patients,
    build_identity_details,
    has_identity_conflict,
    lock_patients,
    write_identities,
)
from aida_history.ingest.migrated_records import MigratedRecords
from aida_history.ingest.normalization import normalize_event
from aida_history.ingest.versions import StoredVersion, select_newest
from aida_history.patients.erasure import (
    acquire_shared_erasure_lock,
    erase_new_aliases,
    find_erased_identifiers,
)
from aida_history.patients.lookup import register_identifiers
from aida_history.records import (
    NO_SUBJECT,
    RESULT_DELAY,
    UNKNOWN_TIME,
    Identifier,
    Record,
    RecordStatus,
    is_far_future,
)
from aida_preprocess.schema.events import Event, Kind

_NON_TEXT_TYPES = {
    **dict.fromkeys(["value", "low", "high"], "float8"),
    **dict.fromkeys(["occurred_at", "known_at"], "timestamptz"),
    "other_ids": "text[]",
    "provisional": "bool",
    "rank": "int2",
}
_EVENT_FIELD_TYPES = {
    field.name: _NON_TEXT_TYPES.get(field.name, "text")
    for field in fields(Event)
    if field.name not in ("present", "origin")
}
_get_event_values = attrgetter(*_EVENT_FIELD_TYPES)
_get_content = attrgetter("code", "value", "text", "provisional")
_get_event_head = attrgetter("key", "revision", "subject_id", "valid_from", "valid_until")
_EVENT_COLUMN_TYPES = {
    "record": "bytea",  # In a binary COPY, a uuid is its bytes, and json is its text.
    "revision": "int4",
    "subject_id": "int8",
    **dict.fromkeys(["valid_from", "valid_until"], "timestamptz"),
    "source": "text",
    **dict.fromkeys(["restated", "undated", "in_progress"], "bool"),
    "diagnosis_links": "text",
    **_EVENT_FIELD_TYPES,
}


class Outcome(Enum):
    STORED = "stored"
    DUPLICATE = "already stored"
    REPLAYED = "an earlier version, seen before; to go back to it, give it a new update time"
    NOTHING_TO_RETRACT = "retracts nothing that is stored; remembered, should that record come"
    OUTDATED = "a newer version is stored"
    ERASED = "this patient was erased"
    EXPIRED = "older than the retention period"
    OTHER_PATIENT = (
        "id: a record with this id belongs to another patient; if this file comes from another"
        " system, name it with --issuer"
    )


_STORED = (Outcome.STORED, None)


class StoreResult(NamedTuple):
    outcomes: list[Outcome]  # One for each record.
    incomplete_subject_ids: set[int]  # For `backfill_events`, after the commit.


class DifferentPersonError(InvalidInputError):
    """Two people have one identifier. Continuing would mix their events."""

    def __init__(self, indices: list[int]) -> None:
        super().__init__(
            "this patient's identifier is stored for someone with another sex, birth date or"
            " record number. If it comes from another hospital, name that with --issuer;"
            " if it corrects the same person's record, load it with --same-people"
        )
        self.indices = indices


def store_records(
    connection: Connection, records: Sequence[Record], source: str, *, same_people: bool = False
) -> StoreResult:
    """Store `records` in the caller's transaction.

    With `same_people`, any change to a patient's demographics is taken as a correction.
    """
    acquire_shared_erasure_lock(connection)
    force_index_plans(connection)
    identifiers = {identifier for record in records for identifier in record.identifiers}
    accepted = dict(enumerate(records))
    if erased := find_erased_identifiers(connection, identifiers):
        erased = erase_new_aliases(connection, records, erased)
        accepted = {i: r for i, r in accepted.items() if erased.isdisjoint(r.identifiers)}
        identifiers = {
            identifier for record in accepted.values() for identifier in record.identifiers
        }
    ids = register_identifiers(connection, identifiers)
    batch = _Batch(connection, accepted, ids, source)
    batch.append_versions(same_people=same_people)
    subject_ids = batch.write()
    subject_ids |= {ids[r.subject] for r in accepted.values() if can_backfill_events(r)}
    outcomes = batch.compute_outcomes()
    by_index = dict.fromkeys(range(len(records)), Outcome.ERASED) | outcomes
    return StoreResult(list(by_index.values()), subject_ids)


def resolve_relinked(
    connection: Connection, relinked: Collection[Collection[int]], patients: Patients
) -> set[int]:
    """Recompute validity after links changed, and return the subject ids whose events changed.

    Each item of `relinked` holds subject ids that are or were one patient's. They must be locked.
    """
    ledger = Ledger(connection)
    ledger.invalidate_patients(relinked)
    ledger.resolve(patients)
    return ledger.flush()


class _Batch:
    """The state of one `store_records` call. `records` is keyed by the caller's indices."""

    def __init__(
        self,
        connection: Connection,
        records: Mapping[int, Record],
        ids: Mapping[Identifier, int],
        source: str,
    ) -> None:
        self._connection, self._records, self._ids, self._source = connection, records, ids, source
        # Writers of other records conflict on the primary key of `record`, and one retries.
        self._locked_ids = {
            ids[identifier]
            for record in records.values()
            if record.shared_name or record.lineage or record.scope or not record.events
            for identifier in record.identifiers
            if identifier != NO_SUBJECT
        }
        self._patients = lock_patients(connection, self._locked_ids)
        self._ledger = Ledger(connection)
        self._ledger.load_keys(
            {record.key for record in records.values()},
            {record.digest for record in records.values() if not record.events},
        )
        [row] = connection.execute(
            "SELECT clock_timestamp(), pruned_before, has_migrated_records FROM retention"
        )
        self._received_at: datetime = row[0]
        self._pruned_before: datetime | None = row[1]
        self._migrated = MigratedRecords(connection, self._ledger) if row[2] else None
        self._appended: list[tuple[StoredVersion, Record, list[Event]]] = []
        self._newest: dict[bytes, StoredVersion] = {}
        self._last_revisions: dict[bytes, int] = {}
        self._digests: dict[tuple[bytes, int], StoredVersion] = {}
        self._identities: dict[bytes, StoredVersion | None] = {}  # As `link` has them.
        # Each record's outcome, and the version whose validity can change that outcome.
        self._outcomes: dict[int, tuple[Outcome, StoredVersion | None]] = {}

    def append_versions(self, *, same_people: bool) -> None:
        records = list(self._records.values())
        if self._migrated:
            self._migrated.find_former_rows(records, self._ids)
            self._migrated.assign_shared_ids(records, self._ids, self._patients)
        for key, versions in self._ledger.by_key.items():
            self._digests |= {(key, version.digest): version for version in versions}
            self._last_revisions[key] = max(version.revision for version in versions)
            self._newest[key] = select_newest(
                [v for v in versions if v.valid_until is None] or versions
            )
            if (newest := self._newest[key]).details and not newest.snapshot:
                self._identities[key] = replace(newest)
        conflicts = []
        for index, record in self._records.items():
            key = record.key
            if (
                record.person
                and not same_people
                and key in self._newest
                and has_identity_conflict(record, self._ids, self._newest[key])
                and not self._has_digest(key, record.digest)
            ):
                conflicts.append(index)
            else:
                self._outcomes[index] = self._append_version(record, key, index)
        if conflicts:
            raise DifferentPersonError(conflicts)

    def write(self) -> set[int]:
        """Write the versions and what is derived. Return the subject ids whose events changed."""
        if self._migrated:
            self._migrated.flush()
        self._ledger.resolve(self._patients)
        changed_subject_ids = self._ledger.flush()
        self._write_events()
        return changed_subject_ids | self._write_links()

    def compute_outcomes(self) -> dict[int, Outcome]:
        outcomes = {}
        for index, (outcome, version) in self._outcomes.items():
            if version is not None and version.valid_until is None:
                outcome = Outcome.DUPLICATE if outcome is Outcome.REPLAYED else Outcome.STORED
            outcomes[index] = outcome
        return outcomes

    def _has_digest(self, key: bytes, digest: int) -> bool:
        return (key, digest) in self._digests or any(
            digest in (version.migrated_digests or ()) for version in self._ledger.by_key[key]
        )

    @cached_property
    def _neighbour_ids(self) -> Mapping[int, set[int]]:
        """The subject ids that stored links, or this batch's records, join to each subject id."""
        patients = Patients(self._connection, self._ids.values())
        neighbour_ids: dict[int, set[int]] = defaultdict(set)
        for subject_id in patients.patient_ids:
            neighbour_ids[subject_id].update(patients.get_subject_ids(subject_id))
        for record in self._records.values():
            group = {self._ids[i] for i in record.identifiers if i not in record.unverified_aliases}
            for subject_id in group:
                neighbour_ids[subject_id] |= group
        return neighbour_ids

    def _is_one_patient(self, subject_id: int, other_id: int) -> bool:
        reached, frontier = set(), {subject_id}
        while frontier:
            reached |= frontier
            frontier = {linked for i in frontier for linked in self._neighbour_ids[i]} - reached
        return other_id in reached

    def _append_version(
        self, record: Record, key: bytes, index: int
    ) -> tuple[Outcome, StoredVersion | None]:
        newest = self._newest.get(key)
        version = self._build_version(record, key, index)
        if (
            newest
            and _has_subject_conflict(version, newest)
            and not self._has_digest(key, record.digest)
            and not self._is_one_patient(version.subject_id, newest.subject_id)
        ):
            return Outcome.OTHER_PATIENT, None
        if self._migrated:
            self._migrated.reconcile(record, version)
        if newest:
            if duplicate := self._digests.get((key, version.digest)):
                is_newest = duplicate is newest
                return (Outcome.DUPLICATE, None) if is_newest else (Outcome.REPLAYED, duplicate)
            version.revision = self._last_revisions[key] + 1
        self._last_revisions[key] = version.revision

        events = record.events
        if record.estimate_known_at:
            events = [_estimate_result_time(event, self._received_at) for event in events]
        if self._pruned_before and events:
            events = [event for event in events if event.known_at >= self._pruned_before]
            if not events and not newest:
                return Outcome.EXPIRED, None
        if events:
            version.kind = events[0].kind
            version.known_at = None if events[0].known_at == UNKNOWN_TIME else events[0].known_at
            if version.updated_at is None:
                version.content_hash = crc32(orjson.dumps(_get_content(events[0])))
        self._ledger.append(version)
        self._appended.append((version, record, events))
        self._digests[key, version.digest] = version
        if record.person or record.merges:
            self._identities.setdefault(key, None)

        if newest and not newest.is_reconverted and select_newest([newest, version]) is newest:
            return Outcome.OUTDATED, version
        self._newest[key] = version
        if events or newest or version.standing is not RecordStatus.RETRACTED:
            return _STORED
        is_linked = version.shared_id and version.subject_id in self._patients.patient_ids
        return _STORED if is_linked else (Outcome.NOTHING_TO_RETRACT, None)

    def _build_version(self, record: Record, key: bytes, index: int) -> StoredVersion:
        details: dict[str, Any] | None = None
        if record.person or record.merges:
            details = build_identity_details(record, self._ids, self._source)
        elif record.snapshot:
            details = {"snapshot": record.snapshot._asdict()}
        return StoredVersion(
            key,
            1,
            self._ids[record.subject],
            record.digest,
            self._received_at,
            index,
            *record.version,
            record.sequence_role,
            record.updated_until,
            record.shared_id,
            record.scope_id,
            record.clinical_time,
            record.time_tolerance,
            None,
            None,
            None,
            details,
            record.subject == NO_SUBJECT,
        )

    def _write_events(self) -> None:
        rows, active_ids = [], set()
        active_since = self._received_at - ACTIVE_PATIENT_WINDOW
        for version, record, events in self._appended:
            head = _get_event_head(version)
            links = None
            if record.diagnosis_links:
                links = encode_json([(key.hex(), *rest) for key, *rest in record.diagnosis_links])
            for event in events:
                if is_undated := _is_undated(event, record):
                    event = _derive_time_from_receipt(event, version)
                if active_since < event.known_at < UNKNOWN_TIME:
                    active_ids.add(version.subject_id)
                visit = (record.visit_in_progress, links) if event.kind == "visit" else (None, None)
                context = (self._source, record.restates, is_undated, *visit)
                rows.append(head + context + _get_event_values(normalize_event(event)))
        copy_rows(self._connection, "event", _EVENT_COLUMN_TYPES, rows)
        mark_active(self._connection, active_ids)

    def _write_links(self) -> set[int]:
        """Update `demographics` and `link`, and resolve the patients that this joins or splits."""
        replaced, current = [], []
        for key, before in self._identities.items():
            # A reconverted record has no current version under its former key.
            versions = self._ledger.by_key[key]
            after = next((v for v in versions if v.valid_until is None), None)
            if after is None:
                replaced += [before] if before else []
                continue
            # An operator's unmerge deletes links, so a new version restates its merges.
            restates_merges = after.details and after.details["merges"]
            is_unchanged = before and (before.revision == after.revision or not restates_merges)
            if before and is_unchanged and before.details == after.details:
                continue
            replaced += [before] if before else []
            current.append(after)
        if not current and not replaced:
            return set()
        write_identities(self._connection, replaced, current)
        old = self._patients
        subject_ids = {*self._locked_ids, *old.patient_ids}
        new = Patients(self._connection, subject_ids)
        relinked = {
            frozenset(old_ids + new_ids)
            for subject_id in subject_ids
            if (old_ids := old.get_subject_ids(subject_id))
            != (new_ids := new.get_subject_ids(subject_id))
        }
        return resolve_relinked(self._connection, relinked, new)


def _has_subject_conflict(version: StoredVersion, newest: StoredVersion) -> bool:
    """Only a sequenced version may change the subject: two servers can both use `Observation/1`."""
    if version.subject_id == newest.subject_id or version.is_deletion or newest.is_deletion:
        return False
    return None in (version.sequence, newest.sequence) or version.sequence == newest.sequence


def _estimate_result_time(event: Event, received_at: datetime) -> Event:
    if event.kind not in (Kind.LAB, Kind.REPORT) or event.known_at == UNKNOWN_TIME:
        return event
    known_at = event.known_at + RESULT_DELAY
    # De-identified dates can lie in the future, where the time of receipt says nothing.
    if not is_far_future(event.occurred_at, received_at):
        known_at = max(event.occurred_at, min(known_at, received_at))
    return replace(event, known_at=known_at)


def _is_undated(event: Event, record: Record) -> bool:
    """Return whether `event` takes its known time from its visit, as one with only an onset."""
    return event.known_at == UNKNOWN_TIME or (
        record.estimate_known_at and event.kind in (Kind.DIAGNOSIS, Kind.ALLERGY)
    )


def _derive_time_from_receipt(event: Event, version: StoredVersion) -> Event:
    """Give an event that has only an onset the known time that holds until its visit is stored."""
    if event.occurred_at == UNKNOWN_TIME:
        return event
    known_at = min(version.updated_at or version.received_at, version.received_at)
    return replace(event, known_at=max(known_at, event.occurred_at))
