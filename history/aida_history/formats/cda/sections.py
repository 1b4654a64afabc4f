"""What a CDA section is for. The table of LOINC codes and templates is model-written."""

import re
from enum import Enum, auto

from aida_history.formats.cda.narrative import render
from aida_history.formats.cda.xml import Element, find_child, get_code, get_template_ids


class Role(Enum):
    COMPLAINT = auto()
    ANAMNESIS = auto()
    EXAMINATION = auto()
    PROBLEMS = auto()
    PAST_PROBLEMS = auto()
    FINAL_DIAGNOSES = auto()
    WORKING_DIAGNOSES = auto()
    RESULTS = auto()
    VITALS = auto()
    MEDICATIONS = auto()
    ALLERGIES = auto()
    PROCEDURES = auto()
    ENCOUNTERS = auto()
    FINDINGS = auto()
    IMPRESSION = auto()
    ASSESSMENT = auto()
    FAMILY = auto()
    PAYERS = auto()
    OTHER = auto()


_CODES_BY_ROLE = {
    Role.COMPLAINT: "8661-1 10154-3 29299-5 46239-0 22.2.12 22.2.13",
    Role.ANAMNESIS: "10164-2",
    Role.EXAMINATION: "29545-1 22029-3 11384-5 10210-3 2.10",
    Role.PROBLEMS: "11450-4 22.2.5 22.2.5.1 1.11",
    Role.PAST_PROBLEMS: "11348-0 22.2.20",
    Role.FINAL_DIAGNOSES: "11535-2 78375-3 10218-6 59769-0 29548-5 22.2.24 22.2.35 22.2.36",
    Role.WORKING_DIAGNOSES: "46241-6 42347-5 10219-4 22.2.43 22.2.34",
    Role.RESULTS: "30954-2 11502-2 26436-6 22.2.3 22.2.3.1 1.14",
    Role.VITALS: "8716-3 22.2.4 22.2.4.1 1.16",
    Role.MEDICATIONS: "10160-0 10183-2 75311-1 42346-7 29549-3 22.2.1 22.2.1.1 22.2.11.1 1.8",
    Role.ALLERGIES: "48765-2 10155-0 22.2.6 22.2.6.1 1.2",
    Role.PROCEDURES: "47519-4 10167-5 22.2.7 22.2.7.1 1.12",
    Role.ENCOUNTERS: "46240-8 22.2.22 22.2.22.1 1.3",
    Role.FINDINGS: "121070 18782-3 59776-5 6.1.2",
    Role.IMPRESSION: "121072 121076 19005-8 55110-1",
    Role.ASSESSMENT: "51848-0 51847-2 18776-5 11496-7 8648-8 22.2.8 22.2.9 22.2.10",
    Role.FAMILY: "10157-6 22.2.15 1.4",
    Role.PAYERS: "48768-6 22.2.18 1.9",
}
_ROLES = {marker: role for role, codes in _CODES_BY_ROLE.items() for marker in codes.split()}
_ASSESSMENT_TITLE = re.compile(r"assess|\bplan|diagnos|impression|conclusion", re.IGNORECASE)

VISIT_FIELDS = {
    Role.COMPLAINT: "text",
    Role.ANAMNESIS: "anamnesis",
    Role.EXAMINATION: "examination",
}


def classify_section(section: Element, parent_role: Role) -> Role:
    if parent_role in (Role.FAMILY, Role.PAYERS):
        return parent_role
    code = get_code(section)
    codes = (code, *sorted(get_template_ids(section)))
    role = next((_ROLES[marker] for marker in codes if marker in _ROLES), None)
    # An uncoded subsection could be anything, such as "Ruled out" or a diagnosis in any language.
    if role is None:
        inherits = parent_role in (Role.RESULTS, Role.VITALS, Role.MEDICATIONS, Role.FINDINGS)
        role = parent_role if inherits or (code and parent_role is Role.EXAMINATION) else Role.OTHER
    # The visit's text is the model's input, so it must hold nothing that may leak the label.
    if role in VISIT_FIELDS and (
        parent_role is Role.ASSESSMENT
        or _ASSESSMENT_TITLE.search(render(find_child(section, "title")))
    ):
        return Role.ASSESSMENT
    return role
