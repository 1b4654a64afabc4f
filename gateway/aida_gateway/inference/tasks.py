"""What differs between the three RPCs: request parsing, Triton's inputs, and the response."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import orjson
from google.protobuf.json_format import MessageToDict, Parse

from aida_client.v1 import diagnosis_pb2 as pb
from aida_client.v1.differential_pb2 import DifferentialRequest, DifferentialResponse
from aida_client.v1.forecast_pb2 import ForecastNextVisitRequest, ForecastNextVisitResponse
from aida_core.errors import InvalidInputError
from aida_core.validation import clean_text
from aida_gateway.inference.differentials import build_differential_response
from aida_gateway.inference.requests import (
    ParsedRequest,
    check_required,
    parse_request,
    read_as_of,
    read_date,
    read_visit,
)
from aida_gateway.inference.responses import build_diagnosis_response, set_abstention
from aida_history.database.connections import Connection
from aida_history.database.embeddings import read_embeddings
from aida_history.feeds.freshness import Freshness
from aida_history.patients.lookup import Patient
from aida_history.patients.timeline import Timeline, read_timeline
from aida_history.records import Site
from aida_preprocess.next_visit.concepts import CONCEPT_TYPES_BY_KIND
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.screening import Screening, screen_case
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.schema.codes import Code
from aida_preprocess.schema.events import Kind
from aida_release.abstention import Reason, Scores
from aida_release.kinds import Rpc, get_kind, list_kinds
from aida_release.manifest import BaseManifest, require_diagnosis_manifest
from aida_release.steps.runtimes import Tensors

ResponseT = TypeVar(
    "ResponseT", bound=pb.PredictResponse | DifferentialResponse | ForecastNextVisitResponse
)

_BYTES_PER_TOKEN = 8
"""A rough estimate for a case's JSON, used only to classify the case as long or short."""

_STORED_INPUTS = {"history", "labs"}
_RESULT_KINDS = (Kind.LAB, Kind.VITAL, Kind.REPORT)


@dataclass(slots=True)
class Evidence:
    """The inputs and history gathered for one release."""

    inputs: dict[str, bytes]  # Triton's inputs.
    token_count: int = 0  # About how many the network will read.
    timeline: Timeline = Timeline()  # noqa: RUF009
    feeds: Freshness = Freshness()  # noqa: RUF009
    # For a diagnosis: the original visit and its screening. `inputs` holds the screened visit.
    visit: Case | None = None
    screening: Screening | None = None


class Task(ABC, Generic[ResponseT]):
    kinds: ClassVar[tuple[str, ...]]
    response_type: type[ResponseT]

    @abstractmethod
    def parse_request(self, request: Any, site: Site) -> ParsedRequest: ...

    @abstractmethod
    def gather_evidence(
        self,
        connection: Connection,
        parsed: ParsedRequest,
        patient: Patient | None,
        manifest: BaseManifest,
        feeds: Freshness,
    ) -> Evidence: ...

    @abstractmethod
    def build_response(
        self, parsed: ParsedRequest, manifest: BaseManifest, evidence: Evidence, outputs: Tensors
    ) -> ResponseT: ...

    @abstractmethod
    def get_top_candidate(self, response: ResponseT) -> Any:
        """Return the top-ranked code, as a message with `system`, `code` and `title`."""

    def get_answer_code(self, response: ResponseT) -> Code | None:
        if response.HasField("abstention"):
            return None
        candidate = self.get_top_candidate(response)
        return Code(candidate.system, candidate.code or candidate.title)


class Diagnosis(Task[pb.PredictResponse]):
    kinds = list_kinds(Rpc.PREDICT)
    response_type = pb.PredictResponse

    def __init__(self, rules: SafetyRules) -> None:
        self.rules = rules

    def parse_request(self, request: pb.PredictRequest, site: Site) -> ParsedRequest:
        return parse_request(request, read_visit(request), site)

    def gather_evidence(
        self,
        connection: Connection,
        parsed: ParsedRequest,
        patient: Patient | None,
        manifest: BaseManifest,
        feeds: Freshness,
    ) -> Evidence:
        check_required(parsed.case, manifest)
        evidence = _gather_history(connection, parsed, patient, manifest, feeds)
        events = evidence.timeline.events
        if patient and not manifest.used_inputs & _STORED_INPUTS:
            # The model reads nothing from the store, but this visit's results can raise alerts.
            events = _read_timeline(connection, parsed, patient, manifest, _RESULT_KINDS).events
        evidence.visit = parsed.case
        evidence.inputs["case"], evidence.screening = self._screen(parsed.case, events, manifest)
        if patient and manifest.text_encoder and evidence.timeline.event_count:
            cache = read_embeddings(connection, patient.subject_ids, manifest.text_encoder)
            evidence.inputs["cache"] = cache
        # The multimodal network has work only with the texts that are not cached.
        size = len(evidence.inputs["case"]) - len(evidence.inputs.get("cache", b""))
        max_tokens = manifest.max_tokens or (size if manifest.text_encoder else 0)
        evidence.token_count = min(size // _BYTES_PER_TOKEN, max_tokens)
        return evidence

    def build_response(
        self, parsed: ParsedRequest, manifest: BaseManifest, evidence: Evidence, outputs: Tensors
    ) -> pb.PredictResponse:
        scores = Scores.from_tensors(outputs)
        assert evidence.screening
        response = build_diagnosis_response(
            require_diagnosis_manifest(manifest), parsed.case, scores, evidence.screening
        )
        for alert in response.alerts:
            _shift_span_to_request(alert.span, parsed)
        _set_history_fields(response, parsed, evidence)
        return response

    def get_top_candidate(self, response: pb.PredictResponse) -> Any:
        return response.diagnosis

    def _screen(self, case: Case, events: bytes, manifest: BaseManifest) -> tuple[bytes, Screening]:
        """Return Triton's input for `case` with the stored `events`, and its screening."""
        # Parsing a long history costs more than a lexical model, which reads none of its texts.
        reads_stored_texts = get_kind(manifest.kind).has_network and b'"origin"' in events
        if reads_stored_texts or b'"present"' in events:
            asserted, screening = screen_case(read_case(case.to_json(events)), self.rules)
            return asserted.to_json(), screening
        asserted, screening = screen_case(case, self.rules)
        return asserted.to_json(events), screening


class Forecast(Task[ForecastNextVisitResponse]):
    kinds = list_kinds(Rpc.FORECAST)
    response_type = ForecastNextVisitResponse

    def parse_request(self, request: ForecastNextVisitRequest, site: Site) -> ParsedRequest:
        if not request.HasField("patient"):
            raise InvalidInputError("patient: is needed, as a forecast rests on the history")
        return parse_request(request, Case(as_of=read_as_of(request)), site)

    def gather_evidence(
        self,
        connection: Connection,
        parsed: ParsedRequest,
        patient: Patient | None,
        manifest: BaseManifest,
        feeds: Freshness,
    ) -> Evidence:
        check_required(parsed.case, manifest)
        evidence = _gather_history(
            connection, parsed, patient, manifest, feeds, kinds=CONCEPT_TYPES_BY_KIND
        )
        evidence.inputs["case"] = parsed.case.to_json(evidence.timeline.events)
        return evidence

    def build_response(
        self, parsed: ParsedRequest, manifest: BaseManifest, evidence: Evidence, outputs: Tensors
    ) -> ForecastNextVisitResponse:
        response = Parse(outputs["result"].item(), ForecastNextVisitResponse())
        _set_history_fields(response, parsed, evidence)
        return response

    def get_top_candidate(self, response: ForecastNextVisitResponse) -> Any:
        return (response.forecast.diagnoses or response.forecast.drugs)[0]


class Differential(Task[DifferentialResponse]):
    kinds = list_kinds(Rpc.DIFFERENTIAL)
    response_type = DifferentialResponse

    def __init__(self, rules: SafetyRules) -> None:
        self.rules = rules

    def parse_request(self, request: DifferentialRequest, site: Site) -> ParsedRequest:
        return parse_request(request, Case(as_of=read_date(request)), site)

    def gather_evidence(
        self,
        connection: Connection,
        parsed: ParsedRequest,
        patient: Patient | None,
        manifest: BaseManifest,
        feeds: Freshness,
    ) -> Evidence:
        fields = MessageToDict(parsed.request, preserving_proto_field_name=True)
        query: dict[str, Any] = {
            name: fields[name] for name in ("date", "region", "findings") if name in fields
        }
        query["demographics"] = {"age_years": parsed.case.age, "sex": parsed.case.sex}
        return Evidence({"case": orjson.dumps(query)})

    def build_response(
        self, parsed: ParsedRequest, manifest: BaseManifest, evidence: Evidence, outputs: Tensors
    ) -> DifferentialResponse:
        return build_differential_response(outputs["result"].item(), parsed.case, self.rules)

    def get_top_candidate(self, response: DifferentialResponse) -> Any:
        return response.diseases[0].candidate


FORECAST = Forecast()


def _gather_history(
    connection: Connection,
    parsed: ParsedRequest,
    patient: Patient | None,
    manifest: BaseManifest,
    feeds: Freshness,
    kinds: Iterable[str] | None = None,
) -> Evidence:
    """Return evidence with the stored history, if the release reads any, and no Triton input."""
    if not (parsed.patient and manifest.used_inputs & _STORED_INPUTS):
        return Evidence({})
    # `feeds` applies to a first visit too: a stalled feed may hold its history.
    timeline = _read_timeline(connection, parsed, patient, manifest, kinds) if patient else None
    return Evidence({}, 0, timeline or Timeline(), feeds)


def _read_timeline(
    connection: Connection,
    parsed: ParsedRequest,
    patient: Patient,
    manifest: BaseManifest,
    kinds: Iterable[str] | None,
) -> Timeline:
    return read_timeline(
        connection,
        patient.subject_ids,
        parsed.case.as_of,
        encounter_id=parsed.encounter_id,
        window_days=manifest.window_days,
        kinds=kinds,
        infer_encounter=isinstance(parsed.request, pb.PredictRequest),
    )


def _shift_span_to_request(span: pb.Span, parsed: ParsedRequest) -> None:
    """Count from the start of the request's field, whose leading whitespace the case lacks."""
    if isinstance(text := getattr(parsed.request, span.field, None), str):
        offset = len(text) + 1 - len(clean_text(text + "."))
        span.start += offset
        span.end += offset


def _set_history_fields(
    response: pb.PredictResponse | ForecastNextVisitResponse,
    parsed: ParsedRequest,
    evidence: Evidence,
) -> None:
    history, timeline, feeds = response.history, evidence.timeline, evidence.feeds
    history.events_found = timeline.event_count
    history.truncated |= timeline.is_truncated
    history.as_of.FromDatetime(parsed.case.as_of)
    if timeline.newest:
        history.newest_event_at.FromDatetime(timeline.newest)
    if feeds.current_at:
        history.feeds_current_at.FromDatetime(feeds.current_at)
    if feeds.stale:
        set_abstention(response.abstention, Reason.STALE_HISTORY)
        if isinstance(response, pb.PredictResponse):
            response.ClearField("shortlist")
