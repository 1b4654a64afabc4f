"""Sends synthetic visits and their diagnoses through the gateway."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from aida_cli.demo.cohort import Line
from aida_client import (
    Client,
    Coding,
    LabResult,
    PatientIdentifier,
    PredictRequest,
    RecordDiagnosisRequest,
)

CONCURRENCY = 2


def send_visits(client: Client, release: str, visits: Iterable[list[Line]]) -> None:
    def send_visit(lines: list[Line]) -> None:
        by_kind = {line["kind"]: line for line in lines}
        visit = by_kind["visit"]
        request = PredictRequest(
            patient=PatientIdentifier(value=visit["patient"]),
            encounter_id=visit["encounter_id"],
            complaints=visit["complaints"],
            examination=visit["examination"],
            labs=[_build_lab_result(line) for line in lines if line["kind"] == "lab"],
            model=release,
            shown_to_doctor=False,  # The diagnosis was drawn before the model was asked.
        )
        outcome = RecordDiagnosisRequest(
            prediction_id=client.predict(request).prediction_id,
            diagnosis=Coding(code=by_kind["diagnosis"]["code"]),
        )
        client.record_diagnosis(outcome)

    with ThreadPoolExecutor(CONCURRENCY) as executor:
        list(executor.map(send_visit, visits))


def _build_lab_result(line: Line) -> LabResult:
    fields = {name: line[name] for name in ("title", "value", "unit", "low", "high")}
    return LabResult(analyte=Coding(code=line["code"]), **fields)
