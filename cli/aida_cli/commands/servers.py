"""`aida up`, `down`, `status`, `token` and `migrate`."""

from argparse import Namespace

from aida_cli.local import stack
from aida_cli.output import print_result
from aida_client.tokens import get_local_token_path
from aida_core import settings
from aida_core.errors import NotFoundError
from aida_history.database.connections import migrate_schema
from aida_model_repository.layout import regenerate_model_files


def start_servers(arguments: Namespace) -> None:
    stack.start_services(restart=not arguments.no_restart)
    print_status(arguments)


def stop_servers(arguments: Namespace) -> None:
    stack.stop_services()
    print_result(arguments, {"stopped": True}, "Stopped.")


def print_status(arguments: Namespace) -> None:
    stack_status = stack.get_status()
    names = ("gateway", "triton", "postgres", "console")
    lines = [f"{name:9}{stack_status[name] or 'not running'}" for name in names]
    if stack_status["schema_error"]:
        lines.append(f"schema   {stack_status['schema_error']}")
    else:
        lines.append(f"live     {', '.join(stack_status['live']) or 'none'}")
    for release, devices in stack_status["devices"].items():
        lines.append(f"device   {release}: {'; '.join(devices) or 'not loaded'}")
    lines += [
        f"runtime  {release}: {runtime}" for release, runtime in stack_status["runtimes"].items()
    ]
    print_result(arguments, stack_status, "\n".join(lines))


def print_token(arguments: Namespace) -> None:
    port = arguments.port or settings.get_local_address("gateway").rpartition(":")[2]
    if not (path := get_local_token_path(port, settings.get_home_directory())).is_file():
        raise NotFoundError("no gateway of this home listens on that port")
    secret = path.read_text("ascii")
    print_result(arguments, {"token": secret}, secret)


def run_migrations(arguments: Namespace) -> None:
    regenerate_model_files(settings.get_repository_directory())
    migrate_schema(settings.get_database_url())
    print_result(arguments, {"migrated": True}, "The schema is up to date.")
