import re

import pytest
import simple_icd_10

from aida_core.errors import InvalidInputError
from aida_export.bayesian import write_base
from aida_preprocess.knowledge.files import SHIPPED_BASE_PATH, read_knowledge_base
from aida_preprocess.knowledge.names import NameIndex, make_slug


def test_the_shipped_base_has_real_codes_and_says_who_wrote_it():
    base = read_knowledge_base()
    assert len(base.diseases) == 15
    assert all(simple_icd_10.is_valid_item(disease.code) for disease in base.diseases.values())
    assert "not clinically reviewed" in base.notice
    assert base.find_disease("a010") == base.find_disease("Typhoid Fever") == "enteric_fever"
    assert base.find_disease("A17.0") == "meningitis"


def test_a_base_is_written_as_it_is_read(tmp_path):
    base = read_knowledge_base().model_copy(update={"title": 'Лихорадка "A"\n\\'})
    write_base(base, tmp_path / "base.toml")
    assert read_knowledge_base(tmp_path / "base.toml").model_dump() == base.model_dump()
    assert list(read_knowledge_base(tmp_path / "base.toml").findings) == list(base.findings)
    assert base.notice in (tmp_path / "base.toml").read_text("utf-8").splitlines()[2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("usual = 0.95", "usual = 95", "findings.fever.usual: Input should be less than 1"),
        ("usual = 0.95", "usual = 0,95", "at line"),
        ("usual = 0.95", "usual = 0.95\nweigth = 1", "findings.fever.weigth"),
        ("chance.malaria", "chance.malarai", "findings.fever.chance: 'malarai' is not defined"),
        ("usual = 0.95", 'usual = 0.95\nimplies = "high_fever"', "findings.fever.implies"),
        ('"pyrexia"', '"myalgia"', "findings.muscle_pain: 'myalgia' already names fever"),
        ('"B54"', '"malaria"', "diseases.malaria.code: not an ICD-10 code"),
        ("summer = [3,", "summer = [2, 3,", "seasons: a month is in two seasons"),
        ("below = 150", "below = 150000", "findings.low_platelets: its limit is outside"),
        ("below = 150", "below = 90", "platelets_under_100: implies low_platelets, but"),
        ("below = 4.5", "below = 12", "high_white_cells: excludes low_white_cells, but"),
        ("1 = 50, 5 = 40", "1 = 65, 5 = 40", "very_fast_breathing: implies fast_breathing, but"),
        ("from_days = 4", "from_days = 9", "fever_for_8_days: implies fever_for_4_days, but"),
        ("before_age = 1", "before_age = 0", "before_age: Input should be greater than 0"),
        ("before_age = 1", "before_age = 1\nfrom_days = 3", "`before_age` can't narrow"),
    ],
)
def test_a_schema_error_names_its_field(tmp_path, old, new, message):
    (tmp_path / "base.toml").write_text(
        SHIPPED_BASE_PATH.read_text("utf-8").replace(old, new, 1), "utf-8"
    )
    with pytest.raises(InvalidInputError, match=re.escape(message)):
        read_knowledge_base(tmp_path / "base.toml")


def test_a_name_is_found_however_its_letters_are_composed():
    names = NameIndex("finding", {make_slug("Fie\u0300vre"): [], "rash": []})
    assert (names.get("fièvre"), names.get("Ｒａｓｈ")) == ("fièvre", "rash")
