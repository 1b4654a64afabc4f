"""Sequences of HL7 v2 messages, and the history that they give in any arrival order."""

from datetime import UTC, datetime
from itertools import permutations
from zoneinfo import ZoneInfo

import pytest

from aida_history.feeds import dead_letter as set_aside
from aida_history.feeds.dead_letter import Message
from aida_history.feeds.receiver import receive, replay
from aida_history.records import SourceConfig

AS_OF = datetime(2026, 1, 1, tzinfo=UTC)


def build_message(kind, sent_at, *segments):
    msh = f"MSH|^~\\&|HIS|NORTH|||{sent_at}||{kind}|m|P|2.5"
    return "\r".join([msh, "PID|||PATIENT^^^H^MR||Doe^Jane||19800102|F", *segments, ""])


def build_adt(trigger, day, *segments, start="202505010800"):
    pv1 = f"PV1||O{'|' * 17}v1{'|' * 25}{start}"
    return build_message(f"ADT^{trigger}", f"202505{day:02}1200", pv1, *segments)


def build_oru(sent_at, *observations, issued=""):
    obr = f"OBR|1||o1|P|||202505010800{'|' * 15}{issued}"
    return build_message("ORU^R01", sent_at, obr, *observations)


def build_obx(value, hour=8, status="F"):
    return f"OBX|1|NM|2345-7^Glucose^LN||{value}||||||{status}|||20250501{hour:02}00"


def build_dg1(code, action=""):
    return f"DG1|1||{code}^^I10|||F{'|' * 15}{action}"


def load_in_every_order(store, messages, **options):
    """Return the sorted codes, titles or values, which no order or replay may change."""
    histories = []
    for index, order in enumerate(permutations(messages)):
        for message in (*order, order[0]):
            assert not store.load_text(message.replace("PATIENT", f"p{index}"), **options).rejected
        events = store.read_events(f"p{index}", "H", AS_OF)
        histories.append(
            sorted(
                event.value or event.code or event.title
                for event in events
                if event.kind != "visit"
            )
        )
    assert all(history == histories[0] for history in histories)
    return histories[0]


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (build_adt("A08", 2, build_dg1("K21.9"), build_dg1("I10")), ["I10", "K21.9"]),
        (build_adt("A08", 2, 'DG1|1||""'), []),
        (build_adt("A08", 2, build_dg1("I21.9 A")), []),
        (build_adt("A08", 2), ["I10", "I21.9"]),
        (build_adt("A08", 2, "DG1|1"), ["I10", "I21.9"]),
        (build_adt("A08", 2, build_dg1("K21.9", "A")), ["I10", "I21.9", "K21.9"]),
        (build_adt("A11", 2), []),
        (build_adt("A23", 2, start=""), []),
        (build_adt("A38", 2), []),
        (build_adt("A04", 20, build_dg1("S52.5"), start="202505200800"), ["I10", "I21.9", "S52.5"]),
    ],
    ids=range(10),
)
def test_diagnoses_follow_snapshots_and_cancellations(store, update, expected):
    first = build_adt("A04", 1, build_dg1("I21.9"), build_dg1("I10"))
    assert load_in_every_order(store, [first, update]) == expected


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        (["AL1|1||^Latex"], ["Iodine", "Latex"]),
        (["AL1|1||^NKA"], ["Iodine"]),
        (["AL1|1||^No allergy information"], ["Iodine", "Latex", "Peanut"]),
        (["AL1|1||^Unknown"], ["Iodine", "Latex", "Peanut"]),
        ([], ["Iodine", "Latex", "Peanut"]),
    ],
)
def test_an_al1_list_replaces_the_earlier_one(store, segments, expected):
    first = build_adt("A04", 1, "AL1|1||^Latex", "AL1|2||^Peanut", "IAM|1||^Iodine|||A")
    assert load_in_every_order(store, [first, build_adt("A08", 2, *segments)]) == expected


def test_a_timed_series_is_repeated_and_corrected_by_its_times(store):
    messages = [
        build_oru("202505011000", build_obx(215, 9)),
        build_oru("202505011100", build_obx(92), build_obx(215, 9), build_obx(160, 10)),
        build_oru("202505011200", build_obx(115, 9, "C")),
    ]
    assert load_in_every_order(store, messages) == [92, 115, 160]


@pytest.mark.parametrize(
    ("first", "correction"),
    [
        ({"sent_at": "206205011000"}, {"sent_at": "202505011100"}),
        (
            {"sent_at": "202505011000", "issued": "206205011000"},
            {"sent_at": "202505011100", "issued": "202505011100"},
        ),
        # Daylight saving ends at 03:00, so 02:10 may follow 02:40.
        ({"sent_at": "202510260240"}, {"sent_at": "202510260210"}),
        (
            {"sent_at": "202510260240", "issued": "202510260240"},
            {"sent_at": "202510260210", "issued": "202510260210"},
        ),
        (
            {"sent_at": "202510260240+0200", "issued": "202510260240"},
            {"sent_at": "202510260210+0100", "issued": "202510260210"},
        ),
    ],
)
def test_a_wrong_or_ambiguous_clock_does_not_block_a_correction(store, first, correction):
    messages = [
        build_oru(times["sent_at"], obx, issued=times.get("issued", ""))
        for times, obx in ((first, build_obx(7.9)), (correction, build_obx(3.9, status="C")))
    ]
    assert load_in_every_order(store, messages, zone=ZoneInfo("Europe/Berlin")) == [3.9]


def test_a_result_with_a_far_future_message_time_is_known_a_day_after_it_was_taken(store):
    store.load_text(build_oru("206205011000", build_obx(7.9)))
    [lab] = store.read_events("PATIENT", "H", AS_OF)
    assert lab.known_at == datetime(2025, 5, 2, 8, tzinfo=UTC)


def test_a_shared_identifier_of_unknown_type_joins_no_patients(store):
    for record_number, code in (("a^^^H^MR~", "B20"), ("b^^^H^MR~", "J45.9"), ("", "C50.9")):
        message = build_adt("A04", 1, build_dg1(code))
        store.load_text(message.replace("PATIENT^^^H^MR", f"{record_number}1^^^PAYER"))
    assert [event.code for event in store.read_events("b", "H", AS_OF) if event.code] == ["J45.9"]
    assert [event.code for event in store.read_events("1", "PAYER", AS_OF) if event.code] == [
        "C50.9"
    ]


def test_a_dead_letter_is_replayed_with_an_encoding(store):
    payload = build_oru("202505011000", "OBX|1|ST|X^Härte||weich").encode("cp1252")
    receive(store.connection, "feed", SourceConfig("local", "UTC"), [Message("", "MLLP", payload)])
    [dead_letter] = set_aside.list_dead_letters(store.connection)
    assert "--encoding" in dead_letter["reason"]
    assert not replay(store.connection, dead_letter["id"], {"encoding": "cp1252"}).faults
    assert [event.title for event in store.read_events("PATIENT", "H", AS_OF)] == ["Härte"]


@pytest.mark.parametrize("trigger", ["A03", "A08"])
def test_finished_visits_with_one_number_and_different_starts_are_both_kept(store, trigger):
    first = build_adt(trigger, 1, build_dg1("J18.9"), start="202505010800|202505010900")
    second = build_adt(trigger, 4, build_dg1("S52.5"), start="202505040800|202505040900")
    assert load_in_every_order(store, [first, second]) == ["J18.9", "S52.5"]


@pytest.mark.parametrize(("status", "expected"), [("C", [4, 7]), ("W", [7])])
def test_a_correction_under_a_reused_order_number_keeps_the_old_result(store, status, expected):
    original = build_oru("202505011200", build_obx(7))
    correction = build_oru("202505011200", build_obx(4, status=status)).replace("202505", "202511")
    assert load_in_every_order(store, [original, correction]) == expected


def test_documents_with_one_number_and_distant_times_are_both_kept(store):
    messages = [
        build_message("MDM^T02", at, f"TXA|1|{title}||{at}||||||||d1", "OBX|1|TX|||Seen")
        for title, at in (("DS", "202505010800"), ("HP", "202511010800"))
    ]
    assert load_in_every_order(store, messages) == ["DS", "HP"]


def test_an_untyped_number_before_the_facilitys_own_joins_no_patients(store):
    for patient, code in (("a", "B20"), ("b", "J45.9")):
        message = build_adt("A04", 1, build_dg1(code))
        store.load_text(message.replace("PATIENT^^^H^MR", f"family^^^PAYER~{patient}^^^NORTH"))
    for patient, expected in (("a", ["B20"]), ("b", ["J45.9"])):
        assert [
            event.code for event in store.read_events(patient, "NORTH", AS_OF) if event.code
        ] == expected
