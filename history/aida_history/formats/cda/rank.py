"""The rank of a CDA diagnosis. The lists of codes are model-written."""

from aida_history.formats.cda.values import get_non_null_attribute
from aida_history.formats.cda.xml import ABSENT, Element, find_child, find_children, get_code

RANK_CODE = "263486008"
"""SNOMED's "Rank": an observation about a diagnosis, with an integer value."""

RANKED_DIAGNOSIS_CODES = {
    **dict.fromkeys(["8319008", "52534-5", "18630-4"], 1),  # Principal or primary diagnosis.
    **dict.fromkeys(["85097005", "81885-6"], 2),  # Secondary diagnosis.
}
_RANKS = RANKED_DIAGNOSIS_CODES | {"63161005": 1, "2603003": 2}  # "Principal" and "Secondary".
_MAX_RANK_DIGITS = 4


def read_rank(act: Element) -> int | None:
    """Return the rank that `act`, or the relationship that holds it, states. 1 is principal."""
    modifiers = list(find_children(act, "entryRelationship/observation"))
    parent = act.getparent()
    numbers = (
        *(
            find_child(modifier, "value")
            for modifier in modifiers
            if get_code(modifier) == RANK_CODE
        ),
        *(ABSENT if parent is None else parent).iterchildren("{*}priorityNumber"),
    )
    for text in (get_non_null_attribute(number, "value") for number in numbers):
        if text.isdecimal() and len(text) <= _MAX_RANK_DIGITS and int(text):
            return int(text)
    concepts = (
        *act.iterchildren("{*}priorityCode", "{*}code"),
        *find_children(act, "code/translation"),
        *find_children(act, "value/qualifier/value"),
        *(find_child(modifier, "value") for modifier in modifiers),
    )
    return next(
        filter(None, (_RANKS.get(get_non_null_attribute(concept, "code")) for concept in concepts)),
        None,
    )
