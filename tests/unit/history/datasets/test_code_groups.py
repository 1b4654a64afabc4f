import pytest

from aida_core.errors import InvalidInputError
from aida_history.datasets.code_groups import read_grouping
from aida_preprocess.schema.codes import ICD10
from aida_preprocess.schema.events import Kind
from support import build_history_event


def read(tmp_path, text):
    (tmp_path / "groups.csv").write_text(text)
    return read_grouping([str(tmp_path / "groups.csv")])


def test_a_row_may_name_a_system_or_a_title(tmp_path):
    grouping = read(
        tmp_path, "Code;Group;System\n723;Penicillins;RxNorm\nAMPICILLIN;penicillins;\n"
    )
    rxnorm = "http://www.nlm.nih.gov/research/umls/rxnorm"
    drugs = [{"code": "723", "system": rxnorm}, {"title": "Ampicillin"}, {"code": "723"}]
    actual = [
        grouping.map_to_concept(build_history_event(Kind.MEDICATION, **fields)).code
        for fields in drugs
    ]
    assert actual == ["Penicillins", "Penicillins", "723"]


def test_a_row_may_name_its_system_as_the_history_does(tmp_path):
    grouping = read(tmp_path, "code,group,system\nJ18.9,Pneumonia,ICD-10-CM\n")
    assert (
        grouping.map_to_concept(
            build_history_event(Kind.DIAGNOSIS, system=ICD10, code="J18.9")
        ).code
        == "Pneumonia"
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "holds no code"),
        ("J06,\n", "line 2: needs both"),
        ("J06.9,a\nj069,b\n", "line 3: j069 is already in the group a"),
        ("1.24171E+14,a\n", "saved as a number"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, rows, message):
    with pytest.raises(InvalidInputError, match=message):
        read(tmp_path, "code,group\n" + rows)
