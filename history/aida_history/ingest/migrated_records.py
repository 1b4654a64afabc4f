"""Matching incoming records with the rows that releases up to 0.2.0 stored.

Those rows lack the fields that identify a record across a merge, and a converter may now read
their source differently. Loading the source again completes or replaces them; it adds no copy.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from aida_history.database.connections import Connection, encode_json, format_array
from aida_history.ingest.ledger import Ledger
from aida_history.ingest.links import Patients
from aida_history.ingest.versions import StoredVersion
from aida_history.records import Identifier, Record
from aida_preprocess.schema.events import Event

_COMPLETED_FIELDS = ("clinical_time", "time_tolerance", "sequence_role", "updated_until")

# The key of a record with no id starts with its digest.
_UNNAMED = """
SELECT uuid_send(key), subject, kind, occurred_at, encounter_id, value, text,
       coalesce(original_code, code), title
FROM unnest(%s::bigint[]) AS subject, LATERAL (
    SELECT * FROM event WHERE subject_id = subject AND revision = 1 OFFSET 0
) AS event, LATERAL (
    SELECT key FROM record
    WHERE key = event.record AND revision = 1 AND is_migrated AND shared_id = digest OFFSET 0
) AS record
"""

_UPDATE = """
UPDATE record SET shared_id = %s, scope_id = %s, clinical_time = %s, time_tolerance = %s,
    sequence_role = %s, updated_until = %s, is_migrated = %s, is_reconverted = %s,
    details = %s::json
WHERE key = %s::uuid AND revision = %s
"""


class MigratedRecords:
    """The migrated rows that one batch of records concerns."""

    def __init__(self, connection: Connection, ledger: Ledger) -> None:
        self._connection, self._ledger = connection, ledger
        self._changed: dict[StoredVersion, None] = {}
        self._former_keys: dict[bytes, bytes] = {}

    def find_former_rows(self, records: Sequence[Record], ids: Mapping[Identifier, int]) -> None:
        """Find the migrated rows that hold the source of one of `records` under another key."""
        by_key = self._ledger.by_key
        unnamed = [
            r for r in records if not r.name and not r.former and r.events and r.key not in by_key
        ]
        self._former_keys = self._match_unnamed(unnamed, ids, set(by_key))
        former_keys = {*self._former_keys.values(), *(r.former.key for r in records if r.former)}
        if missing_keys := former_keys - by_key.keys():
            self._ledger.load_keys(missing_keys)

    def assign_shared_ids(
        self, records: Sequence[Record], ids: Mapping[Identifier, int], patients: Patients
    ) -> None:
        """Give each record's `shared_id` to its migrated rows under the patient's other ids."""
        linked = [
            record
            for record in records
            if record.shared_name and not record.lineage
            if ids[record.subject] in patients.patient_ids
        ]
        if not linked:
            return
        rows = self._connection.execute(
            "SELECT id, issuer, value FROM identifier WHERE id = ANY(%s::bigint[])",
            [format_array(patients.patient_ids)],
        )
        identifiers = {row[0]: Identifier(*row[1:]) for row in rows}
        by_key = {
            _rename_for_subject(record, identifiers[subject_id]).key: record
            for record in linked
            for subject_id in patients.get_subject_ids(ids[record.subject])
        }
        self._ledger.load_keys(by_key.keys() - self._ledger.by_key.keys())
        for key, record in by_key.items():
            for stored in self._ledger.by_key.get(key, ()):
                if stored.is_migrated:
                    self._update(stored, shared_id=record.shared_id, scope_id=record.scope_id)

    def reconcile(self, record: Record, version: StoredVersion) -> None:
        """Complete the migrated row of `version.key`, and set the arrival order of `version`."""
        former_digest = record.former.digest if record.former else version.digest
        # The results of a timed series share a key, and each has a former key of its own.
        former_key = record.former.key if record.former else self._former_keys.get(version.key, b"")
        for stored in self._ledger.by_key.get(former_key, ()) if former_key != version.key else ():
            if (
                stored.is_migrated
                and former_digest not in (stored.migrated_digests or [])[:-1]
                and len({stored.clinical_time, version.clinical_time} - {None}) < 2
            ):
                self._update(stored, is_migrated=False, is_reconverted=True)
        for stored in self._ledger.by_key.get(version.key, ()):
            if (digests := stored.migrated_digests) is None:
                continue
            self._update(
                stored, shared_id=version.shared_id, scope_id=version.scope_id or stored.scope_id
            )
            old_digests = {version.digest, former_digest}.intersection(digests[:-1])
            if version.digest == stored.digest:
                self._update(stored, is_reconverted=False)  # Its conversion has not changed.
                if stored.is_migrated:
                    values = {name: getattr(version, name) for name in _COMPLETED_FIELDS}
                    self._update(stored, is_migrated=False, details=version.details, **values)
            elif old_digests:
                version.received_at = stored.received_at
                version.batch_index = digests.index(old_digests.pop()) + 1
            elif stored.is_migrated and (
                not record.name or former_digest == stored.digest or _is_same_input(stored, record)
            ):
                version.received_at, version.batch_index = stored.received_at, stored.batch_index
                self._update(stored, is_migrated=False, is_reconverted=True)

    def flush(self) -> None:
        """Write the changed rows, and invalidate their groups."""
        for version in self._changed:
            self._ledger.invalidate(version)
        rows = [
            (
                *(v.shared_id, v.scope_id, *(getattr(v, name) for name in _COMPLETED_FIELDS)),
                *(v.is_migrated, v.is_reconverted, encode_json(v.details), v.key.hex(), v.revision),
            )
            for v in self._changed
        ]
        if rows:
            self._connection.cursor().executemany(_UPDATE, rows)

    def _update(self, stored: StoredVersion, **values: Any) -> None:
        for name, value in values.items():
            if getattr(stored, name) != value:
                setattr(stored, name, value)
                self._changed[stored] = None

    def _match_unnamed(
        self, records: Sequence[Record], ids: Mapping[Identifier, int], used_keys: set[bytes]
    ) -> dict[bytes, bytes]:
        """Map the keys of id-less `records` to migrated ones with the same facts, one to one."""
        if not records:
            return {}
        subject_ids = format_array({ids[record.subject] for record in records})
        candidates = defaultdict(list)
        for key, *facts, code, title in self._connection.execute(_UNNAMED, [subject_ids]):
            candidates[tuple(facts)].append((key, code, title))
        matches: dict[bytes, bytes] = {}
        for record in records:
            event = record.events[0]
            signature = (ids[record.subject], event.kind, event.occurred_at, event.encounter_id)
            for key, code, title in candidates.get((*signature, event.value, event.text), ()):
                if (
                    record.key not in matches
                    and key not in used_keys
                    and _is_same_concept(event, code, title)
                ):
                    matches[record.key] = key
                    used_keys.add(key)
        return matches


def _rename_for_subject(record: Record, subject: Identifier) -> Record:
    """Return `record` as it would be named under `subject`."""
    name = record.name
    for index in range(len(name)):
        if name[index : index + 2] == record.subject:
            return replace(record, name=(*name[:index], *subject, *name[index + 2 :]))
    return record


def _is_same_input(stored: StoredVersion, record: Record) -> bool:
    """Return whether `record` is a new conversion of the message from which `stored` came."""
    version = (record.former or record).version
    return (
        stored.updated_at is not None
        and stored.updated_at == version.updated_at
        # A sequence that is computed from a time moves with the record's other times.
        and (
            stored.sequence == version.sequence
            or len({stored.clinical_time, record.clinical_time} - {None}) > 1
        )
        and (stored.standing == version.standing)
    )


def _is_same_concept(event: Event, code: str | None, title: str | None) -> bool:
    """Return whether the titles are equal and the code has at most lost a marker or a system."""
    old_code, new_code = ((text or "").replace(".", "").upper() for text in (code, event.code))
    return title == event.title and (title is not None or old_code.startswith(new_code))
