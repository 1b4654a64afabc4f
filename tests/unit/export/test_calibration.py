import numpy as np
import pytest
from scipy.special import softmax

from aida_export.diagnosis.blending import fit_blend
from aida_export.diagnosis.calibration import compute_shrunk_accuracy, find_unapproved_subgroups
from aida_export.diagnosis.density import fit_density, fit_projection
from aida_export.diagnosis.precision import compare_precisions
from aida_export.diagnosis.ranks import fit_ranks
from aida_release.threshold import Outcomes


@pytest.fixture
def random():
    return np.random.default_rng(0)


def sample_right_classes(logits, random):
    return np.eye(logits.shape[1], dtype=bool)[
        (logits + random.gumbel(size=logits.shape)).argmax(1)
    ]


def test_an_overconfident_network_is_scaled_down_and_an_uninformative_baseline_excluded(random):
    logits, noise = random.normal(0, 2, (2, 3000, 6)).astype(np.float32)
    blend = fit_blend(
        {"logits": 3 * logits, "lexical_logits": noise, "chapter_logits": 0 * noise},
        sample_right_classes(logits, random),
    )
    assert (blend.network, blend.lexical) == (pytest.approx(1 / 3, abs=0.03), 0)


def test_an_informative_baseline_is_blended_in(random):
    one, other = random.normal(0, 2, (2, 3000, 6)).astype(np.float32)
    blend = fit_blend(
        {"logits": one, "lexical_logits": other, "chapter_logits": 0 * other},
        sample_right_classes(one + other / 2, random),
    )
    assert (blend.network, blend.lexical) == pytest.approx((1, 0.5), abs=0.08)


def test_far_points_are_far_and_no_patients_vector_is_stored(random):
    labels = random.integers(0, 3, 600)
    features = (4 * np.eye(3, 20)[labels] + random.normal(size=(600, 20))).astype(np.float32)
    features[0] = 30  # One patient unlike any other would be a cluster of their own.
    project = fit_projection(features, [str(number) for number in range(600)])
    density = fit_density(project(features), labels, 3)
    near, far = (
        density.compute_distance(project(features[1:] + offset), labels[1:]) for offset in (0, 3)
    )
    assert np.quantile(far, 0.05) > np.quantile(near, 0.95)
    assert np.linalg.norm(project.landmarks[:, None] - features, axis=2).min() > 1


def test_huq_uses_the_distance_when_it_tells_errors_apart(random):
    aleatoric, epistemic = random.random((2, 2000))
    correct = random.random(2000) > (aleatoric + epistemic) / 2
    uncertainty = fit_ranks(aleatoric, epistemic, correct).compute_uncertainty(aleatoric, epistemic)
    hybrid, alone = (
        Outcomes(scores, correct).compute_risks().mean() for scores in (uncertainty, aleatoric)
    )
    assert hybrid < alone - 0.03


def test_a_code_is_unapproved_by_many_errors_but_not_by_one():
    answers = np.repeat([0, 1, 2], [200, 20, 1])
    correct = np.concatenate([np.arange(200) < 190, np.arange(20) < 10, [False]])
    assert (compute_shrunk_accuracy(answers, correct, 4, 0.85) >= 0.75).tolist() == [
        True,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("case_count", "right_count", "expected"),
    [(20, 5, {"80+"}), (1000, 800, {"80+"}), (3, 1, set()), (100, 83, set())],
)
def test_a_subgroup_is_unapproved_only_when_shown_to_miss(case_count, right_count, expected):
    subgroups = [["80+"]] * case_count + [["18-39"]] * 2000
    correct = np.concatenate([np.arange(case_count) < right_count, np.arange(2000) < 1800])
    answered = np.ones(len(correct), bool)
    assert find_unapproved_subgroups(subgroups, answered, correct, 0.85) == expected


def test_int8_is_refused_when_it_changes_confident_answers(random):
    exact = softmax(random.normal(0, 4, (500, 5)), axis=1)
    changed = np.vstack([exact[:490], np.roll(exact[490:], 1, axis=1)])
    assert compare_precisions(exact, exact, exact.argmax(axis=1), 0.85).acceptable
    assert not compare_precisions(exact, changed, exact.argmax(axis=1), 0.85).acceptable
