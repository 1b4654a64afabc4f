import numpy as np
import pytest

from aida_preprocess.class_features import ClassFeatures
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.codes import ICD10, Code
from aida_preprocess.schema.events import Kind
from support import NOW, build_history_event


def test_recurrence_terms_worked_out_by_hand():
    classes = [Code(ICD10, code) for code in ("E11", "E14", "E66", "I10", "J06")]
    history = [
        build_history_event(Kind.DIAGNOSIS, 30, system=f"{ICD10}-cm", code="E11.9"),
        build_history_event(Kind.DIAGNOSIS, 60, system=ICD10, code="I10"),
        build_history_event(Kind.DIAGNOSIS, 90, system=ICD10, code="I10"),
        build_history_event(Kind.DIAGNOSIS, 95, system="urn:ward", code="J06"),
        build_history_event(Kind.LAB, 100, system=ICD10, code="J06"),
    ]
    features = ClassFeatures(classes, np.full(5, 0.2))
    assert features.compute_recurrence(Case(as_of=NOW, history=history)) == pytest.approx(
        np.array(
            [
                [1, 0, 0, 1, 0],
                [np.exp(-1), 0, 0, np.exp(-2), 0],
                [1, 0, 0, 0, 0],
                [np.log(2), 0, 0, np.log(3), 0],
                [1, 1, 1, 1, 0],
                [1, 1, 0, 1, 0],
            ]
        )
    )
