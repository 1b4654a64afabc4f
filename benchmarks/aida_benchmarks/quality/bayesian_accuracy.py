"""The `bayesian` kind on febrile admissions in Manila (Saito et al., PLoS NTD 2022)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from aida_core.errors import InvalidInputError
from aida_evaluation.bayesian.metrics import Outcome, summarize_differentials
from aida_history.datasets.finding_tables import FindingColumns, read_finding_table
from aida_history.formats.tabular.rows import read_rows
from aida_preprocess.knowledge.files import read_knowledge_base
from aida_preprocess.knowledge.labelled_cases import LabelledCase
from aida_preprocess.knowledge.query import Answer
from aida_preprocess.knowledge.schema import NONE_OF_THESE, KnowledgeBase
from aida_release.bayesian.differential import Differential
from aida_release.intervals import compute_difference_interval
from aida_training.bayesian.learning import fit_knowledge_base

LABEL = "clinical_diag"
LEAKS = ("inidiag", "findiag", "dengue_*", "lept_*", "bc")
OUTSIDE = (
    "Others (infectious)",
    "Others (non-infectious)",
    "Unknown",
    "Bacteremia",
    "Endocarditis",
)
LABEL_CORRECTIONS = {"Uppper respiratory infection": "Upper respiratory infection"}
UNITS = {"hb": "hb (g/L)", "hct": "hct (L/L)", "crp": "crp (mg/dL)"}
COLUMN_NAMES = {
    "dus": "fever days",
    "cough/sputum": "cough",
    "Bloody diarrhea (mucus)": "bloody diarrhoea",
    "confusion/coma": "confusion",
    "joint pain/myalgia]": "muscle pain",
    "Water diarrhea": "watery diarrhoea",
    "Vomiting/nausea": "vomiting",
    "pr": "pulse",
    "bt": "temperature",
    "uncon": "unconsciousness",
    "ane": "pallor",
    "icte": "jaundice",
    "conju": "conjunctival suffusion",
    "rale": "crackles",
    "mur": "heart murmur",
    "abdten": "abdominal tenderness",
    "hepa": "enlarged liver",
    "splen": "enlarged spleen",
    "cvan": "kidney tenderness",
    "lymphade": "swollen nodes",
    "joint": "joint swelling",
    "calften": "calf pain",
    "neckstiff": "stiff neck",
    "crea": "creatinine",
}
"""The shipped base's names for the columns that its synonyms miss, from the data's dictionary."""

FOLDS = 5
TARGET_ACCURACY_FRACTION = 0.9
"""Questions are counted until top-1 accuracy reaches this fraction of that with all answers."""

INTERVIEW_STRIDE = 3  # Every third case is interviewed.
METRIC_NAMES = ("cases", "hit1", "hit3", "precision", "recall", "calibration_error", "coverage")

Row = dict[str, Any]
Trials = list[tuple[Differential, LabelledCase]]


def run(data: Path) -> list[Row]:
    path, base = data / "patients.csv", read_knowledge_base()
    header = list(next(read_rows(path, [LABEL]))[1])
    examined = [key for key in header[header.index("sbp") :] if key != "clinicaldiag"]
    # The data dictionary does not define sex code 1, so only a learned base can use that column.
    native_columns = FindingColumns(
        LABEL, LEAKS, ["*"], UNITS | {"sex": "sex 1"}, LABEL_CORRECTIONS
    )
    mapped_columns = FindingColumns(
        LABEL, LEAKS, names=UNITS | COLUMN_NAMES, labels=LABEL_CORRECTIONS
    )

    def read(columns: FindingColumns, ignored: Sequence[str]) -> list[LabelledCase]:
        return read_finding_table(path, base, replace(columns, ignored=ignored)).cases

    learned, trials = _evaluate_learned_base("bayesian", base, read(native_columns, LEAKS))
    shipped, shared = _evaluate_shipped_base("bayesian, shipped", base, read(mapped_columns, LEAKS))
    return [
        learned,
        _evaluate_learned_base(
            "bayesian, with none of these", base, read(native_columns, LEAKS), learn_outside=True
        )[0],
        _evaluate_learned_base("bayesian, history only", base, read(native_columns, examined))[0],
        _evaluate_learned_base("bayesian, updated", base, read(mapped_columns, LEAKS), alone=False)[
            0
        ],
        shipped,
        _evaluate_shipped_base(
            "bayesian, shipped, history only", base, read(mapped_columns, examined)
        )[0],
        _measure_question_efficiency("bayesian, questions", trials[::INTERVIEW_STRIDE]),
        _measure_question_efficiency("bayesian, shipped, questions", shared[::INTERVIEW_STRIDE]),
    ]


def _evaluate_shipped_base(
    name: str, base: KnowledgeBase, cases: list[LabelledCase]
) -> tuple[Row, Trials]:
    model = Differential(base)
    trials = [(model, case) for case in cases if base.find_disease(case.label)]
    outcomes = _compute_outcomes(trials)
    row = _compute_metrics(base, outcomes)
    # An easier test: the diseases that this hospital never names are taken out of the ranking.
    named = np.isin(list(base.diseases), [outcome.truth for outcome in outcomes])
    narrowed = [
        outcome._replace(probabilities=outcome.probabilities * named) for outcome in outcomes
    ]
    row["hit3_among_shared"] = _compute_metrics(base, narrowed)["hit3"]
    labels = [case.label for _, case in trials]
    prior_hit3 = sum(sorted(map(labels.count, set(labels)))[-3:]) / len(labels)
    outside = [(model, case) for case in cases if case.label in OUTSIDE]
    rest = {"baseline_hit3": prior_hit3, **_measure_outside_detection(trials, outside)}
    return {"case": name, "ratio": row["hit3"] / prior_hit3, **row, **rest}, trials


def _evaluate_learned_base(
    name: str,
    base: KnowledgeBase,
    cases: list[LabelledCase],
    *,
    alone: bool = True,
    learn_outside: bool = False,
) -> tuple[Row, Trials]:
    """Cross-validate. With `learn_outside`, the other folds' outside patients are trained on."""
    outside_cases = [replace(case, label=NONE_OF_THESE) for case in cases if case.label in OUTSIDE]
    Random(0).shuffle(outside_cases)
    inside = [case for case in cases if case.label not in OUTSIDE]
    labels = np.array([case.label for case in inside])
    features = _build_features(inside)
    trials: Trials = []
    outside: Trials = []
    peers: dict[str, list[bool]] = {"default": [], "tuned": []}
    splits = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(features, labels)
    for fold, (train, test) in enumerate(splits):
        # Sorted, so that every fold's base has its diseases in one order.
        training_cases = sorted((inside[index] for index in train), key=lambda case: case.label)
        if learn_outside:
            training_cases += [
                case for index, case in enumerate(outside_cases) if index % FOLDS != fold
            ]
        model = Differential(fit_knowledge_base(base, training_cases, alone=alone).base)
        trials += [(model, inside[index]) for index in test]
        outside += [
            (model, case)
            for case in (outside_cases[fold::FOLDS] if learn_outside else outside_cases)
        ]
        steps = SimpleImputer(strategy="median"), StandardScaler(), LogisticRegression(max_iter=500)
        untuned, grid = make_pipeline(*steps), {"logisticregression__C": [0.01, 0.03, 0.1, 0.3]}
        tuned = GridSearchCV(untuned, grid, scoring="neg_log_loss", cv=3)
        for hits, peer in zip(peers.values(), (untuned, tuned), strict=True):
            scores = peer.fit(features[train], labels[train]).predict_proba(features[test])
            hits += (
                (peer.classes_[np.argsort(-scores)[:, :3]] == labels[test, None]).any(1).tolist()
            )
    if len({tuple(fold_model.base.diseases) for fold_model, _ in trials}) > 1:
        raise InvalidInputError("the folds learned different diseases: one has too few cases")
    outcomes, names = _compute_outcomes(trials), np.array(list(model.base.diseases))
    model_hits = [
        outcome.truth in names[np.argsort(-outcome.probabilities)[:3]] for outcome in outcomes
    ]
    best = max(peers.values(), key=sum)
    gain = compute_difference_interval(
        model_hits, best, [str(index) for index in range(len(model_hits))]
    )
    return {
        "case": name,
        "ratio": sum(model_hits) / sum(best),
        **_compute_metrics(model.base, outcomes),
        "baseline_hit3": float(np.mean(best)),
        **{f"logistic_{kind}_hit3": float(np.mean(hits)) for kind, hits in peers.items()},
        "lead_low": gain.low,
        "lead_high": gain.high,
        **_measure_outside_detection(trials, outside),
        "supervised_outside_auroc": _measure_supervised_auroc(cases),
    }, trials


def _build_features(cases: list[LabelledCase]) -> Any:
    """Vectorize the same inputs for logistic regression."""
    rows = [
        {
            finding.name: float(
                next(
                    item
                    for item in (finding.value, finding.duration_days, finding.state == "present")
                    if item is not None
                )
            )
            for finding in case.query.findings
        }
        | {"age": case.query.demographics.age_years}
        for case in cases
    ]
    blank = {name: np.nan for row in rows for name in row}
    return DictVectorizer(sparse=False).fit_transform([blank | row for row in rows])


def _compute_outcomes(trials: Trials) -> list[Outcome]:
    outcomes = []
    for model, case in trials:
        probabilities, result = model(case.query)
        outcomes.append(Outcome.from_case(model.base, case, probabilities, "abstention" in result))
    return outcomes


def _measure_outside_detection(inside: Trials, outside: Trials) -> Row:
    """Compare the abstentions on patients with a known disease and on the others."""
    results = [model(case.query)[1] for model, case in inside + outside]
    is_outside = np.arange(len(results)) >= len(inside)
    abstained = np.array(["abstention" in result for result in results])
    scores = [result["outside_probability"] for result in results]
    inside_rate, outside_rate = abstained[~is_outside].mean(), abstained[is_outside].mean()
    return {
        "inside_abstention": float(inside_rate),
        "outside_abstention": float(outside_rate),
        "abstention_ratio": float(outside_rate / inside_rate) if inside_rate else None,
        "outside_auroc": float(roc_auc_score(is_outside, scores)),
    }


def _measure_supervised_auroc(cases: list[LabelledCase]) -> float:
    """Cross-validate a classifier that, unlike the base, is shown the outside patients."""
    classifier = make_pipeline(
        SimpleImputer(strategy="median"), StandardScaler(), LogisticRegression(C=0.03, max_iter=500)
    )
    is_outside = [case.label in OUTSIDE for case in cases]
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    scores = cross_val_score(
        classifier, _build_features(cases), is_outside, scoring="roc_auc", cv=folds
    )
    return float(scores.mean())


def _compute_metrics(base: KnowledgeBase, outcomes: list[Outcome]) -> Row:
    figures = summarize_differentials(list(base.diseases), outcomes)
    return {name: figures[name] for name in (*METRIC_NAMES, "selective_accuracy")}


def _measure_question_efficiency(name: str, trials: Trials) -> Row:
    """Both interviews start from the age, and ask only what the record can answer."""
    random = Random(0)
    target = (
        TARGET_ACCURACY_FRACTION
        * _compute_metrics(trials[0][0].base, _compute_outcomes(trials))["hit1"]
    )
    chosen = _count_steps(trials, target, lambda best, _: best)
    random_steps = _count_steps(trials, target, lambda _, remaining: random.choice(remaining))
    row = {
        "cases": len(trials),
        "hit1": target,
        "chosen_steps": chosen,
        "random_steps": random_steps,
    }
    return {"case": name, "ratio": random_steps / max(chosen, 1), **row}


def _count_steps(
    trials: Trials, target: float, select_column: Callable[[str, list[str]], str]
) -> int:
    """A step is one column of the record: a question about a number is answered with the number."""
    answers_by_trial: list[list[Answer]] = [[] for _ in trials]
    max_steps = max(len(case.query.findings) for _, case in trials)
    for step in range(max_steps):
        correct_count = 0
        for (model, case), answers in zip(trials, answers_by_trial, strict=True):
            base = model.base
            evidence = model.reader.read(case.query.model_copy(update={"findings": answers}))
            belief = model.reasoner.compute_posterior(evidence)
            correct_count += list(base.diseases)[
                belief.probabilities.argmax()
            ] == base.find_disease(case.label)
            asked = {answer.name for answer in answers}
            remaining = {item.name: item for item in case.query.findings if item.name not in asked}
            columns = {name: finding.measurement or name for name, finding in base.findings.items()}
            closed = evidence.closed | {
                n for n, column in columns.items() if column not in remaining
            }
            if remaining:
                best = model.reasoner.select_best_question(belief, closed)
                answers.append(
                    remaining[
                        select_column(
                            columns[best[0]] if best else next(iter(remaining)), [*remaining]
                        )
                    ]
                )
        if correct_count >= target * len(trials):
            return step
    return max_steps
