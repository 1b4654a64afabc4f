"""The `record` table: reading versions, appending new ones, and updating what is derived."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from uuid import UUID

from aida_history.database.connections import Connection, copy_rows, encode_json, format_array
from aida_history.ingest.links import Patients
from aida_history.ingest.versions import StoredVersion, compute_validity

_TIME = "timestamptz"
_COLUMN_TYPES = {
    "key": "bytea",  # In a binary COPY, a uuid is its bytes, and json is its text.
    **dict.fromkeys(["revision", "batch_index"], "int4"),
    **dict.fromkeys(["subject_id", "digest", "sequence", "shared_id", "scope_id"], "int8"),
    "content_hash": "int8",
    **dict.fromkeys(["standing", "sequence_role"], "int2"),
    **dict.fromkeys(["received_at", "updated_at", "updated_until", "clinical_time"], _TIME),
    **dict.fromkeys(["known_at", "valid_from", "valid_until"], _TIME),
    "time_tolerance": "interval",
    "kind": "text",
    "is_deletion": "bool",
}
_get_column_values = attrgetter(*_COLUMN_TYPES)
_SELECTED = ", ".join(["uuid_send(key)", *(field.name for field in fields(StoredVersion)[1:])])

# Each HL7 message is a version of its patient's record. Of the superseded ones, a writer needs
# only those that it has received again, and the highest revision.
_BY_KEY = f"""
SELECT {_SELECTED} FROM (
    SELECT *, max(revision) OVER (PARTITION BY key) AS last_revision
    FROM record WHERE key = ANY(%s::uuid[])
) AS record
WHERE details IS NULL OR valid_until IS NULL OR revision = last_revision
   OR migrated_digests IS NOT NULL OR digest = ANY(%s::bigint[])
"""

_BY_GROUP = f"""
SELECT {_SELECTED} FROM unnest(%s::bigint[], %s::bigint[]) AS requested (subject, id), LATERAL (
    SELECT * FROM record WHERE subject_id = subject AND shared_id = id OFFSET 0
) AS record
UNION ALL
SELECT {_SELECTED} FROM unnest(%s::bigint[], %s::bigint[]) AS requested (subject, id), LATERAL (
    SELECT * FROM record WHERE subject_id = subject AND scope_id = id OFFSET 0
) AS record
"""

_SPANNING_IDENTIFIERS = f"""
SELECT {_SELECTED} FROM (
    SELECT record.*,
           min(subject_id) OVER by_name <> max(subject_id) OVER by_name AS name_spans,
           min(subject_id) OVER by_scope <> max(subject_id) OVER by_scope AS scope_spans
    FROM unnest(%s::bigint[], %s::bigint[]) AS requested (patient, subject), LATERAL (
        SELECT * FROM record
        WHERE subject_id = subject AND (shared_id IS NOT NULL OR scope_id IS NOT NULL) OFFSET 0
    ) AS record
    WINDOW by_name AS (PARTITION BY patient, shared_id),
           by_scope AS (PARTITION BY patient, scope_id)
) AS record
WHERE (name_spans AND shared_id IS NOT NULL) OR (scope_spans AND scope_id IS NOT NULL)
"""

_UPDATE_VALIDITY = """
UPDATE record SET valid_from = changed.valid_from, valid_until = changed.valid_until
FROM json_to_recordset(%s::json)
    AS changed (key uuid, revision integer, valid_from timestamptz, valid_until timestamptz)
WHERE record.key = changed.key AND record.revision = changed.revision
"""

# `event` has no index on `record`. A lookup in a JSON object keeps this to one scan per subject.
_UPDATE_EVENT_VALIDITY = """
WITH evicted AS (DELETE FROM embedding WHERE record = ANY(%(keys)s::uuid[]))
UPDATE event
SET valid_from = (%(changes)s::jsonb -> (record || ':' || revision) ->> 0)::timestamptz,
    valid_until = (%(changes)s::jsonb -> (record || ':' || revision) ->> 1)::timestamptz
WHERE subject_id = ANY(%(subjects)s::bigint[]) AND record = ANY(%(keys)s::uuid[])
  AND %(changes)s::jsonb ? (record || ':' || revision)
"""


class Ledger:
    """The versions that one transaction has read or added. `flush` writes the changes."""

    def __init__(self, connection: Connection) -> None:
        self.by_key: dict[bytes, list[StoredVersion]] = defaultdict(list)
        self._connection = connection
        self._loaded: dict[tuple[bytes, int], StoredVersion] = {}
        self._added: dict[StoredVersion, None] = {}
        self._unresolved: list[StoredVersion] = []
        self._changed: dict[StoredVersion, None] = {}

    def load_keys(self, keys: Iterable[bytes], person_digests: Iterable[int] = ()) -> None:
        parameters = [format_array(map(bytes.hex, keys)), format_array(person_digests)]
        for version in self._load(_BY_KEY, parameters):
            self.by_key[version.key].append(version)

    def append(self, version: StoredVersion) -> None:
        versions = self.by_key[version.key]
        # The first version of a record that belongs to no group is valid as it is.
        if versions or version.shared_id is not None or version.scope_id is not None:
            self._unresolved.append(version)
        versions.append(version)
        self._added[version] = None

    def invalidate(self, version: StoredVersion) -> None:
        """Make the next `resolve` recompute the group of `version`."""
        self._unresolved.append(version)

    def invalidate_patients(self, patients: Collection[Collection[int]]) -> None:
        """Invalidate each group that spans several of the subject ids in one of `patients`."""
        pairs = [(index, subject) for index, ids in enumerate(patients) for subject in ids]
        if not pairs:
            return
        self._unresolved += self._load(_SPANNING_IDENTIFIERS, _format_pairs(pairs))

    def resolve(self, patients: Patients) -> None:
        """Recompute the validity in the groups of all appended and invalidated versions."""
        versions = self._load_groups(self._unresolved, patients)
        self._unresolved = []
        for version, validity in compute_validity(versions, patients.patient_ids):
            if validity != (version.valid_from, version.valid_until):
                version.valid_from, version.valid_until = validity
                if version not in self._added:
                    self._changed[version] = None

    def flush(self) -> set[int]:
        """Write the changes. Return the subject ids whose stored events changed validity."""
        rows = [(*_get_column_values(v), v.details and encode_json(v.details)) for v in self._added]
        copy_rows(self._connection, "record", _COLUMN_TYPES | {"details": "text"}, rows)
        if self._changed:
            changes = [
                {"key": v.key.hex(), "revision": v.revision}
                | {"valid_from": v.valid_from, "valid_until": v.valid_until}
                for v in self._changed
            ]
            self._connection.execute(_UPDATE_VALIDITY, [encode_json(changes)])
        with_events = [version for version in self._changed if version.kind]
        subject_ids = {version.subject_id for version in with_events}
        if with_events:
            intervals = {
                f"{UUID(bytes=v.key)}:{v.revision}": (v.valid_from, v.valid_until)
                for v in with_events
            }
            parameters = {
                "changes": encode_json(intervals),
                "keys": format_array({version.key.hex() for version in with_events}),
                "subjects": format_array(subject_ids),
            }
            self._connection.execute(_UPDATE_EVENT_VALIDITY, parameters, prepare=False)
        return subject_ids

    def _load(self, query: str, parameters: Sequence[str]) -> list[StoredVersion]:
        """Run `query`. A row that was loaded before gives the same object, with its changes."""
        rows = self._connection.execute(query, parameters, binary=True).fetchall()
        return [self._loaded.setdefault(row[:2], StoredVersion(*row)) for row in rows]

    def _load_groups(
        self, seeds: Sequence[StoredVersion], patients: Patients
    ) -> Collection[StoredVersion]:
        """Return `seeds` with all versions that share a key, a name or a scope with them."""
        keys = {seed.key for seed in seeds}
        versions = dict.fromkeys([*seeds, *(v for key in keys for v in self.by_key.get(key, ()))])
        # Within one identifier, a shared name has the same versions as its key.
        names = {(v.subject_id, v.shared_id) for v in versions if v.key in self.by_key}
        scopes: set[tuple[int, int]] = set()
        frontier = list(versions)
        while True:
            new_names = _expand(frontier, "shared_id", patients) - names
            new_scopes = _expand(frontier, "scope_id", patients) - scopes
            if not new_names and not new_scopes:
                return versions
            names |= new_names
            scopes |= new_scopes
            loaded = self._load(_BY_GROUP, _format_pairs(new_names) + _format_pairs(new_scopes))
            frontier = [version for version in loaded if version not in versions]
            versions |= dict.fromkeys(frontier)


def _expand(
    versions: Iterable[StoredVersion], column: str, patients: Patients
) -> set[tuple[int, int]]:
    """Pair each version's value of `column` with every subject id of its patient."""
    pairs = set(map(attrgetter("subject_id", column), versions))
    return {
        (linked_id, value)
        for subject_id, value in pairs
        if value is not None
        for linked_id in patients.get_subject_ids(subject_id)
    }


def _format_pairs(pairs: Collection[tuple[int, int]]) -> list[str]:
    return [format_array(pair[index] for pair in pairs) for index in (0, 1)]
