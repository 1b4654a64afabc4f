"""Conversion of a query to present and absent findings, including the implied ones."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from aida_core.errors import InvalidInputError
from aida_preprocess.knowledge.measurements import (
    convert_to_base_unit,
    format_plausible_range,
    is_plausible,
)
from aida_preprocess.knowledge.query import Answer, Query
from aida_preprocess.knowledge.schema import KnowledgeBase, Rule, Severity

_SEVERITIES = get_args(Severity)


@dataclass
class Evidence:
    context: dict[str, str]  # The age band, sex, season and region, where known.
    states: dict[str, bool] = field(default_factory=dict)  # The findings to score, deduplicated.
    closed: set[str] = field(default_factory=set)  # Answered, implied or unknown: not to be asked.
    unused: list[str] = field(default_factory=list)  # Paths of the fields that had no effect.
    dangers: list[str] = field(default_factory=list)
    closed_alarms: set[str] = field(default_factory=set)  # Answered in any way, even as unknown.
    values: dict[str, float] = field(default_factory=dict)  # By measurement, in the base's unit.


class EvidenceReader:
    def __init__(self, base: KnowledgeBase) -> None:
        self.base = base
        self._descendants = defaultdict(set)  # Each finding, with the findings that imply it.
        self._excluded = defaultdict(set)
        self._derived_findings = defaultdict(
            list
        )  # By a measurement, or by how a finding is qualified.
        for name, finding in base.findings.items():
            for ancestor in base.lineages[name]:
                self._descendants[ancestor].add(name)
            for other in finding.excludes:
                self._excluded[name].add(other)
                self._excluded[other].add(name)
            if finding.measurement or finding.qualifies:
                unqualified = (
                    ancestor
                    for ancestor in base.lineages[name]
                    if not base.findings[ancestor].qualifies
                )
                self._derived_findings[finding.measurement or next(unqualified)].append(name)

    def read(self, query: Query) -> Evidence:
        """Return the evidence in `query`. Raise for an unknown name or a contradiction."""
        evidence = Evidence(self._build_context(query))
        present: dict[str, str] = {}  # Each finding's source field path.
        absent: dict[str, str] = {}
        alarms: dict[bool, dict[str, str]] = {True: {}, False: {}}  # Likewise.
        age = query.demographics.age_years
        for index, answer in enumerate(query.findings):
            field_path = f"findings[{index}]"
            alarm = self.base.alarm_names.get(answer.name)
            name = self._resolve_finding_name(answer, alarm, field_path)
            _validate_answer(answer, field_path, measured=name in self.base.measurements)
            if alarm:
                evidence.closed_alarms.add(alarm)
            if alarm and answer.state != "unknown" and answer.value is None:
                alarms[answer.state != "absent"][alarm] = field_path
            if name is None:
                evidence.unused += [
                    f"{field_path}.{qualifier}" for qualifier in _list_qualifiers(answer)
                ]
                continue
            if answer.state == "unknown":
                evidence.closed |= self._find_unanswerable(name)
                continue
            if answer.value is not None:
                value = self._convert_value(name, answer.value, answer.unit, field_path)
                if evidence.values.setdefault(name, value) != value:
                    raise InvalidInputError(f"{field_path}: contradicts an earlier value")
                claims = [
                    (derived, self.base.findings[derived].is_met_by(value, age))
                    for derived in self._derived_findings[name]
                ]
                triggerable = {
                    alarm_name: alarm_rule
                    for alarm_name, alarm_rule in self.base.alarms.items()
                    if alarm_rule.measurement == name
                }
                for target, rule in triggerable.items():
                    alarms[rule.is_met_by(value, age)][target] = field_path
                evidence.unused += [] if claims or triggerable else [f"{field_path}.value"]
            else:
                claims = [(name, answer.state != "absent")]
                claims += self._apply_qualifiers(
                    name, answer, field_path, evidence.unused, alarms[True]
                )
            for target, is_present in claims:
                if is_present:
                    present |= dict.fromkeys(self.base.lineages[target], field_path)
                else:
                    absent[target] = field_path
        for name, field_path in alarms[True].items():
            if name in alarms[False]:
                raise InvalidInputError(f"{field_path}: contradicts {alarms[False][name]}")
            if parent := self.base.alarms[name].implies:
                present |= dict.fromkeys(self.base.lineages[parent], field_path)
        dangers = [name for name in present if self.base.findings[name].danger]
        dangers += [
            name
            for name, alarm_rule in self.base.alarms.items()
            if age is not None
            and age < (alarm_rule.before_age or 0)
            and alarm_rule.implies in present
        ]
        evidence.dangers = list(dict.fromkeys([*dangers, *alarms[True]]))
        sex = query.demographics.sex
        impossible = {
            name: "demographics.sex"
            for name, finding in self.base.findings.items()
            if sex and finding.not_in_sex == sex
        } | {
            other: field_path
            for name, field_path in present.items()
            for other in self._excluded[name]
        }
        for name, field_path in (absent | impossible).items():
            if name in present:
                raise InvalidInputError(f"{present[name]}: contradicts {field_path}")
        # What follows from another answer is no further evidence.
        implied = {descendant for name in impossible for descendant in self._descendants[name]}
        implied |= {
            descendant for name in absent for descendant in self._descendants[name] - {name}
        }
        evidence.states = {name: False for name in absent if name not in implied}
        evidence.states |= dict.fromkeys(present, True)
        evidence.closed |= implied | evidence.states.keys()
        return evidence

    def list_open_danger_signs(self, evidence: Evidence) -> list[str]:
        """Return the danger signs still to be asked about, in the order of the base.

        Labs are excluded, so that triage does not wait for a result. So are an alarm's limits.
        A sign that implies another open sign waits for that one's answer.
        """
        base = self.base
        findings = [
            name
            for name, finding in base.findings.items()
            if finding.danger and finding.kind != "lab" and name not in evidence.closed
        ]
        alarms = [
            name
            for name, alarm in base.alarms.items()
            if not (alarm.measurement or alarm.before_age)
            and name not in (*evidence.closed_alarms, *evidence.dangers, *base.findings)
            and (alarm.implies not in evidence.closed or evidence.states.get(alarm.implies or ""))
        ]
        open_findings = set(findings)
        top_level = [name for name in findings if open_findings.isdisjoint(base.lineages[name][1:])]
        return top_level + alarms

    def _resolve_finding_name(
        self, answer: Answer, alarm: str | None, field_path: str
    ) -> str | None:
        """Return the canonical finding name, or None if `answer` names only an alarm."""
        names = self.base.finding_names
        if alarm:
            return names.get(answer.name)
        return names.require(answer.name, f"{field_path}.name", also=self.base.alarm_names)

    def _build_context(self, query: Query) -> dict[str, str]:
        base, age = self.base, query.demographics.age_years
        region = query.region and base.region_names.require(query.region, "region")
        own = base.regions[region].seasons if region else None
        seasons = base.seasons if own is None else own
        month = query.date and query.date.month
        bands = [(start, n) for n, start in base.ages.items() if age is not None and start <= age]
        context = {
            "age": max(bands, default=(0, ""))[1],
            "sex": query.demographics.sex,
            "season": next((name for name, months in seasons.items() if month in months), ""),
            "region": region,
        }
        return {name: level for name, level in context.items() if level}

    def _find_unanswerable(self, name: str) -> set[str]:
        """Return `name`, its descendants, and the findings derived from the same measurement."""
        finding = self.base.findings.get(name)
        source = finding.measurement if finding else name
        return self._descendants[name] | set(self._derived_findings[source] if source else ())

    def _convert_value(self, name: str, value: float, unit: str, field_path: str) -> float:
        measurement = self.base.measurements[name]
        is_lab = any(
            self.base.findings[derived].kind == "lab" for derived in self._derived_findings[name]
        )
        # A bilirubin of 17 is normal in umol/L and critical in mg/dL.
        if is_lab and not unit and measurement.unit not in ("", "%"):
            raise InvalidInputError(
                f"{field_path}.unit: a lab needs one, such as {measurement.unit}"
            )
        value = convert_to_base_unit(measurement, value, unit, f"{field_path}.unit")
        if not is_plausible(measurement, value):
            hint = ", or have another unit" if measurement.unit else ""
            raise InvalidInputError(
                f"{field_path}.value: must be {format_plausible_range(measurement)}{hint}"
            )
        return value

    def _apply_qualifiers(
        self, name: str, answer: Answer, field_path: str, unused: list[str], alarms: dict[str, str]
    ) -> Iterator[tuple[str, bool]]:
        for qualifier in _list_qualifiers(answer):
            used = False
            for target, rule in self.base.alarms.items():
                if rule.implies in self.base.lineages[name] and _is_threshold_reached(
                    rule, answer, qualifier
                ):
                    used, alarms[target] = True, field_path
            for subject in self.base.lineages[name]:
                for target in self._derived_findings[subject]:
                    met = _is_threshold_reached(self.base.findings[target], answer, qualifier)
                    # Sputum for 3 weeks is a cough for 3 weeks; for 3 days, it may be an old one.
                    if met or (met is not None and subject == name):
                        used = True
                        yield target, met
            unused += [] if used else [f"{field_path}.{qualifier}"]


def _list_qualifiers(answer: Answer) -> list[str]:
    return [
        qualifier
        for qualifier in ("duration_days", "severity")
        if getattr(answer, qualifier) is not None
    ]


def _is_threshold_reached(rule: Rule, answer: Answer, qualifier: str) -> bool | None:
    if qualifier == "severity" and rule.from_severity:
        return _SEVERITIES.index(answer.severity) >= _SEVERITIES.index(rule.from_severity)
    if qualifier == "duration_days" and rule.from_days:
        return (answer.duration_days or 0) >= rule.from_days
    return None


def _validate_answer(answer: Answer, field_path: str, *, measured: bool) -> None:
    qualified = _list_qualifiers(answer)
    if answer.state in ("absent", "unknown") and (qualified or answer.value is not None):
        raise InvalidInputError(
            f"{field_path}: a duration, severity or value contradicts its state"
        )
    if measured and (qualified or (answer.value is None and answer.state != "unknown")):
        raise InvalidInputError(
            f"{field_path}: a measurement takes a value and a unit, or is unknown"
        )
    if not measured and (answer.value is not None or answer.unit):
        raise InvalidInputError(
            f"{field_path}.value: this finding is present or absent, not measured"
        )
    if not (measured or qualified or answer.state):
        raise InvalidInputError(f"{field_path}.state: must be present, absent or unknown")
