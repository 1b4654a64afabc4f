"""Add an explanation to a Predict response that requests one."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from aida_client.v1 import diagnosis_pb2 as pb
from aida_core.errors import DeadlineExceededError, ResourceExhaustedError
from aida_gateway.inference.tasks import Evidence
from aida_gateway.request_context import RequestContext
from aida_preprocess.safety.screening import remove_unasserted_findings
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.text.rendering import render_event
from aida_release.abstention import Scores
from aida_release.explanation.evidence import Sentence
from aida_release.explanation.search import explain
from aida_release.steps.runtimes import Tensors

EXPLANATION_TIMEOUT_SECONDS = 20.0
DEADLINE_FRACTION = 0.7
"""Fraction of the remaining deadline. The rest is reserved for the last pass and logging."""


def add_explanation(
    response: pb.PredictResponse,
    evidence: Evidence,
    outputs: Tensors,
    infer: Callable[[dict[str, bytes]], Tensors],
    call: RequestContext,
) -> None:
    visit, screening = evidence.visit, evidence.screening
    assert visit and screening
    # Sentences are cited as they were sent, so each pass screens the visit again.
    history = read_case(evidence.inputs["case"]).history

    def score(case: Case) -> NDArray[Any]:
        asserted = remove_unasserted_findings(replace(case, history=[]), screening.rules)
        case = replace(asserted, history=case.history)
        try:
            return infer(evidence.inputs | {"case": case.to_json()})["probabilities"]
        except ResourceExhaustedError:  # End the explanation rather than fail the prediction.
            raise DeadlineExceededError from None

    scores = Scores.from_tensors(outputs)
    explanation = explain(
        replace(visit, history=history),
        scores.rank_classes(1)[0],
        score,
        events_read=scores.events_used if scores.history_truncated else None,
        deadline=time.monotonic()
        + min(DEADLINE_FRACTION * call.check_deadline(), EXPLANATION_TIMEOUT_SECONDS),
    )
    response.explanation.SetInParent()
    response.explanation.incomplete = not explanation.complete
    for item in explanation.evidence:
        if isinstance(unit := item.unit, Sentence):
            response.explanation.sentences.add(
                field=unit.field, text=unit.text, contribution=item.contribution
            )
        else:
            response.explanation.events.add(
                kind=unit.event.kind,
                code=unit.event.code,
                text=render_event(unit.event),
                occurred_at=unit.event.occurred_at,
                contribution=item.contribution,
            )
