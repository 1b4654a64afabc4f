"""Removal of HTML from fields that are meant to be plain text."""

import pytest

from aida_history.formats.markup import strip_html


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<b>5.1</b>", "5.1"),
        ('<SPAN style="color: red"><0.01</SPAN>', "<0.01"),
        ("<p>No growth</p><p>at 48&nbsp;h</p>", "No growth at 48 h"),
        ("Negative<br/>see note<script>alert(1)</script>", "Negative see note"),
        ("10<sup>3</sup> CFU<!-- comment -->", "10^3 CFU"),
        ("<i>x <LOD</i>", "x <LOD"),
        ("&lt;0.01", "<0.01"),
    ],
)
def test_markup_is_removed(text, expected):
    assert strip_html(text) == expected


@pytest.mark.parametrize("text", ["<0.01", "a<b and c>d", "<negative>", "M&not done", "C&S\nsent"])
def test_plain_text_is_unchanged(text):
    assert strip_html(text) == text
