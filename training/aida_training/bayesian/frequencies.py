"""The frequency of each finding in each disease, shrunk towards the initial probabilities."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, expit, logit

from aida_preprocess.knowledge.inference import Floats

PRIOR_STRENGTHS = np.geomspace(2, 512, 9)
"""Candidate pseudo-counts for the initial probabilities. The hyperprior is centred on 20."""

MIN_FREQUENCY = 1e-3


class FindingFrequencies(NamedTuple):
    table: Floats  # Findings by diseases.
    held_out: Floats  # Cases by findings: the leave-one-out frequency in the case's disease.


def estimate_frequencies(
    present: NDArray[np.bool_], known: NDArray[np.bool_], labels: NDArray[np.intp], initial: Floats
) -> FindingFrequencies:
    """`present` and `known` are cases by findings; `initial` is findings by diseases."""
    members = np.eye(initial.shape[1])[labels]
    hits, trials = present.T @ members, known.T @ members
    centre = np.where(trials > 0, _apply_site_odds_ratio(initial, hits, trials), initial)
    # Empirical Bayes: the further the counts are from the centre, the weaker the prior.
    alpha, beta = (
        PRIOR_STRENGTHS[:, None, None] * centre,
        PRIOR_STRENGTHS[:, None, None] * (1 - centre),
    )
    log_evidence = (betaln(alpha + hits, beta + trials - hits) - betaln(alpha, beta)).sum(2)
    strength = PRIOR_STRENGTHS[
        (log_evidence - np.log(PRIOR_STRENGTHS / 20)[:, None] ** 2 / 3).argmax(0)
    ][:, None]
    hits, trials = hits + strength * centre, trials + strength
    held_out = (hits.T[labels] - present) / (trials.T[labels] - known)
    return FindingFrequencies(
        np.clip(hits / trials, MIN_FREQUENCY, 1 - MIN_FREQUENCY),
        np.clip(held_out, MIN_FREQUENCY, 1 - MIN_FREQUENCY),
    )


def _apply_site_odds_ratio(initial: Floats, hits: Floats, trials: Floats) -> Floats:
    """Shift each finding by one odds ratio in all diseases, for the site's recording rate."""
    shift = np.zeros((len(initial), 1))
    for step in 8 / 2.0 ** np.arange(16):  # Bisection, with a standard normal prior on the shift.
        excess = (hits - trials * expit(logit(initial) + shift)).sum(1, keepdims=True)
        shift += step * np.sign(excess - shift)
    return np.asarray(expit(logit(initial) + shift))
