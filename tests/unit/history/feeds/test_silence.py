from datetime import UTC, datetime, timedelta
from random import Random
from zoneinfo import ZoneInfo

import pytest

from aida_history.feeds.silence import SLOT, estimate_silence_timeout

MONDAY = datetime(2025, 10, 6, tzinfo=UTC)  # Daylight saving ends in the third week.
HOUR = timedelta(hours=1)


def get_clinic_probability(time):
    local = time.astimezone(ZoneInfo("Europe/Berlin"))
    return 0.9 if local.weekday() < 5 and 8 <= local.hour < 18 else 0.002


PROFILES = {
    "clinic": get_clinic_probability,
    "hospital": lambda time: 1 if 6 <= time.hour < 22 else 0.4,
    "sparse": lambda time: 0.05,
    "nightly batch": lambda time: (time.hour, time.minute) == (2, 0),
}


def simulate_slots(profile, days):
    random = Random(0)
    times = (MONDAY + index * SLOT for index in range(int(timedelta(days) / SLOT)))
    return [time for time in times if random.random() < PROFILES[profile](time)]


@pytest.mark.parametrize("profile", PROFILES)
def test_usual_gaps_raise_no_alarm_from_the_first_day(profile):
    slots = simulate_slots(profile, 35)
    gaps = [(index, slots[index] - slots[index - 1]) for index in range(1, len(slots))]
    long_gaps = [(index, gap) for index, gap in gaps if gap > 3 * SLOT]
    assert len(long_gaps) > 20
    assert [gap for index, gap in long_gaps if gap > estimate_silence_timeout(slots[:index])] == []


@pytest.mark.parametrize(
    ("profile", "days", "limit"),
    [
        ("clinic", 15.45, 3 * HOUR),
        ("hospital", 15.5, 3 * HOUR),
        ("hospital", 2, 3 * HOUR),
        ("nightly batch", 15, 72 * HOUR),
        ("clinic", 0.5, 96 * HOUR),
    ],
)
def test_a_stopped_sender_is_detected(profile, days, limit):
    assert estimate_silence_timeout(simulate_slots(profile, days)) <= limit


def test_one_past_outage_does_not_hide_the_next():
    outage_start = MONDAY + timedelta(days=29.4)
    slots = [
        slot
        for slot in simulate_slots("hospital", 36.4)
        if not outage_start < slot < outage_start + 20 * HOUR
    ]
    assert estimate_silence_timeout(slots) <= 3 * HOUR
