"""Maintain `demographics` and `link` from the current versions of patient and merge records."""

from collections.abc import Collection, Mapping
from typing import Any

from aida_history.database.connections import Connection, encode_json, format_array
from aida_history.ingest.versions import StoredVersion
from aida_history.records import Identifier, Record

_LINKED = """
SELECT id, linked(id) FROM unnest(%s::bigint[]) AS id
WHERE (SELECT true FROM link WHERE subject_id = id AND other_id <> id LIMIT 1)
   OR (SELECT true FROM link WHERE other_id = id AND subject_id <> id LIMIT 1)
"""

_DELETE = """
WITH replaced AS (
    SELECT * FROM unnest(%s::bigint[], %s::uuid[]) AS replaced (subject, key)
), deleted_demographics AS (
    DELETE FROM demographics USING replaced WHERE record = key
), deleted_links AS (
    DELETE FROM link USING replaced WHERE subject_id = subject AND record = key
)
DELETE FROM unverified_alias USING replaced WHERE subject_id = subject AND record = key
"""

# An older version can name an identifier that has been erased since.
_INSERT = """
WITH inserted_demographics AS (
    INSERT INTO demographics (record, subject_id, source, sender, sex, birth_date)
    SELECT * FROM json_to_recordset(%s::json) AS person (
        record uuid, subject_id bigint, source text, sender text, sex text, birth_date text)
), stated AS (
    SELECT * FROM json_to_recordset(%s::json) AS stated (
        record uuid, subject_id bigint, other_id bigint, retired_id bigint, is_unverified boolean)
    WHERE (SELECT true FROM identifier WHERE id = other_id)
), inserted_links AS (
    INSERT INTO link (record, subject_id, other_id, retired_id)
    SELECT record, subject_id, other_id, retired_id FROM stated WHERE NOT is_unverified
)
INSERT INTO unverified_alias SELECT record, subject_id, other_id FROM stated WHERE is_unverified
"""

# An unverified alias is in effect if only one patient record has it, or another record confirms
# that it is a record number.
_APPLY_UNVERIFIED = """
WITH claim AS (
    SELECT alias.*, count(*) OVER (PARTITION BY other_id) = 1 OR EXISTS (
        SELECT FROM link WHERE link.other_id = alias.other_id AND NOT EXISTS (
            SELECT FROM unverified_alias AS other WHERE other.subject_id = link.subject_id
            AND other.record = link.record AND other.other_id = link.other_id
        ) OFFSET 0
    ) AS is_in_effect
    FROM unverified_alias AS alias WHERE other_id = ANY(%s::bigint[])
), deleted AS (
    DELETE FROM link USING claim WHERE NOT is_in_effect AND link.subject_id = claim.subject_id
    AND link.record = claim.record AND link.other_id = claim.other_id
)
INSERT INTO link (record, subject_id, other_id)
SELECT record, subject_id, other_id FROM claim WHERE is_in_effect ON CONFLICT DO NOTHING
"""


class Patients:
    """The linked identifiers of some patients. Any other subject id counts as unlinked."""

    def __init__(self, connection: Connection, subject_ids: Collection[int]) -> None:
        rows = connection.execute(_LINKED, [format_array(subject_ids)]) if subject_ids else ()
        groups = {tuple(linked_ids) for _, linked_ids in rows}
        self._linked = {subject_id: group for group in groups for subject_id in group}
        self.patient_ids = {subject_id: group[0] for subject_id, group in self._linked.items()}

    def get_subject_ids(self, subject_id: int) -> tuple[int, ...]:
        return self._linked.get(subject_id) or (subject_id,)


def lock_patients(connection: Connection, subject_ids: Collection[int]) -> Patients:
    """Lock `subject_ids` and their linked identifiers against other writers, and return them."""
    locked: set[int] = set()
    while True:
        patients = Patients(connection, subject_ids)
        if not (missing := {*subject_ids, *patients.patient_ids} - locked):
            return patients
        # The links are read again, since they can change during the wait for the lock.
        connection.execute(
            "SELECT FROM identifier WHERE id = ANY(%s::bigint[]) ORDER BY id FOR NO KEY UPDATE",
            [format_array(missing)],
        )
        locked |= missing


def build_identity_details(
    record: Record, ids: Mapping[Identifier, int], source: str
) -> dict[str, Any]:
    """Build the `details` of a patient or merge record. It holds row ids, not identifier values."""
    person = record.person and {
        "source": source,
        "sender": record.sender,
        "sex": record.person.sex,
        "birth_date": record.person.birth_date,
        "alias_ids": sorted({ids[alias] for alias in record.person.links}),
        "unverified_ids": sorted(
            {ids[alias] for alias in record.person.links if alias in record.unverified_aliases}
        ),
    }
    merges = [
        [ids[survivor if retired == record.subject else retired], ids[retired]]
        for retired, survivor in record.merges
    ]
    return {"person": person, "merges": merges}


def has_identity_conflict(
    record: Record, ids: Mapping[Identifier, int], stored: StoredVersion
) -> bool:
    """Return whether `record` describes another person than `stored`, a version of its key."""
    new, old = record.person, stored.details and stored.details["person"]
    if not new or not old:
        return False
    dates = (date.split("-") if date else [] for date in (new.birth_date, old["birth_date"]))
    change_count = sum(one != other for one, other in zip(*dates, strict=False))
    change_count += None not in (new.sex, old["sex"]) and new.sex != old["sex"]
    shared = {alias for alias in new.links if ids[alias] in old["alias_ids"]}
    change_count += bool(new.links and old["alias_ids"]) and not shared
    # The common subject identifier is no evidence, unless one hospital sent both records.
    if record.subject in shared and not (record.sender and record.sender == old["sender"]):
        shared = {alias for alias in shared if alias.value != record.subject.value}
    sequence, updated_at, _ = record.version
    is_ordered = (updated_at is not None and updated_at != stored.updated_at) or (
        None not in (sequence, stored.sequence) and sequence != stored.sequence
    )
    # Timestamps do not prove a correction: it must change one field, or keep a record number.
    return change_count > 1 and not shared if is_ordered else change_count > 0


def write_identities(
    connection: Connection, replaced: Collection[StoredVersion], current: Collection[StoredVersion]
) -> None:
    """Delete the rows that `replaced` stated, and insert those that `current` state."""
    if replaced:
        subject_ids = format_array(version.subject_id for version in replaced)
        connection.execute(_DELETE, [subject_ids, format_array(v.key.hex() for v in replaced)])
    people, links = [], []
    for version in current:
        details = version.details or {}
        row = {"record": version.key.hex(), "subject_id": version.subject_id}
        stated: dict[int, tuple[int | None, bool]] = {}
        if person := details.get("person"):
            people.append(row | person)
            stated = {i: (None, i in person["unverified_ids"]) for i in person["alias_ids"]}
        stated |= {other: (retired, False) for other, retired in details.get("merges", ())}
        links += [
            row | {"other_id": other_id, "retired_id": retired_id, "is_unverified": is_unverified}
            for other_id, (retired_id, is_unverified) in stated.items()
        ]
    connection.execute(_INSERT, [encode_json(people), encode_json(links)])
    persons = (v.details["person"] for v in (*replaced, *current) if v.details)
    if alias_ids := {alias_id for person in persons if person for alias_id in person["alias_ids"]}:
        connection.execute(_APPLY_UNVERIFIED, [format_array(alias_ids)])
