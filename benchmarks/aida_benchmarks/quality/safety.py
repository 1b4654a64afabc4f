"""The safety rules: their CPU time, its growth with the text's length, and their alert rate."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from timeit import Timer
from typing import Any

from aida_history.formats.tabular.rows import normalize_column_name, read_rows
from aida_preprocess.safety.alerts import find_alerts
from aida_preprocess.safety.assertion import remove_unasserted
from aida_preprocess.safety.plausibility import is_ruled_out
from aida_preprocess.safety.rules import SafetyRules, load_rules
from aida_preprocess.schema.cases import MAX_TEXT_LENGTH, Case
from aida_preprocess.schema.codes import ICD10

BUDGET_SECONDS = 0.001
"""For a text of 100 words."""

_NOTES = {
    "English note": "Cough and sore throat since Monday, worse at night. Denies chest pain, "
    "shortness of breath or rash. Mother has asthma. Takes ibuprofen for low back pain. BP 128/82, "
    "pulse 76, temperature 37.4. Throat is red, lungs are clear. Return if fever develops. ",
    "Russian note": "Жалобы на головную боль и слабость в течение недели, боли в коленных суставах "
    "при ходьбе. Тошноты, рвоты нет. АД 150/90, пульс 72. Принимает эналаприл по утрам. ",
    "no trigger": "Cough and sore throat since Monday, worse at night, with a runny nose. ",
}
_PATHOLOGICAL_TEXTS = {
    "triggers": "no ",
    "lists": "denies x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x or ",
    "conditions": "if call ",
    "concepts": "sudden severe chest pain left arm weak blood ",
    "vital signs": "T 104 ",
    "punctuation": ",",
    "one word": "x",
}


def run(cases: Path | None = None, text_columns: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Time the shipped rules, or with `cases` count their alerts on that table's texts."""
    rules = load_rules()
    if cases:
        return [_measure_alert_rate(cases, text_columns or ["complaints"], rules)]
    rows: list[dict[str, Any]] = []
    for name, note in _NOTES.items():
        case = Case(complaints=" ".join(islice(cycle(note.split()), 100)), age=50, sex="male")
        seconds = _time_rules(case, rules, repeat_count=200)
        row = {"case": f"100 words: {name}", "ms": round(seconds * 1e3, 3)}
        rows.append(row | {"ratio": round(BUDGET_SECONDS / seconds, 2), "peer": "1 ms"})
    for name, unit in (_NOTES | _PATHOLOGICAL_TEXTS).items():
        text = unit * MAX_TEXT_LENGTH
        short_seconds, long_seconds = (
            _time_rules(Case(complaints=t, anamnesis=t, examination=t), rules, repeat_count=3)
            for t in (text[: MAX_TEXT_LENGTH // 16], text[:MAX_TEXT_LENGTH])
        )
        row = {
            "case": f"3 x {MAX_TEXT_LENGTH} characters: {name}",
            "ms": round(long_seconds * 1e3, 1),
        }
        ratio = round(16 * short_seconds / long_seconds, 2)
        rows.append(row | {"ratio": ratio, "peer": "16 x the time at 1/16 of the length"})
    return rows


def _time_rules(case: Case, rules: SafetyRules, repeat_count: int) -> float:
    """Return the minimum CPU seconds that all three kinds of rule take on `case`."""

    def apply_rules() -> None:
        find_alerts(case, rules)
        for text in (case.complaints, case.anamnesis, case.examination):
            remove_unasserted(text, rules)
        for code in ("J06.9", "O21.0", "N40"):
            is_ruled_out(ICD10, code, case.age, case.sex, rules)

    return min(Timer(apply_rules, timer=time.process_time).repeat(repeat_count, 1))


def _measure_alert_rate(path: Path, columns: Sequence[str], rules: SafetyRules) -> dict[str, Any]:
    keys = [normalize_column_name(column) for column in columns]
    counts: Counter[str] = Counter()
    counts_by_rule: Counter[str] = Counter()
    for _, row in read_rows(path, keys):
        texts = [row.get(key) or "" for key in keys]
        alerts = find_alerts(Case(complaints="\n\n".join(texts)), rules)
        counts_by_rule.update(alert.rule for alert in alerts)
        counts.update(
            rows=1,
            alerted=bool(alerts),
            characters=sum(map(len, texts)),
            retained=sum(len(remove_unasserted(text, rules)) for text in texts),
        )
    return {
        "case": path.name,
        "rows": counts["rows"],
        "alert_rate": round(counts["alerted"] / max(counts["rows"], 1), 4),
        "removed_fraction": round(
            (counts["characters"] - counts["retained"]) / max(counts["characters"], 1), 4
        ),
        "alerts_by_rule": dict(counts_by_rule.most_common()),
    }
