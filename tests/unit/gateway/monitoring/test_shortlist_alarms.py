from types import SimpleNamespace

import pytest

from aida_gateway.monitoring.report import _detect_alarms
from aida_release.manifest import Guarantee, Manifest


def make_guarantee(threshold, answered):
    return Guarantee(
        target_accuracy=0.85,
        confidence=0.9,
        threshold=threshold,
        cases=1000,
        answered=answered,
        wrong=answered // 10,
    )


def make_visit(shortlist):
    call = SimpleNamespace(code=None, abstention="uncertain", shortlist=shortlist)
    return SimpleNamespace(last_call=call, agrees=None, is_in_shortlist=None)


@pytest.mark.parametrize(("unlisted_count", "expected"), [(0, []), (100, ["abstention"])])
def test_a_shortlist_only_release_alarms_when_its_shortlists_stop(unlisted_count, expected):
    manifest = Manifest.model_construct(
        guarantee=make_guarantee(None, 0), shortlist_guarantee=make_guarantee(0.2, 500)
    )
    visits = [make_visit(("J06", "J20")), make_visit(())] * 100 + [make_visit(())] * unlisted_count
    assert [alarm["signal"] for alarm in _detect_alarms(visits, manifest)] == expected
