"""A temporary Postgres cluster without Triton or the gateway, and databases in it."""

import os
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psycopg

from aida_cli.local import postgres
from support import Home


@contextmanager
def run_postgres():
    """Start Postgres as `aida up` does, without crash durability, and yield its `Home`."""
    # The socket's path must be short, which pytest's temporary directories are not.
    with tempfile.TemporaryDirectory(prefix="aida-") as directory:
        home = Home(Path(directory), use_fork_server=True)
        (home.path / "run").mkdir()
        try:
            with patch.dict(os.environ, home.environment, clear=True):
                postgres.start()
            with psycopg.connect(home.get_database_url(), autocommit=True) as connection:
                connection.execute("ALTER SYSTEM SET fsync = off")
                connection.execute("ALTER SYSTEM SET full_page_writes = off")
                connection.execute("SELECT pg_reload_conf()")
            yield home
        finally:
            with patch.dict(os.environ, home.environment, clear=True):
                postgres.SERVICE.stop()


@contextmanager
def create_database(home, name=None, template="template0"):
    """Copy `template` to a new database in `home`, yield its URL, then drop it."""
    name = name or f"test_{uuid.uuid4().hex}"
    with psycopg.connect(home.get_database_url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        yield home.get_database_url(name)
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
