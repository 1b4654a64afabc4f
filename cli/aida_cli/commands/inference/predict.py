"""`aida predict`. It needs only the client's dependencies."""

from argparse import Namespace

from aida_cli.gateway_client import (
    connect_gateway,
    convert_response_to_dict,
    get_request_fields,
    require_utf8,
)
from aida_cli.output import format_probability, print_result
from aida_client import PredictRequest, PredictResponse
from aida_core import settings

_PASS_THROUGH_FIELDS = (
    "complaints",
    "anamnesis",
    "examination",
    "specialty",
    "visit_type",
    "explain",
)


def run_prediction(arguments: Namespace) -> None:
    fields = {name: getattr(arguments, name) for name in _PASS_THROUGH_FIELDS}
    with require_utf8():
        request = PredictRequest(**fields, **get_request_fields(arguments))
    with connect_gateway() as client:
        response = client.predict(request)
    print_result(arguments, convert_response_to_dict(response), describe_prediction(response))


def describe_prediction(response: PredictResponse) -> str:
    lines = [
        f"{'  or ' if rank else ''}{item.code} {item.title}"
        f" ({format_probability(item.probability)})"
        for rank, item in enumerate(response.diagnosis.differential)
    ] or [f"No answer: {response.abstention.message}"]
    if response.shortlist:
        lines.append("Shortlist:")
        lines += [
            f"  {item.code} {item.title} ({format_probability(item.probability)})"
            for item in response.shortlist
        ]
    lines[:0] = [f'ALERT: {alert.message} ("{alert.span.text}")' for alert in response.alerts]
    if response.HasField("agrees_with_doctor"):
        lines.append(
            f"It {'agrees' if response.agrees_with_doctor else 'disagrees'} with the doctor."
        )
    lines += [f'  because of "{sentence.text}"' for sentence in response.explanation.sentences]
    lines += [
        f"  because of {event.occurred_at.ToDatetime(settings.get_time_zone()):%Y-%m-%d}:"
        f" {event.text}"
        for event in response.explanation.events
    ]
    history = response.history
    facts = [
        response.release + (", trained on synthetic patients" if response.synthetic else ""),
        f"{history.events_used} history events" + (", oldest dropped" if history.truncated else ""),
        f"{response.timings.total.ToMicroseconds() / 1000:.0f} ms",
    ]
    if response.ignored_inputs:
        facts.append(f"not read: {', '.join(response.ignored_inputs)}")
    return "\n".join([*lines, f"[{'; '.join(facts)}]"])
