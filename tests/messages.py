"""Synthetic documents in each format. HL7 patients have the issuer `H`."""


def build_fhir_resource(kind, reference="Patient/1", **fields):
    head = {"resourceType": kind, "id": "r", "subject": {"reference": reference}}
    times = dict.fromkeys(["effectiveDateTime", "recordedDate"], "2025-05-01T10:00:00Z")
    return head | times | {"code": {"text": "x"}} | fields


def _build_header(kind, patient, day=1, born="19800102", sender="NORTH"):
    return (
        f"MSH|^~\\&|LAB|{sender}|||202505{day:02}1000||{kind}|m{day}|P|2.5\r"
        f"PID|||{patient}^^^H^MR||Doe^Jane||{born}|F\r"
    )


def build_result_message(
    patient, value, *, status="F", unit="g/dL", order="o1", at="202505010800", **head
):
    return _build_header("ORU^R01", patient, **head) + (
        f"OBR|1||{order}|cbc|||{at}\rOBX|1|NM|718-7^Hb^LN||{value}|{unit}|||||{status}|||{at}\r"
    )


def build_admission_message(patient, **head):
    return _build_header("ADT^A08", patient, **head)


def build_visit_message(
    patient,
    trigger="A08",
    number="v1",
    *,
    began="202504300800",
    complaints="cough",
    code="J18.9",
    stage="F",
    entry="",
    action="",
    **head,
):
    return _build_header(f"ADT^{trigger}", patient, **head) + (
        f"PV1||O{'|' * 17}{number}{'|' * 25}{began}\rPV2|||{complaints}\r"
        f"DG1|1||{code}^^I10|||{stage}{'|' * 14}{entry}|{action}\r"
    )


def build_merge_message(retired, survivor, **head):
    return _build_header("ADT^A40", survivor, **head) + f"MRG|{retired}^^^H^MR\r"


def build_cda_document(number, patient="p", header=""):
    return f"""<ClinicalDocument xmlns="urn:hl7-org:v3">
      <id root="1.3" extension="{number}"/><code code="34133-9"/>
      <effectiveTime value="2025050{number}1000"/>{header}
      <recordTarget><patientRole><id root="1.2" extension="{patient}"/></patientRole></recordTarget>
      <component><structuredBody><component><section><code code="30954-2"/><entry>
        <observation classCode="OBS" moodCode="EVN">
          <code code="718-7" codeSystem="2.16.840.1.113883.6.1"/>
          <effectiveTime value="202504010800"/>
          <value xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="PQ"
                 value="13.2" unit="g/dL"/>
        </observation>
      </entry></section></component></structuredBody></component>
    </ClinicalDocument>"""
