"""The prediction core: check, read the history, score, log, answer."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from aida_client.v1 import diagnosis_pb2 as pb
from aida_client.v1.forecast_pb2 import ForecastNextVisitResponse
from aida_core.errors import (
    AidaError,
    AlreadyExistsError,
    DeadlineExceededError,
    ErasedPatientError,
    NotFoundError,
    ResourceExhaustedError,
    SyntheticModelError,
    UnavailableError,
)
from aida_gateway.inference.admission import MIN_INFERENCE_TIMEOUT_SECONDS, AdmissionController
from aida_gateway.inference.embedding_cache import EmbeddingCache
from aida_gateway.inference.explanations import add_explanation
from aida_gateway.inference.release_router import ReleaseRouter, can_serve_patient
from aida_gateway.inference.requests import AnyRequest, ParsedRequest, add_record
from aida_gateway.inference.responses import describe_model
from aida_gateway.inference.shadowing import ShadowScorer
from aida_gateway.inference.tasks import Diagnosis, Differential, ResponseT, Task
from aida_gateway.monitoring import metrics, tracing
from aida_gateway.request_context import RequestContext
from aida_history.audit import prediction_log
from aida_history.audit.patient_reads import log_patient_read
from aida_history.database.connections import Connection, Pool
from aida_history.group_commit import LogWriter
from aida_history.ingest.normalization import map_to_icd10
from aida_history.patients.erasure import acquire_shared_erasure_lock, find_erased_identifiers
from aida_history.patients.lookup import Patient, build_patient, find_issuers, register_identifiers
from aida_history.records import Site
from aida_history.request_state import read_request_state
from aida_release.manifest import BaseManifest
from aida_release.names import ReleaseName
from aida_release.steps.runtimes import Tensors
from aida_release.synonyms import Synonyms
from aida_release.triton.pool import TritonPool


@dataclass
class Predictor:
    """Safe to share between threads."""

    pool: Pool
    log_writer: LogWriter
    router: ReleaseRouter
    fleet: TritonPool
    admission: AdmissionController
    embeddings: EmbeddingCache
    shadowing: ShadowScorer
    site: Site
    diagnosis: Diagnosis
    differential: Differential

    def predict(self, request: pb.PredictRequest, call: RequestContext) -> pb.PredictResponse:
        return self.handle_request(self.diagnosis, request, call)

    def handle_request(
        self, task: Task[ResponseT], request: AnyRequest, call: RequestContext
    ) -> ResponseT:
        """Run `task` on `request`, and return the response once it is committed to the log."""
        timer = metrics.StageTimer()
        with (
            self.admission.reserve(call),
            tracing.trace_request(type(task).__name__, call, timer) as attributes,
            ExitStack() as audit,
        ):
            request.DiscardUnknownFields()
            response = self._compute_response(
                task, task.parse_request(request, self.site), call, timer, audit
            )
            while len(timer.timestamps) <= len(metrics.STAGES):  # A replay skips stages.
                timer.end_stage()
            for stage, nanoseconds in timer.get_durations().items():
                duration = getattr(response.timings, stage)
                duration.seconds, duration.nanos = divmod(nanoseconds, 10**9)
            attributes["aida.release"] = response.release
        return response

    def list_live_models(self, call: RequestContext) -> list[pb.Model]:
        with self._acquire_connection(call) as connection:
            return [
                describe_model(*item) for item in self.router.get_live_manifests(connection).items()
            ]

    def _compute_response(
        self,
        task: Task[ResponseT],
        parsed: ParsedRequest,
        call: RequestContext,
        timer: metrics.StageTimer,
        audit: ExitStack,
    ) -> ResponseT:
        """`audit` outlives the connections used here, since auditing a refusal needs another."""
        with self._acquire_connection(call) as connection:
            state = read_request_state(
                connection, parsed.request_id, parsed.patient, parsed.case.as_of
            )
            if state.exchange:
                return _replay_exchange(connection, state.exchange, task, parsed, call)
            patient: Patient | None
            if state.patient_row:
                patient = build_patient(connection, state.patient_row)
                audit.enter_context(self._audit_refusal(patient.subject_id, call))
                add_record(parsed, patient)
            else:
                patient = _register_first_visit(connection, parsed)
            # Route by the oldest identifier, which does not change when others are linked to it.
            routing_key = str(patient.subject_ids[0]) if patient else parsed.encounter_id
            release, manifest, shadows = self.router.select_release(
                connection, parsed.request.model, task.kinds, routing_key, state.releases
            )
            if not can_serve_patient(connection, manifest, patient):
                raise SyntheticModelError(
                    f"patient: {release} was trained on synthetic patients and refuses stored"
                    " patients other than the demo's; train a release on your cases and promote it"
                )
            evidence = task.gather_evidence(connection, parsed, patient, manifest, state.feeds)
        timer.end_stage()

        infer = partial(self._infer, release, manifest, call, evidence.token_count)
        outputs = infer(evidence.inputs)
        self.embeddings.record_request(manifest, outputs)
        response = task.build_response(parsed, manifest, evidence, outputs)
        is_explained = getattr(parsed.request, "explain", False)
        if (
            is_explained
            and isinstance(response, pb.PredictResponse)
            and response.HasField("diagnosis")
        ):
            add_explanation(response, evidence, outputs, infer, call)
        response.release, response.synthetic = str(release), manifest.synthetic
        response.prediction_id = str(prediction_id := uuid.uuid4())
        if parsed.doctor_diagnosis and (answer := task.get_answer_code(response)):
            doctor_codes = [parsed.doctor_diagnosis, map_to_icd10(parsed.doctor_diagnosis)]
            if (agrees := Synonyms(manifest.synonyms).agree(answer, doctor_codes)) is not None:
                assert not isinstance(response, ForecastNextVisitResponse)  # It takes no diagnosis.
                response.agrees_with_doctor = agrees
        timer.end_stage()

        call.check_deadline()
        entry = _build_entry(prediction_id, task, parsed, patient, response, call)
        if not self.log_writer.append(entry, call.is_abandoned):
            with self._acquire_connection(call) as connection:
                if exchange := prediction_log.find_exchange(connection, entry.request_id):
                    return _replay_exchange(connection, exchange, task, parsed, call)
            raise UnavailableError("the log changed during this call: try again")
        timer.end_stage()
        if call.trial:
            return response
        metrics.count_answer(response.release, entry.abstention, timer.get_durations())
        for shadow in shadows:
            self.shadowing.submit(shadow, task, parsed, patient, state.feeds, prediction_id)
        return response

    def _infer(
        self,
        release: ReleaseName,
        manifest: BaseManifest,
        call: RequestContext,
        tokens: int,
        inputs: dict[str, bytes],
    ) -> Tensors:
        with self.admission.acquire_slot(call, tokens):
            return self.fleet.infer(
                release, manifest, inputs, max(call.check_deadline(), MIN_INFERENCE_TIMEOUT_SECONDS)
            )

    def _acquire_connection(self, call: RequestContext) -> AbstractContextManager[Connection]:
        call.check_deadline()
        return self.pool.connection(call.is_abandoned)

    @contextmanager
    def _audit_refusal(self, subject_id: int, call: RequestContext) -> Iterator[None]:
        """Record a read of the patient if the block raises an error that reveals their record."""
        try:
            yield
        except (UnavailableError, DeadlineExceededError, ResourceExhaustedError):
            raise
        except AidaError as error:
            with suppress(AidaError), self._acquire_connection(call) as connection:
                log_patient_read(connection, subject_id, call.caller, f"refused: {error.status}")
            raise


def _register_first_visit(connection: Connection, parsed: ParsedRequest) -> Patient | None:
    """Register the patient of `question`, who has no record. Return None if it names no patient."""
    if parsed.patient is None:
        return None
    if not parsed.first_visit:
        other_issuers = set(find_issuers(connection, parsed.patient.value)) - {
            parsed.patient.issuer
        }
        hint = (
            "it is known under another issuer"
            if other_issuers
            else "set first_visit if they are new"
        )
        raise NotFoundError(f"patient: no record has this identifier; {hint}")
    with connection.transaction():
        acquire_shared_erasure_lock(connection)
        if find_erased_identifiers(
            connection, [parsed.patient]
        ):  # No feed would fill the new record.
            raise ErasedPatientError(
                "patient: was erased, and nothing is kept until they are readmitted"
            )
        # A first visit must be found again, to be erased.
        subject_id = register_identifiers(connection, [parsed.patient])[parsed.patient]
    return Patient(subject_id, [subject_id], None, None)


def _replay_exchange(
    connection: Connection,
    exchange: prediction_log.Exchange,
    task: Task[ResponseT],
    parsed: ParsedRequest,
    call: RequestContext,
) -> ResponseT:
    """Return the logged response to a repeated `request_id`."""
    same_task = exchange.release.partition(":")[0] in task.kinds
    if not same_task or type(parsed.request).FromString(exchange.request) != parsed.request:
        raise AlreadyExistsError("request_id: was used before, for a request with other content")
    if exchange.subject_id:
        log_patient_read(connection, exchange.subject_id, call.caller, "repeated answer")
    response = task.response_type()
    response.ParseFromString(exchange.response)
    return response


def _build_entry(
    prediction_id: uuid.UUID,
    task: Task[ResponseT],
    parsed: ParsedRequest,
    patient: Patient | None,
    response: ResponseT,
    call: RequestContext,
) -> prediction_log.Entry:
    answer, doctor = task.get_answer_code(response), parsed.doctor_diagnosis
    return prediction_log.Entry(
        id=prediction_id,
        request_id=parsed.request_id,
        subject_id=patient.subject_id if patient else None,
        encounter_id=parsed.encounter_id,
        release=response.release,
        age=parsed.case.age,
        sex=parsed.case.sex,
        uncertainty=getattr(response, "uncertainty", None),
        code=answer.code if answer else None,
        abstention=None if answer else pb.AbstentionReason.Name(response.abstention.reason),
        doctor_code=doctor.code if doctor else None,
        doctor_system=doctor.system if doctor else None,
        shown=parsed.shown,
        caller=call.caller,
        trial=call.trial,
        shortlist=[candidate.code for candidate in getattr(response, "shortlist", ())] or None,
        request=parsed.request.SerializeToString(),
        response=response.SerializeToString(),
    )
