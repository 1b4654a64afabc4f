"""Estimating from a sender's past activity how long a silence can last before it is a fault."""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise

SLOT = timedelta(minutes=5)
"""Activity is counted in slots, so that a burst of messages is one observation."""

HISTORY_WEEKS = 6
INITIAL_TIMEOUT = timedelta(days=4)
"""Longer than a three-day weekend. It applies until a week has been observed."""

_WEEK = timedelta(weeks=1)
_MISSED_SLOTS = 12  # A silence is suspect once it spans this many normally active slots.
_SCHEDULE_SHIFT = timedelta(hours=2)  # Covers early closing and daylight saving.
_MAX_MARGIN = timedelta(hours=4)
_GAP_FACTOR = 3
_CONTINUOUS_GAP = timedelta(hours=1)


def estimate_silence_timeout(slots: Sequence[datetime]) -> timedelta:
    """Return the longest normal silence after the last of `slots`, the sorted active slots."""
    observed = slots[-1] - slots[0]
    longest_gap = max((end - start for start, end in pairwise(slots)), default=SLOT)
    week_count = (observed - _SCHEDULE_SHIFT) // _WEEK
    if week_count < 1:
        # A sender that is active through the night is taken to be active at weekends too.
        if observed >= timedelta(days=1) and longest_gap <= _CONTINUOUS_GAP:
            return _GAP_FACTOR * _CONTINUOUS_GAP
        return max(INITIAL_TIMEOUT, longest_gap + _MAX_MARGIN)
    waits = sorted(
        _measure_longest_wait(slots, slots[-1] - week * _WEEK) for week in range(1, week_count + 1)
    )
    # With enough weeks, one past outage or holiday does not count as normal.
    wait = waits[-2] if week_count >= 4 else waits[-1]
    return min(wait + min(wait, _MAX_MARGIN), _GAP_FACTOR * longest_gap)


def _measure_longest_wait(slots: Sequence[datetime], reference: datetime) -> timedelta:
    """Return the longest time that `_MISSED_SLOTS` active slots took, from near `reference`."""
    step_count = _SCHEDULE_SHIFT // SLOT
    starts = (reference + step * SLOT for step in range(-step_count, step_count + 1))
    ends = ((start, bisect_left(slots, start) + _MISSED_SLOTS) for start in starts)
    return max(slots[end] - start if end < len(slots) else _WEEK * 52 for start, end in ends)
