"""An age-dependent limit on a measurement."""

from collections.abc import Mapping


def meets_threshold(
    value: float,
    age: int | None,
    *,
    below: float | None,
    at_least: float | None,
    under_age: Mapping[int, float],
) -> bool:
    """Return whether `value` is `below` or `at_least` its limit; exactly one of them is set.

    `under_age` replaces the limit for patients under each age. An `age` of None is an adult's.
    """
    limit = at_least if below is None else below
    if bands := [max_age for max_age in under_age if age is not None and age < max_age]:
        limit = under_age[min(bands)]
    return limit is not None and (value < limit) == (below is not None)
