"""Explanations of toy models, whose evidence is known."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aida_core.errors import DeadlineExceededError, UnavailableError
from aida_evaluation.diagnosis.faithfulness import measure_faithfulness
from aida_preprocess.schema.cases import MAX_TEXT_LENGTH, Case
from aida_preprocess.schema.events import Kind
from aida_release.explanation.evidence import (
    MAX_SENTENCE,
    Sentence,
    remove_evidence,
    split_sentences,
)
from aida_release.explanation.search import MAX_CALLS, MAX_EVIDENCE_COUNT, explain
from support import build_history_event


def make_case(size, complaints="Tired.", **codes):
    """Build a case; `codes` maps a code to its index in the history, newest first."""
    at = {index: code for code, index in codes.items()}
    history = [
        build_history_event(Kind.DIAGNOSIS, n + 1, code=at.get(n, f"K{n:04}")) for n in range(size)
    ]
    return Case(complaints=complaints, history=history)


def make_model(rule, reads=None):
    """`rule` takes the words and codes that are read, and gives the probability of class 1."""

    def score(case):
        events = (*case.list_present_events(), *case.history[:reads])
        words = f"{case.complaints} {case.examination}".replace(".", " ").split()
        probability = rule({*words, *(event.code for event in events)})
        return np.array([1 - probability, probability])

    return score


def make_linear_model(start=0.1, reads=None, **weights):
    return make_model(lambda tokens: start + sum(weights.get(token, 0) for token in tokens), reads)


def list_evidence_names(explanation):
    units = (item.unit for item in explanation.evidence)
    return [unit.text if isinstance(unit, Sentence) else unit.event.code for unit in units]


def test_sentences_labs_and_history_are_named_most_important_first():
    case = make_case(20, "Slept well. Wheezing at night.", J45=7)
    case.labs = [
        build_history_event(Kind.LAB, 0, code=code, value=9, present=True) for code in ("IgE", "Na")
    ]
    result = explain(
        case, 1, make_linear_model(J45=0.4, Wheezing=0.25, IgE=0.1, K0003=0.01, K0011=-0.08)
    )
    assert list_evidence_names(result) == ["J45", "Wheezing at night.", "IgE"]
    assert [item.contribution for item in result.evidence] == pytest.approx([0.4, 0.25, 0.1])
    asthma, sentence, lab = (item.unit for item in result.evidence)
    assert asthma.event is case.history[7] and not asthma.present and lab.present
    assert sentence == Sentence("complaints", 12, 30, "Wheezing at night.")
    assert result.complete


def test_one_event_in_thousands_is_found_within_the_calls_and_the_same_each_time():
    case, score = make_case(5000, J45=3210), make_linear_model(J45=0.8)
    result = explain(case, 1, score)
    assert (list_evidence_names(result), result.complete) == (["J45"], True)
    assert result.calls <= 32 and explain(case, 1, score) == result


@pytest.mark.parametrize("join", [any, all])
@pytest.mark.parametrize(("size", "needed"), [(1000, ["A", "Z"]), (40, ["A", "Z", "Tired"])])
def test_evidence_is_found_when_units_are_redundant_or_jointly_required(join, size, needed):
    score = make_model(lambda tokens: 0.9 if join(token in tokens for token in needed) else 0.1)
    result = explain(make_case(size, A=3, Z=30), 1, score)
    assert sorted(name.rstrip(".") for name in list_evidence_names(result)) == sorted(needed)
    expected = (0.4, 0) if join is any else (0.8, 0.8)
    assert [(item.contribution, item.alone) for item in result.evidence] == [
        pytest.approx(expected) for _ in needed
    ]


def test_an_event_that_only_affects_an_unsupported_answer_is_not_cited():
    score = make_model(lambda tokens: 0.95 if "Tired" in tokens else 0.3 if "A" in tokens else 0.05)
    assert list_evidence_names(explain(make_case(4, A=1), 1, score)) == ["Tired."]


def test_repeats_are_named_once_by_the_newest():
    case = make_case(100)
    for repeat in case.history[5::10]:
        repeat.code = "J45"
    [evidence] = explain(case, 1, make_linear_model(J45=0.8)).evidence
    assert list(evidence.unit.events) == case.history[5::10]


def test_evidence_is_found_beside_evidence_against():
    score = make_model(
        lambda tokens: {(1, 0): 0.99, (1, 1): 0.8, (0, 1): 0.1, (0, 0): 0.79}[
            "A" in tokens, "B" in tokens
        ]
    )
    assert list_evidence_names(explain(make_case(30, A=0, B=1), 1, score)) == ["A"]


@pytest.mark.parametrize("counted", [50, 10])
def test_an_event_past_the_truncation_is_not_named(counted):
    score = make_model(lambda tokens: 0.9 if tokens & {"A", "Z"} else 0.1, reads=50)
    result = explain(make_case(2000, A=40, Z=60), 1, score, events_read=counted)
    assert (list_evidence_names(result), result.complete) == (["A"], True)


def test_an_earlier_result_does_not_stand_in_for_a_removed_one():
    results = [
        build_history_event(Kind.LAB, days, code="CRP", value=90, present=True) for days in (0, 0.1)
    ]
    [evidence] = explain(Case(history=results), 1, make_linear_model(CRP=0.8)).evidence
    assert evidence.unit.event is results[0] and evidence.unit.present


@pytest.mark.parametrize("case", [Case(), make_case(3000)])
def test_nothing_is_named_when_nothing_matters(case):
    result = explain(case, 1, make_linear_model(0.9))
    assert (result.evidence, result.complete) == ([], True) and result.calls <= 4


def test_the_evidence_count_is_limited():
    weights = {f"K{n:04}": 0.06 + n / 100 for n in range(8)}
    result = explain(make_case(8), 1, make_linear_model(**weights))
    assert list_evidence_names(result) == sorted(weights, reverse=True)[:MAX_EVIDENCE_COUNT]


def test_an_exhausted_call_budget_is_reported():
    score = make_linear_model(**{f"K{n:04}": 0.2 for n in (10, 1500, 2500, 3900)})
    result = explain(make_case(4000), 1, score)
    assert result.evidence and not result.complete and result.calls == MAX_CALLS


def test_past_the_deadline_a_partial_result_is_returned(monkeypatch):
    case, score, calls = make_case(500, J45=77), make_linear_model(J45=0.3, Tired=0.5), []
    assert explain(case, 1, score, deadline=time.monotonic()).calls == 0

    monkeypatch.setattr("aida_release.explanation.search.monotonic", lambda: len(calls))
    result = explain(case, 1, lambda ablated: calls.append(1) or score(ablated), deadline=10.5)
    assert (list_evidence_names(result), result.complete, result.calls) == (["Tired."], False, 10)


def test_a_slow_model_ends_the_search_and_a_failed_one_fails_it():
    def make_failing_model(error):
        def score(case):
            if len(case.history) < 9:
                raise error
            return np.array([0.1, 0.9])

        return score

    assert not explain(make_case(9), 1, make_failing_model(DeadlineExceededError())).complete
    with pytest.raises(UnavailableError):
        explain(make_case(9), 1, make_failing_model(UnavailableError()))


@pytest.mark.parametrize(
    "sentences",
    [
        ["Fever of 38.5, e.g. at night.", ' He said "it hurts!"', " no cough", "\r\nBP 120/80"],
        ["Боль в пояснице, т. е. справа.", " Кашель?!"],
        ["头痛三天。", "发烧！", "没有咳嗽"],
        ["هل عندي حمى؟", " صداع."],
        ["बुखार है।", " खांसी है।"],
    ],
)
def test_sentences_end_in_any_script(sentences):
    actual = split_sentences(Case(anamnesis="".join(sentences)))
    assert [item.text for item in actual] == [item.strip() for item in sentences]


@given(
    st.text(" \n\t.!。)aб7🙂")
    | st.text()
    | st.sampled_from(".。a ").map(lambda c: c * MAX_TEXT_LENGTH)
)
def test_sentences_cover_the_text_at_their_offsets(text):
    case = Case(examination=text)
    actual = list(split_sentences(case))
    assert all(text[item.start : item.end] == item.text == item.text.strip() for item in actual)
    assert all(0 < len(item.text) <= MAX_SENTENCE + 5 for item in actual)
    assert not remove_evidence(case, actual).examination.strip()


def test_the_benchmark_draws_only_events_that_are_read_and_counts_every_case():
    score = make_linear_model(0.55, J45=0.3, K0001=0.02, K0002=-0.02)
    metrics = measure_faithfulness(
        [make_case(50, J45=9), make_case(50), make_case(1, J45=0)], score
    )
    assert metrics["ratio"] == pytest.approx(0.3 / 0.02)
    assert [metrics[name] for name in ("compared", "no_event_named", "no_other_event")] == [1, 1, 1]
