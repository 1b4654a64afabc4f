import numpy as np
import pytest
from scipy.stats import binom

from aida_release.threshold import Outcomes, certify, certify_outcomes


def certify_splits(tuning, calibration, target, confidence):
    return certify(lambda _: (tuning, calibration), target, confidence)


def draw(random, size, base=0.02, slope=0.6):
    """Uncertainty is uniform and the error grows with it, so a threshold's true risk is known."""
    uncertainty = random.random(size)
    return Outcomes(uncertainty, random.random(size) > base + slope * uncertainty)


@pytest.mark.parametrize(("base", "slope"), [(0.02, 0.6), (0.13, 0.05), (0.151, 0.0)])
def test_the_target_is_missed_in_no_more_than_delta_of_1000_draws(base, slope):
    random = np.random.default_rng(0)
    thresholds = [
        certify_splits(
            draw(random, 500, base, slope), draw(random, 500, base, slope), 0.85, 0.9
        ).threshold
        for _ in range(1000)
    ]
    missed = sum(
        threshold is not None and base + slope * threshold / 2 > 0.15 for threshold in thresholds
    )
    assert missed <= binom.ppf(0.99, 1000, 0.1)


@pytest.mark.parametrize(("base", "slope"), [(0.02, 0.6), (0.13, 0.05), (0.151, 0.0)])
def test_shortlists_miss_the_target_in_no_more_than_delta_of_1000_draws(base, slope):
    """The lists go to the cases that a single code's threshold, from the same split, leaves."""
    random = np.random.default_rng(0)

    def draw_both(size):
        # One number decides both, so a list that misses always has a wrong first code.
        uncertainty, noise = random.random((2, size))
        list_risk = base + slope * uncertainty
        single = Outcomes(uncertainty, noise > list_risk + 0.8 * uncertainty)
        return single, noise > list_risk

    missed_count = 0
    for _ in range(1000):
        splits = [draw_both(500), draw_both(500)]
        start = certify_outcomes(splits[0][0], splits[1][0], 0.85, 0.9).threshold or 0
        lists = [
            Outcomes(np.where(single.uncertainty > start, single.uncertainty, np.inf), is_listed)
            for single, is_listed in splits
        ]
        end = certify_outcomes(*lists, 0.85, 0.9).threshold
        missed_count += end is not None and base + slope * (start + end) / 2 > 0.15
    assert missed_count <= binom.ppf(0.99, 1000, 0.1)


def test_a_failure_at_the_first_start_does_not_end_the_search():
    uncertainty = np.linspace(0, 1, 1000)
    tuning = Outcomes(uncertainty, (uncertainty < 0.05) | (np.arange(1000) % 7 > 0))
    unlucky = np.where(uncertainty < 0.05, np.arange(1000) % 3 > 0, np.arange(1000) % 20 > 0)
    assert certify_splits(tuning, Outcomes(uncertainty, unlucky), 0.85, 0.9).coverage > 0.9


def test_with_plenty_of_cases_it_answers_almost_all_that_it_could():
    random = np.random.default_rng(0)
    guarantee = certify_splits(draw(random, 20_000), draw(random, 20_000), 0.85, 0.9)
    assert 0.39 < guarantee.coverage < (0.15 - 0.02) / 0.3 + 0.01


def test_too_few_cases_say_how_many_are_needed_and_what_could_be_certified():
    perfect = Outcomes(np.linspace(0, 1, 30), np.ones(30, bool))
    guarantee = certify_splits(perfect, perfect, 0.95, 0.9)
    assert (guarantee.certified, guarantee.answered) == (False, 0)
    assert "would be needed" in guarantee.shortfall
    assert "A target of 92% could be certified" in guarantee.shortfall
    assert certify_splits(perfect, perfect, 0.92, 0.9).certified


def test_cases_that_abstain_anyway_are_never_answered():
    nothing = Outcomes(np.full(100, np.inf), np.ones(100, bool))
    assert not certify_splits(nothing, nothing, 0.5, 0.9).certified
