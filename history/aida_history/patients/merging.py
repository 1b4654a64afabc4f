"""Manual patient merges, and undoing a merge from any source."""

from datetime import UTC, datetime

from aida_core.errors import InvalidInputError
from aida_history.database.connections import Connection
from aida_history.ingest.backfill import backfill_events
from aida_history.ingest.links import Patients, lock_patients
from aida_history.ingest.writer import Outcome, resolve_relinked, store_records
from aida_history.patients.erasure import acquire_shared_erasure_lock
from aida_history.patients.lookup import find_patient, find_subject_ids
from aida_history.records import Identifier, Merge, build_merge_record
from aida_preprocess.schema.demographics import is_same_birth_date

_SOURCE = "operator"


def merge_patients(
    connection: Connection, retired: Identifier, survivor: Identifier, *, force: bool = False
) -> None:
    """Merge `retired` into `survivor`. Without `force`, sex and birth date must not conflict."""
    if retired == survivor:
        raise InvalidInputError("these are the same identifier")
    if not force:
        _check_demographics(connection, retired, survivor)
    with connection.transaction():
        record = build_merge_record(Merge(retired, survivor), datetime.now(UTC))
        result = store_records(connection, [record], _SOURCE)
        if result.outcomes != [Outcome.STORED]:
            raise InvalidInputError(f"not merged: {result.outcomes[0].value}")
    backfill_events(connection, result.incomplete_subject_ids)


def _check_demographics(connection: Connection, retired: Identifier, survivor: Identifier) -> None:
    first, second = find_patient(connection, retired), find_patient(connection, survivor)
    if first is None or second is None:
        return
    conflicts = {
        "sex": None not in (first.sex, second.sex) and first.sex != second.sex,
        "birth date": not is_same_birth_date(first.birth_date or "", second.birth_date or ""),
    }
    if field_names := [name for name, has_conflict in conflicts.items() if has_conflict]:
        raise InvalidInputError(
            f"not merged: the two patients differ in {' and '.join(field_names)};"
            " if they are the same person, pass --force"
        )


def unmerge_patient(connection: Connection, retired: Identifier) -> int:
    """Undo the merges that retired `retired` or one of its aliases, and return their count."""
    with connection.transaction():
        acquire_shared_erasure_lock(connection)
        retired_ids = find_subject_ids(connection, [retired]).values()
        linked_ids = list(lock_patients(connection, retired_ids).patient_ids)
        rows = connection.execute(
            """
            WITH RECURSIVE own (id) AS (
                SELECT id FROM identifier WHERE issuer = %s AND value = %s
                UNION
                SELECT subject_id + other_id - id FROM own JOIN link
                ON retired_id IS NULL AND (subject_id = id OR other_id = id)
            ), pairs AS (
                SELECT retired_id AS retired, subject_id + other_id - retired_id AS survivor
                FROM own JOIN link ON (subject_id = id OR other_id = id) AND retired_id = id
            )
            -- Either way round, since two records may each say that the other replaced it.
            DELETE FROM link USING pairs, identifier AS old, identifier AS new
            WHERE subject_id IN (retired, survivor) AND subject_id + other_id = retired + survivor
              AND retired_id IS NOT NULL AND old.id = retired AND new.id = survivor
            RETURNING old.issuer, old.value, new.issuer, new.value
            """,
            retired,
        )
        merges = {Merge(Identifier(*row[:2]), Identifier(*row[2:])) for row in rows}
        if not merges:
            raise InvalidInputError(
                "no merge replaced this identifier; name the one that was replaced. Records that"
                " share an identifier are parted by correcting them at their source"
            )
        # Record the unmerge, so that a late message for the same merge does not reapply it.
        now = datetime.now(UTC)
        store_records(
            connection, [build_merge_record(pair, now, undone=True) for pair in merges], _SOURCE
        )
        resolve_relinked(connection, [linked_ids], Patients(connection, linked_ids))
    backfill_events(connection, linked_ids)
    return len(merges)
