"""Parsing a CDA document from an untrusted sender, and finding its elements."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lxml import etree

from aida_core.errors import InvalidInputError

Element = etree._Element
V3 = "{urn:hl7-org:v3}"
ABSENT = etree.Element("absent")
"""Placeholder for a missing element. It has no attributes, text or children."""

MAX_TAGS = 2_000_000  # A tree of tiny elements takes thirty times its file's size in memory.
_CHUNK_BYTES = 16_384
_SAFE_PARSER_OPTIONS: dict[str, Any] = {
    "resolve_entities": False,
    "load_dtd": False,
    "no_network": True,
}


class _PrologEndedError(Exception):
    pass


class _Prolog:
    """Stops the parser at a DTD, before anything in it is read, or else at the root element."""

    def doctype(self, *_: object) -> None:
        raise InvalidInputError("DOCTYPE: a DTD or entity declaration is not accepted")

    def start(self, *_: object) -> None:
        raise _PrologEndedError

    def close(self) -> None:
        pass


def parse(document: bytes) -> Element:
    if document.count(b"<") > MAX_TAGS:
        raise InvalidInputError(f"XML: more than {MAX_TAGS:,} tags")
    target: Any = _Prolog()
    try:
        # The parser looks for the DTD, since a search of the bytes would miss other encodings.
        with suppress(_PrologEndedError):
            prolog = etree.XMLParser(target=target, **_SAFE_PARSER_OPTIONS)
            for start in range(0, len(document), _CHUNK_BYTES):
                prolog.feed(document[start : start + _CHUNK_BYTES])
            prolog.close()
        # Without `huge_tree`, libxml2 refuses 256 levels of nesting and a node of 10 MB.
        parser = etree.XMLParser(remove_comments=True, remove_pis=True, **_SAFE_PARSER_OPTIONS)
        root: Element = etree.fromstring(document, parser)
    except etree.XMLSyntaxError as error:
        raise InvalidInputError(
            f"XML: not well-formed, nested too deeply or with too large a node, at line"
            f" {error.lineno or 1}"
        ) from None
    if get_tag(root).startswith("{http://hl7.org/fhir}"):
        raise InvalidInputError("XML: FHIR XML is no ClinicalDocument; export FHIR as JSON")
    if root.tag != f"{V3}ClinicalDocument":
        raise InvalidInputError("XML: the root is no ClinicalDocument of urn:hl7-org:v3")
    return root


def find_children(parent: Element, path: str) -> Iterator[Element]:
    """Yield every element at `path`, such as `component/section`. `*` matches any name."""
    name, _, rest = path.partition("/")
    for element in parent.iterchildren(V3 + name):
        yield from find_children(element, rest) if rest else (element,)


def find_child(parent: Element, path: str) -> Element:
    return next(find_children(parent, path), ABSENT)


def get_attribute(element: Element, name: str) -> str:
    return element.get(name, "").strip()


def get_code(parent: Element, path: str = "code") -> str:
    return get_attribute(find_child(parent, path), "code")


def get_template_ids(element: Element) -> set[str]:
    """Return the template IDs of `element`, without the common prefix of HL7's CDA guides."""
    roots = (get_attribute(template, "root") for template in find_children(element, "templateId"))
    return {root.removeprefix("2.16.840.1.113883.10.20.") for root in roots}


def get_tag(element: Element) -> str:
    return str(element.tag).removeprefix(V3)


def format_location(element: Element) -> str:
    return f"line {element.sourceline or 1}"
