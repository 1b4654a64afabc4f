"""Which patient identifiers are medical record numbers. Only those join two patient records."""

import re

from aida_history.records import Site

_LABEL = re.compile(r"\b(mrn|medical[ -]?record[ -]?(number|no))\b", re.IGNORECASE)


def is_record_number_source(system: str, label: str, site: Site) -> bool:
    """Test whether `site` declares `system`, or `label` or the end of `system` says MRN.

    The load's issuer and every issuer in an alias count as declared.
    """
    declared = (*site.record_number_systems, site.issuer, *site.aliases, *site.aliases.values())
    return (
        system in declared
        or system.removeprefix("urn:oid:") in declared
        or bool(_LABEL.search(label) or _LABEL.search(system.rstrip("/").rpartition("/")[2]))
    )
