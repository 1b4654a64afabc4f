"""`aida serve`: run the gateway in one or more processes."""

import logging
import secrets
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import NamedTemporaryFile

from aida_client.tokens import get_local_token_path
from aida_core.server_settings import ServerSettings
from aida_core.settings import load_settings
from aida_gateway import server
from aida_gateway.application import create_application
from aida_gateway.auth.access import parse_listen_address
from aida_gateway.workers import WorkerGroup


def serve_gateway(arguments: Namespace) -> None:
    addresses = server.Addresses(arguments.listen, arguments.listen_tokens, arguments.http)
    config = load_settings()
    run_process = partial(_run_process, config, secrets.token_hex(24))
    if config.gateway_processes == 1:
        run_process(addresses)
        return
    run_worker = partial(run_process, addresses._replace(http=None))
    workers = WorkerGroup(run_worker, config.gateway_processes - 1)
    try:
        run_process(addresses, workers=workers)
    except BaseException:
        workers.terminate()
        raise
    workers.join()


def _run_process(
    config: ServerSettings,
    local_token: str,
    addresses: server.Addresses,
    primary_pipe: Connection | None = None,
    workers: WorkerGroup | None = None,
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("aida").setLevel(logging.INFO)
    secured = bool(config.access)
    port, *_ = [parse_listen_address(item, secured=secured)[1] for item in filter(None, addresses)]
    with create_application(config, local_token) as application, ExitStack() as cleanup:

        def write_token_file() -> None:
            """Run after the port is bound, or a running gateway's token would be overwritten."""
            if not secured and not primary_pipe:
                path = get_local_token_path(str(port), config.home)
                config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.parent.mkdir(mode=0o700, exist_ok=True)
                # A new file is private from the start, whatever the mode of an old one.
                with NamedTemporaryFile("w", dir=path.parent, delete=False) as temporary_file:
                    temporary_file.write(local_token)
                Path(temporary_file.name).replace(path)
                cleanup.callback(path.unlink, missing_ok=True)

        server.serve(application, addresses, write_token_file, workers, primary_pipe)
