"""Runs a server on a private socket, with a loopback TCP proxy restricted to this user.

    python tcp_proxy.py PORT SOCKET COMMAND...

This process becomes the server. Its child proxies the port's connections, and exits with it.
"""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

_ESTABLISHED = "01"
"""A socket that its owner has closed is listed as root's."""


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the peer of a loopback `connection` belongs to this user."""
    endpoints = (connection.getpeername(), connection.getsockname())
    ipv4 = {"tcp": "", "tcp6": "::ffff:"}  # gRPC's clients use the second.
    for table, prefix in (ipv4 if connection.family == socket.AF_INET else {"tcp6": ""}).items():
        expected_columns = [
            *(f"{_format_proc_address(prefix + end[0])}:{end[1]:04X}" for end in endpoints),
            _ESTABLISHED,
        ]
        with suppress(FileNotFoundError):
            for row in map(str.split, Path("/proc/net", table).read_text("ascii").splitlines()):
                if row[1:4] == expected_columns:
                    return int(row[7]) == os.geteuid()
    return False


def _format_proc_address(host: str) -> str:
    packed = socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    return "".join(f"{word:08X}" for word in memoryview(packed).cast("I"))


def _proxy_connection(client: socket.socket, path: str) -> None:
    with suppress(OSError), client, socket.socket(socket.AF_UNIX) as server:
        if is_same_user(client):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect(path)
            response_thread = threading.Thread(
                target=_copy_stream, args=[server, client], daemon=True
            )
            response_thread.start()
            _copy_stream(client, server)
            response_thread.join()


def _copy_stream(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _accept_connections(listener: socket.socket, path: str) -> None:
    while True:
        with suppress(OSError, RuntimeError):  # Out of descriptors or threads, for now.
            client, _ = listener.accept()
            threading.Thread(target=_proxy_connection, args=[client, path], daemon=True).start()


def main(port: str, path: str, *command: str) -> None:
    listener, server = socket.create_server(("127.0.0.1", int(port))), os.getpid()
    if os.fork():
        os.execv(command[0], command)
    threading.Thread(target=_accept_connections, args=[listener, path], daemon=True).start()
    while os.getppid() == server:
        time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
