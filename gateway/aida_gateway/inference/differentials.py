"""Apply the safety rules of Predict to a differential.

They run in the gateway, so they follow the site's rule file and reach stored releases.
"""

from dataclasses import replace
from typing import Any

import orjson
from google.protobuf.json_format import ParseDict

from aida_client.v1.differential_pb2 import DifferentialResponse
from aida_gateway.inference.responses import set_abstention
from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.screening import Screening, screen_case
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Event, Kind
from aida_release.abstention import Reason
from aida_release.bayesian.differential import OBSERVATIONS

_FIELD = "findings"
_DANGER_SIGN_RULE = "danger_sign"


def build_differential_response(
    step_result: bytes, case: Case, rules: SafetyRules
) -> DifferentialResponse:
    """Parse the JSON `step_result`, and apply `rules` for the age and sex of `case`."""
    result = orjson.loads(step_result)
    observations = result.pop(OBSERVATIONS)
    _, screening = screen_case(_add_observations(case, observations), rules)
    response = ParseDict(result, DifferentialResponse())
    for alert in screening.alerts:
        span = {"field": _FIELD, "text": alert.text}
        response.alerts.add(rule=alert.rule, message=alert.message, span=span)
    for sign in map(_to_words, response.danger_signs):
        span = {"field": _FIELD, "text": sign}
        response.alerts.add(rule=_DANGER_SIGN_RULE, message=f"Danger sign: {sign}.", span=span)
    if response.diseases:
        _screen_ranking(response, screening, observations["danger_causes"])
    return response


def _add_observations(case: Case, observations: dict[str, Any]) -> Case:
    """Restate the present findings as complaints, and the measured values as results."""
    labs = [
        Event(kind=Kind.LAB, occurred_at=case.as_of, known_at=case.as_of, **fields)
        for fields in observations["values"]
    ]
    return replace(case, complaints=". ".join(map(_to_words, observations["present"])), labs=labs)


def _to_words(name: str) -> str:
    return name.replace("_", " ")


def _screen_ranking(
    response: DifferentialResponse, screening: Screening, danger_causes: list[str]
) -> None:
    top = response.diseases[0].candidate
    is_emergency = any(alert.allows(top.system, top.code) for alert in screening.alerts)
    explains_signs = is_emergency or response.diseases[0].name in danger_causes
    if screening.is_withheld_by_alert(top.system, top.code) or (
        response.danger_signs and not explains_signs
    ):
        set_abstention(response.abstention, Reason.EMERGENCY_SIGN)
    elif screening.is_ruled_out(top.system, top.code):
        set_abstention(response.abstention, Reason.IMPLAUSIBLE_CODE)
    if response.HasField("abstention"):
        response.ClearField("diseases")
        return
    removed_probability = 0.0
    for index in reversed(range(len(response.diseases))):
        candidate = response.diseases[index].candidate
        if screening.is_ruled_out(candidate.system, candidate.code):
            removed_probability += candidate.probability
            del response.diseases[index]
    # Condition every hypothesis on the removed diseases being impossible.
    remaining_overall = 1 - removed_probability * (1 - response.outside_probability)
    for disease in response.diseases:
        disease.candidate.probability /= 1 - removed_probability
        disease.overall_probability /= remaining_overall
    response.outside_probability /= remaining_overall
    response.none_of_these.overall_probability = response.outside_probability
    response.none_of_these.candidate.probability = response.outside_probability
