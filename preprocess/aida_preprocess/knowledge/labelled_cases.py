"""Labelled cases, for training and evaluating a knowledge base."""

from dataclasses import dataclass, field

from aida_preprocess.knowledge.query import Query
from aida_preprocess.knowledge.schema import KnowledgeBase


@dataclass(frozen=True)
class LabelledCase:
    query: Query
    label: str  # A disease's name or code, as the table has it.
    reference: dict[str, float] = field(default_factory=dict)  # A differential, by label.
    specificity: str = ""  # Of the presentation, in the table's own words.
    patient: str = ""  # Empty if the table has no patient column.

    def restrict_query(self, base: KnowledgeBase) -> Query:
        """Return the query without the findings and region that `base` does not define."""
        findings = [answer for answer in self.query.findings if base.finding_names.get(answer.name)]
        region = base.region_names.get(self.query.region) or ""
        return self.query.model_copy(update={"findings": findings, "region": region})
