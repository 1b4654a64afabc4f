"""Identifiers in table cells, which spreadsheets and data frames reformat as numbers."""

import re
from decimal import Decimal

from aida_core.errors import InvalidInputError
from aida_preprocess.schema.missing_values import is_missing
from aida_preprocess.schema.number_parsing import DecimalMark, list_interpretations

_MAX_EXACT_FLOAT = 2**53
_ZERO_FRACTION = re.compile(r"([0-9]+)[.,]0+")
_SCIENTIFIC = re.compile(r"[0-9]+(?:[.,][0-9]+E\+?|E\+)[0-9]{1,3}", re.IGNORECASE)
# Points and plain spaces are not listed: issuers print their own identifiers with them.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,'’\xa0\u2009\u202f][0-9]{3})+(?:[.,]0+)?")
_ZERO_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,]000")


def parse_table_identifier(text: str, field: str, decimal_mark: DecimalMark | None = None) -> str:
    """Normalize `1001.0`, `1,001` or `1.001E+3` to `1001`, and a missing value to "".

    Raise an error that names `field` if digits were lost, or if `text` is ambiguous without
    `decimal_mark`, as `12.000` is. Any other text is returned unchanged.
    """
    if text.isdigit():
        return text
    if is_missing(text):
        return ""
    if _ZERO_THOUSANDS.fullmatch(text):
        if not decimal_mark:
            raise InvalidInputError(
                f"{field}: a separator before 000 may mark decimals or thousands;"
                " export the column as text"
            )
        return str(int(Decimal(list_interpretations(text)[decimal_mark])))
    if _GROUPED.fullmatch(text):
        numbers = map(Decimal, list_interpretations(text).values())
        return next((str(int(number)) for number in numbers if number == int(number)), text)
    if match := _ZERO_FRACTION.fullmatch(text):
        identifier, is_exact = match[1], True
    elif _SCIENTIFIC.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        identifier = f"{number:.0f}"
        is_exact = number == int(number) and len(number.as_tuple().digits) >= len(identifier)
    else:
        return text
    if not is_exact or Decimal(identifier) > _MAX_EXACT_FLOAT:
        raise InvalidInputError(f"{field}: a spreadsheet has rounded it; export it as text")
    return identifier
