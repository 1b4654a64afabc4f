import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from aida_preprocess.labs.bins import Bins, LabBins
from aida_preprocess.schema.cases import Case, read_case
from aida_preprocess.schema.codes import ICD10, Code, normalize_diagnosis_code
from aida_preprocess.schema.demographics import compute_age
from aida_preprocess.schema.events import Kind
from aida_preprocess.sequence import MAX_EVENTS, build_event_sequence
from aida_preprocess.text.rendering import render_history, render_present
from aida_preprocess.text.tokenization import CaseTokenizer, TokenRules
from support import NOW, build_history_event

BINS = LabBins({"x in u": Bins(1, 9, [3, 6])})
WORDS = ["<pad>", "<s>", "</s>", "<unk>", "cough.", "newer.", "older."]


def make_tokenizer(max_tokens):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.enable_truncation(2)
    return CaseTokenizer(words, TokenRules(max_tokens, 1, 2, 0, 3))


def test_age_and_sex_come_first_then_the_visit_then_history_newest_first():
    history = [
        build_history_event(Kind.VISIT, 3, specialty="Cardiology", text="Palpitations"),
        build_history_event(Kind.DIAGNOSIS, 3, code="I48.9", title="Atrial fibrillation"),
        build_history_event(
            Kind.REPORT, 90, title="ECG", text="Sinus rhythm", examination="Twelve leads"
        ),
        build_history_event(Kind.REPORT, 400, title="Echo", examination="Full protocol"),
    ]
    case = Case(
        complaints="Cough", examination="Clear", age=0, sex="male", as_of=NOW, history=history
    )
    assert render_present(case, BINS) == "0 years, male. Cough. Examination: Clear."
    assert list(render_history(case, BINS)) == [
        "3 days ago: Visit Cardiology. Palpitations.",
        "Diagnosis I48.9 Atrial fibrillation.",
        "3 months ago: Report ECG. Sinus rhythm.",
        "13 months ago: Report Echo. Full protocol.",
    ]


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"value": 5, "flag": "high", "low": 0, "high": 10}, "x 5 u high."),
        ({"value": 50, "flag": "normal", "high": 10}, None),
        ({"value": 5, "low": 6}, "x 5 u low."),
        ({"value": 20, "high": 30}, None),  # The source's range outranks our bins.
        ({"value": 20}, "x 20 u high."),
        ({"value": 5}, None),
        ({"value": 6, "comparator": "<", "low": 6}, "x <6 u low."),
        ({"value": 50, "comparator": "<", "high": 10}, None),
        ({"text": "positive"}, "x positive."),
        ({}, None),
    ],
)
def test_a_lab_is_shown_only_when_abnormal(fields, shown):
    case = Case(as_of=NOW, history=[build_history_event(Kind.LAB, 0, code="x", unit="u", **fields)])
    assert list(render_history(case, BINS)) == ([f"Today: {shown}"] if shown else [])


def test_a_lab_reads_the_same_sent_stored_or_both():
    lab = {"code": "x", "unit": "u", "value": 20}
    sent, stored = (
        [build_history_event(Kind.LAB, 0, **lab)],
        [build_history_event(Kind.LAB, 0, present=True, **lab)],
    )
    cases = [Case(labs=sent), Case(history=stored), Case(labs=sent, history=stored)]
    assert {render_present(case, BINS) for case in cases} == {"x 20 u high."}


def test_truncation_drops_the_oldest_history_and_says_so():
    history = [
        build_history_event(Kind.NOTE, 1, text="newer"),
        build_history_event(Kind.NOTE, 1, text="older"),
    ]
    case = Case(complaints="cough", as_of=NOW, history=history)
    whole, cut = (make_tokenizer(limit).encode(case, BINS) for limit in (8, 6))
    assert whole == ([1, 4, 2, 3, 3, 5, 3, 6], 2, False, False)
    assert cut == (whole.ids[:6], 1, True, False)


def test_a_visit_that_does_not_fit_is_flagged():
    case = Case(complaints="cough. " * 7)
    assert make_tokenizer(8).encode(case, BINS).visit_too_long
    assert not make_tokenizer(9).encode(case, BINS).visit_too_long


def test_special_tokens_in_a_complaint_stay_text():
    assert make_tokenizer(9).encode(Case(complaints="<pad> </s> cough"), BINS).ids == [
        1,
        3,
        3,
        4,
        2,
    ]


def test_a_sequence_keeps_the_newest_events_in_time_order_and_ends_with_the_complaints():
    history = [build_history_event(Kind.DIAGNOSIS, days, code="I10") for days in range(1, 400)]
    items, used, truncated, _ = build_event_sequence(
        Case(complaints="cough", as_of=NOW, history=history), BINS
    )
    assert (len(items), used, truncated) == (MAX_EVENTS, MAX_EVENTS - 3, True)
    assert [item.days for item in items[:-3]] == list(range(MAX_EVENTS - 3, 0, -1))
    assert items[-1].text == "cough"


@given(st.text(max_size=2000))
def test_chunks_of_a_long_complaint_lose_nothing(text):
    items = build_event_sequence(Case(complaints=text), BINS).items
    assert "".join(item.text for item in items) == text


@given(st.text(), st.none() | st.integers(0, 125))
def test_a_case_round_trips_through_json(text, age):
    case = Case(
        complaints=text, age=age, as_of=NOW, labs=[build_history_event(Kind.LAB, text=text)]
    )
    assert read_case(case.to_json()) == case


@pytest.mark.parametrize("raw_code", ["j06.9", "J069", " J06.9 ", "J06,9"])
def test_code_formats_normalize_to_one_code(raw_code):
    assert normalize_diagnosis_code(raw_code) == Code(ICD10, "J06.9")


def test_a_code_of_another_system_is_unchanged():
    assert normalize_diagnosis_code("e119", "site").code == "e119"


@pytest.mark.parametrize(
    ("born", "age"),
    [("1980-06-01", 45), ("1980-06-02", 44), ("1980", 44), ("2025", 0), ("2026", -2)],
)
def test_age(born, age):
    assert compute_age(born, NOW.date()) == age
