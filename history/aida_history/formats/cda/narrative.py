"""The human-readable part of a CDA document, as plain text."""

import re
from base64 import b64decode
from collections.abc import Container, Iterator

from lxml import etree

from aida_core.errors import InvalidInputError
from aida_core.validation import clean_text
from aida_history.formats.cda.xml import (
    ABSENT,
    V3,
    Element,
    find_child,
    find_children,
    get_attribute,
    get_tag,
)

_ROWS = {"tr", "item", "paragraph"}
_BLOCKS = {*_ROWS, "br", "caption", "list", "table"}
_CELLS = {"td", "th"}
# Python's other codecs include some that take quadratic time.
_CHARSET = re.compile(r"utf|iso|windows|cp|koi8|latin|(us-)?ascii|gb|big5|shift|euc", re.IGNORECASE)


def render(element: Element, excluded: Container[Element] = ()) -> str:
    """Render a line for each paragraph, list item and table row, with `|` between cells."""
    chunks: list[str] = []

    def write(node: Element, in_cell: bool) -> None:
        name = get_tag(node)
        if node in excluded or node.get("revised") == "delete":
            return
        if name == "table" and _has_only_headings(node, excluded):
            return
        separator = "" if name not in _BLOCKS else " " if in_cell else "\n"
        # Without the caret, 10³ would read as 103.
        opening = {"sup": "^", "footnote": " "}.get(name, separator)
        chunks.extend((opening, (node.text or "").replace("\n", " ")))
        for child_node in node:
            write(child_node, in_cell or name in _CELLS)
            chunks.append((child_node.tail or "").replace("\n", " "))
        chunks.append(" | " if name in _CELLS else separator)

    write(element, False)
    lines = (" ".join(line.split()) for line in clean_text("".join(chunks)).split("\n"))
    return "\n".join(filter(None, (line.rstrip("| ") for line in lines)))


def _has_only_headings(table: Element, excluded: Container[Element]) -> bool:
    rows = [row for row in find_children(table, "tbody/tr") if find_child(row, "td") is not ABSENT]
    return bool(rows) and all(row in excluded for row in rows)


class Narrative:
    """Resolves references from entries to their document's narrative."""

    def __init__(self, root: Element, size: int) -> None:
        self._targets = {element.get("ID"): element for element in root.iter() if element.get("ID")}
        # Many entries that cite one long passage must not multiply the document's size.
        self._remaining_bytes = 8 * size + 1_000_000

    def resolve_text(self, element: Element) -> str:
        """Return the inline or referenced text of an `originalText`, `text` or `value`."""
        inline_text = render(element)
        target = self._resolve_reference(find_child(element, "reference"))
        if inline_text or target is None:
            return inline_text
        if self._remaining_bytes > 0:
            self._remaining_bytes -= len(etree.tostring(target))
        if self._remaining_bytes <= 0:
            raise InvalidInputError("reference: the entries cite far more text than there is")
        return render(target)

    def find_referenced_rows(self, entry: Element) -> Iterator[Element]:
        """Yield the rows, list items and paragraphs that `entry` references."""
        for reference in entry.iter(f"{V3}reference"):
            if (target := self._resolve_reference(reference)) is not None:
                ancestors = (target, *target.iterancestors(f"{V3}tr", f"{V3}item"))
                row = next((element for element in ancestors if get_tag(element) in _ROWS), None)
                if row is not None:
                    yield row

    def _resolve_reference(self, reference: Element) -> Element | None:
        return self._targets.get(get_attribute(reference, "value").removeprefix("#"))


def read_plain_body(text: Element) -> str:
    """Return a `nonXMLBody`'s text. Empty for a scan, a PDF or a link, which is never followed."""
    media_type = get_attribute(text, "mediaType").lower().partition(";")[0] or "text/plain"
    if media_type != "text/plain" or text.get("compression"):
        return ""
    content = "".join([text.text or "", *(node.tail or "" for node in text)])
    if get_attribute(text, "representation") == "B64":
        charset = get_attribute(text, "charset") or "utf-8"
        try:
            if not _CHARSET.match(charset):
                raise LookupError
            data = b64decode("".join(content.split()), validate=True)
            content = data.decode(charset)
        except (ValueError, LookupError):
            raise InvalidInputError("nonXMLBody/text: not base64 text in its charset") from None
    return clean_text(content)
