import numpy as np
import pytest
import torch

from aida_history.datasets.case_tables import Columns, read_cases
from aida_training.data.plan import make_plan
from aida_training.data.preprocessing import fit_preprocessing
from aida_training.longformer.conversion import (
    build_case_tokenizer,
    convert_to_longformer,
    load_encoder,
)
from aida_training.longformer.distillation import compute_teacher_probabilities
from aida_training.longformer.network import FastLongformer
from aida_training.options import Options


def test_teacher_probabilities_cover_only_the_teachers_codes(tiny_encoder, case_table, tmp_path):
    examples = read_cases(case_table, Columns())[:100]
    options = Options(kind="longformer", encoder=str(tmp_path))
    plan = make_plan(examples, None, options, stored=False)
    fitted, codes = fit_preprocessing(plan), [class_code.code for class_code in plan.classes]
    source, source_tokenizer = load_encoder(str(tiny_encoder))
    tokenizer = build_case_tokenizer(source_tokenizer, 512)
    teacher = convert_to_longformer(source, tokenizer.rules, ["other", *codes[:0:-1]]).eval()
    torch.nn.init.normal_(teacher.classifier.out_proj.weight, std=0.5)
    teacher.save_pretrained(tmp_path)
    student = convert_to_longformer(
        teacher.longformer, build_case_tokenizer(source_tokenizer, 16).rules, codes
    ).eval()

    probabilities, labels = (
        compute_teacher_probabilities(student, source_tokenizer, plan, fitted),
        plan.encode_labels(plan.splits.train),
    )
    assert not probabilities[:, 0].any() and not probabilities[labels == 0].any()
    for index in np.flatnonzero(labels)[:10]:
        ids = torch.tensor([tokenizer.encode(plan.splits.train[index].read(), fitted.bins).ids])
        with torch.no_grad():
            teacher_logits = FastLongformer(teacher)(ids, torch.ones_like(ids))[0][0]
        assert probabilities[index, :0:-1] == pytest.approx(
            teacher_logits.softmax(0)[1:].numpy(), abs=0.01
        )
    ids = ids[:, :16]
    student_logits, teacher_logits = (
        FastLongformer(model)(ids, torch.ones_like(ids))[0][0] for model in (student, teacher)
    )
    torch.testing.assert_close(student_logits[1:], teacher_logits[1:].flip(0))
