"""Log unexpected exceptions without their messages, which may hold patient data."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from aida_core.errors import AidaError


def sanitize_error(error: Exception) -> AidaError:
    """Return an error that is safe for clients. Log an unexpected one's type and stack."""
    if isinstance(error, AidaError):
        return error
    stack = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("aida.gateway").error("%s at\n%s", type(error).__name__, stack)
    return AidaError("an internal error; the gateway's log says where")


@contextmanager
def log_and_suppress_errors() -> Iterator[None]:
    """Suppress a background task's errors. Requests and the health check report outages."""
    try:
        yield
    except Exception as error:
        sanitize_error(error)
