import pytest

from aida_history.formats.values import read_result


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<b>6.8</b>", {"value": 6.8, "comparator": None}),
        ('<font color="red">&lt;0.01</font>', {"value": 0.01, "comparator": "<"}),
        ("<b><0.01</b>", {"value": 0.01, "comparator": "<"}),
        ("10<sup>3</sup>", {"text": "10^3"}),
        ("No growth<br/>after <LOD 48 h", {"text": "No growth after <LOD 48 h"}),
        ("<LOD> A&E", {"text": "<LOD> A&E"}),
        ("a<b and c>d", {"text": "a<b and c>d"}),
    ],
)
def test_html_is_stripped_from_results(text, expected):
    assert read_result(text, "value") == expected
