"""A base-size Longformer release on a GPU through Triton, beside transformers in this process.

aida is timed from a case's JSON to its scores, over gRPC and with tokenization; transformers gets
ready token ids. The release is trained on synthetic complaints, calibrated on the CPU in fp32, and
must pass its probes on the GPU.
"""

import copy
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from transformers import BertConfig, BertModel, BertTokenizer

from aida_benchmarks import gpu
from aida_benchmarks.harness import use_scratch_home
from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS
from aida_cli.demo.sized_cases import generate_case_of_length
from aida_cli.local import triton
from aida_cli.local.devices import GPU_TRITON_SLOTS
from aida_core import settings
from aida_export.diagnosis.builder import finalize_release, write_model
from aida_model_repository.layout import create_staging_directory, publish
from aida_preprocess.examples import Example
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import Code
from aida_preprocess.state import PreprocessorState
from aida_registry.connections import connect_triton
from aida_release.longformer.runner import TokenIds
from aida_release.manifest import read_manifest
from aida_release.names import ReleaseName
from aida_training.data.plan import make_plan
from aida_training.data.preprocessing import fit_preprocessing
from aida_training.models import Networks, train_networks
from aida_training.options import Options

TRAINING_CASE_COUNT = 1000
EPOCHS = 8


def run() -> list[gpu.Row]:
    with use_scratch_home() as home:
        os.environ["AIDA_DEVICE"] = "gpu"
        (home / "run").mkdir()
        try:
            triton.start()
            return measure_release(*train_release(home), torch.device("cuda", 0))
        finally:
            triton.SERVICE.stop()


def train_release(home: Path) -> tuple[ReleaseName, Networks, PreprocessorState]:
    random, encoder_directory = Random(0), home / "encoder"
    conditions = random.choices(CONDITIONS, k=TRAINING_CASE_COUNT)
    texts = [generate_complaints(condition, random) for condition in conditions]
    examples = [
        Example(str(index), Code("icd-10", condition.code), partial(Case, complaints=text))
        for index, (condition, text) in enumerate(zip(conditions, texts, strict=True))
    ]
    words = sorted(set(re.findall(r"\w+|\S", " ".join(texts).lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    for part in (tokenizer, BertModel(BertConfig())):
        part.save_pretrained(encoder_directory)

    options = Options(
        kind="longformer",
        precision="fp32",
        epochs=EPOCHS,
        max_tokens=max(gpu.LENGTHS),
        encoder=str(encoder_directory),
    )
    plan = make_plan(examples, None, options, stored=False)
    preprocessor = fit_preprocessing(plan)
    networks = train_networks(plan, preprocessor, home / "progress")
    with create_staging_directory(settings.get_repository_directory(), "gpu") as directory:
        write_model(directory, preprocessor, networks)
        finalize_release(directory, plan, preprocessor, synthetic=True, notes={})
        return publish(directory, settings.get_repository_directory()), networks, preprocessor


def measure_release(
    release: ReleaseName, networks: Networks, preprocessor: PreprocessorState, device: torch.device
) -> list[gpu.Row]:
    def encode_case(case: Case) -> TokenIds:
        return np.array(networks.tokenizer.encode(case, preprocessor.bins).ids)

    def generate_case(seed: int, length: int) -> Case:
        return generate_case_of_length(
            length, lambda c: len(encode_case(c)), Random(seed), history=False
        )

    model = networks.longformer.model.to(device)
    peers = {name: copy.deepcopy(model).to(dtype) for name, dtype in gpu.PEER_DTYPES.items()}
    rows = []
    with connect_triton() as client, ThreadPoolExecutor(GPU_TRITON_SLOTS) as pool:
        client.make_ready(
            release, read_manifest(release.get_directory(settings.get_repository_directory()))
        )

        def infer_logits(document: bytes) -> Any:
            return client.infer(release, {"case": document})["logits"][0]

        for case in map(partial(generate_case, 0), gpu.LENGTHS):
            call = partial(infer_logits, case.to_json())
            rows.append(gpu.measure_latency(call, peers, encode_case(case)))

        lengths = gpu.sample_lengths(gpu.REQUEST_COUNT, np.random.default_rng(0))
        cases = [generate_case(seed, length) for seed, length in enumerate(lengths)]
        documents, sequences = [case.to_json() for case in cases], list(map(encode_case, cases))

        def infer_concurrently() -> torch.Tensor:
            return torch.from_numpy(np.stack(list(pool.map(infer_logits, documents))))

        rows.append(gpu.measure_throughput(infer_concurrently, peers, sequences))
        unbatched = torch.from_numpy(np.stack(list(map(infer_logits, documents))))
        rows.append(gpu.measure_agreement(infer_concurrently(), unbatched, model, sequences))
        served_on = client.get_device(release)
    return [row | {"case": f"Triton, {row['case']}", "device": served_on} for row in rows]
