"""Parsing of sex and of birth dates of any precision, and age computation."""

import re
from datetime import date

from aida_core.errors import InvalidInputError
from aida_preprocess.schema.cases import MAX_AGE, Sex

AGE_BANDS = {"under 1": 0, "1-17": 17, "18-39": 39, "40-64": 64, "65-79": 79, "80+": MAX_AGE}
"""Each band's oldest age, for the abstention policy, the model card and the monitor."""

_SEXES: dict[str, Sex | None] = {
    **dict.fromkeys(["female", "f", "woman", "ж", "жен", "женский"], "female"),
    **dict.fromkeys(["male", "m", "man", "м", "муж", "мужской"], "male"),
    **dict.fromkeys(["other", "o"], "other"),
    **dict.fromkeys(["unknown", "u", ""], None),
}


def read_sex(text: str, field: str) -> Sex | None:
    try:
        return _SEXES[text.strip().lower()]
    except KeyError:
        raise InvalidInputError(f"{field}: must be female, male, other or unknown") from None


def check_birth_date(text: str, field: str) -> str:
    try:
        if re.fullmatch(r"\d{4}(-\d\d){0,2}", text, re.ASCII) and _parse_midpoint_date(text):
            return text
    except ValueError:
        pass
    raise InvalidInputError(f"{field}: must be a real date, as YYYY-MM-DD, YYYY-MM or YYYY")


def compute_age(birth_date: str, day: date) -> int:
    """Return completed years on `day`, negative before birth. A partial date uses its midpoint."""
    midpoint = _parse_midpoint_date(birth_date)
    age = day.year - midpoint.year - ((day.month, day.day) < (midpoint.month, midpoint.day))
    return 0 if day.isoformat().startswith(birth_date) else age


def get_age_band(age: int | None) -> str | None:
    if age is None:
        return None
    return next((name for name, max_age in AGE_BANDS.items() if age <= max_age), "80+")


def get_subgroups(age: int | None, sex: Sex | None) -> list[str]:
    """Return the patient's sex and age band, leaving out what is unknown."""
    return [name for name in (sex, get_age_band(age)) if name]


def is_same_birth_date(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)


def _parse_midpoint_date(birth_date: str) -> date:
    return date.fromisoformat(birth_date + {4: "-07-01", 7: "-15"}.get(len(birth_date), ""))
