"""CDA documents as records."""

import time
from base64 import b64encode
from collections import Counter
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from lxml import etree

from aida_history.formats.cda.documents import convert
from aida_history.records import Identifier, Person, Record, RecordStatus, Rejected, Site, Skipped
from aida_preprocess.schema.cases import MAX_TEXT_LENGTH
from aida_preprocess.schema.codes import ICD9, ICD10, LOINC
from aida_preprocess.schema.events import Kind
from support import require_public_data

SITE = Site("local", UTC)
HL7 = "2.16.840.1.113883"
NUMBER = '<id root="1.2.3" extension="77"/>'
SSN = f'<id root="{HL7}.4.1" extension="078-05-1120"/>'
PATIENT = Identifier("urn:oid:1.2.3", "77")
WRITTEN = datetime(2024, 3, 1, 12, tzinfo=UTC)
VISIT = """<componentOf><encompassingEncounter><id root="1.2.4" extension="v1"/><effectiveTime>
<low value="202403010900"/><high value="202403011000"/></effectiveTime>
</encompassingEncounter></componentOf>"""
ASTHMA = f'<value code="195967001" codeSystem="{HL7}.6.96" displayName="Asthma"/>'


def build_document(*sections, ids=NUMBER, head='<id root="1.9" extension="a"/>', body=None):
    body = body or f"<structuredBody>{''.join(sections)}</structuredBody>"
    return f"""<ClinicalDocument xmlns="urn:hl7-org:v3">{head}<code code="11506-3"/>
    <effectiveTime value="202403011200+0000"/><recordTarget><patientRole>{ids}<addr>Elm Road</addr>
    <patient><name>Quimby</name><administrativeGenderCode code="F"/><birthTime value="1980"/>
    </patient></patientRole></recordTarget>{VISIT}<component>{body}</component>
    </ClinicalDocument>""".encode()


def build_section(code, *acts, text="", more=""):
    entries = "".join(f"<entry>{act}</entry>" for act in acts)
    content = f'<code code="{code}"/><text>{text}</text>{entries}{more}'
    return f"<component><section>{content}</section></component>"


def build_problem(value=ASTHMA, onset="20240301", flags="", more=""):
    return f"""<act><entryRelationship typeCode="SUBJ"><observation {flags}><id root="1.5"/>
    <effectiveTime><low value="{onset}"/></effectiveTime>{value}{more}
    </observation></entryRelationship></act>"""


def build_lab(value, when='value="202403010930"'):
    code = f'<code code="2345-7" codeSystem="{HL7}.6.1"/>'
    return f'<observation><id root="1.5"/>{code}<effectiveTime {when}/>{value}</observation>'


def convert_to_outcomes(source, kind, site=SITE):
    return [outcome for _, outcome in convert(source, site) if isinstance(outcome, kind)]


def convert_to_events(source, kind=None, site=SITE):
    all_events = [
        event for record in convert_to_outcomes(source, Record, site) for event in record.events
    ]
    return [event for event in all_events if kind in (None, event.kind)]


def test_the_header_gives_only_sex_birth_date_and_record_numbers():
    source = build_document(ids=f'{SSN}{NUMBER}<id root="1.2.8" extension="5"/>')
    patient = convert_to_outcomes(source, Record)[0]
    assert (patient.name, patient.subject) == (("cda patient", *PATIENT), PATIENT)
    assert patient.person == Person("female", "1980", (Identifier("urn:oid:1.2.8", "5"),))
    assert not any(word in repr(convert(source, SITE)) for word in ("Quimby", "Elm", "078"))


def test_a_social_security_number_is_a_last_resort():
    patient = convert_to_outcomes(build_document(ids=SSN), Record)[0]
    assert (patient.subject.value, patient.person.aliases) == ("078-05-1120", ())


@pytest.mark.parametrize(
    "ids",
    [
        '<id root="1.2.3"/>',
        '<id root="1.2.3" extension="77" nullFlavor="UNK"/>',
        SSN.replace("078-05-1120", "999-99-9999"),
        SSN.replace("078-05", "XXX-XX"),
        f"{NUMBER}</patientRole></recordTarget><recordTarget><patientRole>{SSN}",
    ],
)
def test_a_document_without_one_identified_patient_is_rejected(ids):
    [(_, rejected)] = convert(build_document(ids=ids), SITE)
    assert rejected.reason.startswith("recordTarget")


def test_a_visit_holds_its_narrative_but_no_assessment():
    inner = build_section("8709-8", text="Rash") + build_section("51848-0", text="Measles")
    inner += build_section("1-1", text="Rubella", more="<title>Diagnosis</title>")
    source = build_document(
        build_section("10154-3", text="Cough"),
        build_section("10164-2", text="Two days"),
        build_section("29545-1", text="Wheeze", more=inner),
    )
    [visit] = convert_to_events(source, Kind.VISIT)
    assert (visit.text, visit.anamnesis, visit.examination) == ("Cough", "Two days", "Wheeze\nRash")
    notes = [
        (event.text, event.encounter_id, event.known_at)
        for event in convert_to_events(source, Kind.NOTE)
    ]
    assert notes == [("Measles", "v1", WRITTEN), ("Rubella", "v1", WRITTEN)]


@pytest.mark.parametrize(
    ("code", "onset", "encounter", "provisional"),
    [
        ("11450-4", "20240301", "v1", False),
        ("11450-4", "20190301", None, False),
        ("11450-4", "2024", None, False),
        ("11450-4", "", None, False),
        ("11348-0", "20240301", None, False),
        ("11535-2", "20190301", "v1", False),
        ("46241-6", "20240301", "v1", True),
    ],
)
def test_only_this_visits_diagnosis_is_its_label(code, onset, encounter, provisional):
    [diagnosis] = convert_to_events(
        build_document(build_section(code, build_problem(onset=onset))), Kind.DIAGNOSIS
    )
    assert (diagnosis.encounter_id, diagnosis.provisional) == (encounter, provisional)
    assert diagnosis.known_at == WRITTEN


def test_an_earlier_encounter_gives_history_but_no_label():
    diagnosis = build_problem().replace("<act>", f'<act><templateId root="{HL7}.10.20.22.4.80"/>')
    encounter = f"""<encounter><id root="1.2.4" extension="v0"/><effectiveTime value="20200101"/>
    <entryRelationship typeCode="SUBJ">{diagnosis}</entryRelationship></encounter>"""
    actual = convert_to_events(build_document(build_section("46240-8", encounter)))
    assert [(event.kind, event.encounter_id) for event in actual] == [
        ("visit", None),
        ("diagnosis", None),
        ("visit", "v1"),
    ]


def test_icd10_is_preferred_and_icd9_is_named():
    translated = ASTHMA.replace("/>", f'><translation code="j459" codeSystem="{HL7}.6.3"/></value>')
    old = f'<value code="493.90" codeSystem="{HL7}.6.103"/>'
    old += '<text><reference value="#p"/></text>'
    text = '<list><item ID="p">Wheezy chest</item></list>'
    source = build_document(
        build_section("11450-4", build_problem(translated), build_problem(old), text=text)
    )
    actual = [(event.system, event.code, event.title) for event in convert_to_events(source)[:-1]]
    assert actual == [(ICD10, "J45.9", "Asthma"), (ICD9, "493.90", "Wheezy chest")]


REMARK = '<entryRelationship typeCode="REFR"><observation>{}</observation></entryRelationship>'


@pytest.mark.parametrize(
    "content",
    [
        build_section("11450-4", build_problem(flags='negationInd="true"')),
        build_section("11450-4", build_problem(flags='moodCode="GOL"')),
        build_section("11450-4", build_problem(more='<statusCode code="nullified"/>')),
        build_section(
            "11450-4", build_problem().replace("<act>", '<act><statusCode code="nullified"/>')
        ),
        build_section("11450-4", build_problem(more="<subject/>")),
        build_section("11450-4", build_problem(more=REMARK.format('<value code="refuted"/>'))),
        build_section("11450-4", build_problem(more='<code code="SEV"/>')),
        build_section("10157-6", more=build_section("11450-4", build_problem())),
        build_section("47519-4", '<procedure moodCode="INT"><code code="1"/></procedure>'),
        build_section("47519-4", '<procedure negationInd="true"><code code="1"/></procedure>'),
    ],
)
def test_what_the_patient_never_had_is_skipped(content):
    assert [event.kind for event in convert_to_events(build_document(content))] == [Kind.VISIT]
    assert convert_to_outcomes(build_document(content), Skipped)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('<value value="5.1" unit="g/L"/>', (5.1, None, "g/L", None)),
        ('<value value="0" nullFlavor="NA"/>', (None, None, None, None)),
        ('<value><high value=".01" unit="g" inclusive="false"/></value>', (0.01, "<", "g", None)),
        ('<value><low value="9"/><high nullFlavor="PINF"/></value>', (9, ">=", None, None)),
        ('<value><low value="1"/><high value="2"/></value>', (None, None, None, "1 to 2")),
        ("<value>&lt;0,01</value>", (0.01, "<", None, None)),
        ('<value code="10828004" displayName="Positive"/>', (None, None, None, "Positive")),
    ],
)
def test_results(value, expected):
    [lab_event] = convert_to_events(
        build_document(build_section("30954-2", build_lab(value))), Kind.LAB
    )
    assert (lab_event.value, lab_event.comparator, lab_event.unit, lab_event.text) == expected
    assert (lab_event.system, lab_event.encounter_id, lab_event.known_at.hour) == (LOINC, "v1", 12)


def test_a_result_that_states_a_diagnosis_is_a_note():
    source = build_document(
        build_section("30954-2", build_lab(f'<value code="J45" codeSystem="{HL7}.6.90"/>'))
    )
    assert [event.kind for event in convert_to_events(source)] == [Kind.NOTE, Kind.VISIT]


def test_times_and_a_bad_entry_among_good_ones():
    stamps = ["202001011000", "20001531", "202003", "20200101-0500"]
    labs = [build_lab('<value value="1"/>', f'value="{stamp}"') for stamp in stamps]
    source = build_document(build_section("30954-2", *labs, labs[0]))
    actual = convert_to_events(source, Kind.LAB, Site("local", ZoneInfo("Asia/Tokyo")))
    assert [f"{event.known_at:%m-%d %H:%M}" for event in actual] == [
        "01-02 01:00",
        "04-01 14:59",
        "01-03 04:59",
    ]
    [rejected] = convert_to_outcomes(source, Rejected)
    assert rejected.reason.startswith("observation/effectiveTime: ")
    assert rejected.subject == PATIENT
    assert "1531" not in rejected.reason


def test_narrative_is_readable_and_never_cut():
    text = """a<br/>b <content revised="delete">x</content><table><tbody><tr><td>c</td>
    <td>10<sup>3</sup></td></tr></tbody></table><list><item>d</item><item>e</item></list>"""
    [note] = convert_to_events(build_document(build_section("", text=text)), Kind.NOTE)
    assert note.text == "a\nb\nc | 10^3\nd\ne"
    long = " ".join(map(str, range(40_000)))
    body = f'<nonXMLBody><text representation="B64">{b64encode(long.encode()).decode()}</text>'
    chunks = [
        event.text
        for event in convert_to_events(build_document(body=f"{body}</nonXMLBody>"), Kind.NOTE)
    ]
    assert " ".join(chunks) == long
    assert max(map(len, chunks)) <= MAX_TEXT_LENGTH


def test_an_imaging_report_is_a_report():
    source = build_document(build_section("19005-8", text="Clear")).replace(b"11506-3", b"18748-4")
    assert [event.text for event in convert_to_events(source, Kind.REPORT)] == ["Clear"]


def test_a_new_version_replaces_the_whole_document():
    head = '<id root="1.9" extension="{0}"/><setId root="1.8"/><versionNumber value="{0}"/>'
    old = convert_to_outcomes(
        build_document(build_section("11450-4", build_problem()), head=head.format(1)), Record
    )[-1]
    new = convert_to_outcomes(build_document(head=head.format(2)), Record)[-1]
    assert old.key == new.key
    assert old.version == (1, WRITTEN, RecordStatus.FINAL)
    assert new.version == (2, WRITTEN, RecordStatus.CORRECTED)
    other_patient = convert_to_outcomes(build_document(ids=SSN, head=head.format(2)), Record)[-1]
    assert other_patient.key != new.key


@pytest.mark.parametrize(("relation", "replaces"), [("RPLC", True), ("APND", False)])
def test_a_replacement_retracts_its_parent(relation, replaces):
    old = convert_to_outcomes(build_document(), Record)[-1]
    head = f"""<id root="1.9" extension="b"/><relatedDocument typeCode="{relation}">
    <parentDocument><id root="1.9" extension="a"/></parentDocument></relatedDocument>"""
    versions = [
        record.version
        for record in convert_to_outcomes(build_document(head=head), Record)
        if record.key == old.key
    ]
    # With no number and no time, a retraction outranks every version of the parent.
    assert versions == [(None, None, RecordStatus.RETRACTED)] * replaces


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_a_dtd_is_refused_in_any_encoding(encoding, tmp_path):
    (secret := tmp_path / "secret").write_text("secret")
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>'
    source = build_document(build_section("", text="café")).decode()
    assert convert_to_events((declaration + source).encode(encoding))[0].text == "café"
    dtd = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{secret.as_uri()}">]>'
    [(_, rejected)] = convert(
        (declaration + dtd + source.replace("café", "&e;")).encode(encoding), SITE
    )
    assert rejected.reason.startswith("DOCTYPE")


def test_an_invalid_document_is_rejected_quickly():
    start_time = time.process_time()
    for source, cause in [
        (b"", "well-formed"),
        (b"<Quimby></secret>", "well-formed"),
        (
            build_document(build_section("", text="<content>" * 5000 + "</content>" * 5000)),
            "deeply",
        ),
        (build_document(build_section("", text="x" * 11_000_000)), "large"),
        (build_document(build_section("", text="<br/>" * 2_000_001)), "tags"),
        (b'<Patient xmlns="http://hl7.org/fhir"/>', "FHIR"),
        (b"<Quimby/>", "ClinicalDocument"),
    ]:
        [(_, rejected)] = convert(source, SITE)
        assert cause in rejected.reason
        assert "Quimby" not in rejected.reason
    assert time.process_time() - start_time < 2


def test_references_cannot_multiply_a_text():
    cited = build_lab('<value><reference value="#t"/></value>')
    text = f'<content ID="t">{"x" * 200_000}</content>'
    assert (
        len(
            convert_to_outcomes(
                build_document(build_section("30954-2", *[cited] * 200, text=text)), Rejected
            )
        )
        > 150
    )


SEED = build_document(
    build_section("11450-4", build_problem(), text='<list><item ID="p">x</item></list>'),
    build_section("30954-2", build_lab('<value value="1" unit="g"><low value="2"/></value>')),
    build_section("29545-1", text="Wheeze", more=build_section("8709-8", text="Rash")),
)
EDGE_VALUES = [
    "",
    "0",
    "nan",
    "1e999",
    "1,000",
    "99991231",
    "20240301+99",
    "true",
    "#p",
    "²",
    "x" * 300,
]


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(st.data())
def test_a_mutated_document_never_raises(data):
    root = etree.fromstring(SEED)
    nodes = list(root.iterdescendants())
    picks = st.sampled_from(nodes)
    for node, other, edge_value in data.draw(
        st.lists(st.tuples(picks, picks, st.sampled_from(EDGE_VALUES)))
    ):
        if node.attrib and edge_value:
            node.set(node.keys()[0], edge_value)
        else:
            node.tag = other.tag
    source = etree.tostring(root)
    cut = data.draw(st.integers(0, len(source)))
    for mutated in (source, source[:cut] + data.draw(st.binary(max_size=4)) + source[cut:]):
        assert all(record.digest for record in convert_to_outcomes(mutated, Record))
        assert all(event.known_at >= event.occurred_at for event in convert_to_events(mutated))


def read_sample(name):
    return (require_public_data("formats/ccda") / f"{name}.xml").read_bytes()


KINDS = ["visit", "diagnosis", "lab", "vital", "medication", "allergy", "procedure"]
SAMPLES = {
    "CCD": [0, 0, 1, 9, 0, 0, 3],
    "Consultation_Note": [1, 4, 6, 8, 2, 2, 0],
    "Discharge_Summary": [1, 4, 0, 4, 2, 3, 1],
    "Operative_Note": [0, 1, 0, 0, 1, 0, 1],
    "Progress_Note": [1, 3, 6, 8, 2, 2, 0],
    "Transfer_Summary": [1, 5, 6, 8, 5, 2, 3],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_hl7s_examples_load(name):
    source = read_sample(name)
    assert not convert_to_outcomes(source, Rejected)
    counts = Counter(event.kind for event in convert_to_events(source))
    assert [counts[kind] for kind in KINDS] == SAMPLES[name]
    measured = etree.fromstring(source).xpath(
        "//v:section[v:code/@code='30954-2' or v:code/@code='8716-3']"
        "//v:component/v:observation/v:value/@value",
        namespaces={"v": "urn:hl7-org:v3"},
    )
    values = [event.value for event in convert_to_events(source) if event.value is not None]
    assert sorted(values) == sorted(map(float, measured))


def test_values_of_hl7s_examples():
    low = convert_to_events(read_sample("Transfer_Summary"), Kind.LAB)[2]
    assert (low.code, low.value, low.low, low.high, low.flag) == ("777-3", 123, 150, 350, "low")
    assert [
        event.title for event in convert_to_events(read_sample("Transfer_Summary"), Kind.REASON)
    ] == ["Bronchitis"]
    discharge = read_sample("Discharge_Summary")
    labels = [
        event
        for event in convert_to_events(discharge, Kind.DIAGNOSIS)
        if event.encounter_id and not event.provisional
    ]
    assert [event.code for event in labels] == ["74400008"]
    # These two share their patient, id and setId.
    one, other = (
        convert_to_outcomes(xml, Record)[-1] for xml in (discharge, read_sample("Operative_Note"))
    )
    assert one.subject == other.subject
    assert one.key != other.key


@pytest.mark.parametrize(
    ("attributes", "site", "is_record_number"),
    [
        ("", SITE, False),
        ('assigningAuthorityName="North MRN"', SITE, True),
        ("", Site("local", UTC, record_number_systems=("urn:oid:1.2.3",)), True),
    ],
)
def test_a_known_record_number_is_the_subject(attributes, site, is_record_number):
    ids = f'<id root="1.2.8" extension="5"/><id root="1.2.3" extension="77" {attributes}/>'
    record = convert_to_outcomes(build_document(ids=ids), Record, site)[0]
    other = Identifier("urn:oid:1.2.8", "5")
    expected = (PATIENT, (other,)) if is_record_number else (other, (PATIENT,))
    assert (record.subject, record.unverified_aliases) == expected


@pytest.mark.parametrize(
    ("code", "entry"),
    [
        ("11450-4", build_problem(flags='nullFlavor="NI"')),
        ("11450-4", build_problem(ASTHMA.replace("<value", '<value nullFlavor="NA"'))),
        ("11450-4", build_problem('<text>Not asked</text><value nullFlavor="NASK"/>')),
        (
            "11450-4",
            build_problem('<value nullFlavor="UNK"><originalText>Unknown</originalText></value>'),
        ),
        ("11450-4", build_problem('<value displayName="No known problems"/>')),
        ("11450-4", build_problem('<value code="I21.9 A" codeSystem="1.2.276.0.76.5.502"/>')),
        (
            "48765-2",
            build_problem(
                '<value code="419199007" displayName="Allergy to substance"/><participant>'
                '<participantRole><playingEntity><code nullFlavor="NA"/></playingEntity>'
                "</participantRole></participant>"
            ),
        ),
        ("47519-4", f'<procedure><code code="787480003" codeSystem="{HL7}.6.96"/></procedure>'),
    ],
)
def test_a_null_or_placeholder_entry_is_no_event(code, entry):
    assert [
        event.kind for event in convert_to_events(build_document(build_section(code, entry)))
    ] == [Kind.VISIT]


def test_a_section_with_a_null_flavor_has_no_entries():
    source = build_document(
        build_section("11450-4", build_problem()).replace("<section", '<section nullFlavor="NI"')
    )
    assert convert_to_events(source, Kind.DIAGNOSIS) == []


@pytest.mark.parametrize("flavor", ["OTH", "UNK"])
def test_an_uncoded_problem_keeps_its_text(flavor):
    value = f'<value nullFlavor="{flavor}"><originalText>Gout</originalText></value>'
    [event] = convert_to_events(
        build_document(build_section("11450-4", build_problem(value))), Kind.DIAGNOSIS
    )
    assert event.title == "Gout"


def test_a_national_icd10_translation_is_preferred():
    translation = '<translation code="J45.9 V" codeSystem="1.2.276.0.76.5.502"/>'
    value = ASTHMA.replace("/>", f">{translation}</value>")
    [event] = convert_to_events(
        build_document(build_section("11535-2", build_problem(value))), Kind.DIAGNOSIS
    )
    assert (event.system, event.code, event.provisional) == (ICD10, "J45.9", True)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (build_problem(), None),
        (build_problem(more='<priorityCode code="63161005"/>'), 1),
        (build_problem(more='<code code="8319008"/>'), 1),
        (build_problem().replace("<act>", '<act><code code="52534-5"/>'), 1),
        (
            build_problem().replace(
                "<observation", '<priorityNumber xmlns="urn:hl7-org:sdtc" value="3"/><observation'
            ),
            3,
        ),
        (
            build_problem(
                more='<entryRelationship typeCode="REFR"><observation><code code="263486008"/>'
                '<value value="2"/></observation></entryRelationship>'
            ),
            2,
        ),
    ],
)
def test_a_diagnosis_has_its_stated_rank(entry, expected):
    source = build_document(build_section("11535-2", build_problem(), entry))
    assert [event.rank for event in convert_to_events(source, Kind.DIAGNOSIS)] == [expected]


def test_an_onset_is_not_the_known_time():
    [event] = convert_to_events(
        build_document(build_section("11450-4", build_problem(onset="2019"))), Kind.DIAGNOSIS
    )
    assert (event.occurred_at.year, event.known_at) == (2019, WRITTEN)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("<text>3.5-5.1 mmol/L</text>", (3.5, 5.1)),
        ('<value><low value="3.5" unit="mmol/l"/><high value="9" unit="g"/></value>', (3.5, None)),
        ('<text>2-7</text><interpretationCode code="H"/>', (None, None)),
    ],
)
def test_the_normal_range_is_read_in_the_values_unit(content, expected):
    ranges = f"<referenceRange><observationRange>{content}</observationRange></referenceRange>"
    source = build_document(
        build_section("30954-2", build_lab(f'<value value="4" unit="mmol/L"/>{ranges}'))
    )
    [event] = convert_to_events(source, Kind.LAB)
    assert (event.low, event.high) == expected


def test_a_susceptibility_code_is_a_result():
    entry = build_lab('<value nullFlavor="NA"/><interpretationCode code="R"/>')
    assert (
        convert_to_events(build_document(build_section("30954-2", entry)), Kind.LAB)[0].text
        == "resistant"
    )


def test_a_lab_with_an_author_is_known_at_the_authors_time():
    entry = build_lab('<value value="1"/><author><time value="202403011015"/></author>')
    [event] = convert_to_events(build_document(build_section("30954-2", entry)), Kind.LAB)
    assert f"{event.known_at:%H:%M}" == "10:15"


@pytest.mark.parametrize("section_code", ["10154-3", "30954-2", "11450-4"])
def test_a_chief_complaint_observation_belongs_to_the_visit(section_code):
    entry = '<observation><code code="8661-1"/><value>Chest pain</value></observation>'
    [note] = convert_to_events(build_document(build_section(section_code, entry)), Kind.NOTE)
    assert (note.code, note.text, note.encounter_id) == ("8661-1", "Chest pain", "v1")
