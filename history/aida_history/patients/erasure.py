"""Permanently erase a patient from every table. Later records for the patient are skipped."""

import re
from collections.abc import Collection, Sequence
from hashlib import sha256
from uuid import uuid4

import orjson
from psycopg import sql

from aida_history.database.connections import Connection, fetch_scalar
from aida_history.patients.lookup import find_subject_ids
from aida_history.records import Identifier, Record

_ERASURE_LOCK = 0xA1DA_E
_COUNTED_TABLES = ("event", "record", "demographics", "prediction", "outcome", "patient_read")
"""The patient's other rows are deleted by cascade from `identifier` or `record`."""


def acquire_shared_erasure_lock(connection: Connection) -> None:
    """Block erasure until this transaction ends, so that a writer never sees a partial one."""
    connection.execute("SELECT pg_advisory_xact_lock_shared(%s)", [_ERASURE_LOCK])


def find_erased_identifiers(
    connection: Connection, identifiers: Collection[Identifier]
) -> set[Identifier]:
    if not fetch_scalar(connection, "SELECT EXISTS (SELECT FROM erased)"):
        return set()
    by_fingerprint = dict(
        zip(_compute_fingerprints(connection, identifiers), identifiers, strict=True)
    )
    query = "SELECT fingerprint FROM erased WHERE fingerprint = ANY(%s)"
    return {
        by_fingerprint[fingerprint]
        for (fingerprint,) in connection.execute(query, [list(by_fingerprint)], prepare=False)
    }


def is_message_erased(connection: Connection, message_digest: bytes) -> bool:
    return bool(find_erased_identifiers(connection, [_as_identifier(message_digest)]))


def erase_patient(
    connection: Connection, identifier: Identifier, *, dry_run: bool = False
) -> dict[str, int]:
    """Erase `identifier` and all linked identifiers. Return the deleted row counts by table."""
    with connection.transaction(force_rollback=dry_run):
        _acquire_exclusive_erasure_lock(connection)
        rows = connection.execute(
            """
            SELECT issuer, value FROM identifier WHERE id IN (
                SELECT unnest(linked(id)) FROM identifier WHERE issuer = %s AND value = %s
            )
            """,
            identifier,
        )
        return _erase_identifiers(connection, {identifier, *(Identifier(*row) for row in rows)})


def erase_new_aliases(
    connection: Connection, records: Sequence[Record], erased: set[Identifier]
) -> set[Identifier]:
    """Erase the new aliases that `records` give an erased patient; return all erased identifiers.

    An alias that has another patient's demographics is not erased.
    """
    patient_records = [r for r in records if r.person and not erased.isdisjoint(r.identifiers)]
    aliases = {
        identifier for record in patient_records for identifier in record.identifiers
    } - erased
    has_demographics_query = (
        "SELECT EXISTS (SELECT FROM demographics WHERE subject_id = ANY(linked(%s)))"
    )
    rows = find_subject_ids(connection, aliases)
    new_aliases = {
        alias
        for alias in aliases
        if alias not in rows or not fetch_scalar(connection, has_demographics_query, [rows[alias]])
    }
    for record in patient_records:
        if not new_aliases.isdisjoint(record.identifiers):
            _acquire_exclusive_erasure_lock(
                connection
            )  # If two writers deadlock here, one retries.
            _erase_identifiers(connection, (erased | new_aliases).intersection(record.identifiers))
    return erased | new_aliases


def readmit_patient(connection: Connection, identifier: Identifier) -> bool:
    """Allow storing this patient again, under any identifier. Return False if it was not erased."""
    query = "DELETE FROM erased WHERE person = (SELECT person FROM erased WHERE fingerprint = %s)"
    return connection.execute(query, _compute_fingerprints(connection, [identifier])).rowcount > 0


def _acquire_exclusive_erasure_lock(connection: Connection) -> None:
    connection.execute("SELECT pg_advisory_xact_lock(%s)", [_ERASURE_LOCK])


def _erase_identifiers(connection: Connection, identifiers: set[Identifier]) -> dict[str, int]:
    ids = list(find_subject_ids(connection, identifiers).values())
    # Lock first, so that a call in flight logs its answer before the erasure or not at all.
    connection.execute("SELECT FROM identifier WHERE id = ANY(%s) FOR UPDATE", [ids])
    counts = {}
    for table in _COUNTED_TABLES:
        delete = sql.SQL("DELETE FROM {} WHERE subject_id = ANY(%s)").format(sql.Identifier(table))
        counts[table] = connection.execute(delete, [ids], prepare=False).rowcount
    messages = _erase_messages(connection, ids, {identifier.value for identifier in identifiers})
    connection.execute("DELETE FROM identifier WHERE id = ANY(%s)", [ids])
    fingerprints = _compute_fingerprints(connection, [*identifiers, *map(_as_identifier, messages)])
    connection.execute(
        """
        INSERT INTO erased SELECT fingerprint, %(person)s FROM (
            SELECT unnest(%(gone)s::bytea[]) UNION SELECT fingerprint FROM erased
            WHERE person IN (SELECT person FROM erased WHERE fingerprint = ANY(%(gone)s))
        ) AS theirs (fingerprint)
        ON CONFLICT (fingerprint) DO UPDATE SET person = excluded.person
        """,
        {"gone": fingerprints, "person": uuid4()},
    )
    return counts | {"identifier": len(ids), "set_aside": len(messages)}


def _erase_messages(connection: Connection, ids: list[int], values: set[str]) -> list[bytes]:
    """Delete the dead letters of `ids`, and unattributed ones that contain one of `values`."""
    encoded_values = [value.encode() for value in values]
    pattern = re.compile(rb"(?<![^\W_])(%b)(?![^\W_])" % b"|".join(map(re.escape, encoded_values)))
    with connection.cursor("unread_messages") as rows:
        rows.execute(
            """
            SELECT id, payload FROM set_aside WHERE unattributed AND EXISTS (
                SELECT FROM unnest(%s::bytea[]) AS value WHERE position(value IN payload) > 0
            )
            """,
            [encoded_values],
        )
        matching_ids = [message_id for message_id, payload in rows if pattern.search(payload)]
    deleted_rows = connection.execute(
        "DELETE FROM set_aside WHERE subject_ids && %s::bigint[] OR id = ANY(%s) RETURNING digest",
        [ids, matching_ids],
    )
    return [digest for (digest,) in deleted_rows]


def _as_identifier(message_digest: bytes) -> Identifier:
    return Identifier("", message_digest.hex())


def _compute_fingerprints(
    connection: Connection, identifiers: Collection[Identifier]
) -> list[bytes]:
    salt = fetch_scalar(connection, "SELECT salt FROM retention")
    return [sha256(salt + orjson.dumps(tuple(identifier))).digest() for identifier in identifiers]
