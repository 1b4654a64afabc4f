"""A seeded cohort of synthetic patients, in the event format."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from random import Random
from typing import Any

from aida_cli.demo.conditions import (
    CONDITIONS,
    DURATIONS,
    LABS,
    NOTES,
    OPENINGS,
    PARAPHRASES,
    VAGUE_COMPLAINTS,
    Condition,
    Lab,
)

Line = dict[str, Any]

BY_CODE = {condition.code: condition for condition in CONDITIONS}
VAGUE_VISIT_FRACTION = 0.06
MISCODED_VISIT_FRACTION = 0.02
CHRONIC_WEIGHT = 45
"""The sampling weight of a patient's chronic disease, relative to the acute weights."""


class _Person:
    def __init__(self, number: int, random: Random) -> None:
        self.identifier, self.age = f"demo-{number:04}", random.randint(20, 88)
        self.sex = random.choice(["female", "male"])
        candidates = [item for item in CONDITIONS if item.ages[0] <= self.age <= item.ages[1]]
        self.chronic = [
            item for item in candidates if item.chronic and random.random() < item.weight
        ]
        self._acute = [item for item in candidates if not item.chronic]

    def sample_condition(self, random: Random) -> Condition:
        weights = [*(CHRONIC_WEIGHT for _ in self.chronic), *(item.weight for item in self._acute)]
        return random.choices([*self.chronic, *self._acute], weights)[0]


def generate_cohort(patients: int, seed: int, today: datetime) -> Iterator[Line]:
    for number in range(1, patients + 1):
        person = _Person(number, random := Random(f"{seed} {number}"))
        patient = person.identifier
        yield _build_patient_line(patient, person.sex, person.age, today)
        days = sorted(random.sample(range(7, 640), random.randint(1, 4)), reverse=True)
        for (
            chronic_condition
        ) in person.chronic:  # On the problem list, or at least under treatment.
            occurred_at = today - timedelta(days=random.randint(645, 720))
            yield from _generate_chronic_history(
                patient, chronic_condition, occurred_at, listed=random.random() < 0.85
            )
        for index, days_ago in enumerate(days):
            condition = person.sample_condition(random)
            occurred_at = today - timedelta(days=days_ago, hours=-random.randint(8, 17))
            yield from generate_visit(
                patient, f"{patient}-visit-{index + 1}", condition, occurred_at, random
            )


def generate_new_visits(patients: int, seed: int, today: datetime) -> Iterator[list[Line]]:
    """Yield one new visit for each of the cohort's first `patients` patients."""
    random = Random(f"{seed} new visits")
    for number in range(1, patients + 1):
        person = _Person(number, Random(f"{seed} {number}"))
        patient = person.identifier
        yield list(
            generate_visit(
                patient, f"{patient}-visit-new", person.sample_condition(random), today, random
            )
        )


def generate_example_patient(patient: str, code: str, today: datetime) -> Iterator[Line]:
    """Yield a 67-year-old woman with chronic disease `code` and no visit to train on."""
    lines = [_build_patient_line(patient, "female", 67, today)]
    lines += _generate_chronic_history(
        patient, BY_CODE[code], today - timedelta(days=300), listed=True
    )
    for line in lines:  # Dates shift with `today`, so each day's records are a newer version.
        yield line | {"updated_at": today.isoformat()}


def generate_complaints(condition: Condition, random: Random) -> str:
    if random.random() < VAGUE_VISIT_FRACTION:
        symptoms = random.sample(VAGUE_COMPLAINTS, 2)
    else:
        symptoms = random.sample(condition.symptoms.split("|"), random.choice([1, 2, 2, 3, 3, 4]))
        if random.random() < 0.25:
            symptoms.append(
                random.choice([*VAGUE_COMPLAINTS, *random.choice(CONDITIONS).symptoms.split("|")])
            )
        random.shuffle(symptoms)
    symptoms = [_paraphrase_symptom(item, random) for item in symptoms]
    joined = random.choice([", ", " and ", ", ", ". "]).join(dict.fromkeys(symptoms))
    text = f"{joined} {random.choice(DURATIONS)}" if random.random() < 0.6 else joined
    text = f"{random.choice(OPENINGS)} {text}".strip()
    if random.random() < 0.1:  # A typing error.
        typo_index = random.randrange(len(text))
        text = text[:typo_index] + text[typo_index + 1 :]
    return text.capitalize()


def generate_visit(
    patient: str, encounter: str, condition: Condition, occurred_at: datetime, random: Random
) -> Iterator[Line]:
    def build_line(kind: str, minutes: int, **fields: Any) -> Line:
        time = (occurred_at + timedelta(minutes=minutes)).isoformat()
        common_fields = {"kind": kind, "id": f"{encounter}-{minutes}", "patient": patient}
        return common_fields | {"encounter_id": encounter, "occurred_at": time} | fields

    examined = condition.sign.capitalize() if random.random() < 0.3 else None
    yield build_line(
        "visit", 0, complaints=generate_complaints(condition, random), examination=examined
    )
    if condition.lab and random.random() < 0.4:
        lab, typical = condition.lab
        yield build_line(
            "lab", 10, **_build_lab_fields(lab, typical * random.lognormvariate(0, 0.2))
        )
    if random.random() < 0.3:
        lab = random.choice(LABS)
        yield build_line(
            "lab", 11, **_build_lab_fields(lab, random.uniform(lab.low * 0.95, lab.high * 1.05))
        )
    if condition.report and random.random() < 0.2:
        yield build_line("report", 15, title=condition.report[0], text=condition.report[1])
    coded_condition = (
        random.choice(CONDITIONS) if random.random() < MISCODED_VISIT_FRACTION else condition
    )
    yield build_line("diagnosis", 20, code=coded_condition.code, title=coded_condition.title)
    if random.random() < 0.6:
        yield build_line("medication", 22, title=condition.drug)
    if random.random() < 0.2:
        yield build_line("note", 25, text=f"{coded_condition.title}. {random.choice(NOTES)}")


def _paraphrase_symptom(symptom: str, random: Random) -> str:
    return random.choice([symptom, random.choice(PARAPHRASES.get(symptom, symptom).split("|"))])


def _build_patient_line(patient: str, sex: str, age: int, today: datetime) -> Line:
    birth_date = f"{today.year - age - 1}-12-31"
    return {"kind": "patient", "patient": patient, "sex": sex, "birth_date": birth_date}


def _generate_chronic_history(
    patient: str, condition: Condition, occurred_at: datetime, *, listed: bool
) -> Iterator[Line]:
    common_fields = {
        "id": condition.code,
        "patient": patient,
        "occurred_at": occurred_at.isoformat(),
    }
    if listed:
        yield common_fields | {
            "kind": "diagnosis",
            "code": condition.code,
            "title": condition.title,
        }
    yield common_fields | {"kind": "medication", "title": condition.drug}
    if condition.lab:
        yield common_fields | {"kind": "lab"} | _build_lab_fields(*condition.lab)


def _build_lab_fields(lab: Lab, value: float) -> Line:
    return lab._asdict() | {"system": "loinc", "value": round(value, 1)}
