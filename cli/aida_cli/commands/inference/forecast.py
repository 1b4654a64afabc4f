"""`aida forecast`. It needs only the client's dependencies."""

from argparse import Namespace

from aida_cli.gateway_client import (
    connect_gateway,
    convert_response_to_dict,
    get_request_fields,
    require_utf8,
)
from aida_cli.output import format_probability, print_result
from aida_client import ForecastNextVisitRequest, ForecastNextVisitResponse


def run_forecast(arguments: Namespace) -> None:
    with require_utf8():
        request = ForecastNextVisitRequest(**get_request_fields(arguments))
    with connect_gateway() as client:
        response = client.forecast_next_visit(request)
    print_result(
        arguments, convert_response_to_dict(response), describe_forecast(response, arguments.top)
    )


def describe_forecast(response: ForecastNextVisitResponse, top: int) -> str:
    forecast = response.forecast
    facts = [
        response.release + (", trained on synthetic patients" if response.synthetic else ""),
        f"{response.visits_used} visits read"
        + (", oldest dropped" if response.history.truncated else ""),
        *([f"{forecast.unknown_codes} codes unknown to it"] if forecast.unknown_codes else []),
    ]
    footer = f"[{'; '.join(facts)}]"
    if response.HasField("abstention"):
        return f"No forecast: {response.abstention.message}\n{footer}"
    until = forecast.time_until
    expected, earliest, latest = (
        f"{duration.ToSeconds() / 86_400:,.0f}"
        for duration in (until.expected, until.earliest, until.latest)
    )
    lines = [
        f"Next visit in about {expected} days ({until.coverage:.0%} in {earliest} to {latest})."
    ]
    if forecast.overdue:
        lines.append("Overdue: the record may lack visits, so trust this less.")
    sections = {"Diagnoses": forecast.diagnoses, "Drugs (a forecast, not advice)": forecast.drugs}
    for title, codes in sections.items():
        lines += [f"{title}:"] if codes else []
        for item in codes[:top]:
            has_distinct_title = item.code.casefold().split() != item.title.casefold().split()
            name = f"{item.code} {item.title}".strip() if has_distinct_title else item.title
            lines.append(
                f"  {format_probability(item.probability):>4}  {name}"
                f"{' (new)' if item.is_new else ''}"
            )
    return "\n".join([*lines, footer])
