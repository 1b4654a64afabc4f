from aida_evaluation.bayesian.metrics import Outcome, summarize_differentials
from aida_history.datasets.finding_tables import FindingColumns, read_finding_table
from aida_preprocess.knowledge.files import read_knowledge_base
from aida_release.bayesian.differential import Differential
from aida_training.bayesian.learning import fit_knowledge_base
from support import require_public_data


def test_the_defaults_keep_the_leaks_out_and_learn_a_calibrated_base():
    path, columns = (
        require_public_data("fever-manila") / "patients.csv",
        FindingColumns("clinical_diag"),
    )
    cases = read_finding_table(path, read_knowledge_base(), columns, learn_new=True).cases
    base = fit_knowledge_base(read_knowledge_base(), cases[::2], alone=True).base
    leaks = ("inidiag", "findiag", "dengue", "lept", "bc")
    assert not [name for name in base.findings if name.startswith(leaks)]
    model, tested = Differential(base), read_finding_table(path, base, columns).cases[1::2]
    outcomes = [
        Outcome.from_case(base, case, model(case.restrict_query(base))[0], False) for case in tested
    ]
    figures = summarize_differentials(list(base.diseases), outcomes)
    # Loose bounds: half the cases teach, and the mixed "others" are classes here.
    assert figures["hit3"] > 0.75
    assert figures["calibration_error"] < 0.08
