"""A release directory, run through the same steps as in Triton."""

import orjson
import pytest

from aida_evaluation.next_visit.forecasts import evaluate_forecasts, find_promotion_blocker
from aida_export.next_visit import write_next_visit
from aida_release.steps.forecast import build_case_tensors, open_forecast
from synthetic_visits import (
    generate_cohort,
    make_case_from_history,
    make_visit_events,
    train_next_visit_model,
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    written = write_next_visit(directory, train_next_visit_model(), generate_cohort())
    return directory, written, open_forecast(directory)


def run_forecast(release, *stays):
    history = [event for events in stays for event in events]
    return orjson.loads(
        release[2](build_case_tensors(make_case_from_history(history)))["result"].item()
    )


def get_interval_days(forecast):
    times = forecast["time_until"]
    return [float(times[bound][:-1]) / 86400 for bound in ("earliest", "expected", "latest")]


def test_a_forecast_names_the_next_codes_and_their_time(release):
    answer = run_forecast(release, make_visit_events(301, "I10"), make_visit_events(1, "J06.9"))
    forecast = answer["forecast"]
    first, drug = forecast["diagnoses"][0], forecast["drugs"][0]
    assert (first["code"], drug["title"], answer["visits_used"]) == ("J18.9", "Amoxicillin", 2)
    assert first["probability"] + drug["probability"] > 1.2  # Not a softmax.
    assert [diagnosis["code"] for diagnosis in forecast["diagnoses"] if diagnosis["is_new"]] == [
        "J18.9"
    ]
    assert (
        0
        < get_interval_days(forecast)[0]
        < get_interval_days(forecast)[1]
        < get_interval_days(forecast)[2]
        < 15
    )
    assert not forecast["overdue"]


def test_a_late_patient_is_marked_and_still_expected_in_the_future(release):
    forecast = run_forecast(
        release, make_visit_events(600, "I10"), make_visit_events(300, "J06.9")
    )["forecast"]
    assert forecast["overdue"]
    assert min(get_interval_days(forecast)) > 0


@pytest.mark.parametrize(
    ("stays", "message"),
    [
        ([], "needs 2 finished visits"),
        ([make_visit_events(5, "I10")], "needs 2 finished visits"),
        ([make_visit_events(9), make_visit_events(5)], "No visit has"),
        (
            [make_visit_events(9, "I10"), make_visit_events(5, "X01", "X02")],
            "unknown to the release",
        ),
        ([make_visit_events(4000, "J18.9"), make_visit_events(3000, "I10")], "longer ago"),
    ],
)
def test_too_little_history_is_an_abstention(release, stays, message):
    answer = run_forecast(release, *stays)
    assert "forecast" not in answer
    assert message in answer["abstention"]["message"]


def test_probes_replay_and_no_file_names_a_patient_or_a_rare_code(release):
    directory, written, forecast = release
    for probe in written.probes:
        replayed = forecast(build_case_tensors(probe.case.encode()))["probabilities"]
        assert replayed == pytest.approx(probe.probabilities, abs=1e-5)
    for path in directory.rglob("*.*"):
        assert b"patient " not in path.read_bytes()
        assert b'"Q0' not in path.read_bytes()


def test_one_process_can_export_twice(release, tmp_path):
    assert (
        write_next_visit(tmp_path, train_next_visit_model(), generate_cohort(40)).classes
        == release[1].classes
    )


def test_the_model_outperforms_frequency_baselines_on_held_out_patients(release):
    metrics = evaluate_forecasts(
        lambda case: release[2](build_case_tensors(case)),
        train_next_visit_model().vocabulary,
        generate_cohort(),
    )
    model, baseline = (metrics["methods"][n] for n in ("next-visit", "patient's most frequent"))
    assert model["recall1"] > baseline["recall1"] + 0.2
    assert metrics["methods"]["logistic"]["recall1"] > baseline["recall1"] + 0.2
    assert model["recall30"] == pytest.approx(5 / 6)  # Each last visit's code is no class.
    assert model["r2"] > 0.8
    assert metrics["coverage"] == pytest.approx(5 / 6)
    assert 0.6 < metrics["interval_coverage"] < 0.97
    orjson.dumps(metrics)


def test_a_release_below_a_baseline_or_untestable_is_not_promoted(release):
    def forecast(case):
        return release[2](build_case_tensors(case))

    def forecast_inverted(case):
        return forecast(case) | {"probabilities": -forecast(case)["probabilities"]}

    vocabulary, patients = train_next_visit_model().vocabulary, generate_cohort()
    assert find_promotion_blocker(forecast, vocabulary, patients) is None
    assert "held-out patients its recall@1 is" in find_promotion_blocker(
        forecast_inverted, vocabulary, patients
    )
    assert "could not be tested" in find_promotion_blocker(
        forecast, vocabulary, patients._replace(test=[])
    )
