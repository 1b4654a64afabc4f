"""Diagnosis codes: the parser that every format shares, the ICD-10 hierarchy, and titles."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from aida_preprocess.schema.code_systems import ICD9 as ICD9
from aida_preprocess.schema.code_systems import ICD10 as ICD10
from aida_preprocess.schema.code_systems import LOINC as LOINC
from aida_preprocess.schema.code_systems import (
    RXNORM,
    SNOMED,
    get_icd10_variant,
    resolve_code_system,
)

_ALIASES = {
    "icd-10": ICD10,
    "icd10": ICD10,
    "icd-9": ICD9,
    "icd9": ICD9,
    "loinc": LOINC,
    "snomed": SNOMED,
    "rxnorm": RXNORM,
}
# Cyrillic, Greek, Turkish and full-width characters that look like ASCII ones.
_HOMOGLYPHS = str.maketrans("АВСЕНКМОРТХУІЈЅΑΒΕΖΗΙΚΜΝΟΡΤΥΧİ", "ABCEHKMOPTXYIJSABEZHIKMNOPTYXI") | {
    code_point: code_point - 0xFEE0 for code_point in range(0xFF01, 0xFF5F)
}
_MAX_CODE_LENGTH = 40
_CATEGORY = r"(?:[A-Z][0-9][0-9A-Z]|QA0)"
_ICD10_CODE = re.compile(
    rf"(?P<category>{_CATEGORY})(?P<dot>[.,]?)(?P<subcode>[0-9A-Z]{{0,4}})"
    r"(?P<markers>(?:[-.*+†‡!()\s][-.*+†‡!()\sVAZGLRB]*)?)"
)
_DAGGER_ASTERISK_PAIR = re.compile(rf"(.+[+†].*?)[\s,;/]*\(?({_CATEGORY}[^*+†]*\*)\)?(.*)")
_MARKERS = re.compile(r"([VAZG]?)[LRB]?|[LRB]([VAZG])")
_SUBCODE_WITH_MARKERS = re.compile(r"([0-9]{0,2}|X)([VAZGLRB]{1,2})")
# ICD-10-CM codes and subcategories whose end resembles a marker.
_CM_CODE_WITH_FINAL_LETTER = re.compile(
    r"(C49|C50|C84|C9[1236]|D4[67]|D75|E1[016]|E88|F0[123]|F32|F68|F78|G20|G35|G4[03]|G90|H9[03]"
    r"|I21|I82|K31|K82|L24|L98|M05|M45|M51|M79|M96|N0[0-7]|N8[05]|O09|R09|R10|Z51|Z67|Z91)[ABZ]"
    r"|(C8[1-8][0-9]|H442|H578|M05[78]|M06[08]|M08[02489]|M625|N803|P041|R108|R402|Y936|Z368)A"
    r"|(H442|N803)B|I82[45]Z|M350[AB]|(H010[012]|H022[0-3]|H0288)[AB]|M45AB|Y93[ABG]"
    r"|S02(11|40)[ABG]{2}|S06[0-9]{2}AA"
)
_VARIANTS_WITH_LETTER_SUBCODES = {"cm", "se", "dk"}
# ICD-9-CM's V codes, and its E codes without their decimal point, are also well-formed ICD-10.
_ALSO_ICD9 = re.compile(
    r"V(0[1-9]|[1-8][0-9]|9[01])[.,]?[0-9]{0,2}|E([89][0-9]{2}|0[012][0-9]|030)[0-9]?"
)


class Code(NamedTuple):
    system: str
    code: str


class Certainty(StrEnum):
    """The ICD-10-GM certainty markers. A code without a marker is `CONFIRMED`."""

    CONFIRMED = "G"
    SUSPECTED = "V"
    RESOLVED = "Z"  # A past condition that no longer causes symptoms.
    EXCLUDED = "A"


class ParsedDiagnosis(NamedTuple):
    system: str  # Empty if the source gives none and the code does not determine it.
    code: str
    certainty: Certainty = Certainty.CONFIRMED
    manifestation: str | None = None  # The asterisk code of a dagger and asterisk pair.

    @property
    def is_provisional(self) -> bool:
        """Whether the diagnosis belongs in the history but must not become a label."""
        return self.certainty in (Certainty.SUSPECTED, Certainty.RESOLVED)

    @property
    def is_excluded(self) -> bool:
        """Whether the source states that the patient does not have the condition."""
        return self.certainty is Certainty.EXCLUDED


def resolve_system_alias(name: str) -> str:
    return _ALIASES.get(name.lower(), name)


def get_system_family(system: str) -> str:
    """Map every ICD-10 modification to `ICD10`, since sources use them interchangeably."""
    return ICD10 if system.startswith(ICD10) else system


@lru_cache(2**14)
def parse_diagnosis(code: str, system: str | None = None) -> ParsedDiagnosis:
    """Normalize a diagnosis `code`, and separate it from its markers.

    `system` is the name, OID or URI as the source wrote it: the ICD-10 modification decides
    whether a final letter is a marker. Without `system`, a code is ICD-10 only if it has that
    format and cannot be ICD-9. A code that is not ICD-10 is returned unchanged.
    """
    code = code.strip()
    uri = resolve_code_system(system or "") or ""
    variant = get_icd10_variant(system) if system else ""
    text = code.upper().translate(_HOMOGLYPHS)
    if variant is None or len(text) > _MAX_CODE_LENGTH or (not uri and _ALSO_ICD9.fullmatch(text)):
        return ParsedDiagnosis(uri, code)
    manifestation = None
    if pair := _DAGGER_ASTERISK_PAIR.fullmatch(text):
        text, manifestation = pair[1] + pair[3], normalize_icd10_code(pair[2])
    if not (parsed := _parse_icd10(text, variant)):
        return ParsedDiagnosis(uri, code)
    return ParsedDiagnosis(uri or ICD10, *parsed, manifestation)


def _parse_icd10(text: str, variant: str) -> tuple[str, Certainty] | None:
    if variant == "dk":
        text = re.sub("^D(?=[A-Z])", "", text)  # Denmark prefixes every diagnosis with D.
    if not (match := _ICD10_CODE.fullmatch(text)):
        return None
    category, subcode = match["category"], match["subcode"]
    letters = re.sub("[^A-Z]", "", match["markers"])
    if subcode in ("XA", "XD") and not match["dot"]:
        subcode = ""  # The UK's filler X, followed by its letter for asterisk or dagger.
    elif (attached := _SUBCODE_WITH_MARKERS.fullmatch(subcode)) and (
        variant == "gm"
        or not (
            variant in _VARIANTS_WITH_LETTER_SUBCODES
            or (match["dot"] and not attached[1])
            or _CM_CODE_WITH_FINAL_LETTER.fullmatch(category + subcode)
        )
    ):
        subcode, letters = attached[1], attached[2] + letters
    if not (markers := _MARKERS.fullmatch(letters)):
        return None
    code = f"{category}.{subcode.rstrip('X')}".rstrip(".")
    return code, Certainty(markers[1] or markers[2] or Certainty.CONFIRMED)


def normalize_icd10_code(code: str) -> str | None:
    """Normalize `j06.9`, `J069` or `J06.9 G` to `J06.9`.

    Return None unless `code` is one ICD-10 code with no marker that changes its meaning.
    """
    text = code.strip().upper().translate(_HOMOGLYPHS)
    parsed = _parse_icd10(text, "") if len(text) <= _MAX_CODE_LENGTH else None
    return parsed[0] if parsed and parsed[1] is Certainty.CONFIRMED else None


def normalize_diagnosis_code(code: str, system: str | None = None) -> Code:
    """Normalize `code` for comparison. For callers that do not handle `Certainty`.

    A suspected, resolved or excluded diagnosis keeps its marker, so it never equals the code.
    """
    parsed = parse_diagnosis(code, system)
    is_confirmed = parsed.certainty is Certainty.CONFIRMED
    return Code(parsed.system, parsed.code if is_confirmed else f"{parsed.code} {parsed.certainty}")


def count_shared_icd10_levels(first: Code, second: Code) -> int:
    """Count the ICD-10 levels that two codes have in common: letter, decade, category."""
    if not get_system_family(first.system) == get_system_family(second.system) == ICD10:
        return 0
    return sum(first.code[:size] == second.code[:size] for size in (1, 2, 3))


def lookup_icd10_title(code: Code) -> str:
    """Return WHO's title for an ICD-10 `code`, or "" if there is none."""
    import simple_icd_10  # Reads its whole table on import.

    known = code.system.startswith(ICD10) and simple_icd_10.is_valid_item(code.code)
    return str(simple_icd_10.get_description(code.code)) if known else ""
