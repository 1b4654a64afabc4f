"""Knowledge distillation: a teacher's class probabilities and classifier head."""

from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from numpy.typing import NDArray
from transformers import LongformerForSequenceClassification

from aida_core.progress import track_progress, track_stage
from aida_preprocess.state import PreprocessorState
from aida_training.data.plan import Plan
from aida_training.longformer.conversion import build_case_tokenizer
from aida_training.longformer.network import FastLongformer
from aida_training.loop import get_accelerator, make_autocast, move_to_device

_CHUNK_SIZE = 128
_BATCH_TOKENS = 1024


def compute_teacher_probabilities(
    student: Any, source_tokenizer: Any, plan: Plan, fitted: PreprocessorState
) -> NDArray[np.float16]:
    """Return the teacher's probabilities of the student's classes, one row per training case.

    The row is zero if the teacher lacks the case's code. A student with all of the teacher's
    layers, such as one with a shorter context, also receives the teacher's classifier head.
    """
    with track_stage("Loading the teacher"):
        teacher: Any = LongformerForSequenceClassification.from_pretrained(plan.options.encoder)
    teacher_columns = {code: column for column, code in teacher.config.id2label.items()}
    columns = np.array([teacher_columns.get(class_code.code, -1) for class_code in plan.classes])
    is_known = columns >= 0
    if student.config.num_hidden_layers == teacher.config.num_hidden_layers:
        student.classifier.dense.load_state_dict(teacher.classifier.dense.state_dict())
        for name, weight in student.classifier.out_proj.named_parameters():
            weight.data[is_known] = getattr(teacher.classifier.out_proj, name).data[
                columns[is_known]
            ]

    probabilities = _run_teacher(teacher, source_tokenizer, plan, fitted)[:, columns]
    return probabilities * is_known * is_known[plan.encode_labels(plan.splits.train), None]  # type: ignore[no-any-return]


@torch.no_grad()
def _run_teacher(
    teacher: Any, source_tokenizer: Any, plan: Plan, fitted: PreprocessorState
) -> NDArray[Any]:
    """Run `teacher` at its full context length, with the cases sharded across processes."""
    accelerator_state, train, config = get_accelerator(), plan.splits.train, teacher.config
    max_tokens = config.max_position_embeddings - config.pad_token_id - 1
    tokenizer = build_case_tokenizer(source_tokenizer, max_tokens)
    network = FastLongformer(teacher).to(accelerator_state.device).eval()
    starts = range(0, len(train), _CHUNK_SIZE)[
        accelerator_state.process_index :: accelerator_state.num_processes
    ]
    chunks = []
    for start in track_progress(starts, "Running the teacher"):
        cases = train[start : start + _CHUNK_SIZE]
        rows = [tokenizer.encode(plan.read_case(example), fitted.bins).ids for example in cases]
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        chunk = np.zeros((len(rows), config.num_labels), np.float16)
        while order:
            size = max(1, _BATCH_TOKENS // len(rows[order[0]]))  # Minimizes padding.
            batch, order = order[:size], order[size:]
            with make_autocast(accelerator_state.device):
                logits, _ = network(
                    **move_to_device(tokenizer.pad([rows[index] for index in batch]))
                )
            chunk[batch] = logits.float().softmax(dim=1).cpu().numpy()
        chunks.append((start, chunk))
    return np.concatenate([chunk for _, chunk in sorted(gather_object(chunks))])
