"""Write a release directory from a trained model, calibrating the files that are served."""

import shutil
from dataclasses import asdict
from datetime import UTC, datetime
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aida_core.errors import InvalidInputError
from aida_core.progress import track_progress, track_stage
from aida_export.diagnosis.blending import fit_blend
from aida_export.diagnosis.calibration import ScoredCase, choose_policy, mark_correct_predictions
from aida_export.diagnosis.local_ensemble import Pipeline, stack_outputs
from aida_export.diagnosis.precision import PrecisionComparison, compare_precisions
from aida_export.diagnosis.ranks import fit_ranks
from aida_export.probes import build_probe_cases
from aida_preprocess.examples import Example
from aida_preprocess.safety.screening import screen_case
from aida_preprocess.state import PreprocessorState
from aida_release.abstention import Scores
from aida_release.arrays import save_arrays
from aida_release.kinds import CHECKPOINT_DIRECTORY, Precision
from aida_release.manifest import MANIFEST, Manifest, Probe, TrainingRecord, compute_checksums
from aida_release.steps.prepare import LEXICAL, PREPARE, SHAPE
from aida_release.steps.runtimes import Tensors, get_external_data_path
from aida_release.steps.score import open_score
from aida_training.data.plan import Plan
from aida_training.data.preprocessing import sample_evenly
from aida_training.lexical.fitting import fit_lexical

if TYPE_CHECKING:  # A lexical release needs no torch.
    from aida_training.models import Networks

RANGE_SAMPLES = 256


def write_model(directory: Path, fitted: PreprocessorState, networks: "Networks | None") -> None:
    (directory / PREPARE).mkdir(exist_ok=True)
    fitted.save(directory / PREPARE)
    if networks is None:
        return
    from aida_export import onnx_graph

    networks.tokenizer.save(directory / PREPARE)
    if networks.multimodal:
        save_arrays(directory / SHAPE, {"text_width": networks.multimodal.text.in_features})
        onnx_graph.export_text_encoder(networks.longformer, directory / "encoder" / "model.onnx")
        onnx_graph.export_multimodal(networks.multimodal, directory / "network" / "model.onnx")
        return
    onnx_graph.export_longformer(networks.longformer, directory / "network" / "model.onnx")
    for part in filter(None, (networks.longformer.model, networks.source_tokenizer)):
        onnx_graph.save_checkpoint(part, directory / CHECKPOINT_DIRECTORY)


def finalize_release(
    directory: Path,
    plan: Plan,
    fitted: PreprocessorState,
    *,
    synthetic: bool,
    notes: TrainingRecord,
) -> Manifest:
    """Add the lexical model to what `write_model` wrote, then calibrate at serving precision."""
    options, splits = plan.options, plan.splits
    lexical = fit_lexical(plan, fitted)
    save_arrays(directory / LEXICAL, lexical.arrays)
    with track_stage("Loading the exported model"):
        pipeline = Pipeline(directory, options.kind, lexical.tuning_outputs)
    tuning = pipeline.run_tuning(plan, "Tuning")
    if options.precision == "fp16":
        tuning, notes["fp16"] = _use_fp16(directory, plan, pipeline, tuning)
    elif "int8" in options.model_kind.precisions and options.precision != "fp32":
        tuning, notes["int8"] = _try_int8(directory, plan, pipeline, tuning)
    notes["blend"] = _fit_scoring(directory, plan, pipeline, stack_outputs(tuning))

    score = open_score(directory, options.kind)

    def score_outputs(outputs: list[Tensors]) -> list[Scores]:
        return [Scores.from_tensors(tensors | score(tensors)) for tensors in outputs]

    def add_screenings(all_scores: list[Scores], examples: list[Example]) -> list[ScoredCase]:
        return [
            ScoredCase(scores, screen_case(example.read(), plan.rules, example.asserted_case)[1])
            for scores, example in zip(
                all_scores, track_progress(examples, "Screening"), strict=True
            )
        ]

    tuned = score_outputs(tuning)
    calibrated = score_outputs(pipeline.run(plan, splits.calibration, "Calibrating"))
    policy = choose_policy(
        plan, add_screenings(tuned, splits.tuning), add_screenings(calibrated, splits.calibration)
    )
    cases = build_probe_cases(policy.classes)
    probes = zip(cases, score_outputs([pipeline(case) for case in cases]), strict=True)
    with track_stage("Computing checksums"):
        file_checksums = compute_checksums(directory)
    encoder = notes.get("parent") or "/".join(Path(options.encoder).parts[-2:])
    manifest = Manifest(
        kind=options.kind,
        created_at=datetime.now(UTC),
        synthetic=synthetic,
        precision=pipeline.precision,
        max_tokens=options.max_tokens if options.model_kind.network_input == "tokens" else 0,
        window_days=options.window_days,
        required_inputs=plan.inputs.required,
        used_inputs=plan.inputs.used,
        synonyms=options.synonyms,
        **policy._asdict(),
        safety_rules=plan.rules.digest,
        text_encoder=_hash_text_encoder(file_checksums)
        if options.model_kind.network_input == "events"
        else None,
        length_deciles=[
            int(value)
            for value in np.quantile([value.length for value in tuned], np.linspace(0, 1, 11))
        ],
        training={
            **notes,
            "options": asdict(options) | {"encoder": encoder},
            "seen": asdict(plan.provenance),
            "cases": {name: len(getattr(splits, name)) for name in splits._fields[:3]},
            "test_from": splits.test_from,
            "tuning_hit1": mark_correct_predictions(
                plan, [scores.rank_classes(1)[0] for scores in tuned], splits.tuning
            ).mean(),
        },
        probes=[
            Probe(
                case=case.to_json().decode(), probabilities=scores.probabilities.round(6).tolist()
            )
            for case, scores in probes
        ],
        checksums=file_checksums,
    )
    (directory / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
    return manifest


def _use_fp16(
    directory: Path, plan: Plan, pipeline: Pipeline, fp32_outputs: list[Tensors]
) -> tuple[list[Tensors], dict[str, float]]:
    from aida_export.half_precision import (
        convert_to_fp16,  # Its imports are slow, and seldom needed.
    )

    with track_stage("Converting to fp16"):
        for path in list(directory.glob("*/model.onnx")):
            convert_to_fp16(path)
    converted_outputs, comparison = _evaluate_precision("fp16", plan, pipeline, fp32_outputs)
    return converted_outputs, comparison._asdict()


def _try_int8(
    directory: Path, plan: Plan, pipeline: Pipeline, fp32_outputs: list[Tensors]
) -> tuple[list[Tensors], dict[str, float]]:
    """Keep the network in int8 if accuracy is preserved or int8 was requested."""
    from aida_export.quantization import quantize  # Slow to import.

    network_directory = directory / "network"
    fp32_directory = network_directory.rename(directory / "fp32")
    samples = sample_evenly(plan.splits.train, RANGE_SAMPLES)
    with track_stage("Quantizing"):
        inputs = (pipeline.prepare(plan.read_case(sample)) for sample in samples)
        quantize(fp32_directory / "model.onnx", network_directory / "model.onnx", inputs)
    converted_outputs, comparison = _evaluate_precision("int8", plan, pipeline, fp32_outputs)
    if comparison.acceptable or plan.options.precision == "int8":
        shutil.rmtree(fp32_directory)
        return converted_outputs, comparison._asdict()
    shutil.rmtree(network_directory)
    fp32_directory.rename(network_directory)
    pipeline.load_networks("fp32")
    return fp32_outputs, comparison._asdict()


def _evaluate_precision(
    precision: Precision, plan: Plan, pipeline: Pipeline, fp32_outputs: list[Tensors]
) -> tuple[list[Tensors], PrecisionComparison]:
    """Load the `precision` networks and compare their tuning outputs with `fp32_outputs`."""
    with track_stage(f"Loading the {precision} network"):
        pipeline.load_networks(precision)
    converted_outputs = pipeline.run_tuning(plan, f"Tuning in {precision}")
    if not all(np.isfinite(tensors["logits"]).all() for tensors in converted_outputs):
        raise InvalidInputError(f"--precision: this network overflows in {precision}; use fp32")
    labels = plan.encode_labels(plan.splits.tuning)
    blend = fit_blend(
        stack_outputs(converted_outputs), plan.mark_correct_classes(plan.splits.tuning)
    )
    probabilities = (
        blend.compute_probabilities(stack_outputs(outputs))
        for outputs in (fp32_outputs, converted_outputs)
    )
    return converted_outputs, compare_precisions(
        next(probabilities), next(probabilities), labels, plan.options.target_accuracy
    )


def _fit_scoring(
    directory: Path, plan: Plan, pipeline: Pipeline, tuning: Tensors
) -> dict[str, float]:
    blend = fit_blend(tuning, plan.mark_correct_classes(plan.splits.tuning))
    blend.save(directory)
    probabilities = blend.compute_probabilities(tuning)
    predictions = probabilities.argmax(axis=1)
    distances = np.zeros(len(predictions))
    if "features" in tuning:
        from aida_export.diagnosis.density import (  # Slow to import.
            MAX_ROWS,
            fit_density,
            fit_projection,
        )

        sample = sample_evenly(plan.splits.train, MAX_ROWS)
        features = stack_outputs(pipeline.run(plan, sample, "Mapping the training cases"))[
            "features"
        ]
        with track_stage("Fitting the density"):
            project = fit_projection(features, [example.patient for example in sample])
            density = fit_density(project(features), plan.encode_labels(sample), len(plan.classes))
        project.save(directory)
        density.save(directory)
        distances = density.compute_distance(project(tuning["features"]), predictions)
    correct = mark_correct_predictions(plan, predictions, plan.splits.tuning)
    fit_ranks(1 - probabilities.max(axis=1), distances, correct).save(directory)
    return asdict(blend)


def _hash_text_encoder(file_checksums: dict[str, str]) -> str:
    """Hash the text encoder's files. Releases with the same hash share cached embeddings."""
    model_path = Path("encoder/model.onnx")
    parts = (model_path.as_posix(), f"{PREPARE}/tokenizer.json", f"{PREPARE}/rules.json")
    # Two encoders with external data can differ in that file alone.
    data_checksum = file_checksums.get(get_external_data_path(model_path).as_posix(), "")
    joined = "".join(file_checksums[part] for part in parts) + data_checksum
    return blake2b(joined.encode(), digest_size=8).hexdigest()
