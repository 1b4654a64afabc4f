import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aida_preprocess.safety.alerts import find_alerts
from aida_preprocess.safety.assertion import remove_unasserted
from aida_preprocess.safety.rules import SafetyRules, load_rules
from aida_preprocess.schema.cases import Case

RULES = load_rules()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No burning when passing urine", ""),
        ("Denies heartburn, sour taste or upper belly pain", ""),
        ("Knee pain. ROS: no cough, no sore throat", "Knee pain"),
        ("Mother is very thirsty with a dry mouth. Patient has no complaints", ""),
        ("Mother has diabetes, patient is very thirsty", "patient is very thirsty"),
        ("Cough and runny nose, but no fever.", "Cough and runny nose."),
        ("Cough with no fever", "Cough"),
        ("HE DOESN’T HAVE A COUGH", ""),
        ("The knee doesn't hurt", ""),
        ("Cough: no\r\nFever - no\r\nKnee pain: yes", "Knee pain: yes"),
        ("Cough: yes. Fever: no", "Cough: yes"),
        ("Fever: no cough: yes", "cough: yes"),
        ("Cough ( - ), fever (+)", "fever (+)"),
        ("Heartburn neg", ""),
        ("Denies:\n- cough\n- fever\nKnee pain", "Knee pain"),
        ("Denies:\ncough\nfever\n\nKnee pain", "Knee pain"),
        ("No cough or\nfever", ""),
        ("No fever\ncough", "cough"),
        ("Cough for a week, the fever has resolved", "Cough for a week"),
        ("Had heartburn but it resolved", ""),
        ("Cough. Return if fever or chest pain develops", "Cough"),
        ("Rash (arms), no itching", "Rash (arms)"),
        # Lists.
        ("No fever, chills, cough", ""),
        ("No fever, cough and sore throat since Monday", "cough and sore throat since Monday"),
        ("Cough, no fever, sore throat", "Cough, sore throat"),
        ("No fever, sore throat, no cough", "sore throat"),
        ("No fever or chills, sore throat", "sore throat"),
        ("Кашель, насморк, температуры нет", "Кашель, насморк"),
        ("Тошноты, рвоты нет, болит живот", "болит живот"),
        ("Отёков нет. Одышка", "Одышка"),
        ("Туберкулез, гепатит отрицает", ""),
        ("Головная боль без тошноты и рвоты", "Головная боль"),
    ],
)
def test_unasserted_findings_are_removed(text, expected):
    assert remove_unasserted(text, RULES) == expected


@pytest.mark.parametrize(
    "text",
    [
        "  Cough ,  sore throat \n",
        "Cannot keep food down, cannot relax",
        "No appetite, not sleeping, no better",
        "Back pain not relieved by rest, has not gone away",
        "Mother says he has a cough",
        "Caught a cold from his sister",
        "Knee pain if he climbs stairs",
        "History of asthma. Stroke in 2009",
        "Не может ходить, боль не проходит, нет аппетита",
        "Прошла обследование, лечение без эффекта",
    ],
)
def test_asserted_text_is_unchanged(text):
    assert remove_unasserted(text, RULES) == text


FRAGMENTS = [
    *["no", "not", "denies", "cough", "mother", "has", "or", "and", "if", "call", "нет", "neg"],
    *["(", ")", "-", ":", ",", ".", "\n", "the", "BP", "70/40", "²", "İ", "😀", "resolved", "٣"],
    *["slurred speech", "free", "ruled out", "T", "0", "не", "было", "(-)"],
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(FRAGMENTS), st.sampled_from([" ", " ", ""]))))
def test_any_text_gives_valid_spans_and_the_fast_path_changes_nothing(fragments):
    text = "".join(fragment + separator for fragment, separator in fragments)
    actual = remove_unasserted(text, RULES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SafetyRules, "may_contain_trigger", lambda *_: True)
        assert actual == remove_unasserted(text, RULES)
    for alert in find_alerts(Case(complaints=text), RULES):
        assert text[alert.start : alert.end] == alert.text != ""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cloudy urine cleared up last week", ""),
        ("Had heartburn last year, fine now", ""),
        ("Cough (neg), sneezing (no)", ""),
        ("Cough, sore throat and runny nose all denied", ""),
        ("Cough, runny nose, sneezing - all gone", ""),
        ("Ø cough, ∅ sneezing", ""),
        ("[ ] cough ☐ sneezing", ""),
        ("Heartburn (father)", ""),
        ("Lives with someone who has a cough", ""),
        ("Knee pain, urine stream is normal", "Knee pain"),
    ],
)
def test_forms_and_remainders_leave_no_unasserted_finding(text, expected):
    assert remove_unasserted(text, RULES) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Headache worse than normal",
        "Fine tremor",
        "Cough is not gone",
        "Cough, not better now",
        "Foot has gone numb",
        "Cough, voice gone",
        "Periods stopped two weeks ago",
        "Heartburn - only at night",
    ],
)
def test_asserted_wording_with_a_trigger_word_is_unchanged(text):
    assert remove_unasserted(text, RULES) == text
