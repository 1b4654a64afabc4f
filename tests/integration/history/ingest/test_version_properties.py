"""The store against a reference model, for random operations in a random arrival order."""

from datetime import UTC, datetime, timedelta
from itertools import combinations
from random import Random
from typing import NamedTuple

import pytest

from aida_history.ingest.loader import LoadItem, LoadOptions, load_items
from aida_history.patients.merging import merge_patients, unmerge_patient
from aida_history.records import (
    Document,
    Identifier,
    Merge,
    Person,
    Record,
    RecordStatus,
    Version,
    build_merge_record,
    build_snapshot,
)
from aida_preprocess.schema.events import Event, Kind

START = datetime(2025, 3, 1, tzinfo=UTC)
CLINICAL_TIMES = [START - timedelta(days=30), START - timedelta(days=2)]
OPERATION_COUNT = 30
PATIENTS, NUMBERS = "abc", "12"


class Operation(NamedTuple):
    hour: int  # When its source wrote it. A `put` stores this as its value.
    action: str
    patient: str
    other: str
    number: str
    clinical_time: datetime


def generate_operations(random):
    actions = ["put", "retract", "snapshot", "merge", "unmerge"]
    return [
        Operation(
            hour,
            random.choices(actions, [12, 3, 1, 2, 2])[0],
            *random.sample(PATIENTS, 2),
            random.choice(NUMBERS),
            random.choice(CLINICAL_TIMES),
        )
        for hour in range(OPERATION_COUNT)
    ]


def find_linked(operations, patient):
    last_actions = {
        frozenset([op.patient, op.other]): op.action for op in operations if "merge" in op.action
    }
    linked = {patient}
    for _ in PATIENTS:
        linked = linked.union(*(p for p, a in last_actions.items() if a == "merge" and p & linked))
    return linked


def compute_expected_values(operations, patient, hour):
    """A record is a number and a clinical time. Its last operation up to `hour` holds."""
    linked, values = find_linked(operations, patient), []
    for number in NUMBERS:
        for clinical_time in CLINICAL_TIMES:
            versions = []
            for op in operations:
                if op.patient in linked and op.clinical_time == clinical_time:
                    is_same_record = op.action in ("put", "retract") and op.number == number
                    if is_same_record or (
                        versions and op.action == "snapshot" and op.number != number
                    ):
                        versions.append(op)
            known = [op for op in versions if op.hour <= hour] or versions[:1]
            values += [op.hour for op in known[-1:] if op.action == "put"]
    return sorted(values)


def build_record(op, issuer):
    subject, updated_at = Identifier(issuer, op.patient), START + timedelta(hours=op.hour)
    if "merge" in op.action:
        pair = Merge(subject, Identifier(issuer, op.other))
        return build_merge_record(pair, updated_at, undone=op.action == "unmerge")
    times = dict.fromkeys(["occurred_at", "known_at"], op.clinical_time)
    record = Record(
        ("result", *subject, op.number),
        subject,
        Version(
            None, updated_at, RecordStatus.FINAL if op.action == "put" else RecordStatus.RETRACTED
        ),
        [Event(kind=Kind.LAB, value=op.hour, **times)] if op.action == "put" else [],
        shared_name=("result", op.number),
        scope=("order",),
        clinical_time=op.clinical_time,
        time_tolerance=timedelta(0),
    )
    return build_snapshot(record, Kind.LAB, [record]) if op.action == "snapshot" else record


def load_records(store, records):
    document = Document(1, [("", record) for record in records])
    assert (
        load_items(store.connection, [LoadItem("", True, document)], LoadOptions("test")).faults
        == []
    )


def check_histories(store, operations, issuer):
    for patient in PATIENTS:
        for hour in (OPERATION_COUNT // 3, OPERATION_COUNT // 2, OPERATION_COUNT):
            events = store.read_events(patient, issuer, START + timedelta(hours=hour, minutes=30))
            expected = compute_expected_values(operations, patient, hour)
            assert sorted(event.value for event in events) == expected, (issuer, patient, hour)


@pytest.mark.parametrize("first_seed", [0, 15])
def test_history_equals_the_reference_model_and_unmerge_undoes_merge(store, first_seed):
    for seed in range(first_seed, first_seed + 15):
        random, issuer = Random(seed), f"seed {seed}"
        identifiers = {patient: Identifier(issuer, patient) for patient in PATIENTS}
        load_records(store, [Record(("p", *i), i, person=Person()) for i in identifiers.values()])
        operations = generate_operations(random)
        arrivals = operations + random.choices(operations, k=10)
        random.shuffle(arrivals)
        while arrivals:
            batch_size = random.choice([1, 1, 3, 10])
            load_records(store, [build_record(op, issuer) for op in arrivals[:batch_size]])
            del arrivals[:batch_size]
        check_histories(store, operations, issuer)

        for retired, survivor in combinations(PATIENTS, 2):
            if find_linked(operations, retired) == {retired}:
                merge_patients(store.connection, identifiers[retired], identifiers[survivor])
                merged = [*operations, Operation(0, "merge", retired, survivor, "", START)]
                check_histories(store, merged, issuer)
                unmerge_patient(store.connection, identifiers[retired])
                check_histories(store, operations, issuer)
