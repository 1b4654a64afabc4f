"""Delete data older than the retention period. Later loads skip such data too."""

from collections import Counter
from datetime import datetime

from aida_history.database.connections import Connection, fetch_scalar

_PATIENTS_PER_TRANSACTION = 2000

_PRUNE = """
WITH gone AS (
    DELETE FROM event
    WHERE subject_id BETWEEN %(first)s AND %(last)s AND known_at < %(before)s
    RETURNING subject_id, record
), uncached AS (
    DELETE FROM embedding WHERE record IN (SELECT record FROM gone)
), forgotten AS (
    -- A version stays while its record has events, or an older version would become current.
    DELETE FROM record WHERE kind IS NOT NULL AND key IN (
        SELECT record FROM gone
        EXCEPT
        SELECT record FROM event
        WHERE subject_id BETWEEN %(first)s AND %(last)s AND known_at >= %(before)s
    )
)
SELECT count(*) FROM gone
"""


def prune_history(
    connection: Connection, before: datetime, *, log: bool = False, dry_run: bool = False
) -> Counter[str]:
    """Delete rows older than `before` in short transactions. Return the row counts by table."""
    counts: Counter[str] = Counter(event=0)
    with connection.transaction(force_rollback=dry_run):
        connection.execute("UPDATE retention SET pruned_before = %s", [before])
        query = "DELETE FROM set_aside WHERE received_at < %s"
        counts["set_aside"] = connection.execute(query, [before]).rowcount
        if log:
            for table in ("outcome", "patient_read", "prediction"):
                query = f"DELETE FROM {table} WHERE created_at < %s"
                counts[table] = connection.execute(query, [before]).rowcount
    last_id = 0
    batch_end_query = (
        "SELECT max(id) FROM (SELECT id FROM identifier WHERE id > %s ORDER BY id LIMIT %s) s"
    )
    while batch_end_id := fetch_scalar(
        connection, batch_end_query, [last_id, _PATIENTS_PER_TRANSACTION]
    ):
        with connection.transaction(force_rollback=dry_run):
            bounds = {"first": last_id + 1, "last": batch_end_id, "before": before}
            counts["event"] += fetch_scalar(connection, _PRUNE, bounds)
        last_id = batch_end_id
    return counts
