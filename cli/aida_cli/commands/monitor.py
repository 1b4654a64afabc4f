"""`aida monitor` and `aida patient reads`."""

from argparse import Namespace

from aida_cli.output import format_percent, format_table, print_result
from aida_core import settings
from aida_gateway.monitoring.report import Report, build_monitoring_report
from aida_history.audit.patient_reads import list_patient_reads
from aida_history.database.connections import connect
from aida_history.patients.lookup import find_subject_ids
from aida_pipelines.identifiers import resolve_stored_identifier
from aida_release.names import ReleaseName


def print_report(arguments: Namespace) -> None:
    release = arguments.release and str(ReleaseName.parse(arguments.release, "--release"))
    with connect(settings.get_database_url()) as connection:
        report = build_monitoring_report(
            connection, days=arguments.days, period=arguments.period, release=release
        )
    key = arguments.by.replace("-", "_")
    rows = [_format_row(key, group[key], group) for group in report[f"by_{key}"]]
    lines = [format_table([*rows, _format_row(key, "all", report)]), ""]
    lines += [
        f"ALARM {alarm['release']}: {alarm['signal']} is {format_percent(alarm['rate'])}"
        " over the last"
        f" {alarm['visits']:,} visits, and was {format_percent(alarm['rate_before'])}."
        for alarm in report["alarms"]
    ] or ["No alarm."]
    for item in report["comparisons"]:
        sides = (
            ", ".join(f"{count:,} {outcome}" for outcome, count in item[role].items())
            for role in ("shadow", "live")
        )
        lines += [
            f"Shadow {item['release']} against {item['against']}: {item['verdict']}.",
            f"  {item['visits']:,} visits with an outcome: {' against '.join(sides)}.",
            f"  On the {item['not_shown']:,} where the doctor saw no answer, which would favour the"
            f" live one: {item['verdict_where_not_shown']}.",
        ]
    if synthetic := [row["release"] for row in report["by_release"] if row["synthetic"]]:
        lines.append(f"Trained on synthetic patients: {', '.join(synthetic)}.")
    print_result(arguments, report, "\n".join(lines))


def _format_row(key: str, value: str, rates: Report) -> dict[str, object]:
    def estimate(name: str) -> str:
        interval = " to ".join(map(format_percent, rates[f"{name}_interval"] or ()))
        return format_percent(rates[f"{name}_rate"]) + (f" ({interval})" if interval else "")

    return {
        key: value,
        "visits": rates["visits"],
        "abstains": estimate("abstention"),
        "doctors agree": estimate("agreement"),
        "shortlists": rates["shortlists"],
        "in the shortlist": estimate("shortlist_hit"),
        "outcomes known": format_percent(rates["outcomes_known"]),
    }


def list_reads(arguments: Namespace) -> None:
    with connect(settings.get_database_url()) as connection:
        identifier = resolve_stored_identifier(connection, arguments.patient, arguments.issuer)
        rows = list_patient_reads(
            connection, find_subject_ids(connection, [identifier])[identifier]
        )
    print_result(arguments, rows, format_table(rows) if rows else "Nobody has read this patient.")
