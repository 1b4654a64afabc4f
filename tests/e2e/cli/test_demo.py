import csv
import json
import shlex
import subprocess

from aida_cli.commands.demo import NEW_VISIT_COUNT
from aida_history.database.connections import fetch_scalar
from support import SCRIPTS, build_event_line, run_home_servers, write_lines


def test_the_demo_shows_an_answer_another_answer_and_an_abstention(demo):
    first, second, third = demo.first_run["calls"]
    assert first["complaints"] == second["complaints"]
    assert (first["diagnosis"]["code"], second["diagnosis"]["code"]) == ("J45.9", "I50.9")
    assert third["abstention"]["reason"] == "ABSTENTION_REASON_EMERGENCY_SIGN"
    assert ("diagnosis" in third, third["alerts"][0]["rule"]) == (False, "stroke")


def test_the_demo_leaves_visits_with_outcomes_to_look_at(demo):
    assert demo.first_run["console"].startswith("http://127.0.0.1:")
    report = demo("monitor")
    unseen = next(row for row in report["by_shown"] if row["shown"] == "no")
    assert unseen["visits"] >= NEW_VISIT_COUNT and unseen["judged"] > NEW_VISIT_COUNT / 2
    assert unseen["agreement_rate"] > 0.8
    assert len(report["trend"]) >= 10 and report["by_release"][0]["synthetic"]


def test_a_second_run_trains_nothing_and_its_commands_work(demo, demo_database):
    count_query = "SELECT count(*) FROM outcome"
    outcomes = fetch_scalar(demo_database, count_query)
    second_run = demo("demo")
    assert fetch_scalar(demo_database, count_query) == outcomes
    assert [row["release"] for row in demo("release", "list")] == [second_run["release"]]
    commands = [shlex.split(command) for command in second_run["next"]]
    assert {"grpcurl", "perf_analyzer"} <= {command[0] for command in commands}
    for program, *arguments in commands:
        if program == "aida" and arguments[0] in ("history", "predict"):
            assert demo.run(*arguments).returncode == 0


def test_the_demo_keeps_out_of_a_database_with_other_patients(tmp_path):
    with run_home_servers() as home:
        home("ingest", write_lines(tmp_path / "a.jsonl", [build_event_line("note", text="real")]))
        refused = home.run("demo")
        assert (refused.returncode, "other patients" in refused.stderr) == (5, True)


def test_perf_analyzer_measures_the_ensemble_on_varied_lengths(demo, tmp_path):
    result = demo("perf-input", tmp_path / "input.json")
    assert len(set(result["lengths"])) > 50
    assert len(json.loads((tmp_path / "input.json").read_text())["data"]) == 200
    program, *arguments = shlex.split(result["command"])
    short_run_options = [
        "--measurement-interval",
        "500",
        "--stability-percentage",
        "999",
        "-f",
        tmp_path / "out.csv",
    ]
    subprocess.run([SCRIPTS / program, *arguments, *short_run_options], check=True, timeout=120)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert {row["Concurrency"] for row in rows if float(row["Inferences/Second"]) > 0} == {"1", "2"}


def test_history_lists_a_patients_events(demo):
    events = demo("history", "demo-heart")["events"]
    assert [(event["kind"], event["code"], event["value"]) for event in events] == [
        ("diagnosis", "I50.9", None),
        ("lab", "30934-4", 600),
        ("medication", None, None),
    ]
    assert demo("history", "demo-heart", "--as-of", "2001-01-01")["events"] == []
    assert demo.run("history", "nobody").returncode == 3
