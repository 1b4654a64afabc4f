import pytest
import torch

from aida_core.errors import InvalidInputError
from aida_preprocess.next_visit.concepts import Concept, Grouping
from aida_preprocess.next_visit.trajectories import build_course
from aida_preprocess.schema.codes import ICD10
from aida_training.next_visit.fitting import fit_next_visit
from aida_training.next_visit.network import NextVisit
from aida_training.next_visit.skip_gram import pretrain_embedding
from aida_training.next_visit.transfer import VisitModel
from aida_training.next_visit.vocabulary import fit_vocabulary
from synthetic_visits import (
    generate_cohort,
    make_patient_record,
    make_visit_events,
    train_next_visit_model,
)


def test_a_vocabulary_keeps_only_what_three_patients_share():
    indices = fit_vocabulary(generate_cohort(30).train, Grouping()).concept_indices
    assert {concept.code for concept in indices} == {"J06.9", "J18.9", "I10", "amoxicillin"}


def test_too_few_patients_are_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="needs 20 training"):
        fit_next_visit(generate_cohort(10), Grouping(), 0, tmp_path)


def test_skip_gram_embeds_codes_with_the_same_context_similarly(tmp_path):
    visits = [("A01", "B01"), ("A02", "B01"), ("C01", "D01"), ("C02", "D01")] * 3
    courses = [
        build_course(make_patient_record("p", make_visit_events(9, *codes)), Grouping())
        for codes in visits
    ]
    vocabulary = fit_vocabulary(courses, Grouping())
    torch.manual_seed(0)
    embedding = NextVisit(vocabulary).embedding
    pretrain_embedding(embedding, courses, vocabulary, 0, tmp_path)
    rows = {
        concept.code: embedding.weight[n + 1] for concept, n in vocabulary.concept_indices.items()
    }
    alike, unlike = (torch.cosine_similarity(rows["A01"], rows[c], dim=0) for c in ("A02", "C01"))
    assert alike > unlike + 0.2


def test_transfer_follows_each_code_to_its_new_index(tmp_path):
    train_next_visit_model().save(tmp_path)
    source = VisitModel.load(tmp_path)
    vocabulary = fit_vocabulary(
        generate_cohort(30, system="local").train, Grouping(), source.vocabulary
    )
    model = VisitModel(vocabulary, NextVisit(vocabulary))
    model.copy_weights_from(source)
    assert Concept("diagnosis", "local", "I10") in vocabulary.concept_indices
    target_row, source_row = (
        m.vocabulary.concept_indices["diagnosis", ICD10, "I10"] for m in (model, source)
    )
    target_network, source_network = model.network, source.network
    assert target_row != source_row
    assert torch.equal(
        target_network.embedding.weight[target_row + 1],
        source_network.embedding.weight[source_row + 1],
    )
    assert torch.equal(
        target_network.codes.weight[target_row], source_network.codes.weight[source_row]
    )
    assert torch.equal(target_network.gru.weight_hh_l1, source_network.gru.weight_hh_l1)


def test_only_a_next_visit_release_can_be_started_from(tmp_path):
    with pytest.raises(InvalidInputError, match="--start-from"):
        VisitModel.load(tmp_path)
