import os
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from support import ROOT, Home, find_home_processes


def test_up_and_down_in_a_private_directory_with_a_long_path(tmp_path, case_table):
    home = Home(tmp_path / ("é long, spaced name " * 6))
    try:
        status = home("up", LC_ALL="C")
        assert all(status[name] for name in ("gateway", "triton", "postgres"))
        assert home("up") == status
        listening = [
            connection.laddr.ip
            for process in find_home_processes(home)
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        assert home.path.stat().st_mode & 0o077 == 0
        assert home.run("predict", "--complaints", "Cough").returncode == 5
        home("train", "lexical", "--cases", case_table)
        assert (
            home("predict", "--complaints", "Itchy rash, cracked skin")["diagnosis"]["code"]
            == "L30.9"
        )
    finally:
        home("down")
    assert find_home_processes(home) == []
    assert home("status")["gateway"] is None
    assert home.run("predict", "--complaints", "Cough").returncode == 6


def test_the_users_own_servers_are_used_and_left_running(demo, tmp_path):
    variables = {
        "AIDA_DATABASE_URL": demo.get_database_url(),
        "AIDA_TRITON_URL": demo("status")["triton"],
        "AIDA_TRITON_KEY": (demo.path / "run" / "triton.key").read_text(),
    }
    home = Home(tmp_path / "home", variables)
    try:
        home("up")
        assert len(find_home_processes(home)) == 2  # The gateway, and what would restart it.
        answer = home(
            "predict", "--patient", "demo-asthma", "--complaints", "Wheezing, tight chest"
        )
        assert answer["diagnosis"]["code"] == "J45.9"
    finally:
        home("down")
    assert all(demo("status")[name] for name in ("gateway", "triton", "postgres"))


def test_down_finds_the_stubs_of_a_killed_triton(demo):
    assert (
        sum(
            "triton_python_backend_stub" in process.exe()
            for process in find_home_processes(demo)
            if process.uids().real == os.getuid()
        )
        >= 3
    )
    server = psutil.Process(demo.read_state("triton")["pid"])
    shared = [
        Path(mapping.path)
        for mapping in server.memory_maps()
        if mapping.path.startswith("/dev/shm/aida_")
    ]
    server.kill()
    demo("down")
    remaining = find_home_processes(demo)
    demo("up")
    assert remaining == []
    assert {path.exists() for path in shared} == {False}


def test_loading_code_into_triton_needs_the_key(site):
    with pytest.raises(InferenceServerException, match="restricted"):
        triton.InferenceServerClient(site("status")["triton"]).load_model("anything")


def test_the_gateway_listens_only_on_loopback(site):
    refused = site.run("serve", "--listen", "0.0.0.0:0")
    assert (refused.returncode, "loopback" in refused.stderr) == (2, True)


def test_the_wheel_holds_every_source_and_data_file_and_only_our_packages(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in ROOT.glob("*/aida_*")
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert packed == sources
