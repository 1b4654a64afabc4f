"""Convert scores and manifests to protobuf messages."""

from typing import Any

from aida_client.v1 import diagnosis_pb2 as pb
from aida_preprocess.safety.alerts import Alert
from aida_preprocess.safety.screening import Screening
from aida_preprocess.schema.cases import Case
from aida_release.abstention import Reason, Scores, find_abstention_reason, rank_differential
from aida_release.manifest import BaseManifest, Manifest
from aida_release.names import ReleaseName
from aida_release.shortlist import select_shortlist

DIFFERENTIAL_SIZE = 3
_CODE_FIELDS = {"system", "code", "title"}


def build_diagnosis_response(
    manifest: Manifest, case: Case, scores: Scores, screening: Screening
) -> pb.PredictResponse:
    def describe_class(index: int) -> dict[str, Any]:
        label, probability = manifest.classes[index], float(scores.probabilities[index])
        return {name: getattr(label, name) for name in _CODE_FIELDS} | {"probability": probability}

    response = pb.PredictResponse(
        uncertainty=scores.uncertainty,
        history=pb.HistoryUsed(events_used=scores.events_used, truncated=scores.history_truncated),
        ignored_inputs=sorted(case.get_provided_inputs() - manifest.used_inputs),
        alerts=map(build_alert_message, screening.alerts),
    )
    if reason := find_abstention_reason(scores, screening, manifest):
        detail = f". {manifest.guarantee.shortfall}" if reason is Reason.UNCERTIFIED else ""
        set_abstention(response.abstention, reason, detail)
        for index in select_shortlist(scores, screening, manifest, reason):
            response.shortlist.add(**describe_class(index))
        return response
    indices = rank_differential(scores, screening, manifest.classes, DIFFERENTIAL_SIZE)
    ranked = list(map(describe_class, indices))
    response.diagnosis.CopyFrom(pb.Diagnosis(**ranked[0]))
    for candidate in ranked:
        response.diagnosis.differential.add(**candidate)
    return response


def build_alert_message(alert: Alert) -> pb.Alert:
    span = pb.Span(field=alert.field, start=alert.start, end=alert.end, text=alert.text)
    return pb.Alert(rule=alert.rule, message=alert.message, span=span)


def set_abstention(abstention: pb.Abstention, reason: Reason, detail: str = "") -> None:
    """Fill `abstention`. It is a member of a `oneof`, so this also clears the answer."""
    abstention.reason = pb.AbstentionReason.Value(f"ABSTENTION_REASON_{reason.name}")
    abstention.message = reason.value + detail


def describe_model(release: ReleaseName, manifest: BaseManifest) -> pb.Model:
    model = pb.Model(
        release=str(release),
        kind=release.kind,
        required_inputs=sorted(manifest.required_inputs),
        used_inputs=sorted(manifest.used_inputs),
        classes=[
            pb.ModelClass(**label.model_dump(include=_CODE_FIELDS), approved=label.approved)
            for label in manifest.classes
        ],
        max_tokens=manifest.max_tokens,
        precision=manifest.precision,
        synthetic=manifest.synthetic,
    )
    model.created_at.FromDatetime(manifest.created_at)
    if isinstance(manifest, Manifest):
        model.certified = manifest.certified
        model.shortlist_coverage = manifest.guarantee.coverage + manifest.shortlist_coverage
        for name in ("target_accuracy", "confidence", "coverage"):
            setattr(model, name, getattr(manifest.guarantee, name))
    return model
