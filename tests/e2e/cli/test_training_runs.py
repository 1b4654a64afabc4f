"""Training from a table, and the release that comes of it."""

import csv
import json
import socket
import subprocess
import sys

import pytest

from aida_preprocess.schema.codes import ICD10
from support import SCRIPTS, run_home_servers, wait_until


@pytest.fixture(scope="module")
def home(case_table):
    with run_home_servers() as home:
        assert home("train", "lexical", "--cases", case_table, "--no-promote")["state"] == "ready"
        home("release", "promote", "lexical:1")
        yield home


@pytest.fixture
def longformer(case_table, tiny_encoder):
    options = ["--learning-rate", "1e-3", "--target-accuracy", "70%", "--pretrain-epochs", "1"]
    options += ["--epochs", "3", "--precision", "fp32"]
    return ["train", "longformer", "--cases", case_table, "--encoder", tiny_encoder, *options]


def get_release_states(home):
    return {row["release"]: row["state"] for row in home("release", "list")}


def predict_lexical(home):
    return home("predict", "--model", "lexical", "--complaints", "Diarrhoea and vomiting")


def test_a_second_release_waits_for_its_promotion(home, case_table):
    live = predict_lexical(home)["release"]
    second = home("train", "lexical", "--cases", case_table, "--seed", 1)["release"]
    assert (get_release_states(home)[second], predict_lexical(home)["release"]) == ("ready", live)
    home("release", "promote", second)
    assert (get_release_states(home)[live], predict_lexical(home)["release"]) == (
        "previous",
        second,
    )
    assert predict_lexical(home)["diagnosis"]["code"] == "A09.9"


def test_an_uncertified_release_says_why_answers_nothing_and_cannot_go_live(home, case_table):
    trained = home("train", "lexical", "--cases", case_table, "--target-accuracy", 0.999)
    assert trained["state"] == "uncertified"
    assert "could be certified" in trained["shortfall"]
    answer = home(
        "predict", "--model", trained["release"], "--complaints", "Diarrhoea and vomiting"
    )
    assert answer["abstention"]["reason"] == "ABSTENTION_REASON_UNCERTIFIED"
    assert home.run("release", "promote", trained["release"]).returncode == 5


def test_labels_in_icd_10_cm_are_judged_as_the_same_codes(home, case_table):
    argv = ["evaluate", "lexical:1", "--cases", case_table]
    assert home(*argv, "--code-system", f"{ICD10}-cm")["hit1"] == home(*argv)["hit1"] > 0.8


def test_a_release_holds_nothing_that_only_one_patient_said(home, case_table, tmp_path):
    header, *rows = case_table.read_text().splitlines()
    private = ["Mrs Quixotical has a rash,L30.9,one"] * 20
    table = [header, *(f"{row}-train" for row in rows), *private]
    (tmp_path / "train.csv").write_text("\n".join(table))
    trained = home("train", "lexical", "--cases", tmp_path / "train.csv", "--holdout", case_table)
    assert trained["training"]["cases"]["train"] == len(table) - 1
    files = [
        path for path in home.get_release_directory(trained["release"]).rglob("*") if path.is_file()
    ]
    assert b"quix" not in b"".join(
        path.read_bytes().lower() for path in files if path.suffix == ".json"
    )


def test_the_model_card_shows_markup_as_text_with_synonyms_and_doctors(home, case_table, tmp_path):
    rows = list(csv.reader(case_table.read_text().splitlines()))[1:]
    names = {"L30.9": "<script>1</script>"}
    with (tmp_path / "cases.csv").open("w") as file:
        labelled = [(text, names.get(code, code), "K29.7", patient) for text, code, patient in rows]
        csv.writer(file).writerows([("text", "truth", "doctor", "patient_id"), *labelled])
    (tmp_path / "synonyms.txt").write_text("k297; A09.9\n")
    table = ["--cases", tmp_path / "cases.csv"]
    columns = ["--text-column", "text", "--label-column", "truth", "--code-system", "site"]
    release = home("train", "lexical", *table, *columns, "--synonyms", tmp_path / "synonyms.txt")[
        "release"
    ]
    metrics = home(
        "evaluate", release, *table, "--doctor-column", "doctor", "--report", tmp_path / "r.html"
    )
    exact, loose = (
        metrics["doctors"][mode]["accuracy"]["all"]["doctor"] for mode in ("exact", "with_synonyms")
    )
    codes = [code for _, code, _ in rows]
    assert exact == pytest.approx(codes.count("K29.7") / len(codes))
    assert loose == pytest.approx(exact + codes.count("A09.9") / len(codes))
    assert metrics["ablation"]["complaints"]["hit1"] < 0.3 < 0.8 < metrics["hit1"]
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;1" in page and "<script" not in page


def test_a_killed_training_resumes_and_gives_the_weights_of_an_uninterrupted_one(home, longformer):
    command = [SCRIPTS / "aida", *map(str, longformer)]
    with subprocess.Popen(command, env=home.environment, stderr=subprocess.DEVNULL) as killed:
        [saved] = wait_until(lambda: list(home.path.glob("training/*/Pretraining.pt")), 120)
        killed.kill()
    assert saved.exists()
    resumed, uninterrupted = home(*longformer), home(*longformer)
    assert not saved.exists()
    assert resumed["training"]["tuning_hit1"] > 0.7
    weights = [
        home.get_release_directory(run["release"]) / "checkpoint/model.safetensors"
        for run in (resumed, uninterrupted)
    ]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_two_processes_train_one_release_which_as_synthetic_yields_to_the_sites_own(
    home, longformer, case_table
):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    launch += ["--master-addr", "127.0.0.1", "--master-port", port, "-m", "aida_cli"]
    before = get_release_states(home)
    result = subprocess.run(
        [str(argument) for argument in (*launch, *longformer, "--synthetic", "--json")],
        env=home.environment | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    trained = json.loads(result.stdout)
    assert set(get_release_states(home)) - set(before) == {trained["release"]}
    assert (trained["training"]["processes"], trained["precision"]) == (2, "fp32")
    assert (
        home("evaluate", trained["release"], "--cases", case_table)["network_alone"]["hit1"] > 0.7
    )
    home("release", "promote", trained["release"])
    assert home("predict", "--complaints", "Itchy rash")["release"].startswith("lexical")
