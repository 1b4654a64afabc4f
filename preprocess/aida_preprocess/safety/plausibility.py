"""Diagnoses that a patient's recorded sex or age rules out."""

from functools import lru_cache

from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.schema import PlausibilityRule, contains_code
from aida_preprocess.schema.cases import Sex
from aida_preprocess.schema.codes import ICD10, get_system_family, normalize_diagnosis_code


def is_ruled_out(
    system: str, code: str, age: int | None, sex: Sex | None, rules: SafetyRules
) -> bool:
    """Return whether `age` or `sex` makes `code` impossible. Only ICD-10 codes are ruled out."""
    return any(
        (rule.sex is not None and sex in ("female", "male") and sex != rule.sex)
        or (age is not None and rule.excludes_age(age))
        for rule in _find_restrictions(system, code, rules)
    )


def normalize_icd10(system: str, code: str) -> str | None:
    """Return the standard form of `code`, or None if `system` is not ICD-10 or a modification."""
    normalized = normalize_diagnosis_code(code, system)
    return normalized.code if get_system_family(normalized.system) == ICD10 else None


@lru_cache(16_384)
def _find_restrictions(system: str, code: str, rules: SafetyRules) -> tuple[PlausibilityRule, ...]:
    icd10_code = normalize_icd10(system, code)
    if icd10_code is None:
        return ()
    key = icd10_code.replace(".", "")
    return tuple(
        rule
        for rule in rules.definition.plausibility.values()
        if rule.enabled
        and contains_code(rule.codes, key)
        and not contains_code(rule.except_codes, key)
        # A category is possible if one of its subcodes is.
        and not any(exception.startswith(key) for exception in rule.except_codes)
    )
