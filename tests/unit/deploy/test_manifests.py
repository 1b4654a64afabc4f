"""The deployment's files, against Kubernetes's schema and against the code that they start."""

import ast
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions

import kubernetes_validate
import pytest
import yaml

from aida_cli.arguments import build_parser
from aida_cli.local import postgres
from aida_core import settings
from aida_gateway.server import DRAIN_SECONDS
from support import ROOT

DEPLOY = ROOT / "deploy"
KUBERNETES = DEPLOY / "kubernetes"
GUIDE = ROOT / "docs" / "deploy.md"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def load_resources(*directories):
    paths = (
        path
        for directory in directories
        for path in sorted((KUBERNETES / directory).glob("*.yaml"))
    )
    documents = (document for path in paths for document in yaml.safe_load_all(path.read_text()))
    return [
        resource for resource in documents if not resource["apiVersion"].startswith("kustomize")
    ]


RESOURCES = load_resources("base", "kafka")
SPECS = {
    (resource["kind"], resource["metadata"]["name"]): resource.get("spec") for resource in RESOURCES
}
PODS = {name: spec["template"] for (kind, name), spec in SPECS.items() if kind == "Deployment"}


def list_containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def validate_resources(resources):
    for resource in resources:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def test_manifests_match_the_schema():
    validate_resources([*RESOURCES, *load_resources("gpu", "gpu-batched")])
    with pytest.raises(kubernetes_validate.ValidationError):
        validate_resources([{**RESOURCES[0], "specs": {}}])


@pytest.mark.skipif(not shutil.which("kustomize"), reason="kustomize is not installed")
@pytest.mark.parametrize("components", ["kafka, gpu", "kafka, gpu, gpu-batched"])
def test_the_components_build_together(tmp_path, components):
    site = shutil.copytree(KUBERNETES, tmp_path / "site") / "kustomization.yaml"
    site.write_text(site.read_text().replace("components: []", f"components: [{components}]"))
    built = subprocess.check_output(["kustomize", "build", site.parent], text=True)
    validate_resources(resources := list(yaml.safe_load_all(built)))
    assert "image: aida-" not in built and "aida-triton-gpu:" in built
    scaled = [
        resource["metadata"]["name"]
        for resource in resources
        if resource["kind"] == "HorizontalPodAutoscaler"
    ]
    assert scaled == ["gateway"]


def test_every_command_line_parses():
    containers = [container for pod in PODS.values() for container in list_containers(pod)]
    lines = [container["args"] for container in containers if container["image"] == "aida-gateway"]
    lines += [
        service["command"] for service in SERVICES.values() if service["image"] == "aida-gateway"
    ]
    scripts = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    lines += map(shlex.split, re.findall(r"(?:^|-- |gateway )aida ([^<#\n]+)", scripts, re.M))
    commands = {build_parser().parse_args(line).run for line in lines}
    assert commands >= {
        "serve:serve_gateway",
        "servers:run_migrations",
        "history.feeds:run_kafka_feed",
        "releases:add_release",
    }


def test_every_variable_is_one_that_the_command_reads():
    def find_variables(paths):
        return {name for path in paths for name in re.findall(r"AIDA_\w+", path.read_text())}

    files = [*DEPLOY.glob("*.yaml"), *KUBERNETES.rglob("*.yaml"), *DEPLOY.glob("images/[Ds]*")]
    server_variables = set(settings.load_settings().model_dump(by_alias=True))
    client_variables = find_variables((ROOT / "cli").rglob("*.py"))
    assert {"AIDA_ACCESS"} < find_variables([*files, GUIDE]) <= server_variables | client_variables


@pytest.mark.parametrize("name", PODS)
def test_pods_are_confined_and_hold_no_secret(name):
    pod = PODS[name]["spec"]
    assert pod["securityContext"]["runAsNonRoot"] and not pod["automountServiceAccountToken"]
    for container in list_containers(PODS[name]):
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        plain = {variable["name"] for variable in container["env"] if "value" in variable}
        assert not plain & {"AIDA_DATABASE_URL", "AIDA_TRITON_KEY"}
        assert {item["name"] for item in container["volumeMounts"]} <= {
            item["name"] for item in pod["volumes"]
        }
    budget = SPECS["PodDisruptionBudget", name]
    assert budget["selector"]["matchLabels"] == PODS[name]["metadata"]["labels"]


@pytest.mark.parametrize("name", ["gateway", "triton"])
def test_a_server_has_the_time_to_drain(name):
    pod = PODS[name]["spec"]
    pause = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > pause + DRAIN_SECONDS
    assert int(SERVICES[name]["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS


def test_composes_postgres_logs_as_little_as_the_private_one():
    services = yaml.safe_load((ROOT / "deploy" / "compose.yaml").read_text())["services"]
    log_settings = ("log_min_messages", "log_error_verbosity", "log_min_error_statement")
    expected = {f"--{name}={postgres._CONFIGURATION[name]}" for name in log_settings}
    assert expected <= set(services["postgres"]["command"])


def test_only_gateways_reach_triton():
    triton, gateway = (PODS[name]["metadata"]["labels"] for name in ("triton", "gateway"))
    senders = [
        rule.get("from")
        for (kind, _), policy in SPECS.items()
        if kind == "NetworkPolicy" and policy["podSelector"].get("matchLabels", triton) == triton
        for rule in policy.get("ingress", [])
        if {"port": 8001} in rule.get("ports", [{"port": 8001}])
    ]
    assert senders == [[{"podSelector": {"matchLabels": gateway}}]]
    assert SPECS["Service", "triton"]["clusterIP"] == "None"
    assert {item for item in SERVICES if "inference" in SERVICES[item]["networks"]} == {
        "gateway",
        "triton",
    }
    assert SERVICES["triton"]["networks"] == ["inference"] and "ports" not in SERVICES["triton"]


def test_the_images_hold_what_they_import():
    get_requirements = runpy.run_path(str(DEPLOY / "images" / "requirements.py"))[
        "get_requirements"
    ]
    assert "torch" not in get_requirements("gateway", ROOT / "pyproject.toml")

    imported = set()
    for directory in ("release", "preprocess"):
        for path in (ROOT / directory).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    preinstalled = {
        "grpc",
        "numpy",
        "onnxruntime",
        "openvino",
        "tritonclient",
        *sys.stdlib_module_names,
    }
    third_party = {name for name in imported - preinstalled if not name.startswith("aida_")}
    distributions = packages_distributions()
    needed = {distributions[name][0].lower().replace("_", "-") for name in third_party}
    assert needed <= get_requirements("triton-gpu", ROOT / "pyproject.toml").keys()
    cpu_requirements = get_requirements("triton", ROOT / "pyproject.toml")
    assert needed - cpu_requirements.keys() == {"torch", "transformers"}


def test_the_dockerfile_imports_existing_modules():
    scripts = re.findall(r'python3? -c "(.*?)"', (DEPLOY / "images" / "Dockerfile").read_text())
    modules = [
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in ast.walk(ast.parse("\n".join(scripts)))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    paths = [module.replace(".", "/") for module in modules if module.startswith("aida_")]
    assert paths and [path for path in paths if not any(ROOT.glob(f"*/{path}.py"))] == []


def test_batched_gpu_serving_is_opt_in():
    dockerfile = (DEPLOY / "images" / "Dockerfile").read_text()
    assert re.findall(r"^ENV.* AIDA_DEVICE=(\w+)", dockerfile, re.M) == ["cpu"]
    assert "TRITON_REQUIRE_GPU=1" in dockerfile
    overriding_files = {
        str(path.relative_to(DEPLOY))
        for path in DEPLOY.rglob("*.yaml")
        if re.search("AIDA_DEVICE|AIDA_TRITON_SLOTS", path.read_text())
    }
    assert overriding_files == {
        "compose.gpu-batched.yaml",
        "kubernetes/gpu-batched/kustomization.yaml",
        "kubernetes/gpu-batched/triton.yaml",
    }


def test_every_package_reaches_the_build():
    allowed = (ROOT / ".dockerignore").read_text().splitlines()
    packages = {f"!{path.relative_to(ROOT)}" for path in ROOT.glob("*/aida_*")}
    assert "*" in allowed and packages and packages <= set(allowed)


def test_triton_does_not_start_without_a_key():
    script, environment = DEPLOY / "images" / "start-triton", {"PATH": os.defpath}
    result = subprocess.run([script], env=environment, capture_output=True, text=True)
    assert result.returncode and "AIDA_TRITON_KEY: is needed" in result.stderr


def test_files_beside_the_access_file_outlast_a_change_of_its_secret(tmp_path, monkeypatch):
    """The kubelet writes each version to a new directory, moves a link, and deletes the old one."""
    (tmp_path / "..data").symlink_to("..1")
    (tmp_path / "..1").mkdir()
    for name in ("access.toml", "keys.json"):
        (tmp_path / "..1" / name).touch()
        (tmp_path / name).symlink_to(f"..data/{name}")
    monkeypatch.setenv("AIDA_ACCESS", str(tmp_path / "access.toml"))
    keys = settings.load_settings().access.parent / "keys.json"
    (tmp_path / "..1").rename(tmp_path / "..2")
    (tmp_path / "..data").unlink()
    (tmp_path / "..data").symlink_to("..2")
    assert keys.is_file()
