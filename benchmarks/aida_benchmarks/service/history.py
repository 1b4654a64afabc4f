"""Fetching one patient, as Predict does, from 20 million events beside 200,000.

Each call asks for another patient at random. Visits are stored in order of time, as a feed would
store them, so a patient's rows lie scattered over the table.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from random import Random
from typing import Any

from psycopg.conninfo import make_conninfo
from tqdm import trange

from aida_benchmarks.harness import start_scratch_service
from aida_benchmarks.timing import time_interleaved
from aida_core import settings
from aida_history.database.connections import Connection, Pool, connect, migrate_schema
from aida_history.patients.lookup import find_patient
from aida_history.patients.timeline import read_timeline
from aida_history.records import Identifier

PATIENTS = {"small": 1000, "large": 100_000}
VISITS, EVENTS_PER_VISIT = 20, 10

_VISIT_FOR_ALL = """
INSERT INTO event (subject_id, occurred_at, known_at, record, revision, provisional, source,
                   encounter_id, kind, system, code, title, text, value, unit)
SELECT id, at, at, md5(concat(id, '.', %(visit)s, '.', n))::uuid, 1, false, 'bench',
       concat(id, '.', %(visit)s),
       CASE n WHEN 1 THEN 'visit' WHEN 2 THEN 'diagnosis' ELSE 'lab' END,
       'http://loinc.org', concat(2340 + n, '-7'), 'An analyte in serum or plasma',
       CASE n WHEN 1 THEN repeat('Complains of a cough. ', 5) END,
       CASE WHEN n > 2 THEN id %% 100 + n END, CASE WHEN n > 2 THEN 'mg/dL' END
FROM identifier, generate_series(1, %(events)s) AS n,
     LATERAL (SELECT now() - (%(visits)s - %(visit)s) * interval '30 days') AS times (at)
ORDER BY id
"""


def run() -> list[dict[str, Any]]:
    calls: dict[str, Callable[[], object]] = {}
    with start_scratch_service() as server, ExitStack() as pools:
        for name, patients in PATIENTS.items():
            server.execute(f"CREATE DATABASE {name}")
            url = make_conninfo(settings.get_database_url(), dbname=name)
            migrate_schema(url)
            with connect(url) as connection:
                _populate_database(connection, patients)
            pool = pools.enter_context(closing(Pool(url, 1)))
            calls[name] = partial(_fetch_random_patient, pool, patients, Random(0))
        server.execute("CHECKPOINT")
        seconds = time_interleaved(calls, rounds=6, seconds=1)
    return [
        {
            "case": "20,000,000 events against 200,000",
            "ratio": seconds["small"] / seconds["large"],
            "large_ms": seconds["large"] * 1000,
            "small_ms": seconds["small"] * 1000,
        }
    ]


def _populate_database(connection: Connection, patients: int) -> None:
    connection.execute(
        "INSERT INTO identifier (issuer, value) SELECT 'local', generate_series(1, %s)", [patients]
    )
    connection.execute(
        """
        INSERT INTO record (key, subject_id, standing, revision, digest)
        SELECT md5(value)::uuid, id, 1, 1, 0 FROM identifier;
        INSERT INTO demographics (record, subject_id, source, sex, birth_date)
        SELECT md5(value)::uuid, id, 'bench', 'female', '1960' FROM identifier
        """
    )
    for visit in trange(VISITS, desc=f"Storing {patients:,} patients", disable=None, leave=False):
        sizes = {"visit": visit, "visits": VISITS, "events": EVENTS_PER_VISIT}
        connection.execute(_VISIT_FOR_ALL, sizes)
    connection.execute("VACUUM ANALYZE")


def _fetch_random_patient(pool: Pool, patients: int, random: Random) -> None:
    with pool.connection() as connection:
        patient = find_patient(connection, Identifier("local", str(random.randint(1, patients))))
        assert patient is not None
        event_count = read_timeline(connection, patient.subject_ids, datetime.now(UTC)).event_count
    assert event_count == VISITS * EVENTS_PER_VISIT
