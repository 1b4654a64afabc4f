"""Errors that a user can act on. A message names the cause and contains no patient data.

AidaError
├── InvalidInputError         the caller must change the request
├── NotFoundError             no such patient, release or file
├── AlreadyExistsError        a request id was used before with different content
├── FailedPreconditionError   the operator must act; catch one of its subclasses, defined below
├── UnavailableError          Postgres or Triton is down; a retry may succeed
├── DeadlineExceededError     the caller's deadline passed
├── UnauthenticatedError      no valid credential
├── PermissionDeniedError     the caller lacks the permission
└── ResourceExhaustedError    a queue is full; retry with backoff

`status` is the name of the gRPC status code, and `exit_code` is the command's exit code.
"""


class AidaError(Exception):
    status = "INTERNAL"
    http_status = 500
    exit_code = 1


class InvalidInputError(AidaError):
    status = "INVALID_ARGUMENT"
    http_status = 400
    exit_code = 2


class NotFoundError(AidaError):
    status = "NOT_FOUND"
    http_status = 404
    exit_code = 3


class AlreadyExistsError(AidaError):
    status = "ALREADY_EXISTS"
    http_status = 409
    exit_code = 4


class FailedPreconditionError(AidaError):
    status = "FAILED_PRECONDITION"
    http_status = 412
    exit_code = 5


class DamagedReleaseError(FailedPreconditionError):
    """A release's files or manifest are missing, modified or in an unsupported format."""


class ReleaseVerificationError(FailedPreconditionError):
    """A model failed to load, or its output differs from the reference output."""


class RolloutStateError(FailedPreconditionError):
    """The rollout state does not allow the operation: for example, no release is live."""


class SyntheticModelError(FailedPreconditionError):
    """A model trained on synthetic patients would serve real patients."""


class PatientConflictError(FailedPreconditionError):
    """The records under one patient identifier may belong to two people."""


class ErasedPatientError(FailedPreconditionError):
    """The patient was erased and has not been readmitted."""


class ServerStartError(FailedPreconditionError):
    """A server could not start: a missing dependency, a port in use or an early exit."""


class SchemaVersionError(FailedPreconditionError):
    """The database schema is older or newer than this version requires."""


class PrefetchError(FailedPreconditionError):
    """A FHIR resource that a CDS Hooks request requires could not be retrieved."""


class UnavailableError(AidaError):
    status = "UNAVAILABLE"
    http_status = 503
    exit_code = 6


class DeadlineExceededError(AidaError):
    status = "DEADLINE_EXCEEDED"
    http_status = 504
    exit_code = 7


class UnauthenticatedError(AidaError):
    status = "UNAUTHENTICATED"
    http_status = 401
    exit_code = 8


class PermissionDeniedError(AidaError):
    status = "PERMISSION_DENIED"
    http_status = 403
    exit_code = 8


class ResourceExhaustedError(AidaError):
    status = "RESOURCE_EXHAUSTED"
    http_status = 429


def get_exit_code(status: str) -> int:
    """Return the exit code for the gRPC status code named `status`."""
    return next((kind.exit_code for kind in AidaError.__subclasses__() if kind.status == status), 1)
