"""`Encounter.diagnosis`: the Conditions that a visit lists, with their rank and use."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from aida_history.formats.fhir import structures as fhir

_PROVISIONAL_USES = {"AD", "pre-op", "working", "referral-diagnosis", "52870002", "148006"}
_SECONDARY_USES = {"CM", "85097005"}
_PRINCIPAL_USES = {"8319008"}


class ListedDiagnosis(NamedTuple):
    condition: fhir.Reference
    rank: int | None
    provisional: bool


def rank_diagnoses(entries: Sequence[fhir.EncounterDiagnosis]) -> list[ListedDiagnosis]:
    """Return each Condition once. It is provisional only if every entry for it is.

    FHIR ranks each `use` separately, so a comorbidity is moved below the best other diagnosis.
    """
    final, secondary, provisional = [], [], []
    for entry in entries:
        if not (entry.condition and entry.condition.reference):
            continue
        uses = entry.use.codes if entry.use else set()
        rank = entry.rank or (1 if uses & _PRINCIPAL_USES else None)
        if uses & _PROVISIONAL_USES:
            provisional.append(ListedDiagnosis(entry.condition, rank, True))
        elif uses & _SECONDARY_USES:
            secondary.append(ListedDiagnosis(entry.condition, rank, False))
        else:
            final.append(ListedDiagnosis(entry.condition, rank, False))
    if secondary:
        best_rank = min((listed.rank for listed in final if listed.rank), default=None)
        if best_rank is None:
            best_rank = 1
            comorbidities = {listed.condition.reference for listed in secondary}
            final = [
                listed._replace(rank=None if listed.condition.reference in comorbidities else 1)
                for listed in final
            ]
        final += (
            listed._replace(rank=max(listed.rank or 0, best_rank + 1)) for listed in secondary
        )
    by_condition: dict[str | None, list[ListedDiagnosis]] = defaultdict(list)
    for listed in (*final, *provisional):
        by_condition[listed.condition.reference].append(listed)
    return [
        min(group, key=lambda listed: (listed.provisional, not listed.rank, listed.rank))
        for group in by_condition.values()
    ]
