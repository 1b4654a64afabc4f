"""Fixtures that start Postgres, Triton and the gateway."""

import pytest

from aida_history.database.connections import connect
from support import run_home_servers


@pytest.fixture(scope="session")
def site():
    """Servers for tests that bring their own data."""
    with run_home_servers() as home:
        yield home


@pytest.fixture(scope="session")
def demo():
    """Servers after `aida demo`, which downloads its encoder and trains a model."""
    with run_home_servers() as home:
        home.first_run = home("demo")
        yield home


@pytest.fixture(scope="session")
def served(case_table):
    """Servers with lexical:1 live, which is quick to train. Tests must leave it live."""
    with run_home_servers() as home:
        home("train", "lexical", "--cases", case_table)
        yield home


@pytest.fixture
def client(demo):
    with demo.open_client() as client:
        yield client


@pytest.fixture
def demo_database(demo):
    with connect(demo.get_database_url()) as connection:
        yield connection
