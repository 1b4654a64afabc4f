"""Synthetic patients for the next-visit tests."""

from dataclasses import replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from aida_preprocess.next_visit.concepts import Grouping
from aida_preprocess.next_visit.trajectories import PatientRecord, split_records
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD10
from aida_preprocess.schema.events import Kind
from support import NOW, build_history_event

CYCLE = {"J06.9": ("J18.9", 5), "J18.9": ("I10", 40), "I10": ("J06.9", 300)}
"""The diagnosis that follows each, and about how many days later."""


def make_visit_events(days_ago, *codes, drug=None):
    common_fields = {"encounter_id": f"visit {days_ago}"}
    events = [
        build_history_event(Kind.DIAGNOSIS, days_ago, system=ICD10, code=code, **common_fields)
        for code in codes
    ]
    drugs = (
        [build_history_event(Kind.MEDICATION, days_ago, title=drug, **common_fields)]
        if drug
        else []
    )
    return [build_history_event(Kind.VISIT, days_ago, **common_fields), *events, *drugs]


def make_case_from_history(history, as_of=NOW):
    known = [item for item in history if item.known_at < as_of]
    return Case(age=50, sex="female", as_of=as_of, history=known)


def make_patient_record(name, history):
    return PatientRecord(
        name, "1975", NOW + timedelta(days=1), lambda at: make_case_from_history(history, at)
    )


def generate_patient(number, system=ICD10):
    random, days_ago, history = Random(number), 2000.0, []
    code = random.choice(list(CYCLE))
    for _ in range(6):
        history += make_visit_events(
            days_ago, code, drug="Amoxicillin" if code == "J18.9" else None
        )
        code, gap = CYCLE[code]
        days_ago -= gap * random.uniform(0.8, 1.2)
    history += make_visit_events(days_ago, f"Q{number:03}")  # No other patient has it.
    history = [replace(item, system=system) if item.code == "I10" else item for item in history]
    return make_patient_record(f"patient {number}", history)


def generate_cohort(patients=100, **options):
    return split_records((generate_patient(n, **options) for n in range(patients)), Grouping(), 0)


@cache
def train_next_visit_model():
    from aida_training.next_visit.fitting import fit_next_visit

    with TemporaryDirectory() as progress:
        return fit_next_visit(generate_cohort(), Grouping(), 0, Path(progress), max_rounds=4)[0]
