"""A patient's visits with their final diagnoses. Training and monitoring share this definition."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from aida_history.database.connections import Connection, format_array
from aida_history.ingest.backfill import combine_links
from aida_history.records import UNKNOWN_TIME
from aida_preprocess.schema.events import Kind

MAX_START_CORRECTION = timedelta(days=7)
"""How far the visit start that a diagnosis states may be from that of its identifier's visit."""

_EVENTS = """
SELECT event.* FROM unnest(%s::bigint[]) AS subject, LATERAL (
    SELECT subject_id, replace(record::text, '-', ''), kind, source, encounter_id, occurred_at,
           known_at, coalesce(system, ''), code, coalesce(title, ''), rank, (
               SELECT clinical_time FROM record
               WHERE key = event.record AND revision = event.revision AND scope_id IS NOT NULL
           ), revision, other_ids, text IS NOT NULL, diagnosis_links
    FROM event WHERE subject_id = subject AND kind IN ('visit', 'diagnosis') AND valid_until IS NULL
    AND CASE kind WHEN 'visit' THEN NOT undated AND encounter_id IS NOT NULL
                  ELSE NOT provisional AND code IS NOT NULL END
    OFFSET 0
) AS event
"""


class EventRow(NamedTuple):
    """A current visit or final diagnosis."""

    subject_id: int
    key: str
    kind: str
    source: str
    encounter_id: str
    occurred_at: datetime
    known_at: datetime
    system: str
    code: str
    title: str
    rank: int | None
    visit_start: datetime | None  # As its HL7 message states it.
    revision: int
    other_ids: list[str] | None
    has_text: bool
    diagnosis_links: list[list[Any]] | None


@dataclass(slots=True)
class Visit:
    event: EventRow
    diagnoses: list[EventRow] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [self.event.encounter_id, *(self.event.other_ids or ())]


def select_reference_diagnoses(diagnoses: Collection[EventRow]) -> list[EventRow]:
    """Return the final `diagnoses` of a visit that count as a correct answer, earliest first.

    They are its principal diagnosis (the lowest rank) if any has a rank, and otherwise all.
    """
    lowest_rank = min((row.rank for row in diagnoses if row.rank is not None), default=None)
    selected = (row for row in diagnoses if row.rank == lowest_rank)
    return sorted(selected, key=lambda row: (row.known_at, row.code, row.system))


class PatientVisits:
    """One patient's visits. A diagnosis belongs to one visit of its name, and to any listing it."""

    def __init__(self, rows: Sequence[EventRow]) -> None:
        self.visits = _build_visits([row for row in rows if row.kind == Kind.VISIT])
        self._by_name: dict[str, list[Visit]] = defaultdict(list)
        for visit in self.visits:
            for name in set(visit.names):
                self._by_name[name].append(visit)
        self._without_visit: dict[str, list[EventRow]] = defaultdict(list)
        by_key = defaultdict(list)
        for row in rows:
            if row.kind == Kind.DIAGNOSIS:
                by_key[row.key].append(row)
                if row.encounter_id not in self._by_name:
                    self._without_visit[row.encounter_id].append(row)
                elif owner := _find_owner(row, self._by_name[row.encounter_id]):
                    owner.diagnoses.append(row)
        for visit in self.visits:
            visit.diagnoses += [
                row._replace(rank=rank, known_at=max(row.known_at, visit.event.occurred_at))
                for key, (rank, provisional) in combine_links(visit.event.diagnosis_links).items()
                for row in by_key.get(key, ())
                if not provisional
                and row.encounter_id not in visit.names
                and row.known_at < UNKNOWN_TIME
            ]

    def find_encounter(self, name: str, time: datetime) -> tuple[list[str], list[EventRow]]:
        """Return the names and final diagnoses of the visit `name` that began nearest to `time`."""
        if not (visits := self._by_name.get(name)):
            return [name], self._without_visit.get(name, [])
        nearest = min(visits, key=lambda visit: (abs(visit.event.occurred_at - time), visit.names))
        # Two sources can each state the visit, under two of the patient's identifiers.
        copies = [v for v in visits if v.event.occurred_at == nearest.event.occurred_at]
        return nearest.names, [row for visit in copies for row in visit.diagnoses]


def read_patient_visits(
    connection: Connection, patients: Collection[tuple[int, ...]]
) -> dict[tuple[int, ...], PatientVisits]:
    """Read the visits of each of `patients`, which are given as their linked subject ids."""
    rows = defaultdict(list)
    subject_ids = format_array({subject_id for ids in patients for subject_id in ids})
    for row in connection.execute(_EVENTS, [subject_ids], binary=True, prepare=False).fetchall():
        rows[row[0]].append(EventRow._make(row))
    return {ids: PatientVisits([row for i in ids for row in rows[i]]) for ids in patients}


def _build_visits(rows: Iterable[EventRow]) -> list[Visit]:
    """Rows of one identifier and name are one visit, unless an HL7 sender has reused the name."""
    by_name = defaultdict(list)
    for row in sorted(rows, key=lambda row: (not row.has_text, row.key)):
        by_name[row.subject_id, row.encounter_id].append(row)
    visits: list[Visit] = []
    for same_name_rows in by_name.values():
        by_start = {row.visit_start: row for row in reversed(same_name_rows) if row.visit_start}
        visits += map(Visit, by_start.values() if len(by_start) > 1 else same_name_rows[:1])
    return visits


def _find_owner(diagnosis: EventRow, visits: list[Visit]) -> Visit | None:
    """Return the visit to which `diagnosis` belongs, preferring those of the same identifier."""
    subject_visits = [visit for visit in visits if visit.event.subject_id == diagnosis.subject_id]
    visits = subject_visits or visits
    if (start := diagnosis.visit_start) is None:
        time = diagnosis.known_at
        return min(
            visits, key=lambda v: (v.event.occurred_at > time, abs(v.event.occurred_at - time))
        )
    nearest = min(visits, key=lambda visit: abs(visit.event.occurred_at - start))
    tolerance = MAX_START_CORRECTION if subject_visits else timedelta(0)
    return nearest if abs(nearest.event.occurred_at - start) <= tolerance else None
