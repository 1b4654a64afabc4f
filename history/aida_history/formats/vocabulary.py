"""Lists of codes that every format's converter needs. They are model-written."""

import re

NOTE_CODES = {
    "11488-4",
    "11506-3",
    "18842-5",
    "28570-0",
    "34111-5",
    "34117-2",
    "34133-9",
    "51847-2",
}
NOTE_TITLE = re.compile(r"\b(note|summary|discharge|consult\w*|letter)\b", re.IGNORECASE)
# Observations whose value is a diagnosis.
DIAGNOSIS_CODES = {"8646-2", "8651-2", "11535-2", "18630-4", "29308-4", "282291009", "439401001"}
CHIEF_COMPLAINT_CODES = {"8661-1", "10154-3"}
# Interpretation codes that are the result itself, and that no `Flag` expresses.
SUSCEPTIBILITY_RESULTS = {
    "S": "susceptible",
    "I": "intermediate",
    "R": "resistant",
    "NS": "non-susceptible",
    "SDD": "susceptible, dose dependent",
}

# Identifier types (HL7 table 0203) of a medical record number.
RECORD_NUMBER_TYPES = {"MR", "MRT", "PI"}
# Social security, licence, passport, insurance and account numbers get mistyped, reused and
# shared within families. Joining records on them would mix patients.
UNFIT_IDENTIFIER_TYPES = {"SS", "DL", "PPN", "MB", "SN", "SB", "AN", "VN", "TAX"}
UNFIT_IDENTIFIER_SYSTEMS = re.compile(
    r"http://hl7.org/fhir/sid/(us-ssn|us-medicare|us-mbi|passport-.*)"
    r"|urn:oid:2\.16\.840\.1\.113883\.4\.(1|572|927|3\..*|330\..*)"
)
UUID = re.compile("-".join(f"[0-9a-fA-F]{{{length}}}" for length in (8, 4, 4, 4, 12)))
