import pytest

from aida_cli.stated_findings import parse_checklist_answer, parse_finding_list
from aida_client.v1.differential_pb2 import NextQuestion
from aida_core.errors import InvalidInputError

STATE_MARKS = {0: "=", 1: "+", 2: "-", 3: "?"}


def summarize(findings):
    return " ".join(STATE_MARKS[finding.state] + finding.name for _, finding in findings)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fever for 5 days, no cough, temp 102 F, rash", "=fever -cough =temp +rash"),
        ("fever, no cough, rash or vomiting", "+fever -cough -rash -vomiting"),
        ("denies cough, rash, or vomiting; fever", "-cough -rash -vomiting +fever"),
        ("no cough but fever. Rash", "-cough +fever +Rash"),
        ("fever without rash", "+fever -rash"),
        ("cough (-), rash: no, chills -, -nausea, fever", "-cough -rash -chills -nausea +fever"),
        ("no cough, +rash", "-cough +rash"),
        ("+stiff neck, not feeding, nose bleed", "+stiff neck +not feeding +nose bleed"),
        ("?rash, cough?", "?rash ?cough"),
    ],
)
def test_a_denied_finding_is_never_present(text, expected):
    assert summarize(parse_finding_list(text)) == expected


@pytest.mark.parametrize("text", ["no cough and rash", "denies cough, rash"])
def test_an_ambiguous_denial_is_refused(text):
    with pytest.raises(InvalidInputError, match="#2: follows a denial"):
        list(parse_finding_list(text))


def test_a_checklist_answer_leaves_unlisted_measurements_unknown():
    questions = [NextQuestion(name="a"), NextQuestion(name="b")]
    questions.append(NextQuestion(name="c", measurement="pulse"))
    for text, expected in {"n": "-a -b ?c", "?": "?a ?b ?c", "2, 3": "-a +b +c"}.items():
        assert summarize(parse_checklist_answer(questions, text)) == expected
    for text in ("y", "4"):
        with pytest.raises(InvalidInputError, match="numbers from 1 to 3"):
            parse_checklist_answer(questions, text)
