"""The subset of FHIR R4 that is read. Other elements are ignored.

Decoding dominates bulk loads, so these structs validate only types and sizes. Text is cleaned when
it is copied into a record.
"""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from aida_core.errors import InvalidInputError
from aida_core.validation import MAX_NAME_LENGTH, check_name
from aida_preprocess.schema.cases import MAX_TEXT_LENGTH

Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)]
Number = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]
_LIST_LIMIT = msgspec.Meta(max_length=100)
UNSUPPORTED_MODIFIER = "is not supported, and may change the meaning of the resource"
_MODIFIER_PATH = re.compile(r"(^|\.)(modifierExtension|implicitRules)$")


class Element(msgspec.Struct, rename="camel", kw_only=True, gc=False):
    # A modifier can negate its element, and none is supported: only an empty list validates.
    modifier_extension: Annotated[Sequence[Any], msgspec.Meta(max_length=0)] | None = None


Read = TypeVar("Read", bound=Element)


def parse_element(struct_type: type[Read], resource: dict[str, Any]) -> Read:
    try:
        return msgspec.convert(resource, struct_type, strict=False)
    except msgspec.ValidationError as error:
        cause, _, field_path = str(error).partition(" - at `$.")
        field = re.sub(r"\[(\d+)\]", r".\1", field_path.rstrip("`")) or struct_type.__name__
        if _MODIFIER_PATH.search(field):
            cause = UNSUPPORTED_MODIFIER
        raise InvalidInputError(f"{field[-200:]}: {cause}") from None
    except RecursionError:
        raise InvalidInputError(f"{struct_type.__name__}: is nested too deeply") from None


def parse_name(value: str | int | None, field: str) -> str | None:
    """Validate an id or a code, which exports may write as a number, and return it as text."""
    return None if value is None else check_name(str(value), field)


class CodingExtension(Element):
    url: str | None = None
    value_coding: "Coding | None" = None


class Coding(Element):
    extension: Sequence[CodingExtension] = ()
    system: Name | None = None
    code: Name | int | None = None
    display: Text | None = None


class Concept(Element):
    coding: Sequence[Coding] = ()
    text: Text | None = None

    @property
    def title(self) -> str | None:
        if self.text and not self.text.isspace():
            return self.text
        for coding in self.coding:
            if coding.display and not coding.display.isspace():
                return coding.display
        return None

    @property
    def codes(self) -> set[str]:
        return {str(coding.code).strip() for coding in self.coding if coding.code}


class Identifier(Element):
    use: str | None = None
    type: Concept | None = None
    system: Name | None = None
    value: Name | int | None = None


class Reference(Element):
    reference: Text | None = None
    type: Name | None = None
    identifier: Identifier | None = None
    display: Text | None = None


class Period(Element):
    start: str | None = None
    end: str | None = None


class Quantity(Element):
    value: Number | None = None
    comparator: Annotated[str, msgspec.Meta(pattern=r"^[<>]=?\Z")] | None = None
    unit: Name | None = None
    code: Name | None = None


class Range(Element):
    low: Quantity | None = None
    high: Quantity | None = None
    type: Concept | None = None
    text: Text | None = None


class Ratio(Element):
    numerator: Quantity | None = None
    denominator: Quantity | None = None


class Attachment(Element):
    content_type: str | None = None
    data: str | None = None
    creation: str | None = None


class Narrative(Element):
    div: str | None = None


class Meta(Element):
    version_id: Name | int | None = None
    last_updated: str | None = None


class Resource(Element):
    id: Name | int | None = None
    meta: Meta | None = None
    implicit_rules: None = None  # Rules that must be understood to read the resource.
    status: str | None = None


class PatientLink(Element):
    other: Reference
    type: str = ""


class Identified(Resource):
    identifier: Annotated[Sequence[Identifier], _LIST_LIMIT] = ()


class Patient(Identified):
    link: Annotated[Sequence[PatientLink], _LIST_LIMIT] = ()
    gender: str = ""
    birth_date: str | None = None


class Clinical(Resource):
    subject: Reference | None = None
    patient: Reference | None = None
    encounter: Reference | None = None
    code: Concept | None = None
    text: Narrative | None = None
    doc_status: str | None = None
    verification_status: Concept | None = None


class EncounterDiagnosis(Element):
    condition: Reference | None = None
    use: Concept | None = None
    rank: Annotated[int, msgspec.Meta(ge=0, le=10_000)] | None = None


class Encounter(Clinical):
    identifier: Annotated[Sequence[Identifier], _LIST_LIMIT] = ()
    type: Sequence[Concept] = ()
    service_type: Concept | None = None
    period: Period | None = None
    reason_code: Sequence[Concept] = ()
    diagnosis: Annotated[Sequence[EncounterDiagnosis], msgspec.Meta(max_length=1000)] = ()


class Condition(Clinical):
    """AllergyIntolerance has the same elements."""

    onset_date_time: str | None = None
    onset_period: Period | None = None
    recorded_date: str | None = None


class Result(Clinical):
    category: Sequence[Concept] = ()
    effective_date_time: str | None = None
    effective_instant: str | None = None
    effective_period: Period | None = None
    issued: str | None = None


class Observation(Result):
    """A component has the same elements."""

    value_quantity: Quantity | None = None
    value_codeable_concept: Concept | None = None
    value_string: Text | None = None
    value_boolean: bool | None = None
    value_integer: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None = None
    value_range: Range | None = None
    value_ratio: Ratio | None = None
    value_date_time: Text | None = None
    data_absent_reason: Concept | None = None
    interpretation: Sequence[Concept] = ()
    reference_range: Sequence[Range] = ()
    component: Sequence["Observation"] = ()
    has_member: Any = None
    focus: Annotated[Sequence[Reference], _LIST_LIMIT] = ()


class DiagnosticReport(Result):
    result: Sequence[Reference] = ()
    conclusion: Text | None = None
    conclusion_code: Sequence[Concept] = ()
    presented_form: Sequence[Attachment] = ()


class DocumentContent(Element):
    attachment: Attachment


class DocumentContext(Element):
    encounter: Sequence[Reference] = ()
    period: Period | None = None


class DocumentRelation(Element):
    code: str = ""
    target: Reference | None = None


class DocumentReference(Clinical):
    relates_to: Annotated[Sequence[DocumentRelation], _LIST_LIMIT] = ()
    type: Concept | None = None
    date: str | None = None
    content: Sequence[DocumentContent] = ()
    context: DocumentContext | None = None


class Section(Element):
    title: Text | None = None
    text: Narrative | None = None
    section: Sequence["Section"] = ()


class Composition(Clinical):
    title: Text | None = None
    date: str | None = None
    section: Sequence[Section] = ()


class Immunization(Clinical):
    vaccine_code: Concept | None = None
    occurrence_date_time: str | None = None
    recorded: str | None = None


class MedicationUse(Clinical):
    """A request, a dispense, an administration or a statement."""

    visit: Reference | None = msgspec.field(default=None, name="context")
    effective_date_time: str | None = None
    effective_period: Period | None = None
    when_handed_over: str | None = None
    date_asserted: str | None = None
    medication_codeable_concept: Concept | None = None
    medication_reference: Reference | None = None
    do_not_perform: bool | None = None
    intent: str | None = None
    reported_boolean: bool | None = None
    reported_reference: Reference | None = None
    authored_on: str | None = None


class Procedure(Clinical):
    performed_date_time: str | None = None
    performed_period: Period | None = None
