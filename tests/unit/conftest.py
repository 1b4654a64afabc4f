"""Unit tests start no server."""

import pytest


@pytest.fixture(scope="session")
def postgres():
    pytest.fail("this test needs Postgres: move it to tests/integration")
