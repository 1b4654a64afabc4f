"""The protocol-independent context of a gateway request."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from aida_core.errors import DeadlineExceededError, UnauthenticatedError
from aida_release.triton.client import INFER_TIMEOUT_SECONDS


@dataclass(slots=True, eq=False)
class RequestContext:
    caller: str
    deadline: float = math.inf  # On the monotonic clock.
    expires: float = math.inf  # Of the caller's credential, in Unix time.
    active: Callable[[], bool] | None = None  # False once the client has disconnected.
    on_cancel: Callable[[Callable[[], object]], object] | None = None  # Registers a callback.
    traceparent: str | None = None
    trial: bool = False  # Of a case that is no visit: logged, but neither counted nor shadowed.

    def is_abandoned(self) -> bool:
        return time.monotonic() >= self.deadline or not (self.active is None or self.active())

    def check_deadline(self) -> float:
        """Return the seconds remaining. Raise if the request is cancelled or has expired."""
        if self.is_abandoned():
            raise DeadlineExceededError("the deadline has passed, or the call was cancelled")
        if time.time() > self.expires:  # A stream can outlast it.
            raise UnauthenticatedError("the token or certificate has expired")
        return min(self.deadline - time.monotonic(), INFER_TIMEOUT_SECONDS)
