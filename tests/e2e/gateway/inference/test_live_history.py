import json
from datetime import UTC, datetime, timedelta

import pytest

from aida_cli.commands.demo import load_lines
from aida_client import AbstentionReason, FailedPreconditionError, NotFoundError
from aida_history.database.connections import fetch_scalar
from aida_history.feeds import freshness
from aida_history.patients.erasure import erase_patient
from aida_history.records import Identifier
from support import build_event_line, build_visit_request


def test_a_pushed_document_is_in_the_next_answer_and_erasure_takes_the_log(client, demo_database):
    now = datetime.now(UTC)
    load_lines(demo_database, [build_event_line("note", 5000, "pushed", text="A demo patient")])
    lines = [
        {"kind": "patient", "patient": "pushed", "sex": "f", "birth_date": "1970"},
        build_event_line("diagnosis", patient="pushed", now=now, code="J45.9"),
        build_event_line("diagnosis", patient="pushed", occurred_at="2000-15-31", code="J45.9"),
    ]
    pushed = client.push_document("\n".join(map(json.dumps, lines)).encode())
    assert (pushed.stored, pushed.rejected, pushed.rejections[0].line) == (2, 1, 3)
    answer = client.predict(build_visit_request("pushed"))
    assert answer.history.events_used == 1

    counts = erase_patient(demo_database, Identifier("local", "pushed"))
    assert (counts["prediction"], counts["set_aside"]) == (1, 1)
    assert not fetch_scalar(
        demo_database, "SELECT 1 FROM prediction WHERE id = %s", [answer.prediction_id]
    )
    with pytest.raises(NotFoundError):
        client.predict(build_visit_request("pushed"))
    with pytest.raises(FailedPreconditionError, match="erased"):
        client.predict(build_visit_request("pushed", first_visit=True))


def test_a_stalled_feed_makes_predict_abstain_until_it_is_current(client, demo_database):
    def is_stale(request):
        reason = client.predict(request).abstention.reason
        return reason == AbstentionReason.ABSTENTION_REASON_STALE_HISTORY

    freshness.register_feed(demo_database, freshness.Feed("labs", timedelta(minutes=15)), "ab")
    try:
        assert client.predict(build_visit_request()).history.HasField("feeds_current_at")
        demo_database.execute("UPDATE feed_part SET current_at = now() - interval '1 hour'")
        current = freshness.Progress(0, timedelta())
        freshness.report_progress(demo_database, "labs", {"a": current}, received=True)
        assert is_stale(build_visit_request())
        assert not is_stale(build_visit_request(as_of=datetime.now(UTC) - timedelta(hours=2)))
        assert not is_stale(
            build_visit_request(None, demographics={"age_years": 30, "sex": "SEX_MALE"})
        )
        freshness.report_progress(demo_database, "labs", {"b": current}, received=True)
        assert not is_stale(build_visit_request())
    finally:
        freshness.remove_feed(demo_database, "labs")
