"""A release distilled from another, and the two side by side."""

import json
import os

import pytest

from aida_cli.arguments import build_parser
from aida_cli.commands import evaluate
from aida_cli.commands import train as train_command
from aida_core.errors import AidaError
from aida_pipelines.diagnosis_training import plan_run
from aida_pipelines.options import DiagnosisOptions
from aida_pipelines.training import train
from aida_release.kinds import get_kind
from aida_release.manifest import read_manifest
from support import run_home_servers


@pytest.fixture(scope="module")
def home():
    with run_home_servers() as home, pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - home.environment.keys():
            patch.delenv(name)
        patch.setenv("AIDA_HOME", str(home.path))
        yield home


def parse_arguments(*argv):
    return build_parser().parse_args([str(argument) for argument in argv])


def train_longformer(**options):
    return train("longformer", DiagnosisOptions(precision="fp32", **options))


def plan_longformer(**options):
    return plan_run(get_kind("longformer"), DiagnosisOptions(**options), None)


@pytest.fixture(scope="module")
def teacher(home, case_table, tiny_encoder):
    options = {"learning_rate": 1e-3, "target_accuracy": 0.7, "seed": 3, "epochs": 3}
    return train_longformer(cases=case_table, encoder=str(tiny_encoder), **options)


def test_a_student_is_certified_names_its_teacher_and_stands_beside_it(
    home, teacher, case_table, tmp_path, capsys
):
    name = str(teacher.release)
    student = train_longformer(cases=case_table, teacher=name, max_tokens=32, epochs=1)
    assert (student.state, student.summary["target_accuracy"]) == ("ready", 0.7)
    assert student.manifest.training["options"]["teacher"] == name
    assert student.manifest.training["seen"] == teacher.manifest.training["seen"]
    assert read_manifest(home.get_release_directory(str(student.release))).max_tokens == 32

    (subset_path := tmp_path / "few.csv").write_text(
        "\n".join(case_table.read_text().splitlines()[:61])
    )
    evaluate.run_evaluation(
        parse_arguments("evaluate", name, str(student.release), "--cases", subset_path, "--json")
    )
    first, second = json.loads(capsys.readouterr().out)
    assert (first["ratio"], first["teacher"], second["teacher"]) == (1, None, name)
    assert second["hit1"] > 0.7 and second["cases"] == second["timed"] == 60
    assert second["lead1"]["value"] == pytest.approx(second["hit1"] - first["hit1"])
    assert second["ratio"] == first["median_ms"] / second["median_ms"]
    evaluate.run_evaluation(
        parse_arguments("evaluate", name, str(student.release), "--cases", subset_path)
    )
    assert f"{second['hit1']:.1%}" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("option", ["--teacher", "--encoder", "its path"])
def test_a_release_is_no_parent_on_other_splits(home, teacher, case_table, tmp_path, option):
    parent = {option[2:]: str(teacher.release)}
    if option == "its path":
        parent = {"encoder": str(home.get_release_directory(str(teacher.release)) / "checkpoint")}
    with pytest.raises(AidaError, match="--seed: must be 3"):
        train_longformer(cases=case_table, seed=0, **parent)
    (subset_path := tmp_path / "part.csv").write_text(
        "\n".join(case_table.read_text().splitlines()[:500])
    )
    with pytest.raises(AidaError, match="not the cases that longformer:1 was trained on"):
        train_longformer(cases=subset_path, **parent)
    assert plan_longformer(cases=subset_path, new_patients=True, **parent).record["new_patients"]


def test_a_choice_that_equals_the_default_overrides_the_teachers(teacher, case_table):
    run = plan_longformer(cases=case_table, teacher=str(teacher.release), target_accuracy=0.85)
    assert run.plan.options.target_accuracy == 0.85


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("longformer --teacher longformer:9", "there is no release"),
        ("longformer --teacher big", "KIND:VERSION"),
        ("longformer --teacher longformer:1 --encoder x", "needs no --encoder"),
        ("lexical --teacher longformer:1", "a student is a longformer"),
    ],
)
def test_an_invalid_teacher_is_refused(home, argv, cause):
    with pytest.raises(AidaError, match=cause):
        train_command.run_training(parse_arguments("train", *argv.split()))
