"""Bayes' rule over a knowledge base, with correlated findings discounted."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aida_preprocess.knowledge.evidence import Evidence
from aida_preprocess.knowledge.schema import CONTEXTS, KnowledgeBase

Floats = NDArray[np.float64]

MIN_BITS = 1e-4
"""The minimum expected information gain of a question."""


class Posterior(NamedTuple):
    probabilities: Floats  # Given that the cause is one of the diseases.
    outside: float  # The probability that the cause is none of the diseases.
    signs: Floats  # For each finding: 1 present, -1 absent, 0 not counted.
    terms: Floats  # Findings by diseases: the weighted log-likelihoods.
    finding_probabilities: (
        Floats  # Findings by diseases: the probability of presence, given the evidence.
    )
    outside_terms: Floats  # For each finding: its log-likelihood if the cause is none of them.


class Reasoner:
    def __init__(self, base: KnowledgeBase) -> None:
        self.base = base
        self.names = list(base.findings)
        self.rows = {name: row for row, name in enumerate(self.names)}
        findings, diseases = base.findings.values(), base.diseases.values()
        table = np.array(
            [
                [finding.chance.get(disease, finding.usual) for disease in base.diseases]
                for finding in findings
            ]
        )
        outside = [
            finding.outside or row.mean() for finding, row in zip(findings, table, strict=True)
        ]
        self.table = np.column_stack([table, outside])
        self.factors = {
            (context, level): np.array(
                [getattr(disease, context).get(level, 1.0) for disease in diseases]
            )
            for context in CONTEXTS
            for level in base.list_context_levels(context)
        }
        self._priors = np.array([disease.prior for disease in diseases])
        self.weights = base.settings.tempering * np.array([finding.weight for finding in findings])
        self._members = np.array(
            [[finding.group == group for group in base.groups] for finding in findings], float
        )
        self._correlations = self._members @ np.array(list(base.groups.values()))
        self._parents = np.array([self.rows.get(finding.implies or "", -1) for finding in findings])
        self._qualifiers = np.array([finding.qualifies for finding in findings])
        depths = np.array([len(base.lineages[name]) for name in self.names])
        self._levels = [np.flatnonzero(depths == depth) for depth in range(2, depths.max() + 1)]

    def encode_signs(self, evidence: Evidence) -> Floats:
        signs = np.zeros(len(self.names))
        for name, is_present in evidence.states.items():
            signs[self.rows[name]] = 1 if is_present else -1
        return signs

    def compute_discounts(self, signs: Floats, correlation: float) -> Floats:
        """Weight each of n findings with correlation r by 1 / (1 + (n - 1) r).

        Present and absent findings are counted separately, so that many absent ones do not discount
        one informative present one. `signs` may hold one case per row.
        """
        discounts = np.zeros_like(signs)
        for sign in (1, -1):
            same_sign = signs == sign
            in_group = np.maximum(same_sign @ self._members @ self._members.T - 1, 0)
            in_all = np.maximum(same_sign.sum(-1, keepdims=True) - 1, 0)
            discounts += (
                same_sign / (1 + in_group * self._correlations) / (1 + in_all * correlation)
            )
        return discounts

    def compute_posterior(self, evidence: Evidence) -> Posterior:
        settings, signs = self.base.settings, self.encode_signs(evidence)
        likelihoods = self.table.copy()
        for rows in self._levels:
            unconfirmed = rows[signs[self._parents[rows]] <= 0]
            likelihoods[unconfirmed] *= likelihoods[self._parents[unconfirmed]]
        weights = self.weights * self.compute_discounts(signs, settings.correlation)
        terms = weights[:, None] * np.log(
            np.where(signs[:, None] > 0, likelihoods, 1 - likelihoods)
        )
        priors = self._priors.copy()
        for level in evidence.context.items():
            priors *= self.factors[level]
        priors *= (1 - settings.outside_prior) / priors.sum()
        logits = np.log(np.append(priors, settings.outside_prior)) + terms.sum(0)
        inside = np.logaddexp.reduce(logits[:-1])
        return Posterior(
            (1 - settings.doubt) * np.exp(logits[:-1] - inside) + settings.doubt / len(priors),
            float(np.exp(logits[-1] - np.logaddexp(inside, logits[-1]))),
            signs,
            terms[:, :-1],
            likelihoods[:, :-1],
            terms[:, -1],
        )

    def select_best_question(
        self, posterior: Posterior, closed: Collection[str]
    ) -> tuple[str, float] | None:
        """Return the open finding with the highest information gain, and that gain in bits."""
        positive_rates = posterior.finding_probabilities @ posterior.probabilities
        bits = (
            _compute_binary_entropy(positive_rates)
            - _compute_binary_entropy(posterior.finding_probabilities) @ posterior.probabilities
        )
        answered = self._members @ (np.abs(posterior.signs) @ self._members)
        bits *= np.minimum(self.weights, 1) / (1 + answered * self._correlations)
        bits[[self.rows[name] for name in closed]] = 0
        # Ask about duration or severity only if the parent finding is present.
        bits[self._qualifiers & (posterior.signs[self._parents] <= 0)] = 0
        best = int(bits.argmax())
        return (self.names[best], float(bits[best])) if bits[best] >= MIN_BITS else None


def _compute_binary_entropy(probability: Floats) -> Floats:
    return np.asarray(
        -probability * np.log2(probability) - (1 - probability) * np.log2(1 - probability)
    )
