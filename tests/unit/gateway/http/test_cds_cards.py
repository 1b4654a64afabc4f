import base64
import gzip
import json
import uuid
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from aida_client.v1 import diagnosis_pb2 as pb
from aida_gateway.http.cds.cards import build_opinion_card
from aida_gateway.http.cds.messages import HookContext
from aida_gateway.http.cds.notes import extract_note_sections
from support import require_public_data

CONTEXT = HookContext(user_id="Practitioner/1", patient_id="1", encounter_id="e")


def make_response(title="Asthma", **fields):
    first = {"code": "J45", "system": "icd", "title": title, "probability": 0.9999}
    return pb.PredictResponse(
        prediction_id=str(uuid.uuid4()),
        diagnosis=pb.Diagnosis(**first, differential=[first]),
        explanation={"sentences": [{"text": title}], "events": [{"text": title}]},
        **fields,
    )


def parse_card_markup(text):
    result = build_opinion_card(make_response(text), text, CONTEXT, other_reasons=[text])
    assert len(result["summary"]) < 140
    assert result["summary"].endswith("over 99%")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(result["detail"])
    return [
        (token.type, [child.type for child in token.children or ()]) for token in tokens
    ], tokens


@given(st.text("ab1 \n\t\\`*_[]()<>!#&|~-+.:=;", max_size=60).map(lambda text: f"{text}x"))
@example("![a](https://a.example/b) <img src=x> **c**\n\n# d &lt;")
@example("x" * 1000)
def test_users_text_stays_text(text):
    shape, tokens = parse_card_markup(text)
    assert shape == parse_card_markup("plain")[0]
    shown = [child.content for token in tokens for child in token.children or ()]
    assert any(content.startswith(" ".join(text.split())[:250]) for content in shown)


def test_a_cited_event_has_its_day_by_the_sites_clock():
    zone, explained = ZoneInfo("Europe/Berlin"), make_response()
    explained.explanation.events[0].occurred_at.FromDatetime(datetime(2026, 6, 15, tzinfo=zone))
    assert "2026-06-15" in build_opinion_card(explained, "cough", CONTEXT, zone=zone)["detail"]


def test_a_synthetic_release_says_so_and_suggests_nothing():
    result = build_opinion_card(make_response("x" * 500, synthetic=True), "cough", CONTEXT)
    assert result["summary"].startswith("Test only, no clinical meaning")
    assert "synthetic" in result["detail"]
    assert not {"suggestions", "selectionBehavior"} & set(result)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("Cough. Likely flu.", []),
        ("CC: cough. Assessment: flu", [("complaints", "cough.")]),
        ("Chief complaint: cough Dx flu", [("complaints", "cough")]),
        ("**Chief Complaint:** cough\nRuled out: flu", [("complaints", "cough")]),
        ("## Complaints\r\n- cough\r\n## Whatever\r\nflu", [("complaints", "cough")]),
        ("HPI\nFever at 10:30.\nFamily history\nflu", [("anamnesis", "Fever at 10:30.")]),
        ("Exam:\nLungs: clear\nSkin: dry\nA/P flu", [("examination", "Lungs: clear\nSkin: dry")]),
        ("Plan: rest\nLungs: flu", []),
        ("Жалобы: кашель. Диагноз: грипп", [("complaints", "кашель.")]),
    ],
)
def test_only_text_under_a_known_heading_is_read(text, parts):
    assert list(extract_note_sections(text, ())) == parts


def test_a_triage_note_needs_no_heading():
    assert list(extract_note_sections("Cough. Impression flu", {"54094-8"})) == [
        ("complaints", "Cough.")
    ]


def test_no_synthea_note_gives_its_assessment_away():
    path = require_public_data("synthea-bulk-notes/DocumentReference.000.ndjson.gz")
    with gzip.open(path) as lines:
        for _, line in zip(range(200), lines, strict=False):
            text = base64.b64decode(json.loads(line)["content"][0]["attachment"]["data"]).decode()
            parts = list(extract_note_sections(text, ()))
            assert [field for field, _ in parts] == ["complaints", "anamnesis"]
            assert all(part in text.partition("# Social History")[0] for _, part in parts)
