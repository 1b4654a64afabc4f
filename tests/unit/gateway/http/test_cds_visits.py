"""Reading a hook's prefetched resources by the rules of ingest."""

from datetime import UTC

import pytest

from aida_core.errors import InvalidInputError
from aida_gateway.http.cds.messages import Hook
from aida_gateway.http.cds.visits import open_visit
from aida_history.formats.fhir import structures
from aida_history.records import Site
from synthetic_ehr import SOUTH, make_bundle, make_encounter, make_note, make_patient

MODIFIER = {"modifierExtension": [{"url": "https://example.org/negated", "valueBoolean": True}]}


def read_visit(**prefetch):
    hook = {
        "hook": "patient-view",
        "hookInstance": "1",
        "fhirServer": SOUTH,
        "context": {"userId": "Practitioner/1", "patientId": "1", "encounterId": "e1"},
        "prefetch": {
            "patient": make_patient(),
            "encounter": make_encounter(reason=None),
            "notes": None,
        },
    }
    hook["prefetch"] |= prefetch
    return open_visit(structures.parse_element(Hook, hook), None, Site("local", UTC))


@pytest.mark.parametrize(
    "prefetch",
    [
        {"patient": make_patient(**MODIFIER)},
        {"encounter": make_encounter(**MODIFIER)},
        {"encounter": make_encounter(implicitRules="https://example.org/rules")},
        {"notes": make_bundle(make_note("CC: cough", **MODIFIER))},
        {
            "notes": make_bundle(make_note("CC: cough"))
            | {"implicitRules": "https://example.org/rules"}
        },
    ],
)
def test_a_modifier_is_refused(prefetch):
    with pytest.raises(InvalidInputError, match="is not supported"):
        read_visit(**prefetch)


def test_an_absolute_reference_must_name_the_hooks_server():
    assert read_visit(encounter=make_encounter(subject={"reference": f"{SOUTH}/Patient/1"}))
    with pytest.raises(InvalidInputError, match="is not of the patient"):
        read_visit(encounter=make_encounter(subject={"reference": f"{SOUTH}2/Patient/1"}))


def test_superseded_and_replaced_notes_are_not_read():
    replaces = [{"code": "replaces", "target": {"reference": "DocumentReference/old"}}]
    notes = make_bundle(
        make_note("CC: fever", status="superseded"),
        make_note("CC: rash", id="old"),
        make_note("CC: cough", id="new", relatesTo=replaces),
    )
    assert read_visit(notes=notes).join_text("complaints") == "cough"
