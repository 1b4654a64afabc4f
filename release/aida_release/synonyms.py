"""Codes that a site counts as one diagnosis."""

from collections.abc import Iterable, Sequence

from aida_preprocess.schema.codes import ICD10, Code, get_system_family


class Synonyms:
    def __init__(self, groups: Iterable[Sequence[str]]) -> None:
        self._canonical_codes = {code: group[0] for group in groups for code in group}

    def agree(self, answer: Code, doctor_codes: Iterable[Code]) -> bool | None:
        """Whether one of the doctor's codes is the answer, a synonym, or a finer code below one.

        This is the one definition of a correct answer in calibration, evaluation and monitoring.
        Return None if none of `doctor_codes` is in the code system of `answer`.
        """
        is_icd10 = answer.system.startswith(ICD10)
        comparable = [
            doctor_code.code
            for doctor_code in doctor_codes
            if get_system_family(doctor_code.system) == get_system_family(answer.system)
        ]
        expected = self._canonical_codes.get(answer.code, answer.code)
        prefixes = (
            self._canonical_codes.get(code[:size], code[:size])
            for code in comparable
            for size in range(3 if is_icd10 else len(code), len(code) + 1)
        )
        return expected in prefixes if comparable else None

    def agree_any(self, answers: Iterable[Code], doctor_codes: Sequence[Code]) -> bool | None:
        """Return whether any of `answers` agrees; None if none can be compared."""
        verdicts = {self.agree(answer, doctor_codes) for answer in answers}
        return True in verdicts if verdicts - {None} else None
