"""Conversion of HTML to plain text."""

import re
from html import unescape

from lxml import etree

from aida_core.errors import InvalidInputError
from aida_core.validation import clean_text

_INLINE = {"a", "b", "code", "em", "font", "i", "span", "strong", "sub", "sup", "u"}
_TAG_NAMES = (
    f"{'|'.join(sorted(_INLINE))}|big|blockquote|body|br|center|div|h[1-6]|head|hr|html|img|li"
    "|meta|ol|p|pre|script|small|style|table|tbody|td|th|thead|title|tr|tt|ul"
)
# An attribute needs a value, so that "a<b and c>d" is not a tag.
_ATTRIBUTE = r"""\s++[\w:-]++\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|[^\s<>]++)"""
_TAG_TAIL = rf"/?(?:{_TAG_NAMES})(?:{_ATTRIBUTE})*+\s*+/?>"
_TAG = re.compile(f"<{_TAG_TAIL}", re.IGNORECASE)
_LITERAL_LESS_THAN = re.compile(f"<(?!{_TAG_TAIL}|!--|!doctype)", re.IGNORECASE)
_ENTITY = re.compile(r"&(?:[a-zA-Z][a-zA-Z0-9]{1,9}|#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6});")


def strip_html(text: str) -> str:
    """Remove HTML tags and entities from `text`, a field that is meant to be plain text.

    A "<" that starts no known tag is kept, as in "<0.01". Text without markup is unchanged.
    """
    if "<" in text and _TAG.search(text):
        return convert_html_to_text(_LITERAL_LESS_THAN.sub("&lt;", text))
    if "&" in text:
        return clean_text(_ENTITY.sub(lambda entity: unescape(entity[0]), text))
    return text


def convert_html_to_text(markup: str) -> str:
    return clean_text(" ".join(" ".join(_extract_blocks(markup)).split()))


def convert_html_to_lines(markup: str) -> str:
    """Convert `markup` to text, with one line for each block element."""
    return clean_text("\n".join(" ".join(block.split()) for block in _extract_blocks(markup)))


def _extract_blocks(markup: str) -> list[str]:
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True)
    root = etree.fromstring(clean_text(markup).encode(), parser)
    if any(error.level_name == "FATAL" for error in parser.error_log):
        raise InvalidInputError("text: its HTML is nested too deeply, or too large")
    if root is None:
        return []
    etree.strip_elements(root, "head", "script", "style", with_tail=False)
    for superscript in root.iter("sup"):  # Without the caret, 10<sup>3</sup> would read as 103.
        if (superscript.text or "").lstrip("+-\N{MINUS SIGN}")[:1].isdigit():
            superscript.text = f"^{superscript.text}"
    etree.strip_tags(root, *_INLINE)
    return list(root.itertext())
