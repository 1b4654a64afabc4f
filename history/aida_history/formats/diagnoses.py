"""Conversion of a coded diagnosis, with its markers, to event fields."""

from aida_history.formats.values import Fields
from aida_preprocess.schema.codes import parse_diagnosis


def expand_diagnosis(concept: Fields) -> list[Fields]:
    """Return the fields of each diagnosis in `concept`, which has `system`, `code` and `title`.

    An excluded diagnosis gives none, and a dagger and asterisk pair gives two.
    """
    if not concept["code"]:
        return [concept]
    parsed = parse_diagnosis(concept["code"], concept["system"])
    if parsed.is_excluded:
        return []
    fields = {
        **concept,
        "system": parsed.system or None,
        "code": parsed.code,
        "provisional": parsed.is_provisional,
    }
    if parsed.manifestation:
        return [fields, fields | {"code": parsed.manifestation, "title": None}]
    return [fields]
