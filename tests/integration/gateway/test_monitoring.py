"""Monitoring reports computed from a known prediction log in Postgres."""

import time
import uuid

import numpy as np
import pytest

from aida_client import RecordDiagnosisRequest
from aida_core.errors import InvalidInputError, NotFoundError
from aida_gateway.monitoring import collector as watch
from aida_gateway.monitoring import report_subprocess
from aida_gateway.monitoring.alarms import Baseline, compute_alarm_history, detect_rate_increase
from aida_gateway.monitoring.comparison import Pair, compare_releases
from aida_gateway.monitoring.outcomes import record_diagnosis
from aida_gateway.monitoring.report import build_monitoring_report
from aida_history.audit.prediction_log import Entry, append_entries, append_shadow
from aida_history.database.release_states import add_release, set_state
from aida_history.patients.erasure import erase_patient
from aida_history.records import Identifier, Site
from aida_preprocess.schema.codes import ICD10
from aida_release.manifest import Manifest
from support import NOW, build_event_line

COLD, BRONCHITIS, ASTHMA = "J06.9", "J20.9", "J45"
MANIFEST = Manifest(
    kind="lexical",
    created_at=NOW,
    synthetic=True,
    precision="fp32",
    classes=[{"system": ICD10, "code": code, "title": ""} for code in (COLD, BRONCHITIS, ASTHMA)],
    synonyms=[[COLD, "J00"]],
    training={},
    probes=[{"case": "", "probabilities": []}],
    checksums={},
    limits={"min_known_words": 0, "max_distance": None},
    guarantee={"target_accuracy": 0.85, "confidence": 0.9, "threshold": 0.5}
    | {"cases": 500, "answered": 450, "wrong": 45},
    length_deciles=[],
)


class Clinic:
    def __init__(self, store):
        self.store, self.connection = store, store.connection
        for version, state in ((1, "live"), (2, "shadow")):
            add_release(self.connection, "lexical", version, MANIFEST.model_dump_json())
            set_state(self.connection, "lexical", version, state)
        store.load({"kind": "patient", "patient": "p"}, {"kind": "patient", "patient": "q"})

    def log_prediction(
        self, code, encounter=None, patient=None, doctor=None, reason="UNCERTAIN", **fields
    ):
        entry = dict.fromkeys(Entry.__annotations__) | {
            "id": uuid.uuid4(),
            "subject_id": patient and self.store.find_patient(patient).subject_id,
            "encounter_id": encounter,
            "release": "lexical:1",
            "code": code,
            "abstention": None if code else f"ABSTENTION_REASON_{reason}",
            "doctor_code": doctor,
            "request": b"",
            "response": b"",
            "trial": False,
        }
        append_entries(self.connection, [Entry(**entry | fields)])
        return entry["id"]

    def record(self, code, encounter="e", patient="p", system="", **fields):
        request = RecordDiagnosisRequest(
            patient=patient and {"value": patient},
            encounter_id=encounter,
            diagnosis={"code": code, "system": system},
            **fields,
        )
        record_diagnosis(self.connection, request, Site("local", NOW.tzinfo), "test")

    def ingest(self, code, encounter="e", **fields):
        assert self.store.load(
            build_event_line("diagnosis", code=code, encounter_id=encounter, **fields)
        ).stored

    def get_metrics(self, *names, **options):
        report = build_monitoring_report(self.connection, **options)
        return [report[name] for name in names or ("visits", "judged", "agreement_rate")]


@pytest.fixture
def clinic(store):
    return Clinic(store)


@pytest.mark.parametrize("record_outcome", [Clinic.record, Clinic.ingest])
def test_an_outcome_counts_whether_it_comes_before_or_after_the_prediction(clinic, record_outcome):
    record_outcome(clinic, COLD, "before")
    clinic.log_prediction(COLD, "before", "p")
    clinic.log_prediction(COLD, "after", "p")
    assert clinic.get_metrics() == [2, 1, 1]
    record_outcome(clinic, BRONCHITIS, "after")
    assert clinic.get_metrics() == [2, 2, 0.5]


def test_only_a_final_diagnosis_of_that_patients_encounter_counts(clinic):
    clinic.record(COLD, patient=None)
    clinic.log_prediction(COLD, "e", "p")
    clinic.ingest(COLD, provisional=True)
    clinic.ingest(COLD, "another")
    clinic.ingest(COLD, patient="q")
    clinic.record(COLD, patient="q")
    assert clinic.get_metrics("visits", "judged", "outcomes_known") == [1, 0, 0]


def test_the_latest_diagnosis_counts_and_erasure_removes_the_visit(clinic):
    clinic.log_prediction(COLD, "e", "p", doctor=COLD)
    assert clinic.get_metrics() == [1, 1, 1]
    clinic.ingest(BRONCHITIS)
    assert clinic.get_metrics() == [1, 1, 0]
    clinic.record(COLD)
    assert clinic.get_metrics() == [1, 1, 1]
    clinic.record(ASTHMA)
    assert clinic.get_metrics() == [1, 1, 0]
    clinic.record(ASTHMA, other_diagnoses=[{"code": COLD}])
    assert clinic.get_metrics() == [1, 1, 1]
    erase_patient(clinic.connection, Identifier("local", "p"))
    assert clinic.get_metrics() == [0, 0, None]
    with pytest.raises(NotFoundError, match="was erased"):
        clinic.record(COLD, first_visit=True)


def test_a_merged_patient_is_one_under_either_identifier(clinic):
    prediction_id = str(clinic.log_prediction(BRONCHITIS, "e", "p"))
    clinic.log_prediction(COLD, "e", "q")
    assert clinic.get_metrics() == [2, 0, None]
    ends = [clinic.store.find_patient(name).subject_id for name in "pq"]
    clinic.connection.execute("INSERT INTO link VALUES (gen_random_uuid(), %s, %s)", ends)
    clinic.record(COLD, patient="q", prediction_id=prediction_id)
    assert clinic.get_metrics() == [1, 1, 1]


def test_a_large_log_is_counted_outside_the_gateway(clinic, database_url, monkeypatch):
    clinic.log_prediction(COLD, doctor=COLD)
    clinic.log_prediction(None)
    monkeypatch.setattr(report_subprocess, "MIN_SUBPROCESS_ROWS", 2)
    monkeypatch.setattr(report_subprocess, "build_monitoring_report", None)
    undated = {"since": None, "made_at": None}
    assert (
        report_subprocess.build_report_isolated(database_url) | undated
        == build_monitoring_report(clinic.connection) | undated
    )


def test_a_report_that_fails_is_not_tried_again_at_once(monkeypatch):
    def raise_error(url):
        attempts.append(url)
        time.sleep(0.1)
        raise NotFoundError("no report")

    monkeypatch.setattr(watch, "build_report_isolated", raise_error)
    collector, attempts = watch.MonitoringCollector(None, "url", None), []
    assert (collector.get_report(), collector.get_report(), attempts) == (None, None, ["url"])


def test_an_encounter_counts_once_by_its_last_answer(clinic):
    clinic.store.load(build_event_line("visit", encounter_id="e", complaints="cough"))
    clinic.connection.execute("UPDATE event SET other_ids = '{account}'")  # As HL7 gives them.
    first = clinic.log_prediction(None, "e", "p")
    clinic.log_prediction(BRONCHITIS, "account", "p")
    clinic.log_prediction(COLD, "e", "p")
    clinic.log_prediction(None, "e", "p", trial=True)
    clinic.record(COLD, "", None, prediction_id=str(first))
    assert clinic.get_metrics("visits", "abstention_rate", "agreement_rate") == [1, 0, 1]
    clinic.log_prediction(BRONCHITIS, "e", "p", release="lexical:2")
    assert clinic.get_metrics() == [1, 1, 0]
    assert clinic.get_metrics(release="lexical:1") == [1, 1, 1]


def test_calls_without_an_encounter_are_a_visit_each(clinic):
    clinic.log_prediction(COLD, patient="p")
    clinic.record(COLD, "", None, prediction_id=str(clinic.log_prediction(COLD, patient="p")))
    assert clinic.get_metrics() == [2, 1, 1]


def test_an_outcome_for_the_wrong_visit_is_refused(clinic):
    prediction_id = str(clinic.log_prediction(COLD, "e", "p"))
    for error, field, fields in [
        (InvalidInputError, "prediction_id", {"patient": "q", "prediction_id": prediction_id}),
        (
            InvalidInputError,
            "prediction_id",
            {"encounter": "other", "prediction_id": prediction_id},
        ),
        (InvalidInputError, "prediction_id", {"prediction_id": "1"}),
        (InvalidInputError, "encounter_id", {"encounter": ""}),
        (InvalidInputError, "patient", {"patient": None}),
        (NotFoundError, "prediction_id", {"prediction_id": str(uuid.uuid4())}),
        (NotFoundError, "patient", {"patient": "nobody"}),
    ]:
        with pytest.raises(error, match=f"^{field}:"):
            clinic.record(COLD, **fields)
    assert clinic.get_metrics() == [1, 0, None]


def test_shown_means_that_the_doctor_may_have_seen_an_answer_before_deciding(clinic):
    stated = {"doctor": COLD, "shown": True}
    scenarios = [
        ("yes", [{"shown": True}, {"shown": False}], {}),
        ("no", [{"shown": False}], {}),
        ("unknown", [{}, {"shown": False}], {}),
        ("no", [{"shown": True}], {"shown_to_doctor": False}),
        ("yes", [stated], {}),
        ("no", [stated, stated, {"shown": True}], None),
        ("yes", [stated, {"doctor": ASTHMA}], None),
        ("unknown", [{}, stated], None),
    ]
    for number, (expected, calls, outcome) in enumerate(scenarios):
        clinic.connection.execute("DELETE FROM prediction")
        for fields in calls:
            clinic.log_prediction(COLD, f"e{number}", "p", **fields)
        if outcome is not None:
            clinic.record(COLD, f"e{number}", **outcome)
        assert [row["shown"] for row in clinic.get_metrics("by_shown")[0]] == [expected], number


def test_synonyms_finer_codes_and_icd9_agree_and_another_system_says_nothing(clinic):
    for number, (answer, code, system) in enumerate(
        [(COLD, "j00", ""), (ASTHMA, "J45.0", ""), (COLD, "465.9", "icd-9"), (COLD, "1", "snomed")]
    ):
        clinic.log_prediction(answer, f"e{number}", "p")
        clinic.record(code, f"e{number}", system=system)
    assert clinic.get_metrics("judged", "agreement_rate", "outcomes_known") == [3, 1, 0.75]


def test_a_code_system_is_known_by_the_names_that_the_history_knows(clinic):
    codings = [("J069", "ICD-10-CM"), (COLD, "I10"), (COLD, "urn:oid:2.16.840.1.113883.6.90")]
    for number, (code, system) in enumerate([*codings, ("4659", "icd9cm")]):
        clinic.log_prediction(COLD, f"e{number}", "p")
        clinic.record(code, f"e{number}", system=system)
    assert clinic.get_metrics() == [4, 4, 1]


def test_groups_have_their_own_rates_and_intervals(clinic):
    for number in range(100):
        woman = number < 60
        code = None if number % 10 == 0 else COLD if woman or number % 2 else BRONCHITIS
        clinic.log_prediction(
            code, doctor=COLD, sex="female" if woman else None, age=17 if woman else 18
        )
    clinic.connection.execute(
        "UPDATE prediction SET created_at = now() - '40 days'::interval * (age - 17)"
    )
    report = build_monitoring_report(clinic.connection, period="month")

    def get_column(group, name):
        return {row[group]: row[name] for row in report[f"by_{group}"]}

    assert report["abstention_interval"] == pytest.approx([0.0552, 0.1744], abs=1e-4)  # Wilson's.
    assert get_column("sex", "agreement_rate") == {"female": 1, "unknown": pytest.approx(20 / 36)}
    assert get_column("age_band", "visits") == {"1-17": 60, "18-39": 40}
    assert get_column("code", "agreement_rate") == {COLD: 1, BRONCHITIS: 0}
    assert get_column("doctor_code", "abstention_rate") == {COLD: 0.1}
    assert list(get_column("period", "visits").values()) == [40, 60]
    assert [point["visits"] for point in report["trend"]] == [50, 50]
    assert clinic.get_metrics("visits", days=30) == [60]


def test_one_patients_visits_give_a_wider_interval(clinic):
    for number in range(40):
        clinic.log_prediction(
            *((COLD, f"e{number}", "p") if number % 2 else (None, f"e{number}", "q"))
        )
    [(low, high)] = clinic.get_metrics("abstention_interval")
    assert low < 0.15 and high > 0.85


def test_alarms_fire_for_the_model_and_not_for_a_stalled_feed(clinic):
    def list_alarms():
        return [alarm["signal"] for alarm in clinic.get_metrics("alarms")[0]]

    for _ in range(50):
        clinic.log_prediction(None, reason="STALE_HISTORY")
    assert list_alarms() == []
    for _ in range(30):
        clinic.log_prediction(COLD, doctor=ASTHMA)
    assert list_alarms() == ["agreement"]
    for _ in range(30):
        clinic.log_prediction(None)
    assert list_alarms() == ["abstention", "agreement"]


@pytest.mark.parametrize(
    ("live", "shadow", "visits", "verdict"),
    [(ASTHMA, COLD, 30, "better"), (COLD, None, 60, "worse"), (ASTHMA, COLD, 3, "too early")],
)
def test_a_shadow_is_compared_on_the_same_visits(clinic, live, shadow, visits, verdict):
    for doctor in [COLD] * visits + [None] * 5:
        append_shadow(
            clinic.connection, clinic.log_prediction(live, doctor=doctor), "lexical:2", shadow
        )
    clinic.log_prediction(live, doctor=COLD)  # The shadow missed this one.
    [[comparison]] = clinic.get_metrics("comparisons")
    assert (comparison["release"], comparison["against"]) == ("lexical:2", "lexical:1")
    assert (comparison["verdict"], comparison["visits"]) == (verdict, visits)
    set_state(clinic.connection, "lexical", 2, "live")
    assert clinic.get_metrics("comparisons") == [[]]
    assert clinic.get_metrics("comparisons", release="lexical:2") == [[comparison]]


def test_doctors_who_follow_the_live_answer_favour_it_only_where_it_was_shown():
    pairs = [Pair(True, False, f"p{n}", True) for n in range(200)]
    pairs += [Pair(False, True, f"q{n}", False) for n in range(30)]
    result = compare_releases(pairs, 0.7)
    assert (result["verdict"], result["verdict_where_not_shown"]) == ("worse", "better")


def test_equal_releases_seldom_get_a_verdict_under_repeated_testing():
    random, verdicts = np.random.default_rng(7), 0
    for _ in range(60):
        sides = random.choice([True, False, None], (600, 2), p=[0.75, 0.15, 0.1])
        pairs = [Pair(*side, str(number), None) for number, side in enumerate(sides)]
        looks = (compare_releases(pairs[:size], 0.7)["verdict"] for size in range(50, 601, 50))
        verdicts += any(verdict != "too early" for verdict in looks)
    assert verdicts <= 3


@pytest.mark.parametrize(("before", "after"), [(0.15, 0.25), (0.1, 0.2)])
def test_in_simulation_a_change_fires_the_alarm_and_no_change_does_not(before, after):
    random = np.random.default_rng(7)

    def compute_alarm_fraction(rates):
        runs = [
            (random.random(len(rates)) < rates, random.binomial(500, before)) for _ in range(40)
        ]
        return np.mean(
            [
                compute_alarm_history(failures, Baseline(baseline_failures, 500)).any()
                for failures, baseline_failures in runs
            ]
        )

    assert compute_alarm_fraction(np.repeat([before, after], [2000, 1000])) >= 0.95
    assert compute_alarm_fraction(np.repeat(before, 10_000)) <= 0.05


def test_the_simulated_alarm_matches_the_production_alarm():
    failures = np.random.default_rng(7).random(400) < np.repeat([0.1, 0.5, 0], [150, 80, 170])
    fired = [
        detect_rate_increase(failures[:count], Baseline(50, 500)) is not None
        for count in range(1, 401)
    ]
    assert fired == list(compute_alarm_history(failures, Baseline(50, 500)))
    assert fired[229] and not fired[149]
