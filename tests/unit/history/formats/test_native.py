import io
import json
from datetime import UTC

import pytest

from aida_core.errors import InvalidInputError
from aida_history.formats import native
from aida_history.ingest.documents import split_into_chunks
from aida_history.records import Record, Site

SITE = Site("local", UTC)


def convert(kind, **fields):
    return native.convert({"kind": kind, "patient": "1", "occurred_at": "2021"} | fields, SITE)


@pytest.mark.parametrize(
    ("kind", "fields", "key_in_0_2_0"),
    [
        ("diagnosis", {"code": "I10X"}, "bf47667014f7"),
        ("diagnosis", {"code": "J18.9V"}, "1b5bed1ec3df"),
        ("diagnosis", {"code": "I21.9 A"}, "7d4410c9eaad"),
        ("diagnosis", {"code": "V58.61"}, "cccfc4842b78"),
        ("diagnosis", {"code": "e119", "system": "ICD10CM"}, "aa0fecccd955"),
        ("allergy", {"title": "NKDA"}, "786656fadbc1"),
        ("lab", {"title": "K", "value": "1e-3", "text": "ok"}, "1a2c93e9bcf1"),
        ("lab", {"title": "K", "value": "<b>6.8</b>"}, "8ccd34796655"),
        ("report", {"text": "<p>Clear</p>", "protocol": "a&amp;b"}, "8159efa5ac08"),
    ],
)
def test_event_that_is_now_read_differently_knows_its_stored_key(kind, fields, key_in_0_2_0):
    assert convert(kind, **fields).former.key.hex().startswith(key_in_0_2_0)


def test_code_markers_apply_to_the_event():
    [suspected] = convert("diagnosis", code="J18.9 V").events
    assert (suspected.code, suspected.provisional) == ("J18.9", True)
    pair = convert("diagnosis", code="E11.3† H36.0*", rank="1").events
    assert [(event.code, event.rank) for event in pair] == [("E11.3", 1), ("H36.0", 2)]


def test_excluded_diagnosis_supersedes_the_suspected_one():
    suspected, excluded = (convert("diagnosis", id="d", code=f"I21.9 {mark}") for mark in "VA")
    assert (excluded.key, excluded.events) == (suspected.key, [])
    assert excluded.skip_reason == "a diagnosis that is marked as excluded"


@pytest.mark.parametrize("rank", [0, 1.5, "first", 40_000])
def test_invalid_rank_is_rejected(rank):
    with pytest.raises(InvalidInputError, match=r"^rank: "):
        convert("diagnosis", code="I10", rank=rank)


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("lab", {}, True),
        ("report", {}, True),
        ("lab", {"known_at": "2021"}, False),
        ("vital", {}, False),
        ("diagnosis", {}, False),
        ("diagnosis", {"onset_at": "2019", "occurred_at": None}, True),
    ],
)
def test_known_time_is_left_to_the_store_where_the_source_gives_none(kind, fields, expected):
    assert convert(kind, title="x", **fields).estimate_known_at == expected


def test_diagnosis_with_an_onset_is_known_when_it_was_made():
    [event] = convert("diagnosis", code="C34.9", onset_at="2019").events
    assert (event.occurred_at.year, event.known_at.year) == (2019, 2021)


def test_html_is_stripped_from_a_report():
    assert convert("report", text="<p>No <b>effusion</b></p>").events[0].text == "No effusion"


def test_json_lines_that_give_one_id_to_different_tests_are_rejected():
    lab = {"kind": "lab", "patient": "1", "occurred_at": "2021"}
    pairs = [("1", "K"), ("1", "Na"), ("2", "K"), ("2", "K")]
    data = "\n".join(json.dumps(lab | {"id": lab_id, "title": title}) for lab_id, title in pairs)
    [chunk] = split_into_chunks("a", io.BufferedReader(io.BytesIO(data.encode())), SITE, lines=True)
    results = [document.parts[0][1] for document in chunk.convert()]
    assert [isinstance(result, Record) for result in results] == [False, False, True, True]
