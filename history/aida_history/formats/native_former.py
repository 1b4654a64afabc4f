"""How version 0.2.0 read an event of the native format, where that differs.

An event without an id is stored under a hash of its content. Reloading a file must reproduce that
hash, or the event would be stored twice. These patterns therefore never change.
"""

import re
from typing import Any

from aida_core.validation import clean_text
from aida_history.formats.values import Fields
from aida_preprocess.schema.codes import ICD10, resolve_system_alias

_RESULT = re.compile(r"\s*(<=?|>=?|≤|≥)?\s*[+-]?(\d+([.,]\d+)?|\.\d+)\s*", re.ASCII)
_ICD10_CODE = re.compile(r"([A-Z][0-9][0-9A-Z])[.,]?([0-9A-Z]{0,4})[*+†]?")
_HOMOGLYPHS = str.maketrans("АВСЕНКМОРТХ", "ABCEHKMOPTX")


def get_former_code(code: str, system: str | None) -> Fields:
    match = _ICD10_CODE.fullmatch(code.upper().translate(_HOMOGLYPHS))
    system = resolve_system_alias(system) if system else ICD10 if match else ""
    if match and system.startswith(ICD10):
        code = ".".join(filter(None, match.groups()))
    return {"system": system, "code": code}


def get_former_result(raw_value: Any, comparator: str | None, text: str | None) -> Fields:
    if not isinstance(raw_value, str) or _RESULT.fullmatch(value_text := clean_text(raw_value)):
        return {"text": text}
    text = ". ".join(filter(None, [value_text, text])) or None
    return {"value": None, "comparator": comparator, "text": text}
