"""Load what earlier versions stored. `fixtures/README.md` describes the files."""

import json
import tarfile
from pathlib import Path

import psycopg

FIXTURES = Path(__file__).with_name("fixtures")


def read_recording(version, name):
    """Parse the JSON file `name` that was recorded with `version`."""
    return json.loads((FIXTURES / version / name).read_bytes())


def restore_database(version, empty_database_url):
    """Restore the dump of `version`, without migrating it."""
    with psycopg.connect(empty_database_url, client_encoding="utf8") as connection:
        connection.execute((FIXTURES / version / "database.sql").read_bytes())


def extract_repository(version, output_directory):
    """Extract the model repository of `version`, and return `output_directory`."""
    with tarfile.open(FIXTURES / version / "models.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory


def select_recorded_fields(actual, recorded):
    """Drop the keys of `actual` that `recorded` lacks, at any depth: later versions add fields."""
    if isinstance(actual, dict) and isinstance(recorded, dict):
        return {key: select_recorded_fields(actual.get(key), recorded[key]) for key in recorded}
    if isinstance(actual, list) and isinstance(recorded, list) and len(actual) == len(recorded):
        return list(map(select_recorded_fields, actual, recorded))
    return actual
