"""Parse the trial form into a Predict request, which the predictor validates further."""

from collections.abc import Mapping

from aida_client.v1 import diagnosis_pb2 as pb
from aida_core.errors import InvalidInputError
from aida_preprocess.schema.cases import MAX_AGE

SEXES = {
    "": pb.SEX_UNSPECIFIED,
    "female": pb.SEX_FEMALE,
    "male": pb.SEX_MALE,
    "other": pb.SEX_OTHER,
}


def read_form(form: Mapping[str, str]) -> pb.PredictRequest:
    def get_field(name: str) -> str:
        return form.get(name, "").replace("\r\n", "\n").strip()

    request = pb.PredictRequest(
        complaints=get_field("complaints"),
        anamnesis=get_field("anamnesis"),
        examination=get_field("examination"),
        model=get_field("model"),
        doctor_diagnosis=pb.Coding(code=get_field("doctor_diagnosis")),
        explain="explain" in form,
    )
    if get_field("patient"):
        request.patient.value, request.patient.issuer = get_field("patient"), get_field("issuer")
    if age := get_field("age"):
        if not age.isdecimal() or len(age) > len(str(MAX_AGE)):
            raise InvalidInputError(f"age: must be whole years, 0 to {MAX_AGE}")
        request.demographics.age_years = int(age)
    if get_field("sex") not in SEXES:
        raise InvalidInputError("sex: must be female, male or other")
    request.demographics.sex = SEXES[get_field("sex")]
    return request
