"""Texts and codes that stand for an absent value. The lists are model-written."""

import re

from aida_preprocess.schema.code_systems import SNOMED, resolve_code_system

_NULL_MARKERS = frozenset(
    {"", "na", "n/a", "<na>", "nan", "nat", "null", "(null)", "\\n"}
    | {"#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!", "#spill!", "#calc!"}
)
_ABBREVIATIONS = {"Na", "NAT"}  # Sodium; nucleic acid test.
_PLACEHOLDERS = _NULL_MARKERS | {"none", "unknown", "unk", "not done", "-", "--", "—", "?", "."}
_FILLER_IDENTIFIER = re.compile(r"[0\W]*|ni", re.IGNORECASE)

_NONE_KNOWN_SNOMED_CODES = {
    *("716186003", "160244002", "409137002", "428607008", "429625007"),  # Allergies.
    *("428197003", "716184000", "1003774007"),  # Insect and latex allergies.
    *("160245001", "160243008"),  # Problems.
    *("787481004", "787480003", "787482006", "787483001"),  # Drugs, procedures, vaccines, devices.
}
_SUBJECT = (
    r"(allerg(y|ies|ens?)|intolerances?|problems?|conditions?|diagnos[ei]s|disability|medications?"
    r"|meds|medicines?|drugs?|procedures?|immuni[sz]ations?|devices?|adverse (drug )?reactions?)"
)
_QUALIFIER = r"(known|current|active|home|chronic|medical|drug|medication|food|environmental|latex)"
# Matched against words separated by single spaces, so it also covers the codes of the
# International Patient Summary: no-known-allergies, no-problem-info and so on.
_NONE_KNOWN_TEXT = re.compile(
    r"(n ?k ?(a|d ?a|f ?a|m ?a|e ?a|d ?f ?a)\b ?|(none|nil) known ?"
    rf"|no (information (about|on) )?({_QUALIFIER} ((or|and) )?)*{_SUBJECT}( (or|and) {_SUBJECT})?"
    r"( (info|information|known|recorded|reported|on file))?( situation)? ?"
    r"|keine (bekannten )?allergien?( bekannt)?){1,2}"
)
_MAX_NONE_KNOWN_LENGTH = 80


def is_null_marker(text: str) -> bool:
    """Return whether `text` is empty or is a program's marker for null: `NA`, `\\N`, `#REF!`."""
    return text.lower() in _NULL_MARKERS and text not in _ABBREVIATIONS


def is_missing(text: str) -> bool:
    """Return whether `text` is a null marker or a placeholder such as `unknown`, `none` or `-`.

    Use it where a name, number or date is expected. In a result or free text, `none` has a meaning.
    """
    return text.strip().lower() in _PLACEHOLDERS and text not in _ABBREVIATIONS


def is_filler_identifier(text: str) -> bool:
    """Return whether `text` stands for an unknown identifier, which patients may share."""
    return text.lower() in _PLACEHOLDERS or bool(_FILLER_IDENTIFIER.fullmatch(text))


def is_none_known(system: str | None, code: str | None, title: str | None) -> bool:
    """Return whether an allergy, diagnosis, medication or procedure only states "none known"."""
    if code in _NONE_KNOWN_SNOMED_CODES:
        return resolve_code_system(system or SNOMED) == SNOMED
    if (code or title or "").lower() in ("none", "nil"):
        return True
    return any(
        _NONE_KNOWN_TEXT.fullmatch(" ".join(re.findall(r"[^\W_]+", text.lower())))
        for text in (code, title)
        if text and len(text) <= _MAX_NONE_KNOWN_LENGTH and text.lstrip(" (")[:1] in "nNkK"
    )
