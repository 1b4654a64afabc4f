from datetime import UTC, datetime

import pytest

from aida_cli.demo.cohort import generate_cohort
from aida_history.database.connections import connect, fetch_scalar
from aida_history.database.embeddings import Embedding, store_embeddings
from support import build_event_line, build_visit_request, run_home_servers, wait_until, write_lines

NOW = datetime.now(UTC)
TRAIN = ("train", "multimodal", "--epochs", 16, "--target-accuracy", 0.6)


@pytest.fixture(scope="module")
def home(tiny_encoder, tmp_path_factory):
    with run_home_servers() as home:
        home(
            "ingest",
            write_lines(
                tmp_path_factory.mktemp("cohort") / "a.jsonl", generate_cohort(900, 0, NOW)
            ),
        )
        assert home(*TRAIN, "--encoder", tiny_encoder)["state"] == "live"
        yield home


@pytest.fixture
def patient(home, request, tmp_path):
    """Loads this test's own patient's notes, and counts their embeddings."""
    with connect(home.get_database_url()) as connection, home.open_client() as client:

        class Patient:
            name = request.node.name

            def load(self, *notes):
                person = {"kind": "patient", "patient": self.name, "sex": "f", "birth_date": "1970"}
                lines = [
                    build_event_line("note", days, self.name, NOW, id=days, **fields)
                    for days, fields in notes
                ]
                home("ingest", write_lines(tmp_path / "notes.jsonl", [person, *lines]))

            def count_cached(self):
                query = "SELECT count(*) FROM embedding, identifier i WHERE i.id = subject_id"
                return fetch_scalar(connection, f"{query} AND value = %s", [self.name])

            def predict_uncertainty(self):
                return client.predict(
                    build_visit_request(self.name, "Diarrhoea and vomiting")
                ).uncertainty

        yield Patient()


def test_cached_and_uncached_answers_agree(patient):
    patient.load(*((100 + n, {"text": "Itchy rash " * (n + 1)}) for n in range(20)))
    assert patient.count_cached() == 0
    uncached = patient.predict_uncertainty()
    wait_until(lambda: patient.count_cached() == 20)
    assert patient.predict_uncertainty() == pytest.approx(uncached, abs=1e-3)


def test_predict_reads_the_cache(home, patient):
    patient.load(*((100 + n, {"text": f"Stiff back {n}"}) for n in range(20)))
    baseline = patient.predict_uncertainty()
    wait_until(patient.count_cached)
    with connect(home.get_database_url()) as connection:
        connection.execute(
            "UPDATE embedding SET vector = decode(repeat('00002041', length(vector) / 4), 'hex')"
            " FROM identifier i WHERE i.id = subject_id AND value = %s",
            [patient.name],
        )
    assert patient.predict_uncertainty() != pytest.approx(baseline, abs=1e-6)


def test_a_new_event_warms_its_patient_before_any_call(patient):
    patient.load((1, {"text": "Belly cramps"}), (200, {"text": "Nausea"}))
    assert wait_until(lambda: patient.count_cached() == 2)


def test_a_correction_or_retraction_evicts_its_embedding(patient):
    patient.load((100, {"text": "Nausea"}), (101, {"text": "Bloating"}), (102, {"text": "Rash"}))
    patient.predict_uncertainty()
    wait_until(lambda: patient.count_cached() == 3)
    patient.load((100, {"text": "No nausea"}), (101, {"retracted": True}))
    assert patient.count_cached() == 1


def test_history_helps_the_multimodal_model(home, tiny_encoder):
    options = ["--encoder", tiny_encoder, "--without", "history", "--precision", "fp32"]
    no_history_release = home(*TRAIN, *options)["release"]
    with_history, without = (
        home("evaluate", release) for release in ("multimodal:1", no_history_release)
    )
    assert with_history["network_alone"]["hit1"] > without["network_alone"]["hit1"]


def test_the_cache_is_bounded_and_refuses_an_embedding_of_an_outdated_text(store):
    store.load(*(build_event_line("note", n, id=n, text="old") for n in (1, 2, 3, 4)))
    origins = [event.origin for event in store.read_events()]
    store.load(build_event_line("note", 4, id=4, text="corrected meanwhile"))
    for number, origin in enumerate(origins):
        store_embeddings(store.connection, "e", [Embedding(origin, bytes([number]), b"")], 2)
    kept = fetch_scalar(
        store.connection, "SELECT string_agg(text_key, '' ORDER BY id) FROM embedding"
    )
    assert kept == bytes([1, 2])
