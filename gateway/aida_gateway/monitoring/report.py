"""Report abstention and agreement rates, overall and by group, with alarms and comparisons."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from aida_gateway.inference.release_router import ReleaseRouter
from aida_gateway.monitoring.alarms import Baseline, detect_rate_increase
from aida_gateway.monitoring.comparison import Pair, compare_releases
from aida_gateway.monitoring.visits import Visit, aggregate_visits
from aida_history.audit.outcomes import read_logged_calls
from aida_history.database.connections import Connection
from aida_history.database.release_states import read_serving_states
from aida_preprocess.schema.demographics import AGE_BANDS, get_age_band
from aida_release.abstention import compute_min_probability
from aida_release.intervals import compute_wilson_interval
from aida_release.kinds import Rpc, list_kinds
from aida_release.manifest import BaseManifest, Manifest
from aida_release.names import ReleaseName

DAYS = 90
PERIODS = {"hour": "%Y-%m-%d %H:00", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
TREND_POINTS, MIN_VISITS_PER_POINT = 30, 40
_STALE = "ABSTENTION_REASON_STALE_HISTORY"

Report = dict[str, Any]


def build_monitoring_report(
    connection: Connection, *, days: int = DAYS, period: str = "day", release: str | None = None
) -> Report:
    catalog, now = ReleaseRouter(), datetime.now(UTC)
    since = now - timedelta(days=days)

    @cache
    def load_manifest(name: str) -> BaseManifest:
        return catalog.get_manifest(connection, ReleaseName.parse(name))

    if release:
        load_manifest(release)
    all_visits = aggregate_visits(read_logged_calls(connection, since), load_manifest)
    by_release = _group_visits(all_visits, lambda visit: visit.last_call.release)
    # A forecast has no encounter, so no doctor's diagnosis can be compared with it.
    forecast_prefixes = tuple(f"{kind}:" for kind in list_kinds(Rpc.FORECAST))
    diagnosed = (
        visit
        for visit in all_visits
        if visit.newest and not visit.last_call.release.startswith(forecast_prefixes)
    )
    visits = by_release.get(release, []) if release else list(diagnosed)
    state = {f"{row.kind}:{row.version}": row.state for row in read_serving_states(connection)}

    def summarize_by(name: str, key: Callable[[Visit], Any]) -> list[Report]:
        return [
            {name: value, **_compute_rates(group)}
            for value, group in _group_visits(visits, key).items()
        ]

    def is_pending(shadow: str, against: str) -> bool:
        return state[shadow] in ("shadow", "canary") and state[against] in ("live", "canary")

    selected = {name: group for name, group in by_release.items() if release in (None, name)}
    return {
        "since": since,
        "made_at": now,
        **_compute_rates(visits),
        "alarms": [
            {"release": name, **alarm}
            for name, group in selected.items()
            if state[name] in ("live", "canary")
            for alarm in _detect_alarms(group, load_manifest(name))
        ],
        "comparisons": [
            {"release": shadow, "against": name, **comparison}
            for name, group in by_release.items()
            for shadow, comparison in _compare_shadows(group, load_manifest(name)).items()
            if (release in (name, shadow) if release else is_pending(shadow, name))
        ],
        "by_release": [
            {"release": name, "state": state[name], "synthetic": load_manifest(name).synthetic}
            | _compute_rates(group)
            for name, group in selected.items()
        ],
        "trend": _compute_trend(visits),
        "by_period": summarize_by(
            "period", lambda visit: format(visit.last_call.at.astimezone(UTC), PERIODS[period])
        ),
        "by_code": summarize_by("code", lambda visit: visit.last_call.code),
        "by_doctor_code": summarize_by("doctor_code", lambda visit: visit.doctor_code),
        "by_sex": summarize_by("sex", lambda visit: visit.last_call.sex or "unknown"),
        "by_age_band": sorted(
            summarize_by("age_band", lambda visit: get_age_band(visit.last_call.age) or "unknown"),
            key=lambda row: [*AGE_BANDS, "unknown"].index(row["age_band"]),
        ),
        "by_shown": summarize_by(
            "shown", lambda visit: {True: "yes", False: "no", None: "unknown"}[visit.shown]
        ),
    }


def _group_visits(visits: Sequence[Visit], key: Callable[[Visit], Any]) -> dict[Any, list[Visit]]:
    groups = defaultdict(list)
    for visit in visits:
        groups[key(visit)].append(visit)
    return {value: groups[value] for value in sorted(groups.keys() - {None})}


def _compute_rates(visits: Sequence[Visit]) -> Report:
    def estimate_rate(name: str, subset: Sequence[Visit], hits: list[bool]) -> Report:
        interval = (
            compute_wilson_interval(hits, [visit.last_call.patient for visit in subset])
            if subset
            else None
        )
        return {
            f"{name}_rate": interval and interval.value,
            f"{name}_interval": interval and interval[1:],
        }

    judged = [visit for visit in visits if visit.agrees is not None]
    listed = [visit for visit in visits if visit.is_in_shortlist is not None]
    return {
        "visits": len(visits),
        **estimate_rate("abstention", visits, [visit.last_call.code is None for visit in visits]),
        "judged": len(judged),
        **estimate_rate("agreement", judged, [bool(visit.agrees) for visit in judged]),
        "shortlists": sum(bool(visit.last_call.shortlist) for visit in visits),
        **estimate_rate("shortlist_hit", listed, [bool(visit.is_in_shortlist) for visit in listed]),
        "outcomes_known": sum(visit.comparable for visit in visits) / len(visits)
        if visits
        else None,
    }


def _compute_trend(visits: Sequence[Visit]) -> list[Report]:
    """Bucket `visits` by equal count, not by time, so that low-volume days add no noise."""
    count = min(max(len(visits) // MIN_VISITS_PER_POINT, 1), TREND_POINTS, len(visits))
    runs = (
        visits[len(visits) * index // count : len(visits) * (index + 1) // count]
        for index in range(count)
    )
    return [
        {
            "first_at": run[0].last_call.at,
            "last_at": run[-1].last_call.at,
            "releases": sorted({visit.last_call.release for visit in run}),
            **_compute_rates(run),
        }
        for run in runs
    ]


def _detect_alarms(visits: Sequence[Visit], manifest: BaseManifest) -> list[Report]:
    abstention_baseline = agreement_baseline = shortlist_baseline = Baseline()
    is_shortlist_only = False
    if isinstance(manifest, Manifest):
        guarantee = manifest.guarantee
        # A shortlist-only release always abstains, so its alarm counts visits without a shortlist.
        is_shortlist_only = manifest.certified and not guarantee.certified
        served = (manifest.shortlist_guarantee if is_shortlist_only else None) or guarantee
        abstention_baseline = Baseline(served.cases - served.answered, served.cases)
        agreement_baseline = Baseline(guarantee.wrong, guarantee.answered)
        if listed := manifest.shortlist_guarantee:
            shortlist_baseline = Baseline(listed.wrong, listed.answered)
    alarms = []
    # Abstentions for a stalled feed have a separate alarm and do not reflect on the model.
    abstentions = [
        not call.shortlist if is_shortlist_only else call.code is None
        for call in (visit.last_call for visit in visits)
        if call.abstention != _STALE
    ]
    if increase := detect_rate_increase(abstentions, abstention_baseline):
        alarms.append({"signal": "abstention", **increase._asdict()})
    for signal, hits, baseline in (
        ("agreement", [visit.agrees for visit in visits], agreement_baseline),
        ("shortlist_hit", [visit.is_in_shortlist for visit in visits], shortlist_baseline),
    ):
        if increase := detect_rate_increase([not hit for hit in hits if hit is not None], baseline):
            rates = {"rate": 1 - increase.rate, "rate_before": 1 - increase.rate_before}
            alarms.append({"signal": signal, "visits": increase.visits, **rates})
    return alarms


def _compare_shadows(visits: Sequence[Visit], live: BaseManifest) -> dict[str, Report]:
    pairs: dict[str, list[Pair]] = {
        name: [] for visit in visits for name in visit.last_call.shadows
    }
    for visit in visits:
        for name, agrees in visit.shadows:
            if visit.last_call.abstention != _STALE:
                pairs[name].append(Pair(visit.agrees, agrees, visit.last_call.patient, visit.shown))
    min_probability = (
        compute_min_probability(live.guarantee.target_accuracy)
        if isinstance(live, Manifest)
        else 0.5
    )
    return {name: compare_releases(pairs[name], min_probability) for name in sorted(pairs)}
