"""Synthetic cases that a release replays on each host before serving."""

from datetime import UTC, datetime, timedelta

from aida_preprocess.next_visit.tensors import ForecastClass
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Event, Kind
from aida_release.manifest import Label

_AS_OF = datetime(2020, 6, 1, tzinfo=UTC)
_COMPLAINTS = (
    "Sore throat, runny nose and a dry cough for three days.",
    "Боль в пояснице после подъёма тяжести, отдаёт в ногу.",
    "Dolor de cabeza y mareo desde ayer.",
)


def build_probe_cases(classes: list[Label]) -> list[Case]:
    """Build short cases, and one whose history exceeds the attention window."""
    history = []
    for index in range(60):
        label, time = classes[index % len(classes)], _AS_OF - timedelta(days=10 * index + 1)
        history.append(
            Event(
                kind=Kind.DIAGNOSIS,
                occurred_at=time,
                known_at=time,
                code=label.code,
                title=label.title,
            )
        )
    visits = [Case(complaints=text, age=40, sex="female", as_of=_AS_OF) for text in _COMPLAINTS]
    long = Case(complaints=_COMPLAINTS[0], age=70, sex="male", as_of=_AS_OF, history=history)
    return [*visits, long]


def build_forecast_probe(classes: list[ForecastClass], visit_count: int) -> Case:
    """Build a case of monthly visits, with one code each."""
    history = []
    for index in range(visit_count):
        label, time = classes[index % len(classes)], _AS_OF - timedelta(days=30 * index + 1)
        kind = Kind.MEDICATION if label.sort == "drug" else Kind.DIAGNOSIS
        history += [
            Event(kind=Kind.VISIT, occurred_at=time, known_at=time),
            Event(kind=kind, occurred_at=time, known_at=time, system=label.system, code=label.code),
        ]
    return Case(age=60, sex="female", as_of=_AS_OF, history=history)
