"""Settings and local server addresses. Only `load_settings` imports pydantic.

`aida predict` and the other client commands must not call it, so that they start quickly.
"""

import json
import os
import pwd
from datetime import UTC, tzinfo
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from aida_core.errors import InvalidInputError, UnavailableError

if TYPE_CHECKING:
    from aida_core.server_settings import ServerSettings

DEFAULT_HOME = Path("~/.aida")
TRITON_SOCKET = "triton:1"
_MAX_SOCKET_DIRECTORY_BYTES = 107 - len("/.s.PGSQL.5432")


def load_settings() -> "ServerSettings":
    """Read and validate the environment. An error names each invalid variable, never its value."""
    from pydantic import ValidationError

    from aida_core.server_settings import ServerSettings

    try:
        return ServerSettings()
    except ValidationError as error:
        messages = (f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors())
        raise InvalidInputError("; ".join(messages).replace("Value error, ", "")) from None


def resolve_directory(path: Path) -> Path:
    return path.expanduser().resolve()


def get_home_directory() -> Path:
    return resolve_directory(Path(os.environ.get("AIDA_HOME") or DEFAULT_HOME))


def get_repository_directory() -> Path:
    return load_settings().get_repository()


def get_time_zone() -> tzinfo:
    return parse_zone(name) if (name := os.environ.get("AIDA_TIMEZONE")) else UTC


def parse_zone(name: str) -> tzinfo:
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidInputError("AIDA_TIMEZONE: must be a name such as Europe/Berlin") from None


def get_user_name() -> str:
    """Return the current user's name, for the audit logs."""
    try:
        return f"user:{pwd.getpwuid(os.getuid()).pw_name}"
    except KeyError:
        return f"user:{os.getuid()}"


def get_database_url() -> str:
    return load_settings().get_database_url()


def get_local_database_url(home_directory: Path) -> str:
    if not (directory := home_directory / "postgres").is_dir():
        raise UnavailableError("Postgres is not running: start it with `aida up`")
    host = quote(shorten_socket_directory(directory))
    return f"postgresql://aida@/postgres?port=5432&host={host}"


def get_triton_addresses() -> list[str]:
    return load_settings().get_triton_addresses()


def get_triton_address() -> str:
    """Return the first Triton server's `host:port`, for messages and external tools."""
    return (load_settings().triton_url or [get_local_address("triton")])[0]


def get_triton_key() -> str | None:
    return load_settings().get_triton_key()


def get_gateway_address() -> str:
    return os.environ.get("AIDA_GATEWAY_URL") or get_local_address("gateway")


def get_local_address(service: str) -> str:
    """Return the address of the running `service`. A stopped one's port may have been reused."""
    try:
        state = json.loads(get_state_path(service).read_bytes())
        if read_process_start_id(state["pid"]) == state["started"]:
            return str(state["address"])
    except FileNotFoundError:
        pass
    raise UnavailableError(f"the local {service} is not running: start it with `aida up`")


def get_state_path(service: str) -> Path:
    return get_home_directory() / "run" / f"{service}.json"


def read_process_start_id(pid: int) -> str | None:
    """Return the boot id and start time of `pid`, to detect pid reuse; None if it has exited."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    return None if state == b"Z" else f"{boot}:{fields[18].decode()}"


@cache
def shorten_socket_directory(directory: Path) -> str:
    """Return `directory`, or an alias that fits a socket address and lasts as this process does."""
    if len(bytes(directory)) <= _MAX_SOCKET_DIRECTORY_BYTES and "," not in str(directory):
        return str(directory)
    return f"/proc/{os.getpid()}/fd/{os.open(directory, os.O_PATH)}"
