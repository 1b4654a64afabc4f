"""Recognize the optional columns of a case table from the names that hospital exports use."""

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Literal
from unicodedata import normalize

from aida_core.errors import InvalidInputError
from aida_history.formats.tabular.rows import Row
from aida_preprocess.schema.cases import MAX_AGE
from aida_preprocess.schema.number_parsing import parse_result

Role = Literal[
    "patient", "visit", "rank", "age", "sex", "anamnesis", "examination", "specialty", "visit_type"
]

_ID = "(?:id|no|nr|nbr|num|number|identifier|key|ref|uid|uuid|guid|hash)"
_NUMBER = "(?:no|nr|nbr|num|number)"
_MASKED = "(?:new|anon|anonymous|anonymi[sz]ed|deid|deidentified|hashed|masked|pseudo|unique|study)"
_PERSON = "(?:patient|subject|person|participant)"
_OF_PATIENT = "(?:patient'?s?|pt|pat)"
_AGE_UNITS_PER_YEAR = {
    "years?|yrs?|y|лет|годы": 1.0,
    "months?|mos?|mths?|мес|месяцы": 12.0,
    "weeks?|wks?|недели": 365.25 / 7,
    "days?|d|дни|дней": 365.25,
}
_AGE = (
    f"(?:{_OF_PATIENT}?age|возраст)(?:at(?:visit|admission|encounter|diagnosis|presentation))?"
    "(?:in)?"
)
# "Pt" alone is not a patient column: it is also the prothrombin time.
_ROLE_PATTERNS: dict[Role, str] = {
    "patient": (
        f"{_MASKED}?(?:(?:{_PERSON}|pt|pat|subj|client|member)(?:{_ID}|code|mrn)+|{_PERSON}"
        f"|(?:mrn|uhid|empi){_ID}?"
        f"|{_OF_PATIENT}?(?:medicalrecord|medrec|mr|nhs|hospital|chart){_NUMBER})"
        f"|{_ID}(?:of)?{_PERSON}|pid|usubjid|пациент|(?:id|код|номер)пациента"
    ),
    "visit": f"{_MASKED}?(?:visit|encounter|enc|admission|hadm|episode|event){_ID}|csn",
    "rank": "seqnum|(?:diagnosis|dx)(?:rank|seq|sequence|priority)",
    "age": f"{_AGE}(?:{'|'.join(_AGE_UNITS_PER_YEAR)})?",
    "sex": f"(?:{_OF_PATIENT}|birth|biological)?(?:sex|gender)(?:atbirth)?(?:mf|fm)?|пол",
    "anamnesis": "anamnesis",
    "examination": "examination",
    "specialty": "speciali?ty",
    "visit_type": "visittype",
}
_ROW_IDENTIFIER = re.compile(
    f"{_ROLE_PATTERNS['visit']}|(?:row|line|serial|s|sr|sl){_ID}|row|idx|index|unnamed0"
)
_ANNOTATION = re.compile(r"[(\[].*[)\]]")


def _normalize_header(header: str) -> str:
    """Reduce `header` to lowercase letters and digits, reading `#` and `№` as `no`."""
    return re.sub(r"[\W_]", "", normalize("NFKC", header).casefold().replace("#", "no"))


def get_column_role(header: str) -> Role | None:
    """Return the role that `header` names, such as `patient` for `Pt ID` or `MRN#`."""
    name, unannotated = _normalize_header(header), _normalize_header(_ANNOTATION.sub("", header))
    for role, pattern in _ROLE_PATTERNS.items():
        # The annotation of an age is its unit, and that of a patient may be "(name)" or "(age)".
        candidates = (
            [name] if role == "age" or re.fullmatch(_PERSON, unannotated) else [unannotated]
        )
        if any(re.fullmatch(pattern, candidate) for candidate in {name, *candidates}):
            return role
    return None


@lru_cache(256)
def _get_age_units_per_year(header: str) -> float:
    """Return 12 for `Age (months)`, and so on. A header that states no unit is in years."""
    name = _normalize_header(header)
    for unit, units_per_year in _AGE_UNITS_PER_YEAR.items():
        if re.fullmatch(f"{_AGE}(?:{unit})", name):
            return units_per_year
    return 1.0


def parse_age(text: str, header: str, field: str) -> int:
    """Convert `text`, in the unit that `header` states, to completed years."""
    age = parse_result(text, field)
    if age is None or not 0 <= (years := age.value / _get_age_units_per_year(header)) < MAX_AGE + 1:
        raise InvalidInputError(f"{field}: must be a number, for an age of 0 to {MAX_AGE} years")
    return max(math.ceil(years) - 1, 0) if age.comparator == "<" else int(years)


def is_row_identifier(header: str) -> bool:
    """Return whether `header` names a row number or a visit's identifier."""
    return bool(_ROW_IDENTIFIER.fullmatch(_normalize_header(header)))


def find_column(role: Role, keys: Collection[str], rows: Sequence[Row]) -> str | None:
    """Return the one column of `keys` that has `role`. Identical copies count as one column."""
    candidates = [key for key in keys if get_column_role(key) == role]
    if len(candidates) > 1:
        candidates = [key for key in candidates if any(row.get(key) for row in rows)]
    distinct_columns = {
        (_get_age_units_per_year(key), *(row.get(key, "") for row in rows)) for key in candidates
    }
    if len(distinct_columns) > 1:
        has_option = role in ("patient", "visit", "age", "sex")
        raise InvalidInputError(
            f"the {role} column is ambiguous between {' and '.join(map(repr, candidates))}: "
            + (f"choose one with --{role}-column" if has_option else "remove or rename one")
        )
    return next(iter(candidates), None)
