import pytest

from aida_core.errors import InvalidInputError
from aida_pipelines.code_lists import read_code_list, read_synonyms


def test_typed_lists():
    given = ["J00 - K93, o", "cancer;10509002"]
    assert read_code_list("--exclude", given, {"cancer"}) == ["J00-K93", "o", "cancer", "10509002"]
    with pytest.raises(InvalidInputError, match="--exclude: 'cancer' is no code"):
        read_code_list("--exclude", given, set())


def test_titles_beside_codes_are_not_codes(tmp_path):
    (path := tmp_path / "list.csv").write_text(
        "code,title\nB18.2,Chronic hepatitis C\nE53,Low B12\n"
    )
    assert read_code_list("--exclude", [f"@{path}"], set()) == ["B18.2", "E53"]


def test_synonyms_as_people_write_them(tmp_path):
    (path := tmp_path / "groups.txt").write_text(
        "# 2019-02-28\nGroups\ni481/I48.2\n\ncold; flu # b\n"
    )
    assert read_synonyms(path, {"cold", "flu"}) == [["I48.1", "I48.2"], ["cold", "flu"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cold, flu", "holds no code"),
        ("I48.1", "line 1: a group"),
        ("I10 I11\nI11 I12", "two groups"),
    ],
)
def test_synonyms_that_cannot_be_meant_are_refused(tmp_path, text, cause):
    (path := tmp_path / "groups.txt").write_text(text)
    with pytest.raises(InvalidInputError, match=cause):
        read_synonyms(path, set())
