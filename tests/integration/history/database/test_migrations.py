from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import psycopg
import pytest

from aida_core.errors import SchemaVersionError
from aida_history.database.connections import connect, fetch_scalar, migrate_schema
from support import Store

SCRIPTS = sorted((files("aida_history") / "migrations").iterdir(), key=lambda script: script.name)


def test_an_older_database_migrates_without_data_loss(empty_database_url):
    with psycopg.connect(empty_database_url) as old_connection:
        old_connection.execute(SCRIPTS[0].read_bytes())
        old_connection.execute("CREATE TABLE migration AS SELECT 1 AS version")
        old_connection.execute("INSERT INTO identifier (issuer, value) VALUES ('local', 'p')")
    migrate_schema(empty_database_url)
    with connect(empty_database_url) as connection:
        assert fetch_scalar(connection, "SELECT max(version) FROM migration") == len(SCRIPTS)
        assert fetch_scalar(connection, "SELECT value FROM identifier") == "p"


FILES = [
    {"kind": "patient", "patient": "p", "sex": "f", "birth_date": "1980"}
    | {"identifiers": [{"issuer": "lab", "value": "7"}]},
    {"kind": "lab", "patient": "7", "issuer": "lab", "occurred_at": "2025-05-01T10:00:00Z"}
    | {"code": "k", "value": 4, "unit": "K/uL"},
    {"resourceType": "Condition", "id": "c", "subject": {"identifier": {"value": "p"}}}
    | {"recordedDate": "2025-05-01T10:00:00Z", "code": {"text": "Asthma"}},
]
# The rows that the first release stored for these records.
ROWS = """
CREATE TABLE migration AS SELECT generate_series(1, 2) AS version;
INSERT INTO identifier (issuer, value) VALUES ('lab', '7'), ('local', 'p');
INSERT INTO record (key, subject_id, standing, digests) VALUES
    ('0ae336d2-f9d7-099c-b841-0bf8e42fcc36', 2, 1, '{-2217045103851272762}'),
    ('95f09b59-5c14-8e3d-5a1f-348f51ce61a3', 1, 1, '{-7642437759548486083}'),
    ('86f95d4f-5a30-d0d7-35e7-81584a063420', 2, 1, '{5490519746884185158}');
INSERT INTO demographics
    VALUES ('0ae336d2-f9d7-099c-b841-0bf8e42fcc36', 2, 'local', 'female', '1980');
INSERT INTO link VALUES ('0ae336d2-f9d7-099c-b841-0bf8e42fcc36', 2, 1);
INSERT INTO event (record, subject_id, kind, code, title, value, unit,
                   occurred_at, known_at, revision, provisional, source)
SELECT *, '2025-05-01 10:00Z', '2025-05-01 10:00Z', 1, false, 'local' FROM (VALUES
    ('95f09b59-5c14-8e3d-5a1f-348f51ce61a3'::uuid, 1, 'lab', 'k', NULL, 4, 'K/uL'),
    ('86f95d4f-5a30-d0d7-35e7-81584a063420', 2, 'diagnosis', NULL, 'Asthma', NULL, NULL)
) AS own;
"""


def test_the_first_releases_records_are_read_and_not_stored_again(empty_database_url, tmp_path):
    with psycopg.connect(empty_database_url) as old_connection:
        for script in SCRIPTS[:2]:
            old_connection.execute(script.read_bytes())
        old_connection.execute(ROWS)
    migrate_schema(empty_database_url)
    with connect(empty_database_url) as connection:
        store = Store(connection, tmp_path)
        assert store.load(*FILES).skipped == {"already stored": 3}
        assert (store.find_patient().sex, store.find_patient().birth_date) == ("female", "1980")
        assert [(event.title, event.value) for event in store.read_events()] == [
            ("Asthma", None),
            (None, 4),
        ]


def test_a_newer_database_is_refused(store, database_url):
    store.connection.execute("INSERT INTO migration VALUES (999)")
    with pytest.raises(SchemaVersionError, match="upgrade"), connect(database_url):
        pass
    with pytest.raises(SchemaVersionError, match="upgrade"):
        migrate_schema(database_url)


def test_concurrent_migrations_apply_each_script_once(empty_database_url):
    with ThreadPoolExecutor() as executor:
        list(executor.map(migrate_schema, [empty_database_url] * 3))
    with connect(empty_database_url) as connection:
        assert fetch_scalar(connection, "SELECT count(*) FROM migration") == len(SCRIPTS)


def test_commands_report_an_older_schema_and_do_not_migrate_it(postgres, empty_database_url):
    variables = {"AIDA_DATABASE_URL": empty_database_url}
    expected = f"schema version 0, and this aida requires {len(SCRIPTS)}: run `aida migrate`"
    status = postgres("status", **variables)
    assert status["postgres"] and expected in status["schema_error"]
    assert expected in postgres.run("status", **variables).stdout
    result = postgres.run("feed", "list", **variables)
    assert result.returncode == 5 and expected in result.stderr
    postgres("migrate", **variables)
    assert postgres("status", **variables)["schema_error"] is None
