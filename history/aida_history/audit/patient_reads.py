"""The audit log of patient reads. For a prediction, its row in the prediction log is the entry."""

from typing import Any

from psycopg.rows import dict_row

from aida_history.database.connections import Connection


def log_patient_read(
    connection: Connection, subject_id: int | None, caller: str, action: str
) -> None:
    """Log a read. A `subject_id` of None means a read of many patients, as in training."""
    connection.execute(
        """
        INSERT INTO patient_read (subject_id, caller, action)
        SELECT %(id)s::bigint, %(by)s, %(what)s
        WHERE %(id)s::bigint IS NULL OR EXISTS (SELECT FROM identifier WHERE id = %(id)s)
        """,
        {"id": subject_id, "by": caller, "what": action},
    )


def log_dead_letter_read(connection: Connection, message_id: int, caller: str) -> None:
    """Log a dead letter as a read of its patients, or of all patients if it is unattributed."""
    query = "SELECT subject_ids, unattributed FROM set_aside WHERE id = %s"
    for subject_ids, unattributed in connection.execute(query, [message_id]).fetchall():
        for subject_id in [None] if unattributed or not subject_ids else subject_ids:
            log_patient_read(connection, subject_id, caller, f"set-aside message {message_id}")


def list_patient_reads(connection: Connection, subject_id: int) -> list[dict[str, Any]]:
    query = """
        SELECT created_at AS at, caller, action FROM patient_read
        WHERE subject_id = ANY(linked(%(id)s)) OR subject_id IS NULL
        UNION ALL
        SELECT created_at, caller, 'answer by ' || release FROM prediction
        WHERE subject_id = ANY(linked(%(id)s))
        ORDER BY 1
    """
    with connection.cursor(row_factory=dict_row) as cursor:
        return cursor.execute(query, {"id": subject_id}).fetchall()
