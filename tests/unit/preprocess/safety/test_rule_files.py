import pytest

from aida_core.errors import InvalidInputError
from aida_preprocess.safety.alerts import find_alerts
from aida_preprocess.safety.plausibility import is_ruled_out
from aida_preprocess.safety.rules import load_rules
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD10

EXTENSION_HEADER = 'format = 1\nmode = "extend"\n'
SITE_RULE = """
[concepts]
sickle_crisis = ["sickle + crisis"]
[alerts.sickle_crisis]
message = "Call haematology."
when = ["sickle_crisis"]
"""


def write_rules(tmp_path, content):
    path = tmp_path / "rules.toml"
    path.write_text(content, "utf-8-sig")
    return path


def find_rule_names(text, rules):
    return [alert.rule for alert in find_alerts(Case(complaints=text), rules)]


def test_an_extension_adds_overrides_and_disables(tmp_path):
    changes = """
        [alerts.seizure]
        enabled = false
        [plausibility.pregnancy]
        max_age = 70
    """
    rules = load_rules(write_rules(tmp_path, EXTENSION_HEADER + SITE_RULE + changes))
    text = "Crisis of sickle cell disease. Slurred speech. Seizure"
    assert find_rule_names(text, rules) == ["stroke", "sickle_crisis"]
    assert not is_ruled_out(ICD10, "O21.0", 65, "female", rules)
    assert rules.digest != load_rules().digest


def test_a_replacement_has_only_its_own_rules(tmp_path):
    path = write_rules(tmp_path, f'format = 1\nmode = "replace"\nnotice = "Ours"\n{SITE_RULE}')
    assert find_rule_names("Sickle crisis. Slurred speech", load_rules(path)) == ["sickle_crisis"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[alerts.x]\nwhen = ['fever']", r"alerts\.x\.message: Field required"),
        ("[alerts.stroke]\nwhen = ['fevr']", r"alerts\.stroke\.when\.\d+: 'fevr' is not a concept"),
        ("[alerts.stroke]\nwhen = ['not fever']", "requires a concept without `not`"),
        ("[alerts.stroke]\ncodes = ['I66-I60']", r"alerts\.stroke\.codes.*ends before it starts"),
        ("[alerts.stroke]\nmesage = 'x'", r"alerts\.stroke\.mesage"),
        ("[concepts]\nx = ['(a+)+b']", r"concepts\.x\.0.*is not a word"),
        ("[concepts]\nx = ['pain + ']", r"concepts\.x\.0.*has no required word"),
        ("[concepts]\nx = ['the pain']", r"concepts\.x\.0.*words\.ignored"),
        ("[concepts]\nx = ['@x pain']", "circular"),
        ("[concepts]\nx = ['@x + pain']", "circular"),
        ("[concepts]\nx = ['@y + pain']", "@y is not a concept"),
        ("[plausibility.x]\ncodes = ['A00']", r"plausibility\.x: one of `sex`"),
        ("[thresholds.x]\nmeasurement = 'y'\nbelow = 1", r"thresholds\.x\.measurement"),
        ("[measurements.pulse]\nassumed_units = ['kg']", r"measurements\.pulse.*assumed_units"),
        ("[alerts", "invalid TOML"),
    ],
)
def test_an_error_names_the_file_the_rule_and_the_field(tmp_path, content, cause):
    with pytest.raises(InvalidInputError, match=rf"rules\.toml: .*{cause}"):
        load_rules(write_rules(tmp_path, EXTENSION_HEADER + content))


def test_exponential_expansion_is_refused(tmp_path):
    levels = [f"c{level + 1} = ['{f'@c{level} ' * 12}']" for level in range(7)]
    content = "\n".join([EXTENSION_HEADER, "[concepts]", "c0 = ['x/y/z']", *levels])
    with pytest.raises(InvalidInputError, match="expand to over"):
        load_rules(write_rules(tmp_path, content))
