"""Write a release directory from a knowledge base."""

from datetime import UTC, datetime
from pathlib import Path

import tomli_w

from aida_preprocess.knowledge.files import read_knowledge_base
from aida_preprocess.knowledge.schema import KnowledgeBase
from aida_preprocess.schema.codes import ICD10
from aida_release.bayesian.differential import (
    KNOWLEDGE_FILE,
    build_probe_queries,
    open_differential,
)
from aida_release.manifest import BaseManifest, Label, Probe, TrainingRecord, compute_checksums
from aida_release.steps.forecast import build_case_tensors


def write_bayesian(
    directory: Path, base: KnowledgeBase, *, synthetic: bool, notes: TrainingRecord
) -> BaseManifest:
    write_base(base, directory / KNOWLEDGE_FILE)
    base, step = read_knowledge_base(directory / KNOWLEDGE_FILE), open_differential(directory)
    diseases = base.diseases.values()
    manifest = BaseManifest(
        kind="bayesian",
        created_at=datetime.now(UTC),
        synthetic=synthetic,
        precision="fp32",
        used_inputs=frozenset(["age", "sex"]),
        classes=[
            Label(system=ICD10 if disease.code else "", code=disease.code, title=disease.title)
            for disease in diseases
        ],
        synonyms=_build_synonym_groups(base),
        training={"title": base.title, "notice": base.notice, **notes},
        probes=[
            Probe(
                case=query,
                probabilities=step(build_case_tensors(query.encode()))["probabilities"]
                .round(6)
                .tolist(),
            )
            for query in build_probe_queries(base)
        ],
        checksums=compute_checksums(directory),
    )
    manifest.write(directory)
    return manifest


def write_base(base: KnowledgeBase, path: Path) -> None:
    document = {"format": base.format} | base.model_dump(mode="json", exclude_defaults=True)
    # Include defaults, so that changing them later cannot change this release's output.
    document["settings"] = base.settings.model_dump(exclude_none=True)
    path.write_text(tomli_w.dumps(document), "utf-8")


def _build_synonym_groups(base: KnowledgeBase) -> list[list[str]]:
    """Group each disease's codes, such as A90 for dengue. An ambiguous code joins one group."""
    groups = (
        [disease.code, *(code for code in disease.also_codes if base.find_disease(code) == name)]
        for name, disease in base.diseases.items()
        if disease.code
    )
    return [group for group in groups if len(group) > 1]
