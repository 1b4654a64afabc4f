"""The `next-visit` and `bayesian` kinds, from training to erasure."""

import asyncio
import io
import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib import import_module
from random import Random
from unittest import mock

import pytest

from aida_cli.arguments import build_parser
from aida_cli.commands.demo import load_lines
from aida_cli.commands.train import describe_next_step
from aida_client import (
    AbstentionReason,
    AlreadyExistsError,
    AsyncClient,
    DifferentialRequest,
    FailedPreconditionError,
    ForecastNextVisitRequest,
    InvalidArgumentError,
    NotFoundError,
)
from aida_core.errors import InvalidInputError
from aida_export.bayesian import write_bayesian
from aida_history.database.connections import connect, fetch_scalar
from aida_history.database.release_states import read_live_versions
from aida_pipelines.releases import load_release
from aida_pipelines.training import TrainedModel, publish_model
from aida_preprocess.knowledge.files import SHIPPED_BASE_PATH, read_knowledge_base
from aida_registry.connections import connect_triton, open_rollout
from aida_release.names import ReleaseName
from support import SCRIPTS, build_event_line, run_home_servers, wait_until, write_lines
from synthetic_visits import CYCLE

DENGUE = ["fever", "eye pain", "rash", "muscle pain"]
TODAY = datetime.now(UTC)


def generate_patient_lines(patient, *visits):
    yield {"kind": "patient", "patient": patient, "sex": "female", "birth_date": "1970"}
    for days_ago, code in visits:
        fields = {"encounter_id": f"{patient} {days_ago}", "now": TODAY}
        yield build_event_line("visit", days_ago, patient, **fields)
        yield build_event_line("diagnosis", days_ago, patient, code=code, **fields)
        if code == "J18.9":
            yield build_event_line("medication", days_ago, patient, title="Amoxicillin", **fields)


def generate_cohort_lines():
    for number in range(100):
        random, days_ago, visits = Random(number), 2000.0, []
        code = random.choice(list(CYCLE))
        for _ in range(6):
            visits.append((days_ago, code))
            code, gap = CYCLE[code]
            days_ago -= gap * random.uniform(0.8, 1.2)
        yield from generate_patient_lines(f"p{number}", *visits)
    for patient in ("due", "leaving"):
        yield from generate_patient_lines(patient, (301, "I10"), (1, "J06.9"))
    yield from generate_patient_lines("once", (5, "I10"))


def capture_output(*argv):
    """Run a command in this process, which saves its imports, and return its stdout."""
    arguments = build_parser().parse_args(list(map(str, argv)))
    module, _, function = arguments.run.partition(":")
    with redirect_stdout(io.StringIO()) as output:
        getattr(import_module(f"aida_cli.commands.{module}"), function)(arguments)
    return output.getvalue()


def run_json(*argv):
    return json.loads(capture_output(*argv, "--json"))


def run_without(home, modules, *argv):
    program = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    command = [sys.executable, "-c", program + "from aida_cli.main import main; main()", *argv]
    result = subprocess.run(
        command, env=home.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def home():
    with run_home_servers() as home, mock.patch.dict(os.environ, home.environment, clear=True):
        with (
            home.open_client() as client,
            pytest.raises(FailedPreconditionError, match="train bayes"),
        ):
            client.differential(build_differential_request())
        assert "It is live" in run_without(home, ["torch", "sklearn", "onnx"], "train", "bayesian")
        with connect(home.get_database_url()) as connection:
            load_lines(connection, generate_cohort_lines())
        yield home


@pytest.fixture(scope="module")
def trained(home):
    return run_json("train", "next-visit", "--group", "icd10-category", "--seed", 3)


@pytest.fixture
def client(home):
    with home.open_client() as client:
        yield client


@pytest.fixture
def database(home):
    with connect(home.get_database_url()) as connection:
        yield connection


def build_differential_request(*present, absent=(), **fields):
    findings = [{"name": name, "state": "FINDING_STATE_PRESENT"} for name in present]
    findings += [{"name": name, "state": "FINDING_STATE_ABSENT"} for name in absent]
    return DifferentialRequest(findings=findings, **fields)


def build_forecast_request(patient, **fields):
    return ForecastNextVisitRequest(patient={"value": patient}, **fields)


def fetch_log_row(database, response):
    query = "SELECT release, code, abstention FROM prediction WHERE id = %s"
    return database.execute(query, [response.prediction_id]).fetchone()


def test_a_differential_ranks_explains_asks_and_is_logged(client, database):
    response = client.differential(
        build_differential_request(*DENGUE, doctor_diagnosis={"code": "A90"})
    )
    first = response.diseases[0]
    assert first.name == "dengue"
    assert {"eye_pain", "rash"} <= {finding.name for finding in first.findings_for}
    assert sum(disease.candidate.probability for disease in response.diseases) == pytest.approx(1)
    assert response.next_question == response.danger_questions[0]
    assert "not clinically reviewed" in response.notice
    assert response.agrees_with_doctor
    assert fetch_log_row(database, response) == ("bayesian:1", "A97.9", None)


def test_danger_signs_come_with_an_abstention_too(client, database):
    request = build_differential_request("neck stiffness")
    request.findings.add(name="oxygen saturation", value=85)
    response = client.differential(request)
    assert set(response.danger_signs) == {"stiff_neck", "low_oxygen"}
    assert not response.diseases
    assert fetch_log_row(database, response)[1:] == (
        None,
        "ABSTENTION_REASON_TOO_LITTLE_INFORMATION",
    )


def test_findings_that_fit_no_disease_are_an_abstention(client):
    request = build_differential_request(
        "radiating chest pain", "limb weakness", "oedema", absent=["fever"]
    )
    reason = client.differential(request).abstention.reason
    assert reason == AbstentionReason.ABSTENTION_REASON_UNLIKE_TRAINING_DATA


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (
            build_differential_request("fever", "hedache of Mrs Roe"),
            r"findings\[1\].name: .* nearest are .*headache",
        ),
        (
            build_differential_request("sputum", absent=["cough"]),
            r"findings\[0\]: contradicts findings\[1\]",
        ),
        (
            build_differential_request("pregnancy", demographics={"sex": "SEX_MALE"}),
            "contradicts demographics.sex",
        ),
        (build_differential_request(*["fever"] * 1001), "findings: .* at most 1000"),
        (build_differential_request("fever", date="Mrs Roe"), "date: "),
        (build_differential_request("fever", date="2026"), "date: must be YYYY-MM-DD"),
        (
            build_differential_request(date="1960-01-01", patient={"value": "due"}),
            " date: puts the visit before",
        ),
        (build_differential_request("fever", region="Mrs Roe"), "region: "),
        (build_differential_request("fever", model="next-visit"), "model: "),
        (DifferentialRequest(findings=[{"name": "pulse", "value": float("nan")}]), "value: "),
        (DifferentialRequest(findings=[{"name": "fever", "state": 9}]), "state: "),
    ],
)
def test_a_bad_request_is_named_never_quoted_and_not_logged(client, database, request_, message):
    before = fetch_scalar(database, "SELECT count(*) FROM prediction")
    with pytest.raises(InvalidArgumentError, match=message) as raised:
        client.differential(request_)
    assert "Roe" not in str(raised.value)
    assert fetch_scalar(database, "SELECT count(*) FROM prediction") == before


def test_a_forecast_reads_the_stored_history_and_is_logged(trained, client, database):
    assert (trained["state"], trained["objection"]) == ("live", None)
    response = client.forecast_next_visit(build_forecast_request("due"))
    first, until = response.forecast.diagnoses[0], response.forecast.time_until
    assert (first.code, first.is_new, response.visits_used) == ("J18", True, 2)
    assert response.forecast.drugs[0].title == "Amoxicillin"
    assert 0 < until.expected.ToTimedelta().days < 15
    assert response.synthetic
    assert fetch_log_row(database, response) == ("next-visit:1", "J18", None)


def test_a_forecast_abstains_or_fails_without_enough_of_the_right_patient(trained, client):
    earlier = build_forecast_request("due", as_of=TODAY - timedelta(days=100))
    for request in (build_forecast_request("once"), earlier):
        reason = client.forecast_next_visit(request).abstention.reason
        assert reason == AbstentionReason.ABSTENTION_REASON_TOO_LITTLE_HISTORY
    with pytest.raises(NotFoundError):
        client.forecast_next_visit(build_forecast_request("nobody"))
    with pytest.raises(InvalidArgumentError, match="contradicts"):
        client.forecast_next_visit(build_forecast_request("due", demographics={"sex": "SEX_MALE"}))
    with pytest.raises(InvalidArgumentError, match="patient: is needed"):
        client.forecast_next_visit(ForecastNextVisitRequest())


def test_the_async_client_gets_the_first_answer_to_a_repeated_request(trained, home, client):
    requests = (
        build_differential_request(*DENGUE, request_id="one"),
        build_forecast_request("due", request_id="two"),
    )
    originals = client.differential(requests[0]), client.forecast_next_visit(requests[1])

    async def repeat_requests():
        async with home.open_client(AsyncClient) as other:
            return await other.differential(requests[0]), await other.forecast_next_visit(
                requests[1]
            )

    for first, repeated in zip(originals, asyncio.run(repeat_requests()), strict=True):
        first.ClearField("timings")
        repeated.ClearField("timings")
        assert first == repeated
    for request_id in ("one", "two"):
        with pytest.raises(AlreadyExistsError):
            client.differential(build_differential_request("fever", request_id=request_id))


def test_the_asking_commands_need_only_the_client(trained, home):
    blocked_modules = ["numpy", "pydantic", "psycopg"]
    assert "J18 Pneumonia" in run_without(home, blocked_modules, "forecast", "--patient", "due")
    options = ["--present", "fever,rash", "--days", "fever=5", "--value", "plt=40 10*9/L"]
    options += ["--severity", "abdominal pain=severe", "--severity", "rash=mild"]
    text = run_without(home, blocked_modules, "differential", *options)
    assert text.startswith("DANGER SIGNS: severe abdominal pain.")
    assert "platelets under 50" in text and "None of these" in text
    assert "Not used: --severity #2\n" in text
    assert run_json("forecast", "--patient", "once")["abstention"]["message"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--present", "sputum", "--absent", "rash,cough"],
            "--present #1: contradicts --absent #2",
        ),
        (["--value", "platelets=1,250 10*9/L"], "--value #1: must be a number with no comma"),
        (["--value", "platelets=1 250"], "--value #1: must be a number"),
        (["--days", "fever=3 weeks"], "--days #1: must be a number of days"),
    ],
)
def test_the_command_names_the_option_at_fault(home, options, message):
    with pytest.raises(InvalidInputError, match=message):
        run_json("differential", "--no-ask", *options)


def test_at_a_terminal_it_asks_in_turn_and_counts_as_one_visit(home, database):
    before = run_json("monitor")["visits"]
    keyboard, terminal = pty.openpty()
    typed = "34 years|f|fevr|fever for 5 days, rash and no cough|perhaps|1|back"
    os.write(keyboard, f"{typed}|+stiff neck, BP 80/50|n|?|q|".replace("|", "\n").encode())
    command = [SCRIPTS / "aida", "differential"]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert result.stderr.count("Not taken") == 2
    assert result.stdout.startswith("DANGER SIGNS: stiff neck, low blood pressure.")
    query = "SELECT age, sex, request FROM prediction ORDER BY created_at DESC LIMIT 1"
    age, sex, request = database.execute(query).fetchone()
    states = [finding.state for finding in DifferentialRequest.FromString(request).findings]
    assert (age, sex, states[:5], states[-1]) == (34, "female", [0, 1, 2, 1, 0], 3)
    assert states[5:].count(2) > 15 and "Danger signs not checked" not in result.stdout
    assert run_json("monitor")["visits"] == before + 1


def test_an_edited_base_is_checked_shadowed_promoted_and_rolled_back(client, database, tmp_path):
    run_json("knowledge", "export", path := tmp_path / "ours.toml")
    with pytest.raises(InvalidInputError, match="exists"):
        run_json("knowledge", "export", path)
    text = path.read_text("utf-8").replace('code = "A97.9"', 'code = "A97.0"')
    path.write_text(text.replace("dengue = 0.", "denge = 0.", 1), "utf-8")
    with pytest.raises(InvalidInputError, match="'denge' is not defined"):
        run_json("knowledge", "check", path)
    path.write_text(text, "utf-8")
    assert run_json("knowledge", "check", path)["diseases"] == 15
    built = run_json("train", "bayesian", "--knowledge", path)
    assert built["state"] == "ready"

    def request_differential():
        return client.differential(
            build_differential_request(*DENGUE, doctor_diagnosis={"code": "A90"})
        )

    run_json("release", "shadow", release := built["release"])
    live = request_differential()
    query = "SELECT release, code FROM shadow_prediction WHERE prediction_id = %s"
    shadowed = wait_until(lambda: database.execute(query, [live.prediction_id]).fetchone())
    assert (live.release, shadowed) == ("bayesian:1", (release, "A97.0"))
    (comparison,) = run_json("monitor")["comparisons"]
    assert (comparison["release"], comparison["visits"]) == (release, 1)
    run_json("release", "promote", release)
    assert (request_differential().release, request_differential().diseases[0].candidate.code) == (
        release,
        "A97.0",
    )
    run_json("release", "rollback", "bayesian")
    assert request_differential().release == "bayesian:1"


@pytest.mark.parametrize("alone", [[], ["--alone"]])
def test_a_base_learns_from_cases_and_is_evaluated_through_triton(home, tmp_path, alone):
    def write_cases(name, seed):
        # Here the coughing patients have dengue, which the written numbers deny.
        random, rows = Random(seed), ["Illness,Tos,Fever,Rash,Hb (g/L)"]
        for has_dengue in (random.random() < 0.5 for _ in range(100)):
            cough, rash = (
                random.random() < probability for probability in (0.95 if has_dengue else 0.05, 0.5)
            )
            rows.append(
                f"{'DF' if has_dengue else 'J18'},{cough},yes,{rash},{random.randint(90, 150)}"
            )
        (tmp_path / name).write_text("\n".join(rows), "utf-8")
        return ["--cases", tmp_path / name]

    reading = ["--label-column", "illness", "--rename-column", "tos=cough"]
    reading += ["--rename-label", "DF=dengue"]
    training_options, other = write_cases("taught.csv", 0), write_cases("other.csv", 1)
    with pytest.raises(InvalidInputError, match="no patient column"):
        run_json("train", "bayesian", *training_options, *reading, *alone)
    release = run_json(
        "train", "bayesian", *training_options, *reading, *alone, "--independent-rows"
    )["release"]
    assert run_json("evaluate", release, *other)["hit1"] > 0.85
    if not alone:
        assert run_json("evaluate", "bayesian:1", *other, *reading)["hit1"] < 0.3
        assert "too good" in capture_output("evaluate", release, *training_options)


def test_a_forecast_is_evaluated_through_triton_beside_its_baselines(trained):
    metrics = run_json("evaluate", "next-visit:1")
    assert metrics["patients"] == trained["training"]["patients"]["test"]
    model_metrics, baseline_metrics = (
        metrics["methods"][method] for method in ("next-visit", "patient's most frequent")
    )
    assert model_metrics["recall1"] > baseline_metrics["recall1"] + 0.2
    assert "recall@10" in capture_output("evaluate", "next-visit:1")


def test_start_from_inherits_the_split_of_its_parent(trained):
    command = ["train", "next-visit", "--start-from", trained["release"]]
    with pytest.raises(InvalidInputError, match="--seed: must be 3"):
        run_json(*command, "--seed", 0)
    child = run_json(*command)["training"]
    assert (child["seed"], child["patients"]) == (3, trained["training"]["patients"])


def test_synthetic_forecasts_refuse_a_site_patient(trained, client, tmp_path):
    run_json(
        "ingest", write_lines(tmp_path / "in.jsonl", generate_patient_lines("site-1", (9, "I10")))
    )
    with pytest.raises(FailedPreconditionError, match="synthetic"):
        client.forecast_next_visit(build_forecast_request("site-1"))
    run_json("patient", "erase", "site-1", "--yes")


def test_a_release_stays_loaded_while_it_is_evaluated(home):
    with open_rollout() as rollout, connect_triton() as triton:
        unregistered = ReleaseName("bayesian", 90)
        shutil.copytree(
            home.get_release_directory("bayesian:1"), home.get_release_directory(str(unregistered))
        )
        with load_release(unregistered):
            rollout.unload_idle()  # As any promotion does.
            assert triton.is_loaded(unregistered)
        wait_until(lambda: not triton.is_loaded(unregistered))


@pytest.mark.parametrize("release", ["next-visit:1", "bayesian:1"])
def test_triton_takes_what_perf_input_writes(trained, tmp_path, release):
    written = run_json("perf-input", tmp_path / "in.json", "--release", release, "--count", 25)
    assert len(set(written["lengths"])) > 2
    with connect_triton() as triton:
        for item in json.loads((tmp_path / "in.json").read_text())["data"]:
            outputs = triton.infer(ReleaseName.parse(release), {"case": item["case"][0].encode()})
            assert json.loads(outputs["result"].item())


def test_the_monitor_counts_forecasts_apart_and_erasure_takes_both(trained, client, database):
    before = run_json("monitor")["visits"]
    request = build_differential_request(
        *DENGUE, patient={"value": "leaving"}, doctor_diagnosis={"code": "B54"}
    )
    responses = (
        client.differential(request),
        client.forecast_next_visit(build_forecast_request("leaving")),
    )
    report = run_json("monitor")
    assert report["visits"] == before + 1
    assert report["agreement_rate"] < 1
    assert "next-visit:1" in [row["release"] for row in report["by_release"]]
    assert all(fetch_log_row(database, response) for response in responses)
    run_json("patient", "erase", "leaving", "--yes")
    assert not any(fetch_log_row(database, response) for response in responses)
    with pytest.raises(NotFoundError):
        client.forecast_next_visit(build_forecast_request("leaving"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train bayesian --alone", "--alone: goes with --cases"),
        ("train next-visit --start-from bayesian:1", "--start-from: must be a next-visit"),
        ("evaluate bayesian:1", "--cases: is needed"),
        ("evaluate bayesian:1 --text-column x", "--text-column: is not for a bayesian"),
        ("evaluate next-visit:1 --cases x", "--cases: is not for a next-visit"),
        ("evaluate lexical:1 --blank-is-absent", "--blank-is-absent: is only for a bayesian"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(command, message):
    with pytest.raises(InvalidInputError, match=message):
        run_json(*command.split())


@pytest.mark.parametrize(
    "command", ["bayesian --epochs 3", "next-visit --cases x", "lexical --knowledge x"]
)
def test_training_refuses_another_kinds_option_by_name(command, capsys):
    with pytest.raises(SystemExit):
        run_json("train", *command.split())
    assert f"unrecognized arguments: {command.split()[1]}" in capsys.readouterr().err


def test_a_release_with_an_objection_is_not_promoted_even_if_none_is_live(home):
    def publish(record, *, promote):
        write = partial(
            write_bayesian,
            base=read_knowledge_base(SHIPPED_BASE_PATH),
            synthetic=False,
            notes=record,
        )
        return publish_model(rollout.connection, TrainedModel(write), promote=promote)

    with open_rollout() as rollout:
        if version := read_live_versions(rollout.connection).get("bayesian"):
            rollout.retire(ReleaseName("bayesian", version), even_if_live=True)
        result = publish({"objection": "Counting does better."}, promote=True)
        assert result.state != "live"
        assert "not made live. Counting does better." in describe_next_step(result)
        assert publish({}, promote=False).state != "live"
        assert publish({}, promote=True).state == "live"
