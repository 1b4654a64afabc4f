"""From labelled cases to a calibrated knowledge base.

The probabilities remain patient frequencies, which a clinician can read and question selection
needs. Calibration is in the weights, which are fitted on leave-one-out frequencies.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from aida_core.errors import InvalidInputError
from aida_core.validation import translate_validation_errors
from aida_preprocess.knowledge.evidence import Evidence, EvidenceReader
from aida_preprocess.knowledge.inference import Floats, Reasoner
from aida_preprocess.knowledge.labelled_cases import LabelledCase
from aida_preprocess.knowledge.schema import NONE_OF_THESE, KnowledgeBase
from aida_training.bayesian.frequencies import (
    MIN_FREQUENCY,
    FindingFrequencies,
    estimate_frequencies,
)
from aida_training.bayesian.none_of_these import (
    fit_max_outside,
    is_none_of_these,
    move_to_outside,
    pool_outside_cases,
)
from aida_training.bayesian.outline import MIN_CASES, build_initial_base
from aida_training.bayesian.weights import Weights, fit_weights

VIEWS = {1.0: 1.0, 0.5: 0.25, 0.2: 0.25}
"""Simulated partial interviews: the fraction of findings shown, and that view's loss weight."""

CORRELATION_INCREMENTS = (0.0, 0.02, 0.06)
MIN_GROUP_CORRELATION = 0.4  # Correlation among the patients of one disease.
PRIOR_CASES = 50  # The pseudo-count of the initial priors.
MIN_DOUBT = 0.01
MAX_TERMS = 20_000_000  # Beyond this the weights are fitted on a sample.

Flags = NDArray[np.bool_]


class LearningResult(NamedTuple):
    base: KnowledgeBase
    notes: list[str]


def fit_knowledge_base(
    base: KnowledgeBase, cases: Sequence[LabelledCase], *, alone: bool = False
) -> LearningResult:
    """Update `base`. If `alone`, take from it only names, units, codes and danger signs."""
    distinct_cases = _drop_repeated_visits(cases)
    with translate_validation_errors("the cases"):
        named_cases = [case for case in distinct_cases if not is_none_of_these(case.label)]
        initial_base, _ = build_initial_base(base, named_cases, alone=alone)
        known_labels = set(filter(initial_base.find_disease, {case.label for case in named_cases}))
        usable_cases = pool_outside_cases(distinct_cases, known_labels)
        if len(known_labels) == 0 or len(usable_cases) < MIN_CASES:
            raise InvalidInputError(
                f"fewer than {MIN_CASES} cases have a disease that can be learned"
            )
        initial_base, learnable = build_initial_base(base, usable_cases, alone=alone)
    reader, diseases = EvidenceReader(initial_base), list(initial_base.diseases)
    disease_by_label = {
        label: initial_base.find_disease(label) for label in {case.label for case in usable_cases}
    }
    names = [disease_by_label[case.label] or "" for case in usable_cases]
    evidence = [reader.read(case.restrict_query(initial_base)) for case in usable_cases]
    document = _ParameterEstimator(
        initial_base, learnable, evidence, np.array(list(map(diseases.index, names)))
    ).build_document()
    counts = Counter(names)
    if outside_count := counts[NONE_OF_THESE]:
        move_to_outside(document, learnable)
        diseases.remove(NONE_OF_THESE)
    inside = [case for case, name in zip(evidence, names, strict=True) if name != NONE_OF_THESE]
    settings = document["settings"]
    settings["max_outside"] = fit_max_outside(KnowledgeBase.model_validate(document), inside)
    if alone:
        precondition = base.settings.only_with
        if precondition and all(case.states.get(precondition) for case in evidence):
            settings["only_with"] = precondition
        document["title"] = f"{len(diseases)} diseases, learned from cases"
        document["notice"] = (
            f"Learned from {len(usable_cases):,} cases, and not clinically reviewed."
        )
    else:
        document["notice"] += (
            f" Since updated from {len(usable_cases):,} cases, without clinical review."
        )
    lists = {
        "New diseases": [] if alone else [name for name in diseases if name not in base.diseases],
        "No cases, so only the prior fell": [name for name in diseases if not counts[name]],
        "No ICD-10 code": [name for name in diseases if not initial_base.diseases[name].code],
    }
    case_counts = {
        "Cases left out, as repeats of one patient's disease": len(cases) - len(distinct_cases),
        "Cases left out, since too few have their label": len(distinct_cases) - len(usable_cases),
        'Cases that taught "none of these"': outside_count,
    }
    notes = [f"{note}: {', '.join(listed)}." for note, listed in lists.items() if listed]
    notes += [f"{note}: {count}." for note, count in case_counts.items() if count]
    return LearningResult(KnowledgeBase.model_validate(document), notes)


def _drop_repeated_visits(cases: Sequence[LabelledCase]) -> list[LabelledCase]:
    """Keep each patient's first case of a label, since the fit takes cases to be independent."""
    first_cases: dict[tuple[str | int, str], LabelledCase] = {}
    for index, case in enumerate(cases):
        first_cases.setdefault((case.patient or index, case.label), case)
    return list(first_cases.values())


class _ParameterEstimator:
    """Fits a table whose columns are the learnable findings, then the observed context levels."""

    def __init__(
        self,
        initial_base: KnowledgeBase,
        learnable: set[str],
        evidence: list[Evidence],
        labels: NDArray[np.intp],
    ) -> None:
        reasoner = Reasoner(initial_base)
        self.names = [name for name in initial_base.findings if name in learnable]
        self.rows = [reasoner.rows[name] for name in self.names]
        self.start, self.labels = initial_base, labels
        self.signs = np.array([reasoner.encode_signs(case) for case in evidence])
        level_counts = Counter(level for case in evidence for level in case.context.items())
        self.levels = [level for level in reasoner.factors if level_counts[level] >= MIN_CASES]
        flags = [self._compute_finding_flags(name, reasoner) for name in self.names]
        for context, level in self.levels:
            case_levels = np.array([case.context.get(context, "") for case in evidence])
            flags.append((case_levels == level, case_levels != ""))
        self.yes, self.known = (np.column_stack(columns) for columns in zip(*flags, strict=True))
        count = len(self.names)
        self.level_frequencies = self.yes[:, count:].sum(0) / self.known[:, count:].sum(0)
        factors = [
            reasoner.factors[level] * frequency
            for level, frequency in zip(self.levels, self.level_frequencies, strict=True)
        ]
        table = np.vstack([reasoner.table[self.rows, :-1], *factors]).clip(
            MIN_FREQUENCY, 1 - MIN_FREQUENCY
        )
        self.frequencies: FindingFrequencies = estimate_frequencies(
            self.yes, self.known, labels, table
        )
        priors = np.array([disease.prior for disease in initial_base.diseases.values()])
        self.priors = (
            np.bincount(labels, minlength=len(priors)) + PRIOR_CASES * priors / priors.sum()
        )

    def _compute_finding_flags(self, name: str, reasoner: Reasoner) -> tuple[Flags, Flags]:
        def get_signs(finding: str) -> Floats:
            return self.signs[:, reasoner.rows[finding]]

        findings = self.start.findings
        known = get_signs(name) != 0
        # An absence implied by another finding is not scored, but it counts in the frequency.
        for other, finding in findings.items():
            if name in finding.excludes or other in findings[name].excludes:
                known |= get_signs(other) > 0
        if parent := findings[name].implies:
            known &= get_signs(parent) > 0
        return get_signs(name) > 0, known

    def build_document(self) -> dict[str, Any]:
        document = self.start.model_dump()
        self._add_groups(document)
        reasoner = Reasoner(KnowledgeBase.model_validate(document))
        settings, count = document["settings"], len(self.names)
        fits = self._fit_weights_by_correlation(
            reasoner, [settings["correlation"] + increment for increment in CORRELATION_INCREMENTS]
        )
        correlation = min(fits, key=lambda candidate: fits[candidate].loss)
        weights = fits[correlation]
        doubt = settings["doubt"] * PRIOR_CASES / (PRIOR_CASES + len(self.labels))
        settings |= {
            "correlation": _round_significant(correlation),
            "doubt": _round_significant(max(doubt, MIN_DOUBT)),
        }
        scales = dict(zip(self.names, weights.findings, strict=False))
        for name, finding in document["findings"].items():
            # If the initial weights prove overconfident, scale down the unobserved findings too.
            scale = scales.get(name, min(weights.common, 1))
            finding["weight"] = round(float(finding["weight"] * scale), 3)
        for name, row in zip(self.names, self.frequencies.table, strict=False):
            probabilities = dict(
                zip(self.start.diseases, map(_round_significant, row), strict=True)
            )
            document["findings"][name] |= {
                "chance": probabilities,
                "usual": _round_significant(row.mean()),
            }
        factors = (self.frequencies.table[count:].T / self.level_frequencies) ** weights.findings[
            count:
        ]
        priors = self.priors * np.exp(weights.offsets)
        for disease, prior, row in zip(document["diseases"].values(), priors, factors, strict=True):
            disease["prior"] = _round_significant(100 * prior / priors.sum())
            for (context, level), factor in zip(self.levels, row, strict=True):
                disease[context][level] = _round_significant(factor)
        return document

    def _add_groups(self, document: dict[str, Any]) -> None:
        """Group the findings whose residuals, given the disease, are correlated."""
        ungrouped = [i for i, name in enumerate(self.names) if not self.start.findings[name].group]
        residuals = ((self.yes - self.frequencies.table.T[self.labels]) * self.known)[:, ungrouped]
        # The pseudo-count keeps a few coincidences from looking like a correlation.
        residuals /= np.sqrt((residuals**2).sum(0) + MIN_CASES / 4)
        correlations = residuals.T @ residuals
        _, components = connected_components(correlations >= MIN_GROUP_CORRELATION, directed=False)
        for component in np.flatnonzero(np.bincount(components) > 1):
            members = np.flatnonzero(components == component)
            pairs = correlations[np.ix_(members, members)][np.triu_indices(len(members), 1)]
            group = f"with_{self.names[ungrouped[members[0]]]}"
            document["groups"][group] = _round_significant(pairs.mean().clip(0, 1))
            for member in members:
                document["findings"][self.names[ungrouped[member]]]["group"] = group

    def _fit_weights_by_correlation(
        self, reasoner: Reasoner, correlations: list[float]
    ) -> dict[float, Weights]:
        random, table, count = np.random.default_rng(0), self.frequencies.table, len(self.names)
        sample = np.sort(random.permutation(len(self.labels))[: MAX_TERMS // table.size])
        labels, yes, known = self.labels[sample], self.yes[sample], self.known[sample]
        likelihoods = np.tile(table.astype(np.float32), (len(sample), 1, 1))
        likelihoods[np.arange(len(sample)), :, labels] = self.frequencies.held_out[sample]
        terms = np.log(np.where(yes[..., None], likelihoods, 1 - likelihoods)) * known[..., None]
        terms -= terms.mean(2, keepdims=True)  # Only differences count, and float32 keeps them.
        # A finding is masked together with its descendants.
        roots = [reasoner.rows[lineage[-1]] for lineage in self.start.lineages.values()]
        draws = random.random((len(sample), 1, len(roots)))[..., roots]
        signs = self.signs[sample, None] * (draws < np.array(list(VIEWS))[:, None])
        initial_weights = reasoner.weights[self.rows]
        contexts = np.repeat(yes[:, None, count:], len(VIEWS), 1)
        importance, fits = np.array(list(VIEWS.values())), {}
        for correlation in correlations:
            scales = (
                reasoner.compute_discounts(signs, min(correlation, 1))[..., self.rows]
                * initial_weights
            )
            views = np.concatenate([scales, contexts], 2).astype(np.float32)
            fits[min(correlation, 1)] = fit_weights(
                terms, views, importance, np.log(self.priors), labels
            )
        return fits


def _round_significant(number: float) -> float:
    return float(f"{number:.3g}")
