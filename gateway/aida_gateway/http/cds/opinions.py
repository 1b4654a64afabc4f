"""Run a prediction for a hook and build its cards."""

from aida_client.v1 import diagnosis_pb2 as pb
from aida_gateway.http.cds.cards import build_alert_card, build_opinion_card
from aida_gateway.http.cds.matching import match_stored_patient, resolve_encounter_id
from aida_gateway.http.cds.messages import Hook, Json
from aida_gateway.http.cds.settings import Cds
from aida_gateway.http.cds.visits import OpenVisit, open_visit
from aida_gateway.inference.predictor import Predictor
from aida_gateway.inference.responses import build_alert_message
from aida_gateway.request_context import RequestContext
from aida_history.formats.values import normalize_title
from aida_preprocess.safety.alerts import find_alerts
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import Code
from aida_release.names import ReleaseName
from aida_release.synonyms import Synonyms


def build_cards(hook: Hook, cds: Cds, predictor: Predictor, call: RequestContext) -> list[Json]:
    predictor.admission.reject_if_full(call)  # Before any fetch from the EHR.
    visit = open_visit(hook, cds.find_server(hook.fhir_server), predictor.site)
    if visit is None:
        return []
    if not visit.join_text("complaints"):
        # There is nothing to diagnose, but the other notes can hold an emergency sign.
        case = Case(
            anamnesis=visit.join_text("anamnesis"), examination=visit.join_text("examination")
        )
        alerts = [*map(build_alert_message, find_alerts(case, predictor.diagnosis.rules))]
        return [build_alert_card(alerts)] if alerts else []
    request = _build_request(visit, predictor, call)
    request.explain = cds.explain
    response = predictor.predict(request, call)
    alert_cards = [build_alert_card(response.alerts)] if response.alerts else []
    return alert_cards + _build_opinion_cards(response, request, visit, hook, predictor, call)


def _build_opinion_cards(
    response: pb.PredictResponse,
    request: pb.PredictRequest,
    visit: OpenVisit,
    hook: Hook,
    predictor: Predictor,
    call: RequestContext,
) -> list[Json]:
    if not (response.HasField("diagnosis") or response.shortlist):
        return []
    agrees = (
        _compare_order_reasons(response, visit.order_reasons, predictor, call)
        if visit.order_reasons
        else None
    )
    if agrees:
        return []  # The card would repeat the order's reason.
    other_reasons = [reason.code for reason in visit.order_reasons] if agrees is False else []
    zone = predictor.site.zone
    return [
        build_opinion_card(
            response, request.complaints, hook.context, visit.unread_notes, other_reasons, zone
        )
    ]


def _build_request(
    visit: OpenVisit, predictor: Predictor, call: RequestContext
) -> pb.PredictRequest:
    """Leave `first_visit` unset: an EHR cannot tell a new patient from an unloaded one."""
    with predictor.pool.connection(call.is_abandoned) as connection:
        identifier, patient = match_stored_patient(connection, visit.patient, call.caller)
        encounter_id = resolve_encounter_id(connection, patient, visit.encounter)
    person = visit.patient.person
    assert person
    return pb.PredictRequest(
        patient=pb.PatientIdentifier(issuer=identifier.issuer, value=identifier.value),
        encounter_id=encounter_id,
        complaints=visit.join_text("complaints"),
        anamnesis=visit.join_text("anamnesis"),
        examination=visit.join_text("examination"),
        specialty=normalize_title(visit.encounter.specialty or "") or "",
        visit_type=normalize_title(visit.encounter.title or "") or "",
        demographics=pb.Demographics(
            sex=pb.Sex.Value(f"SEX_{(person.sex or 'unspecified').upper()}"),
            birth_date=person.birth_date or "",
        ),
    )


def _compare_order_reasons(
    response: pb.PredictResponse, reasons: list[Code], predictor: Predictor, call: RequestContext
) -> bool | None:
    """Compare with `reasons`, which are not logged: they need not be the visit's diagnosis."""
    with predictor.pool.connection(call.is_abandoned) as connection:
        manifest = predictor.router.get_manifest(connection, ReleaseName.parse(response.release))
    candidates = response.shortlist or response.diagnosis.differential[:1]
    codes = [Code(candidate.system, candidate.code) for candidate in candidates]
    return Synonyms(manifest.synonyms).agree_any(codes, reasons)
