import io
from base64 import b64encode
from collections import Counter
from datetime import UTC, datetime
from itertools import permutations
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aida_core.errors import InvalidInputError
from aida_history.formats.hl7.acknowledgements import Disposition, build_acknowledgements
from aida_history.formats.hl7.messages import convert, split_messages
from aida_history.ingest.versions import StoredVersion, compute_validity
from aida_history.records import Identifier, Merge, Record, RecordStatus, Rejected, Site
from aida_preprocess.schema.codes import ICD9, ICD10, LOINC
from support import require_public_data

SITE = Site("local", UTC)
PID = "PID|1||7^^^H^MR||Roe^Ann||19800102|F|||1 Elm St"
PATIENT = Identifier("H", "7")


def build_segment(name, **fields):
    values = {int(key[1:]): value for key, value in fields.items()}
    return "|".join([name, *(values.get(n, "") for n in range(1, max(values) + 1))])


def build_message(kind, *segments, hour=12, charset="", codec="utf-8"):
    msh = f"MSH|^~\\&|APP|FAC|AIDA|HQ|20240301{hour:02}00||{kind}|m{hour}|P|2.5||||||{charset}"
    return "\r".join([msh, *segments]).encode(codec)


def build_obx(value="5.1", kind="NM", status="F", code="2823-3^Potassium^LN", **more):
    return build_segment("OBX", f2=kind, f3=code, f5=value, f11=status, **more)


def build_oru(*observations, order="o1", obr=None, pid=PID, **options):
    head = {"f3": order, "f4": "P^Panel", "f7": "202403010800"} | (obr or {})
    return build_message("ORU^R01", pid, build_segment("OBR", **head), *observations, **options)


def build_adt(trigger, *segments, pv1=None, **options):
    visit = build_segment("PV1", **{"f2": "I", "f19": "v1", "f44": "202403010700"} | (pv1 or {}))
    return build_message(f"ADT^{trigger}", PID, visit, *segments, **options)


def build_mdm(trigger, number, *lines, parent="", hour=12):
    txa = build_segment("TXA", f2="DS^Discharge summary", f4="202403010900", f12=number, f13=parent)
    body = [build_obx(line, "TX", code="") for line in lines]
    return build_message(f"MDM^{trigger}", PID, txa, *body, hour=hour)


def make_time(hour, day=1):
    return datetime(2024, 3, day, hour, tzinfo=UTC)


def convert_to_records(sent, site=SITE):
    assert not list_rejections(sent, site)
    return [part for _, part in convert(sent, site) if isinstance(part, Record)]


def list_rejections(sent, site=SITE):
    return [
        (location, part) for location, part in convert(sent, site) if isinstance(part, Rejected)
    ]


def convert_to_events(sent, site=SITE):
    return [event for record in convert_to_records(sent, site) for event in record.events]


def build_version(record, index):
    return StoredVersion(
        *(record.key, index, 1, record.digest, make_time(0, day=9), index, *record.version),
        sequence_role=record.sequence_role,
        shared_id=record.shared_id,
        scope_id=record.scope_id,
        clinical_time=record.clinical_time,
        time_tolerance=record.time_tolerance,
        kind=record.events[0].kind if record.events else None,
        details=record.snapshot and {"snapshot": record.snapshot._asdict()},
    )


def compute_history(*sent):
    """Return the current events, which must be the same in every order and after a replay."""
    outcomes = []
    for order in permutations([convert_to_records(payload) for payload in sent]):
        arrivals = [record for batch in (*order, order[0]) for record in batch]
        versions = [build_version(record, index) for index, record in enumerate(arrivals)]
        current = [
            arrivals[version.batch_index]
            for version, (_, valid_until) in compute_validity(versions, {})
            if valid_until is None
        ]
        current.sort(key=lambda record: record.name)
        outcomes.append([event for record in current for event in record.events])
    assert all(outcome == outcomes[0] for outcome in outcomes)
    return outcomes[0]


def test_a_lab_is_known_at_its_result_time_and_a_vital_when_measured():
    potassium = build_obx(f6="mmol/L", f7="3,5-5,0", f8="H")
    sent = build_oru(
        potassium, build_obx("80", code="8867-4^Pulse^LN"), obr={"f22": "202403011000"}
    )
    lab, vital = convert_to_events(sent, Site("local", ZoneInfo("Europe/Berlin")))
    assert (lab.kind, lab.system, lab.code, lab.unit) == ("lab", LOINC, "2823-3", "mmol/L")
    assert (lab.value, lab.low, lab.high, lab.flag) == (5.1, 3.5, 5.0, "high")
    assert (lab.occurred_at, lab.known_at) == (make_time(7), make_time(9))
    assert (vital.kind, vital.known_at) == ("vital", make_time(7))


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("NM", "5,1", (5.1, None, None)),
        ("ST", "<0.01", (0.01, "<", None)),
        ("SN", ">=^60", (60, ">=", None)),
        ("SN", "^1^:^128", (None, None, "1:128")),
        ("SN", "^2^+", (None, None, "2+")),
        ("NM", "hemolysed", (None, None, "hemolysed")),
        ("CWE", "10828004^Positive^SCT", (None, None, "Positive")),
        ("CE", "260385009^^SCT", (None, None, "260385009")),
        ("ED", f"^TEXT^plain^Base64^{b64encode('Clé'.encode()).decode()}", (None, None, "Clé")),
        ("FT", r"\H\a\N\\F\\S\\T\\R\\E\\.br\\XC3A9\ C:\x", (None, None, "a|^&~\\\né C:\\x")),
        ("TX", "one\ntwo & three", (None, None, "one\ntwo & three")),
    ],
)
def test_values_keep_their_meaning(kind, value, expected):
    [event] = convert_to_events(build_oru(build_obx(value, kind)))
    assert (event.value, event.comparator, event.text) == expected


def test_a_correction_replaces_only_its_result():
    first = build_oru(build_obx("140", code="2951-2^Sodium^LN"), build_obx("9.9"), hour=9)
    assert [
        event.value for event in compute_history(first, build_oru(build_obx("4.0", status="C")))
    ] == [4.0, 140]


def test_a_result_sent_again_later_does_not_undo_its_correction():
    issued = {"f22": "202403010900"}
    sent = (
        build_oru(build_obx("4.0", status="C"), obr=issued),
        build_oru(build_obx("9.9"), obr=issued, hour=13),
    )
    assert [event.value for event in compute_history(*sent)] == [4.0]


@pytest.mark.parametrize("order", ["o1", ""])
@pytest.mark.parametrize(
    ("line", "status"),
    [
        *((build_obx("", status=code), "") for code in "WDX"),
        (build_obx('""', status="C"), ""),
        (build_obx(), "X"),
    ],
)
def test_a_withdrawn_result_is_retracted(order, line, status):
    first = build_oru(build_obx(), "NTE|1||Checked twice", order=order, hour=9)
    assert compute_history(first, build_oru(line, order=order, obr={"f25": status})) == []


def test_different_results_never_share_a_name():
    sent = [
        build_oru(build_obx("1"), build_obx("2")),
        build_oru(build_obx("3"), order="o2"),
        build_oru(build_obx("4"), order=""),
        build_oru(build_obx("5"), order="", obr={"f7": "202403010900"}),
        *(build_oru(build_obx(value), order="", obr={"f7": "20240301"}) for value in "67"),
        build_oru(build_obx("8"), pid="PID|1||8^^^H^MR"),
        build_oru(build_obx("9")).replace(b"FAC", b"OTHER"),
    ]
    assert (
        len(
            {
                record.key
                for payload in sent
                for record in convert_to_records(payload)
                if record.events
            }
        )
        == 9
    )


def test_lines_become_one_report_that_can_be_shortened_and_cancelled():
    lines = [build_obx(text, "TX", code="X&GDT") for text in ("Lungs clear.", "", "Heart normal.")]
    first = build_oru(*lines, build_obx("No disease.", "TX", code="X&IMP"), hour=9)
    [report] = convert_to_events(first)
    assert (report.kind, report.text) == ("report", "No disease.")
    assert report.examination == "Lungs clear.\n\nHeart normal.\nNo disease."
    assert [
        event.text for event in compute_history(first, build_oru(build_obx("Mass.", "TX", "C")))
    ] == ["Mass."]
    assert compute_history(first, build_oru(obr={"f25": "X"})) == []


@pytest.mark.parametrize(
    "line",
    [
        build_obx("J18.9^Pneumonia^I10", "CWE"),
        build_obx("Pneumonia", "ST", code="29308-4^^LN"),
        build_obx("Pneumonia", "TX", code="DS^Discharge summary"),
    ],
)
def test_an_observation_that_states_a_diagnosis_is_a_note(line):
    assert [(event.kind, event.text) for event in convert_to_events(build_oru(line))] == [
        ("note", "Pneumonia")
    ]


def test_a_bad_segment_is_rejected_alone_by_its_field():
    sent = build_oru(build_obx(f14="20001531"), build_obx("4"))
    [(location, rejected)] = list_rejections(sent)
    assert (location, rejected.subject) == ("OBX 1", PATIENT)
    assert rejected.reason.startswith("OBX-14") and "20001531" not in rejected.reason
    assert convert(sent, SITE)[-1][1].events[0].value == 4


@pytest.mark.parametrize("second", ["PID|2||8^^^H^MR", "PID|2||1^^^^SS", "xPID|2||8^^^H", "PID"])
def test_a_second_patients_results_never_go_to_the_first(second):
    parts = dict(convert(build_oru(build_obx("1"), second, "OBR|1||o2", build_obx("2")), SITE))
    assert parts["OBX 1"].subject == PATIENT != parts["OBX 2"].subject


def test_short_strings_under_one_code_are_one_report():
    [report] = convert_to_events(
        build_oru(build_obx("Lungs are clear.", "ST"), build_obx("Normal.", "ST"))
    )
    assert (report.kind, report.text) == ("report", "Lungs are clear.\nNormal.")


def test_a_change_of_status_alone_keeps_the_value():
    sent = build_oru(build_obx(status="P"), hour=9), build_oru(build_obx("", status="U", f8="H"))
    assert [event.value for event in compute_history(*sent)] == [5.1]


def test_a_bad_time_that_is_not_needed_rejects_nothing():
    [record] = convert_to_records(build_message("ADT^A31", "EVN|A31|yesterday", PID))
    assert record.version.updated_at == make_time(12)


def test_character_sets_and_delimiters_are_the_declared_ones():
    line = build_obx("Кашель", "ST")
    assert (
        convert_to_events(build_oru(line, charset="8859/5", codec="iso8859-5"))[0].text == "Кашель"
    )
    for charset in ("", "KLINGON"):
        [(_, rejected)] = convert(build_oru(line, charset=charset, codec="iso8859-5"), SITE)
        assert rejected.reason.startswith("MSH-18")
    custom = build_oru(build_obx(r"a\F\b", "ST")).translate(bytes.maketrans(b"|^~\\&", b"#$*!@"))
    assert convert_to_events(custom)[0].text == "a#b"
    assert convert_to_events(build_oru(build_obx()).replace(b"&|", b"&#|", 1))[0].value == 5.1


@pytest.mark.parametrize(
    ("numbers", "site", "expected"),
    [
        ("7^^^H&1.2.3&ISO^MR", SITE, [("urn:oid:1.2.3", "7"), ("H", "7")]),
        ("7^^^&https://h.example/mrn&URI", SITE, [("https://h.example/mrn", "7")]),
        ("1^^^S^SS~9^^^L^PI~7^^^H^MR~2^^^USSSA", SITE, [("H", "7"), ("L", "9")]),
        ("7^^^H^MR~8^^^H^PI~9~0000^^^L", SITE, [("H", "7")]),
        ("7", SITE, [("FAC", "7")]),
        ("7", Site("mine", UTC, issuer_chosen=True), [("mine", "7")]),
        ("7^^^H", Site("local", UTC, aliases={"H": "main"}), [("main", "7")]),
    ],
)
def test_identifiers(numbers, site, expected):
    [record] = convert_to_records(build_message("ADT^A31", f"PID|1||{numbers}||Roe||1980|F"), site)
    assert (record.subject, list(record.person.aliases)) == (expected[0], expected)
    assert (record.person.birth_date, record.version.sequence) == ("1980", 1)


def test_merges_links_and_moves():
    old = Identifier("H", "6")
    merged = convert_to_records(build_message("ADT^A40", PID, "MRG|6^^^H^MR"))[-1]
    assert merged.merges == (Merge(old, PATIENT),)
    unlinked = convert_to_records(build_message("ADT^A37", PID, "PID|2||6^^^H^MR", hour=13))[-1]
    assert (unlinked.key, unlinked.version.standing) == (merged.key, RecordStatus.RETRACTED)
    assert not any(
        record.merges
        for record in convert_to_records(build_message("ADT^A41", PID, "MRG|7^^^H||a1"))
    )
    [(_, moved)] = list_rejections(build_message("ADT^A44", PID, "MRG|6^^^H^MR||a1"))
    assert "another patient" in moved.reason


@pytest.mark.parametrize(
    ("numbers", "subject", "unverified"),
    [
        ("|7^^^H^MR~5^^^PAYER", "7", [("PAYER", "5")]),
        ("|5^^^PAYER^XX~7^^^H^PI", "7", [("PAYER", "5")]),
        ("5^^^H|7^^^H", "7", []),
        ("|7^^^H~5^^^H", "7", []),
        ("|5^^^PAYER~7^^^H", "7", [("PAYER", "5")]),
    ],
)
def test_an_identifier_of_unknown_type_is_never_a_verified_alias(numbers, subject, unverified):
    site = Site("local", UTC, record_number_systems=("H",))
    [record] = convert_to_records(build_message("ADT^A31", f"PID|1|{numbers}"), site)
    assert (record.subject, list(record.unverified_aliases)) == (("H", subject), unverified)
    assert list(record.person.aliases) == [record.subject, *unverified]


@pytest.mark.parametrize(("authority", "is_verified"), [("", True), ("FAC", True), ("X", False)])
def test_a_first_identifier_of_unknown_type_must_be_the_facilitys(authority, is_verified):
    [record] = convert_to_records(build_message("ADT^A31", f"PID|1||7^^^{authority}^XX"))
    assert record.subject.value == "7"
    assert record.unverified_aliases == (() if is_verified else (record.subject,))


@pytest.mark.parametrize(
    ("numbers", "authority"),
    [
        ("5^^^PAYER~7^^^H", "H"),
        ("5^^^PAYER^XX~7^^^H^XX", "H"),
        ("5~7^^^H", "H"),
        ("5^^^PAYER~7", "FAC"),
        ("7~5", "FAC"),
    ],
)
def test_an_ambiguous_pid_3_is_rejected_until_an_authority_is_declared(numbers, authority):
    message = build_message("ADT^A31", f"PID|1||{numbers}")
    [(_, rejection)] = list_rejections(message)
    assert "AIDA_RECORD_NUMBER_SYSTEMS" in rejection.reason
    assert (authority, "7") in (rejection.subject, *rejection.aliases)
    [record] = convert_to_records(message, Site("local", UTC, record_number_systems=(authority,)))
    assert record.subject == (authority, "7")


@pytest.mark.parametrize(
    "numbers",
    [
        "7^^^H",
        "5^^^S^SS~7^^^H",
        "7^^^H~7^^^L",
        "5^^^PAYER~7^^^^PI",
        "5^^^X~7^^^MR",
        "5^^^^^USSSA~7",
    ],
)
def test_an_unambiguous_pid_3_needs_no_declaration(numbers):
    [record] = convert_to_records(build_message("ADT^A31", f"PID|1||{numbers}"))
    assert record.subject.value == "7"


@pytest.mark.parametrize(
    ("trigger", "pid", "mrg", "expected"),
    [
        ("A40", "|7^^^H^MR", "6", ("H", "6")),
        ("A40", "|7^^^H", "6^^^H^MR", ("H", "6")),
        ("A40", "|7^^^H^MR", "6^^^G^MR", ("G", "6")),
        ("A47", "|7^^^H^MR", "T6^^^H^MRT", ("H", "T6")),
        ("A40", "|7^^^H^MR~55^^^H^PI", "54^^^H^PI~6^^^H^MR", ("H", "6")),
        ("A40", "|7^^^H^MR~9^^^L^PI", "7^^^H^MR~8^^^L^PI", ("L", "8")),
        ("A46", "7^^^H^MR|", "|||6^^^H^MR", ("H", "6")),
        ("A46", "77|7", "|||6", "skipped"),
        ("A46", "77^^^H|7^^^H", "7^^^H|||6^^^H", "skipped"),
        ("A48", "|7|77", "|6", "skipped"),
        ("A47", "|7^^^H^MR~55^^^H^PI", "54^^^H^PI", "skipped"),
        ("A47", "|7^^^H^MR~55^^^H", "54^^^H", "skipped"),
        ("A47", "|7^^^H^MR~55^^^PAYER", "54^^^PAYER", "skipped"),
        ("A47", "|7^^^H^MR~55^^^H^PI", "7^^^H^MR~54^^^H^PI", "skipped"),
        ("A40", "|7^^^H^MR", "6^^^H^XX", "rejected"),
        ("A40", "|7^^^H^MR", "6^^^PAYER", "rejected"),
        ("A40", "|7", "|||6", "rejected"),
    ],
)
def test_a_prior_identifier_is_paired_with_its_own_field_and_type(trigger, pid, mrg, expected):
    parts = dict(convert(build_message(f"ADT^{trigger}", f"PID|1|{pid}", f"MRG|{mrg}"), SITE))
    if isinstance(expected, str):
        assert type(parts["MRG 1"]).__name__.lower() == expected
    else:
        assert parts["MRG 1"].merges == ((expected, PATIENT),)


@pytest.mark.parametrize(
    ("sent_at", "zone", "expected_hour"),
    [
        ("202407011200-0800", "UTC", 16),
        ("2024-07-01T12:00:00-08:00", "Europe/Berlin", 16),
        ("202407011200+0200", "Europe/Berlin", 7),  # The zone knows that March is winter.
        ("202407011200", "Europe/Berlin", 7),
    ],
)
def test_the_offset_of_msh_7_is_the_default_zone(sent_at, zone, expected_hour):
    sent = build_oru(build_obx()).replace(b"202403011200", sent_at.encode())
    [lab] = convert_to_events(sent, Site("local", ZoneInfo(zone)))
    assert lab.occurred_at == make_time(expected_hour)


@pytest.mark.parametrize(
    ("charset", "encoding", "is_read"),
    [
        ("", "cp1252", True),
        ("ASCII", "windows-1252", True),
        ("8859/1", "cp1252", True),
        ("", None, False),
        ("", "latin-1", False),
        ("8859/1", None, False),
        ("8859/15", None, False),
        ("UNICODE UTF-8", "cp1252", False),
    ],
)
def test_bytes_outside_the_character_set_need_the_encoding_option(charset, encoding, is_read):
    sent = build_oru(build_obx("5\N{EN DASH}10", "ST"), charset=charset, codec="cp1252")
    site = Site("local", UTC, encoding=encoding)
    if is_read:
        assert convert_to_events(sent, site)[0].text == "5\N{EN DASH}10"
    else:
        [(_, rejected)] = convert(sent, site)
        assert "--encoding" in rejected.reason


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (build_obx("", "ST", f8="R"), ("lab", None, "resistant", None)),
        (build_obx("", "TX", f8="S"), ("lab", None, "susceptible", None)),
        (build_obx("", "", f8="POS"), ("lab", None, None, "abnormal")),
        (build_obx("", "CWE", f8="IND^Indeterminate"), ("lab", None, "Indeterminate", None)),
        (build_obx("^8", "SN", f8="R"), ("lab", 8, "resistant", None)),
        (build_obx("<b>5.1</b>", "ST"), ("lab", 5.1, None, None)),
        (build_obx("<p>Nodule <i>&lt;5 mm</i></p>", "FT"), ("report", None, "Nodule <5 mm", None)),
        (build_obx("1^<b>Seen</b>", "CWE"), ("lab", None, "Seen", None)),
    ],
)
def test_flags_and_html_become_plain_results(line, expected):
    [event] = convert_to_events(build_oru(line))
    assert (event.kind, event.value, event.text, event.flag) == expected


def test_diagnoses_have_their_rank_and_certainty():
    codes = {
        "J18.9V": "1",
        "I10G": "2",
        "I21.9 A": "3",
        "R69X": "0",
        "E11.3\N{DAGGER} H36.0*": "1.1",
    }
    lines = [
        build_segment("DG1", f3=f"{code}^^I10", f6="F", f15=rank) for code, rank in codes.items()
    ]
    assert [
        (event.code, event.rank, event.provisional)
        for event in convert_to_events(build_adt("A03", *lines))[1:]
    ] == [
        ("J18.9", 1, True),
        ("I10", 2, False),
        ("R69", None, False),
        ("E11.3", 1, False),
        ("H36.0", None, False),
    ]


def test_none_known_placeholders_are_no_events():
    lines = ["DG1|1||160245001^^SCT", "AL1|1||716186003^^SCT", "AL1|2||^No known food allergies"]
    assert [event.kind for event in convert_to_events(build_adt("A01", *lines))] == ["visit"]


@pytest.mark.parametrize(
    ("kind", "value"), [("TX", "Chest pain"), ("ST", "Chest pain"), ("CWE", "^^^^^^^^Chest pain")]
)
def test_the_chief_complaint_is_the_visits_text(kind, value):
    [visit] = convert_to_events(build_adt("A04", build_obx(value, kind, code="8661-1^^LN")))
    assert (visit.kind, visit.text) == ("visit", "Chest pain")


def test_an_icd_coded_chief_complaint_is_hidden_from_its_visit():
    visit, note = convert_to_events(
        build_adt("A04", build_obx("I21.9^Infarction^I10", "CWE", code="8661-1^^LN"))
    )
    assert (visit.text, note.kind) == (None, "note")


def test_a_stay_keeps_its_complaints_and_each_diagnosis_once():
    admitting = "DG1|1||J189^Pneumonia^I10|||A"
    admitted = build_adt("A01", "PV2|||^Cough", admitting, hour=7)
    final = "DG1|2||J18.9^Pneumonia^I10||202403010900|F"
    discharged = build_adt("A03", admitting, final, pv1={"f45": "202403011100"})
    assert convert_to_events(admitted)[-1].provisional
    diagnosis, visit = compute_history(admitted, discharged, build_adt("A08", admitting, hour=13))
    assert (visit.text, visit.encounter_id, visit.occurred_at) == ("Cough", "v1", make_time(7))
    assert (diagnosis.system, diagnosis.code, diagnosis.provisional) == (ICD10, "J18.9", False)
    assert (diagnosis.occurred_at, diagnosis.known_at) == (make_time(9), make_time(11))


def test_cancelled_and_planned_visits_leave_nothing():
    assert (
        compute_history(build_adt("A01", "PV2|||R05^Cough^I10", hour=7), build_adt("A11", "PV2|"))
        == []
    )
    assert convert_to_events(build_adt("A05", "PR1|1||1^Biopsy||20240401")) == []
    allergy = build_adt("A05", "AL1|1||^Latex", hour=7)
    assert [event.title for event in convert_to_events(allergy)] == ["Latex"]
    assert compute_history(allergy, build_adt("A05", "IAM|1||^Latex|||D")) == []


def test_documents_are_added_to_replaced_and_cancelled():
    first = build_mdm("T02", "d1", "One", "Two", hour=9)
    addendum = build_mdm("T06", "d2", "Also", parent="d1", hour=10)
    replacement = build_mdm("T10", "d3", "New", parent="d1", hour=11)
    assert [event.text for event in compute_history(first, addendum)] == ["One\nTwo", "Also"]
    assert [(event.kind, event.text) for event in compute_history(first, replacement)] == [
        ("note", "New")
    ]
    assert compute_history(first, replacement, build_mdm("T11", "d3")) == []


@pytest.mark.parametrize("end", [b"\r", b"\n", b"\r\n"])
def test_a_file_is_split_and_stray_text_is_reported(end):
    one = build_oru(build_obx())
    file = b"\xef\xbb\xbfFHS|^~\\&\rBHS|^~\\&\r%b\r\r\x0b%b\r\x1c\rBTS|2\rjunk\rFTS|1" % (one, one)
    stream = io.BytesIO(file.replace(b"\r", end))
    actual = list(split_messages(stream))
    assert actual == [(3, one + b"\r"), (8, one + b"\r"), (14, b"junk\r")]
    assert list_rejections(actual[-1][1]) and not stream.closed
    assert convert_to_events(one.replace(b"\r", end)) == convert_to_events(one)


@pytest.mark.parametrize("line", [b"x" * 2**20, b"x" * 2**20 + b"\r"], ids=["line", "message"])
def test_a_huge_message_is_refused_before_it_is_all_read(line):
    stream = io.BytesIO(build_oru() + line * 24)
    with pytest.raises(InvalidInputError, match="16 MiB"):
        list(split_messages(stream))
    assert stream.tell() < 18 * 2**20


@pytest.mark.parametrize("filler", [b"^", b"\rx"])
def test_too_many_delimiters_are_refused_unparsed(filler):
    [(_, rejected)] = convert(build_oru(build_obx()) + filler * 400_000, SITE)
    assert rejected.reason.startswith("message: more than")


SEEDS = [
    build_oru(
        build_obx(f7="1-2"),
        "NTE|1||x",
        build_obx("a", "TX"),
        build_obx("^TEXT^^Hex^41", "ED"),
        build_obx("<^1", "SN"),
    ),
    build_adt("A03", "PV2|||a", "DG1|1||J18", "PR1|1||1", "IAM|1||a", "MRG|6", build_obx()),
    build_message("ADT^A24", PID, "PID|2||6"),
    build_mdm("T10", "d2", "a", parent="d1"),
]
NOISE = st.binary(max_size=3) | st.sampled_from(
    [b"|", b"^", b"~", b"&", b"\\", b"\r", b'""', b"\\X00\\", b"\\XFF\\", b"\rADD|", b"\rMSH"]
)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 9), NOISE)))
def test_mutated_messages_never_crash(sent, edits):
    for start, length, noise in edits:
        sent = sent[:start] + noise + sent[start + length :]
    for acknowledgement in build_acknowledgements(sent, Disposition.REJECTED, "x"):
        assert acknowledgement.count(b"\r") == 2
    for payload in (sent, *(chunk for _, chunk in split_messages(io.BytesIO(sent)))):
        parts = convert(payload, SITE)
        assert parts
        for record in (part for _, part in parts if isinstance(part, Record)):
            assert record.key and record.digest and "\\x00" not in repr(record.events)
            assert all(event.occurred_at <= event.known_at for event in record.events)


def test_public_samples():
    events_by_sample = {}
    for path in require_public_data("formats/hl7v2").glob("*.hl7"):
        with path.open("rb") as stream:
            [(_, sent)] = split_messages(stream)
        events_by_sample[path.stem] = convert_to_events(sent)
        # Every value of every OBX is an event, and every DG1, PR1, AL1 and IAM is one.
        rows = [line.split(b"|") for line in sent.split(b"\r")]
        names = Counter(row[0].decode() for row in rows)
        kinds = Counter(event.kind for event in events_by_sample[path.stem])
        values = sum(row[5].count(b"~") + 1 for row in rows if row[0] == b"OBX")
        assert kinds["lab"] + kinds["vital"] == values
        assert (kinds["diagnosis"], kinds["procedure"]) == (names["DG1"], names["PR1"])
        assert kinds["allergy"] == names["AL1"] + names["IAM"]
    assert len(events_by_sample) == 31
    [glucose] = events_by_sample["ORU-R01-RMGEAD"]
    assert (glucose.value, glucose.low, glucose.high, glucose.flag) == (182, 70, 105, "high")
    assert glucose.occurred_at == datetime(2002, 2, 15, 1, 30, tzinfo=UTC)
    assert [event.value for event in events_by_sample["LAB-ORU-2"]][:6] == [0, 72, 2, 20, 6, 13.4]
    visit, diagnosis = events_by_sample["ADT01-23"]
    assert (visit.kind, diagnosis.system, diagnosis.provisional) == ("visit", ICD9, True)
