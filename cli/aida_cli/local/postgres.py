"""A private Postgres cluster, reachable only through a socket in a mode-0700 directory."""

import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

import psycopg

from aida_cli.local.processes import Service
from aida_core import settings
from aida_core.errors import ServerStartError

SERVICE = Service("postgres", signal.SIGINT)  # Its fast shutdown.
MIN_VERSION = 14

_CONFIGURATION = {
    "listen_addresses": "",
    "port": "5432",
    "shared_buffers": "256MB",
    "max_wal_size": "4GB",
    "random_page_cost": "1.1",
    # A failed statement, its error and the error's detail can each quote a record.
    "log_min_messages": "log",
    "log_error_verbosity": "terse",
    "log_min_error_statement": "panic",
    "log_checkpoints": "off",
}


def start() -> None:
    directory = settings.get_home_directory() / "postgres"
    bin_directory = _find_bin_directory(directory / "data" / "PG_VERSION")
    directory.mkdir(mode=0o700, exist_ok=True)
    options: dict[str, Any] = {}
    if os.geteuid() == 0:  # Postgres refuses to run as root.
        owner = _get_unprivileged_user(directory)
        os.chown(directory, owner.pw_uid, owner.pw_gid)
        options = {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []}

    # The descriptor's path is short enough for a socket, and the server's user can resolve it
    # even when the directory is under /root.
    descriptor = os.open(directory, os.O_PATH)
    descriptor_path = f"/proc/self/fd/{descriptor}"
    options["pass_fds"] = [descriptor]
    try:
        if not (directory / "data").exists():
            shutil.rmtree(directory / "new", ignore_errors=True)
            command = [
                str(bin_directory / "initdb"),
                "-D",
                f"{descriptor_path}/new",
                "-U",
                "aida",
                "-A",
                "trust",
            ]
            command += ["--encoding=UTF8", "--locale=C"]
            result = subprocess.run(
                command, capture_output=True, cwd="/", errors="replace", **options
            )
            if result.returncode:
                raise ServerStartError(f"initdb failed: {result.stderr}")
            (directory / "new").rename(directory / "data")
        _reassign_stale_locks(directory)
        flags = [f"--{name}={value}" for name, value in _CONFIGURATION.items()]
        server = [
            str(bin_directory / "postgres"),
            "-D",
            f"{descriptor_path}/data",
            "-k",
            descriptor_path,
            *flags,
        ]
        SERVICE.start(server, str(directory), _is_accepting_connections, **options)
    finally:
        os.close(descriptor)


def _reassign_stale_locks(directory: Path) -> None:
    """Reassign stale locks to this process, since Postgres takes a zombie for a running server.

    Postgres ignores a lock with its parent's PID, and still checks for surviving children.
    """
    for lock in (directory / "data" / "postmaster.pid", directory / ".s.PGSQL.5432.lock"):
        holder_pid, _, rest = (
            lock.read_bytes().partition(b"\n") if lock.exists() else (b"", b"", b"")
        )
        if holder_pid.isdigit() and not settings.read_process_start_id(int(holder_pid)):
            lock.write_bytes(b"%d\n%b" % (os.getpid(), rest))


def _is_accepting_connections() -> bool:
    try:
        psycopg.connect(settings.get_database_url(), connect_timeout=2).close()
    except psycopg.OperationalError:
        return False
    return True


def _get_unprivileged_user(directory: Path) -> pwd.struct_passwd:
    if uid := directory.stat().st_uid:
        return pwd.getpwuid(uid)
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")


def _find_bin_directory(version_file: Path) -> Path:
    """Find the bin directory of the cluster's Postgres version, or else of the newest."""
    version = version_file.read_text("ascii").strip() if version_file.exists() else "*"
    debian = Path("/usr/lib/postgresql").glob(f"{version}/bin/initdb")
    candidates = [path for path in debian if float(path.parts[-3]) >= MIN_VERSION]
    if candidates:
        return max(candidates, key=lambda path: float(path.parts[-3])).parent
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    raise ServerStartError(
        f"Postgres {MIN_VERSION} or newer is not installed. Set AIDA_DATABASE_URL, or run:\n"
        "  sudo apt-get install -y postgresql"
    )
