"""Cache the latest monitoring report, and export it and database state as gauges."""

import threading
import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from aida_gateway.failures import log_and_suppress_errors
from aida_gateway.monitoring.report import Report
from aida_gateway.monitoring.report_subprocess import build_report_isolated
from aida_history.database.connections import Pool
from aida_history.database.release_states import read_serving_states
from aida_history.feeds.freshness import list_feed_statuses
from aida_release.triton.pool import TritonPool

REFRESH_TIMEOUT_SECONDS = 3.0
"""Measured from the start of a refresh; after it, the cached report is returned."""

DUTY_CYCLE, MAX_REFRESH_INTERVAL_SECONDS = 0.02, 3600.0
"""The fraction of time spent on reports, and the maximum interval between two."""


class MonitoringCollector(Collector):
    def __init__(self, pool: Pool, database_url: str, fleet: TritonPool) -> None:
        self._pool, self._database_url, self._fleet = pool, database_url, fleet
        self._report: Report | None = None
        self._started_at = self._due = 0.0
        self._lock = threading.Lock()
        self._worker = threading.Thread()

    def get_report(self) -> Report | None:
        """Return the cached report, refreshing it when due; None until the first is built."""
        with self._lock:
            if not self._worker.is_alive() and time.monotonic() >= self._due:
                self._started_at = time.monotonic()
                self._worker = threading.Thread(target=self._refresh, daemon=True)
                self._worker.start()
            worker = self._worker  # Another thread may replace it with an unstarted one.
        worker.join(self._started_at + REFRESH_TIMEOUT_SECONDS - time.monotonic())
        return self._report

    def _refresh(self) -> None:
        with log_and_suppress_errors():
            self._report = build_report_isolated(self._database_url)
        now = time.monotonic()  # A failed refresh counts towards the duty cycle too.
        self._due = now + min(
            (now - self._started_at) * (1 / DUTY_CYCLE - 1), MAX_REFRESH_INTERVAL_SECONDS
        )

    def describe(self) -> list[GaugeMetricFamily]:
        return []  # Otherwise registration would call `collect`.

    def collect(self) -> Iterator[GaugeMetricFamily]:
        server_count = len(self._fleet.healthy_servers)
        yield GaugeMetricFamily("aida_triton_servers_up", "Reachable Triton servers.", server_count)
        feeds = releases = None
        with log_and_suppress_errors(), self._pool.connection() as connection:
            feeds, releases = list_feed_statuses(connection), read_serving_states(connection)
        reachable = releases is not None
        yield GaugeMetricFamily("aida_postgres_up", "1 if Postgres is reachable.", reachable)
        if feeds is None or releases is None:
            return
        release_rows = [
            {"release": f"{row.kind}:{row.version}", "state": row.state, "is": 1}
            for row in releases
        ]
        yield _build_gauge(
            "aida_release_state", "1 for each release.", release_rows, "is", "release", "state"
        )
        feeds = [feed | {"feed": feed["name"]} for feed in feeds]
        yield _build_gauge("aida_feed_lag", "Unprocessed messages.", feeds, "lag", "feed")
        yield _build_gauge(
            "aida_feed_stalled", "1 while Predict abstains.", feeds, "stalled", "feed"
        )
        yield _build_gauge("aida_feed_set_aside", "Rejected messages.", feeds, "set_aside", "feed")
        if report := self.get_report():
            yield from _iter_report_gauges(report)


def _iter_report_gauges(report: Report) -> Iterator[GaugeMetricFamily]:
    rows = report["by_release"]
    created_at = report["made_at"].timestamp()
    yield GaugeMetricFamily("aida_report_timestamp_seconds", "Report creation time.", created_at)
    for key, help_text in {
        "visits": "Encounters with a prediction.",
        "abstention_rate": "Fraction of encounters abstained on.",
        "agreement_rate": "Agreement with the doctor, among answers with a known outcome.",
        "shortlist_hit_rate": "Of the shortlists with an outcome, those that held it.",
        "outcomes_known": "Fraction of encounters with a doctor's diagnosis.",
    }.items():
        yield _build_gauge(f"aida_{key}", help_text, rows, key, "release")
    active_alarms = {(alarm["release"], alarm["signal"]) for alarm in report["alarms"]}
    alarms = [
        {
            "release": row["release"],
            "signal": signal,
            "on": (row["release"], signal) in active_alarms,
        }
        for row in rows
        for signal in ("abstention", "agreement", "shortlist_hit")
    ]
    yield _build_gauge(
        "aida_alarm", "1 while the alarm is active.", alarms, "on", "release", "signal"
    )
    sign = {"better": 1, "too early": 0, "worse": -1}
    verdicts = [
        comparison | {"sign": sign[comparison["verdict"]]} for comparison in report["comparisons"]
    ]
    help_text = "1 better, 0 too early, -1 worse."
    yield _build_gauge("aida_shadow_verdict", help_text, verdicts, "sign", "release", "against")


def _build_gauge(
    name: str, help_text: str, rows: list[Report], key: str, *labels: str
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, help_text, labels=labels)
    for row in rows:
        if row[key] is not None:
            gauge.add_metric([row[label] for label in labels], row[key])
    return gauge
