"""Which codes a model learns."""

from collections import Counter
from collections.abc import Sequence, Set

from aida_core.errors import InvalidInputError
from aida_preprocess.examples import MIN_PATIENT_SUPPORT, Example
from aida_preprocess.schema.codes import ICD10, Code, normalize_icd10_code
from aida_training.options import Options

IMPLIED_FRACTION = 0.9


def choose_classes(train: Sequence[Example], options: Options) -> list[Code]:
    """Return, sorted, the most frequent allowed codes with `MIN_PATIENT_SUPPORT` patients."""
    patients = Counter(code for code, _ in {(example.code, example.patient) for example in train})
    allowed = {
        code
        for code in patients
        if (not options.include or _match_code_patterns(code, options.include))
        and not _match_code_patterns(code, options.exclude)
    }
    cases = Counter(example.code for example in train if example.code in allowed)
    chosen, covered = [], 0
    required_count = (options.class_coverage or 1) * cases.total()
    for code in sorted(cases, key=lambda code: (-cases[code], code)):
        if covered >= required_count:
            break
        if patients[code] >= MIN_PATIENT_SUPPORT:
            chosen.append(code)
            covered += cases[code]
    if len(chosen := chosen[: options.classes]) < 2:
        raise InvalidInputError(
            f"training needs two codes that {MIN_PATIENT_SUPPORT} training patients each have,"
            f" and {len(chosen)} such were chosen"
        )
    return sorted(chosen)


def find_implied_pairs(train: Sequence[Example]) -> frozenset[tuple[Code, Code]]:
    """Return each (code, rarer code) where the first nearly always accompanies the second.

    Two codes that come together would split the probability, and neither could be answered. So
    a visit that has both is trained on the rarer one alone.
    """
    counts = Counter(example.code for example in train)
    pair_counts = Counter(
        (other, example.code) for example in train for other in example.reference_codes
    )
    return frozenset(
        (code, rarer)
        for (code, rarer), pair_count in pair_counts.items()
        if (counts[rarer], rarer) < (counts[code], code)
        and pair_count >= IMPLIED_FRACTION * counts[rarer]
    )


def select_labels(example: Example, implied_pairs: Set[tuple[Code, Code]]) -> list[Code]:
    """Return the correct codes of `example` that none of its other codes implies."""
    codes = example.correct_codes
    return [code for code in codes if not any((code, other) in implied_pairs for other in codes)]


def _match_code_patterns(code: Code, patterns: Sequence[str]) -> bool:
    """Match `code` exactly or, in ICD-10, by a prefix (`O`, `J06`) or a range (`C00-C97`)."""
    if not code.system.startswith(ICD10):
        return code.code in patterns
    for pattern in patterns:
        low, *rest = (normalize_icd10_code(end) or end.upper() for end in pattern.split("-"))
        high = rest[-1] if rest else low
        if low <= code.code and code.code[: len(high)] <= high:
            return True
    return False
