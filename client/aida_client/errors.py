"""The exceptions that a call can raise. Each is an `AidaClientError` with its gRPC status code.

AidaClientError
├── InvalidArgumentError      the message starts with the field at fault
├── NotFoundError             an unknown patient or release
├── AlreadyExistsError        a request_id used before with other content
├── FailedPreconditionError   no usable release
├── UnauthenticatedError      no valid certificate or token
├── PermissionDeniedError     the caller lacks the permission
├── ResourceExhaustedError    overloaded: retry with backoff
├── UnavailableError          still down after the retries
└── DeadlineExceededError
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import grpc


class AidaClientError(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class InvalidArgumentError(AidaClientError):
    pass


class NotFoundError(AidaClientError):
    pass


class AlreadyExistsError(AidaClientError):
    pass


class FailedPreconditionError(AidaClientError):
    pass


class UnauthenticatedError(AidaClientError):
    pass


class PermissionDeniedError(AidaClientError):
    pass


class ResourceExhaustedError(AidaClientError):
    pass


class UnavailableError(AidaClientError):
    pass


class DeadlineExceededError(AidaClientError):
    pass


_ERROR_CLASSES = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExistsError,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPreconditionError,
    grpc.StatusCode.UNAUTHENTICATED: UnauthenticatedError,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDeniedError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def create_error(code: grpc.StatusCode, message: str) -> AidaClientError:
    return _ERROR_CLASSES.get(code, AidaClientError)(code, message)


@contextmanager
def translate_rpc_errors() -> Iterator[None]:
    """Raise `grpc.RpcError` as the matching `AidaClientError`."""
    try:
        yield
    except grpc.RpcError as error:
        call = cast(grpc.Call, error)
        raise create_error(call.code(), call.details() or "") from None
