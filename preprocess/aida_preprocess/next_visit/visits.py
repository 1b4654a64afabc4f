"""A history as visits, in the order in which they became known.

Earlier visits never change. The visits as of any time are therefore a prefix of the visits as of
any later time, and training can forecast from each visit of a record in one pass.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from operator import attrgetter, itemgetter

from aida_preprocess.next_visit.concepts import CONCEPT_TYPES_BY_KIND, Concept, Grouping
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Event, Kind

WINDOW_DAYS = 46_000
"""A lifetime, since deciding whether a code is new for a patient needs the full history."""

VISIT_MERGE_WINDOW = timedelta(hours=12)
DAY = timedelta(days=1)


@dataclass(slots=True)
class Visit:
    at: datetime  # When its first event became known: as a rule, when the visit ended.
    attended: bool = False  # If not, it holds only what came between visits, such as late coding.
    concepts: set[Concept] = field(default_factory=set)
    events: int = 0

    @property
    def closed_at(self) -> datetime:
        return self.at + VISIT_MERGE_WINDOW


def index_visits_by_id(history: Iterable[Event]) -> dict[str, Event]:
    """Index the visits by ID. The later of two duplicates wins, so no event is dated too early."""
    visits = sorted(
        (visit for visit in history if visit.kind is Kind.VISIT), key=attrgetter("known_at")
    )
    return {
        visit_id: visit
        for visit in visits
        for visit_id in (visit.encounter_id, *(visit.other_ids or ()))
        if visit_id
    }


def group_into_visits(case: Case, grouping: Grouping) -> list[Visit]:
    """Return the visits, oldest first. Events count from their visit's end, not their onset."""
    visits_by_id, dated = index_visits_by_id(case.history), []
    for event in case.history:
        # An event whose visit is not in the history belongs to one that is still open.
        parent = visits_by_id.get(event.encounter_id) if event.encounter_id else event
        if event.kind in CONCEPT_TYPES_BY_KIND and parent:
            known_at = event.known_at if event.kind is Kind.VISIT else parent.known_at
            dated.append((max(event.known_at, known_at), event))
    visits: list[Visit] = []
    for known_at, event in sorted(dated, key=itemgetter(0)):
        if known_at >= case.as_of:
            break
        if not visits or known_at >= visits[-1].closed_at:
            visits.append(Visit(known_at))
        visits[-1].attended |= event.kind is Kind.VISIT
        visits[-1].events += 1
        if concept := grouping.map_to_concept(event):
            visits[-1].concepts.add(concept)
    return visits
