"""The typed SDK for the aida gateway. It needs only grpcio and protobuf."""

from aida_client.client import AsyncClient, Client
from aida_client.errors import (
    AidaClientError,
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
)
from aida_client.v1.diagnosis_pb2 import (
    AbstentionReason,
    Alert,
    Coding,
    Demographics,
    LabResult,
    Model,
    PatientIdentifier,
    PredictRequest,
    PredictResponse,
    RecordDiagnosisRequest,
    Sex,
)
from aida_client.v1.differential_pb2 import (
    DifferentialRequest,
    DifferentialResponse,
    Finding,
    FindingState,
    Severity,
)
from aida_client.v1.forecast_pb2 import ForecastNextVisitRequest, ForecastNextVisitResponse

__all__ = [
    "AbstentionReason",
    "AidaClientError",
    "Alert",
    "AlreadyExistsError",
    "AsyncClient",
    "Client",
    "Coding",
    "DeadlineExceededError",
    "Demographics",
    "DifferentialRequest",
    "DifferentialResponse",
    "FailedPreconditionError",
    "Finding",
    "FindingState",
    "ForecastNextVisitRequest",
    "ForecastNextVisitResponse",
    "InvalidArgumentError",
    "LabResult",
    "Model",
    "NotFoundError",
    "PatientIdentifier",
    "PermissionDeniedError",
    "PredictRequest",
    "PredictResponse",
    "RecordDiagnosisRequest",
    "ResourceExhaustedError",
    "Severity",
    "Sex",
    "UnauthenticatedError",
    "UnavailableError",
]
