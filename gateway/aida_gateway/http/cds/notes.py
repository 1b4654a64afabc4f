"""Extract the note sections that a model may read. The heading and code lists are model-written.

A visit's note usually states its diagnosis, so only text under a known heading is extracted. Any
other heading, or a keyword that introduces a diagnosis, ends the section.
"""

import re
from collections.abc import Collection, Iterator

_HEADINGS = {
    "complaints": r"(?:chief|presenting|main) (?:complaint|concern)s?|complaints?|cc"
    r"|reason for (?:the )?visit|жалобы",
    "anamnesis": r"history of (?:the )?present(?:ing)? (?:illness|complaint)|hpi|hpc|subjective"
    r"|anamnesis|анамнез(?: заболевания)?",
    "examination": r"(?:physical )?exam(?:ination)?|on examination|objective|осмотр|объективно",
}
# LOINC document types that consist of a single section. A triage note maps to complaints.
_TYPES = {
    "complaints": {"10154-3", "29299-5", "46239-0", "54094-8"},
    "anamnesis": {"10164-2"},
    "examination": {"29545-1"},
}
_SUBHEADINGS = (
    r"onset|duration|location|severity|quality|timing|general|vitals|vital signs|bp|hr|rr|temp"
    r"|temperature|pulse|spo2|heent|head|eyes|ears|nose|throat|neck|chest|lungs|respiratory|heart"
    r"|cardiovascular|abdomen|back|skin|extremities|musculoskeletal|neuro|neurological"
)
_OTHER_HEADINGS = (
    r"(?:past|family|social|surgical|medical)[a-z ]{0,20} history|medications|allergies"
    r"|review of systems|results|labs|problems|problem list|summary|treatment|recommendations"
)
_DIAGNOSIS_KEYWORDS = (
    r"assessments?|impressions?|diagnos[ie]s|differential|conclusions?|plan|d?dx|a ?[/&] ?p|mdm"
    r"|medical decision making|диагноз|заключение"
)
_KNOWN_HEADINGS = "|".join(f"(?P<{field}>{pattern})" for field, pattern in _HEADINGS.items())
_LABEL = r"[^\W\d_][\w /&()'-]{0,40}"
_START = r"(?:^|(?<=[.!?;] ))[ \t#*_-]{0,8}"
_SECTION_BOUNDARY = re.compile(
    # Without a colon, a heading needs a line of its own.
    rf"{_START}(?:{_KNOWN_HEADINGS})[ *_]{{0,4}}(?::[*_]{{0,2}}|(?=\r?$))"
    rf"|(?P<inner>{_START}(?:{_SUBHEADINGS})[ *_]{{0,4}}:)"
    rf"|{_START}{_LABEL}[*_]{{0,2}}:(?!\d|//)"
    rf"|^[ \t]{{0,8}}(?:#|(?:{_OTHER_HEADINGS})[ \t]{{0,8}}\r?$)"
    rf"|\b(?:{_DIAGNOSIS_KEYWORDS})\b",
    re.IGNORECASE | re.MULTILINE,
)


def extract_note_sections(text: str, type_codes: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield (Predict request field, section text) for each recognized section of `text`."""
    field = next((name for name, codes in _TYPES.items() if not codes.isdisjoint(type_codes)), None)
    start = 0
    for boundary in (
        *(
            candidate
            for candidate in _SECTION_BOUNDARY.finditer(text)
            if candidate.lastgroup != "inner"
        ),
        None,
    ):
        if field and (
            section := text[start : boundary.start() if boundary else None].strip(" \t\r\n-*")
        ):
            yield field, section
        if boundary:
            field, start = boundary.lastgroup, boundary.end()
