"""The range of ages that a release, or one of its codes, was trained on."""

from collections.abc import Iterable

from aida_preprocess.examples import MIN_PATIENT_SUPPORT

MARGIN_GAPS = 2
"""Mean gaps between neighbouring ages, added at each end beyond those that were trimmed."""


def estimate_age_range(ages: Iterable[tuple[str, int | None]]) -> tuple[int, int] | None:
    """Return the inclusive range of `ages`, given as (patient, age); None if most are unknown.

    The two youngest and two oldest patients are trimmed, so that a mistyped age does not widen
    the range and no bound is one patient's age. The margin then shrinks as patients are added:
    a rare code is not limited to the few ages that happened to be seen.
    """
    age_by_patient = dict(ages)
    known = sorted(age for age in age_by_patient.values() if age is not None)
    if len(known) < max(MIN_PATIENT_SUPPORT, len(age_by_patient) / 2):
        return None
    trim_count = min(MIN_PATIENT_SUPPORT - 1, (len(known) - 1) // 4)
    youngest, oldest = known[trim_count], known[-1 - trim_count]
    mean_gap = (oldest - youngest) / (len(known) - 1 - 2 * trim_count)
    margin = round((trim_count + MARGIN_GAPS) * mean_gap)
    return max(youngest - margin, 0), oldest + margin
