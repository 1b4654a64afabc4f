import pytest

from aida_training.data.age_ranges import estimate_age_range


@pytest.mark.parametrize(
    ("ages", "expected"),
    [
        ([*range(18, 91)] * 20, (18, 90)),
        ([0, 125, *[*range(18, 91)] * 20], (18, 90)),
        ([40, 45, 50], (30, 60)),
        ([0, 1, 2], (0, 4)),
        ([40, 45], None),
        ([40, 45, 50, None, None, None, None], None),
    ],
)
def test_the_range_ignores_outliers_and_is_wider_for_few_patients(ages, expected):
    assert estimate_age_range((str(index), age) for index, age in enumerate(ages)) == expected
