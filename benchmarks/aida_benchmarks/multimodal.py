"""Predict with 256 events, half of them text, beside PyTorch encoding every event.

aida is the whole gRPC call on the default text encoder: both Postgres reads, the ensemble, and
the committed log. PyTorch gets ready tensors, texts batched by length, and its faster precision.
"""

import time
from datetime import UTC, datetime
from functools import partial
from itertools import cycle
from random import Random
from typing import Any

import torch

from aida_benchmarks.harness import (
    generate_long_record,
    plan_cohort_training,
    read_stored_case,
    start_scratch_service,
)
from aida_benchmarks.timing import time_interleaved
from aida_cli.commands.demo import load_lines
from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS
from aida_client import Client, PatientIdentifier, PredictRequest
from aida_core import settings
from aida_core.terminal import print_stderr
from aida_history.database.connections import fetch_scalar
from aida_pipelines.diagnosis_training import PlannedRun, package_model
from aida_pipelines.training import publish_model
from aida_preprocess.sequence import MAX_EVENTS, build_event_sequence
from aida_training.data.preprocessing import fit_preprocessing
from aida_training.loop import BATCH_SIZE, move_to_device
from aida_training.models import train_networks
from aida_training.options import Options

ROUNDS = 5
STORED = MAX_EVENTS - 3  # The complaints and the two events of the patient make up the rest.


def run() -> list[dict[str, Any]]:
    with start_scratch_service() as connection, Client(settings.get_gateway_address()) as client:
        print_stderr("Training a small multimodal release")
        plan = plan_cohort_training(connection, Options(kind="multimodal", epochs=1))
        preprocessor = fit_preprocessing(plan)
        networks = train_networks(plan, preprocessor, settings.get_home_directory() / "training")
        trained = package_model(PlannedRun(plan, True, {}), preprocessor, networks)
        release = publish_model(connection, trained, promote=False).release
        random, now = Random(0), datetime.now(UTC)
        load_lines(connection, generate_long_record("long", STORED, random, now))
        complaint_texts = cycle(
            [generate_complaints(random.choice(CONDITIONS), random) for _ in range(500)]
        )

        def predict() -> object:
            patient = PatientIdentifier(value="long")
            return client.predict(
                PredictRequest(
                    patient=patient, complaints=next(complaint_texts), model=str(release)
                )
            )

        client.predict(
            PredictRequest(
                patient=PatientIdentifier(value="demo-0001"),
                complaints="Loads it",
                model=str(release),
            )
        )
        started_at = time.perf_counter()
        predict()
        first_call = time.perf_counter() - started_at
        while fetch_scalar(connection, "SELECT count(*) FROM embedding") < STORED // 2:
            if time.perf_counter() > started_at + 60:
                raise TimeoutError("the first call's embeddings were not stored")
            time.sleep(0.05)

        items = build_event_sequence(
            read_stored_case(connection, "long", next(complaint_texts), now), preprocessor.bins
        ).items
        texts = sorted({item.text for item in items if item.text}, key=len)
        ids = [networks.tokenizer.encode_text(text)[0] for text in texts]
        batches = [
            move_to_device(networks.tokenizer.pad(ids[start : start + BATCH_SIZE]))
            for start in range(0, len(ids), BATCH_SIZE)
        ]
        rows = {text: row for row, text in enumerate(texts, 1)}
        tensors = move_to_device(preprocessor.vocabulary.build_tensors(items, rows))

        @torch.inference_mode()
        def run_pytorch(*, bf16: bool) -> object:
            assert networks.multimodal is not None
            with torch.autocast("cpu", enabled=bf16):
                vectors = torch.cat(
                    [networks.longformer.extract_features(**batch) for batch in batches]
                )
                return networks.multimodal(**tensors, cached=0 * vectors[:1], vectors=vectors)

        print_stderr("Timing")
        peers = {name: partial(run_pytorch, bf16=name == "bf16") for name in ("fp32", "bf16")}
        seconds = time_interleaved({"aida": predict, **peers}, ROUNDS)
    peer = min(peers, key=seconds.__getitem__)
    size = f"{len(items)} events, {len(texts)} texts of {sum(map(len, ids)) // len(ids)} tokens"
    return [
        {
            "case": size,
            "ratio": seconds[peer] / seconds["aida"],
            "peer": peer,
            **{f"{name}_seconds": duration for name, duration in seconds.items()},
            "uncached_seconds": first_call,
        }
    ]
