import pytest

from aida_core.errors import InvalidInputError
from aida_history.datasets.case_tables import Columns
from aida_pipelines.cases import read_training_cases


@pytest.fixture
def table_path(tmp_path):
    path = tmp_path / "cases.csv"
    path.write_text("Visit ID,Who,complaints,code\n1,a,cough,J06\n2,b,rash,L30\n")
    return path


@pytest.mark.parametrize(
    ("patient_column", "cause"), [(None, "no patient column"), ("Visit ID", "rows or visits")]
)
def test_training_needs_a_patient_column_or_a_declaration(table_path, patient_column, cause):
    columns = Columns(patient=patient_column)
    with pytest.raises(InvalidInputError, match=f"{cause}.*--independent-rows"):
        read_training_cases(table_path, columns, independent_rows=False)
    assert len(read_training_cases(table_path, columns, independent_rows=True)) == 2


def test_unread_columns_and_identifiers_that_never_repeat_are_reported(table_path, capsys):
    read_training_cases(table_path, Columns(), independent_rows=True)
    assert "columns not read: 'who'" in capsys.readouterr().err
    read_training_cases(table_path, Columns(patient="Who"), independent_rows=False)
    assert "no value of 'who' repeats" in capsys.readouterr().err
