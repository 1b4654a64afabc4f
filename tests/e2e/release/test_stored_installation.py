"""After an upgrade from 0.2.0, the releases of all five kinds give their recorded answers."""

from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict, ParseDict

from aida_client import DifferentialRequest, ForecastNextVisitRequest, PredictRequest
from postgres_cluster import create_database
from stored_data import (
    extract_repository,
    read_recording,
    restore_database,
    select_recorded_fields,
)
from support import run_home_servers

VERSION = "0.2.0"
CALLS = read_recording(VERSION, "calls.json")
RELEASES = ["bayesian:1", "lexical:1", "longformer:1", "multimodal:1", "next-visit:1"]
REQUEST_TYPES = {
    "predict": PredictRequest,
    "forecast_next_visit": ForecastNextVisitRequest,
    "differential": DifferentialRequest,
}
UNCOMPARED_FIELDS = {"prediction_id", "timings", "message", "next_question"}
"""The first two differ in each call. Wording and the order of questions belong to the server."""

FP32_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.02  # The int8 kernels differ between runtimes and between processors.


@pytest.fixture(scope="module")
def home(postgres, tmp_path_factory):
    """The current version, started on the stored database and model repository."""
    repository = extract_repository(VERSION, tmp_path_factory.mktemp("models"))
    with create_database(postgres) as url:
        restore_database(VERSION, url)
        with run_home_servers(AIDA_DATABASE_URL=url, AIDA_MODEL_REPOSITORY=repository) as home:
            yield home


def send_request(home, call, **overrides):
    request = ParseDict(call["request"] | overrides, REQUEST_TYPES[call["method"]]())
    with home.open_client() as client:
        response = getattr(client, call["method"])(request, timeout=120)
    return MessageToDict(response, preserving_proto_field_name=True)


def flatten_response(value, path=()):
    """Yield the path and value of each compared field, with durations as days."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in UNCOMPARED_FIELDS:
                yield from flatten_response(child, (*path, key))
    elif "time_until" in path and isinstance(value, str):
        yield path, float(value.removesuffix("s")) / 86_400
    else:
        yield path, value


def assert_answers_match_recording(home, release):
    calls = [call for call in CALLS if call["response"]["release"] == release]
    assert len(calls) >= 3
    tolerance = INT8_TOLERANCE if release == "longformer:1" else FP32_TOLERANCE
    for call in calls:
        recorded, response = call["response"], send_request(home, call, request_id="")
        assert response["prediction_id"] != recorded["prediction_id"]
        assert ("abstention" in response) == ("abstention" in recorded), response
        actual = dict(flatten_response(select_recorded_fields(response, recorded)))
        assert actual == pytest.approx(dict(flatten_response(recorded)), abs=tolerance)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_release_gives_its_recorded_answers(home, release):
    assert_answers_match_recording(home, release)


def test_a_repeated_request_gets_the_response_that_was_logged(home):
    for call in CALLS:
        expected = {key: value for key, value in call["response"].items() if key != "timings"}
        assert select_recorded_fields(send_request(home, call), expected) == expected


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_release_passes_its_checksums_and_probes(home, release):
    assert home("release", "verify", release)["state"] == "live"


def test_status_names_the_runtime_that_was_measured_to_be_faster(home):
    home("release", "verify", "longformer:1")
    status = home("status")
    [ranking] = Path(status["home"]).glob("cache/runtimes/*/ranking-*")
    assert status["runtimes"]["longformer:1"] == ranking.read_text().split()[0]
