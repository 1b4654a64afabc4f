"""Code system URIs, and the names and OIDs that sources use for them. Model-written."""

import re
from functools import lru_cache

ICD10 = "http://hl7.org/fhir/sid/icd-10"
ICD9 = "http://hl7.org/fhir/sid/icd-9-cm"
LOINC = "http://loinc.org"
SNOMED = "http://snomed.info/sct"
RXNORM = "http://www.nlm.nih.gov/research/umls/rxnorm"
ICD9_PROCEDURES = "http://www.cms.gov/Medicare/Coding/ICD9"
ICD10_PROCEDURES = "http://www.cms.gov/Medicare/Coding/ICD10"

# For each URI: the suffixes of its OIDs under HL7's root, and its names.
_ALIASES = {
    LOINC: ("6.1", "LN LOINC"),
    SNOMED: ("6.96", "SCT SNOMED SNOMEDCT"),
    RXNORM: ("6.88", "RXN RXNORM"),
    ICD10: ("6.3", ""),
    f"{ICD10}-cm": ("6.90", ""),
    ICD9: ("6.2 6.42 6.103", "I9 I9C I9CDX ICD9 ICD9CM I9CM"),
    ICD9_PROCEDURES: ("6.104", "I9CP"),
    ICD10_PROCEDURES: ("6.4", "I10P I10PCS ICD10PCS"),
    "http://www.ama-assn.org/go/cpt": ("6.12", "C4 CPT CPT4"),
    "http://hl7.org/fhir/sid/ndc": ("6.69", "NDC"),
    "http://www.whocc.no/atc": ("6.73", "WC ATC"),
    "http://hl7.org/fhir/sid/cvx": ("12.292", "CVX"),
}
SYSTEMS_BY_OID = {
    f"urn:oid:2.16.840.1.113883.{suffix}": uri
    for uri, (suffixes, _) in _ALIASES.items()
    for suffix in suffixes.split()
}
_SYSTEMS_BY_NAME = {name: uri for uri, (_, names) in _ALIASES.items() for name in names.split()}

# ICD-10 in several languages, then an optional modification and an optional year.
_ICD10_NAME = re.compile(
    r"(?:I|ICD|CIM|CIE|CID|MKB|МКБ|МКХ|MKN|MKCH|BNO|RHK|SSK|TLK)10"
    r"(|C|CM|GM|AM|CA|WHO|OMS|FR|ES|NL|DE|UK|UK5|TM|SE|DK|NO|FI|BE|BR|RU|CN|BMG|BMSGPK|SGBV)"
    r"(?:V?(?:19|20)\d\d)?"
)
_VARIANT_SYNONYMS = {"c": "cm", "es": "cm", "be": "cm", "de": "gm", "sgbv": "gm"}
# ICD-10-GM has a new OID each year, in an arc that it shares with other code systems.
_GM_OID_SUFFIXES = "311 318 330 356 384 388 409 413 417 424 430 463 471 477 486 502 518 530 554"
_VARIANTS_BY_OID = {
    **{f"1.2.276.0.76.5.{suffix}": "gm" for suffix in _GM_OID_SUFFIXES.split()},
    "2.16.840.1.113883.6.3": "",
    "2.16.840.1.113883.6.3.2": "nl",
    "2.16.840.1.113883.6.90": "cm",
    "2.16.840.1.113883.6.94": "ca",
    "2.16.840.1.113883.6.135": "am",
    "1.2.643.5.1.13.13.11.1005": "ru",
    "1.2.752.116.1.1.1": "se",
    "1.2.752.116.1.1.1.1.3": "se",
    "1.2.208.176.2.4.12": "dk",
    "2.16.578.1.12.4.1.1.7110": "no",
}


def normalize_name(name: str) -> str:
    """Convert `name` to upper case and remove everything but letters and digits."""
    return re.sub(r"[\W_]", "", name.upper())


@lru_cache(1000)
def get_icd10_variant(system: str) -> str | None:
    """Return the ICD-10 modification that a name, OID or URI denotes, such as `cm` or `gm`.

    Return "" for ICD-10 with no stated modification, and None for any other system.
    """
    oid = system.removeprefix("urn:oid:")
    if oid in _VARIANTS_BY_OID:
        return _VARIANTS_BY_OID[oid]
    if system == ICD10_PROCEDURES:
        return None
    name = system
    if "://" in system:
        # The last path segment names the system, unless it is a version.
        name = re.sub(r"(\|.*|(/v?[\d.]*|/en)+)$", "", system).rpartition("/")[2]
    if not (match := _ICD10_NAME.fullmatch(normalize_name(name))):
        return "" if system.startswith(ICD10) and not system.endswith("pcs") else None
    return _VARIANT_SYNONYMS.get(match[1].lower(), match[1].lower())


@lru_cache(1000)
def resolve_code_system(system: str) -> str | None:
    """Return the URI for a code system's name, OID or URI. An unknown one is returned unchanged.

    Every ICD-10 modification resolves to a URI that starts with `ICD10`.
    """
    uri = SYSTEMS_BY_OID.get(f"urn:oid:{system.removeprefix('urn:oid:')}")
    if uri := uri or _SYSTEMS_BY_NAME.get(normalize_name(system)):
        return uri
    if system.startswith(ICD10) or (variant := get_icd10_variant(system)) is None:
        return system or None
    # These end their own codes in letters, so a stored code needs the variant to be parsed again.
    return f"{ICD10}-{variant}" if variant in ("se", "dk") else ICD10
