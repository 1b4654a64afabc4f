"""Distinguish the demo's synthetic patients from a site's real ones."""

from aida_history.database.connections import Connection, format_array
from aida_history.database.statements import Statement
from aida_history.datasets.diagnosed_visits import DEMO_SOURCE

_HAS_SITE_IDENTIFIER = Statement("""
SELECT EXISTS (
    SELECT FROM unnest(%(subject_ids)s::bigint[]) AS subject (id)
    WHERE NOT EXISTS (SELECT FROM demographics WHERE subject_id = subject.id AND source = %(demo)s)
      AND NOT EXISTS (SELECT FROM event WHERE subject_id = subject.id AND source = %(demo)s)
      AND (EXISTS (SELECT FROM demographics WHERE subject_id = subject.id)
           OR EXISTS (SELECT FROM event WHERE subject_id = subject.id))
)
""")


def is_site_patient(connection: Connection, subject_ids: list[int]) -> bool:
    """Return whether any of `subject_ids` has stored data, none of it loaded by the demo.

    A demo patient stays one when records are added under the same identifier, but not when
    merged with a site's patient.
    """
    [(result,)] = _HAS_SITE_IDENTIFIER.fetch_rows(
        connection, subject_ids=format_array(subject_ids), demo=DEMO_SOURCE
    )
    return bool(result)
