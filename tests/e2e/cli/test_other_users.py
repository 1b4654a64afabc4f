"""What another user of this machine gets from `aida up`."""

import os
import socket
from pathlib import Path

import psutil
import pytest

from aida_cli.local.tcp_proxy import is_same_user
from support import find_home_processes

NOBODY = 65534


def create_socket_as(uid, family=socket.AF_INET):
    """Create a socket owned by `uid`."""
    if uid != (current_uid := os.geteuid()) and current_uid:
        pytest.skip("only root can be another user")
    os.seteuid(uid)
    try:
        return socket.socket(family)
    finally:
        os.seteuid(current_uid)


def test_tritons_port_talks_only_to_its_owner(served):
    def read_first_bytes(uid):
        with create_socket_as(uid) as caller:
            caller.settimeout(30)
            caller.connect(("127.0.0.1", int(served.read_state("triton")["address"].split(":")[1])))
            return caller.recv(9)  # An HTTP/2 server speaks first.

    assert psutil.Process(served.read_state("triton")["pid"]).net_connections("tcp") == []
    assert (served.path / "run").stat().st_mode & 0o077 == 0
    assert read_first_bytes(os.geteuid())
    assert not read_first_bytes(NOBODY)


def test_a_caller_that_disconnected_is_not_identified_as_root():
    with socket.create_server(("127.0.0.1", 0)) as listener, create_socket_as(NOBODY) as caller:
        caller.connect(listener.getsockname())
        caller.close()
        with listener.accept()[0] as accepted:
            assert not is_same_user(accepted)


def test_the_memory_that_cases_pass_through_is_private(served):
    shared = {
        Path(mapping.path)
        for process in find_home_processes(served)
        if process.name().startswith("triton")
        for mapping in process.memory_maps()
        if mapping.path.startswith("/dev/shm/")
    }
    assert {path.stat().st_mode & 0o777 for path in shared if path.exists()} == {0o600}
    assert all(path.name.startswith("aida_") for path in shared if path.exists())
