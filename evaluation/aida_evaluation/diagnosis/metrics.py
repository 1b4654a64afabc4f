"""Metrics of a release on labelled cases. hit@k includes abstained cases."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aida_evaluation.diagnosis.results import Result
from aida_preprocess.schema.demographics import AGE_BANDS, get_age_band
from aida_release.intervals import compute_difference_interval, compute_wilson_interval
from aida_release.manifest import Manifest
from aida_release.shortlist import MAX_CODES
from aida_release.synonyms import Synonyms
from aida_release.threshold import Outcomes

CURVE_POINTS = 100

_STRICT = Synonyms([])


def summarize(results: Sequence[Result], manifest: Manifest) -> dict[str, Any]:
    synonyms = Synonyms(manifest.synonyms)
    by_age = _summarize_by(results, lambda result: get_age_band(result.age), synonyms)
    answered = [result for result in results if result.abstention is None]
    by_history = _summarize_by(
        results, lambda item: "returning" if item.is_returning else "first", _STRICT
    )
    return {
        **compute_overall_metrics(results, manifest),
        "returning": by_history.get("returning"),
        "first_visit": by_history.get("first"),
        "with_synonyms": compute_headline_metrics(results, synonyms) if manifest.synonyms else None,
        "abstentions": Counter(
            result.abstention.name.lower() for result in results if result.abstention
        ),
        "alert_rate": float(np.mean([result.has_alert for result in results])),
        "baseline": _compare_with_model(results, "baseline"),
        "network_alone": _compare_with_model(results, "network") if results[0].network else None,
        "risk_coverage": {
            "huq_rde": _compute_risk_coverage(results, [result.uncertainty for result in results]),
            "softmax": _compute_risk_coverage(
                results, [1 - result.probability for result in results]
            ),
        },
        "reliability": _compute_reliability(results),
        "by_code": _summarize_by(results, lambda result: result.example.code.code, synonyms),
        "by_predicted_code": _summarize_by(answered, lambda result: result.top[0].code, synonyms),
        "by_sex": _summarize_by(results, lambda result: result.sex, synonyms),
        "by_age": {band: by_age[band] for band in AGE_BANDS if band in by_age},
        "doctors": _compare_with_doctors(
            [result for result in results if result.example.doctor], synonyms
        ),
    }


def compute_overall_metrics(results: Sequence[Result], manifest: Manifest) -> dict[str, Any]:
    """Return the headline metrics and those of the shortlists."""
    overall = compute_headline_metrics(results)
    shortlists = _summarize_shortlists(results, Synonyms(manifest.synonyms))
    return overall | shortlists | {"intervals": overall["intervals"] | shortlists["intervals"]}


def list_missed_targets(figures: dict[str, Any], target: float) -> list[dict[str, Any]]:
    """List the groups in `figures` whose selective accuracy is below `target`."""
    groups = {
        "all answers": figures["with_synonyms"] or figures,
        **figures["by_sex"],
        **{f"age {band}": group for band, group in figures["by_age"].items()},
        **{f"answers of {code}": group for code, group in figures["by_predicted_code"].items()},
    }
    if figures["shortlists"]:
        groups["shortlists"] = figures["shortlists"]
    return [
        {
            "group": name,
            "answered": round(group["cases"] * group["coverage"]),
            "selective_accuracy": group["selective_accuracy"],
            "beyond_chance": group["intervals"]["selective_accuracy"][1] < target,
        }
        for name, group in groups.items()
        if group["selective_accuracy"] is not None and group["selective_accuracy"] < target
    ]


def compute_hits(
    results: Sequence[Result], k: int, model: str = "top", synonyms: Synonyms = _STRICT
) -> list[bool]:
    return [
        any(
            synonyms.agree(code, result.example.correct_codes)
            for code in getattr(result, model)[:k]
        )
        for result in results
    ]


def list_patients(results: Sequence[Result]) -> list[str]:
    return [result.example.patient for result in results]


def compute_headline_metrics(
    results: Sequence[Result], synonyms: Synonyms = _STRICT
) -> dict[str, Any]:
    answered = [result for result in results if result.abstention is None]
    estimates = {
        "hit1": compute_wilson_interval(
            compute_hits(results, 1, synonyms=synonyms), list_patients(results)
        ),
        "hit3": compute_wilson_interval(
            compute_hits(results, 3, synonyms=synonyms), list_patients(results)
        ),
        "coverage": compute_wilson_interval(
            [result.abstention is None for result in results], list_patients(results)
        ),
    }
    if answered:
        correct = compute_hits(answered, 1, synonyms=synonyms)
        estimates["selective_accuracy"] = compute_wilson_interval(correct, list_patients(answered))
    return {
        "cases": len(results),
        "selective_accuracy": None,
        **{name: estimate.value for name, estimate in estimates.items()},
        "intervals": {name: [estimate.low, estimate.high] for name, estimate in estimates.items()},
    }


def _summarize_shortlists(results: Sequence[Result], synonyms: Synonyms) -> dict[str, Any]:
    """`shortlist_coverage` counts single codes too; `shortlist_accuracy` is of the lists alone."""
    listed = [result for result in results if result.shortlist]
    is_covered = [result.abstention is None or bool(result.shortlist) for result in results]
    coverage = compute_wilson_interval(is_covered, list_patients(results))
    figures: dict[str, Any] = {
        "shortlist_coverage": coverage.value,
        "shortlist_accuracy": None,
        "shortlists": None,
        "intervals": {"shortlist_coverage": coverage[1:]},
    }
    if listed:
        accuracy = compute_wilson_interval(
            compute_hits(listed, MAX_CODES, "shortlist", synonyms), list_patients(listed)
        )
        figures["shortlist_accuracy"] = accuracy.value
        figures["intervals"]["shortlist_accuracy"] = accuracy[1:]
        figures["shortlists"] = {
            "cases": len(results),
            "coverage": len(listed) / len(results),
            "selective_accuracy": accuracy.value,
            "mean_size": float(np.mean([len(result.shortlist) for result in listed])),
            "intervals": {"selective_accuracy": accuracy[1:]},
        }
    return figures


def _compare_with_model(results: Sequence[Result], model: str) -> dict[str, Any]:
    """Return the hit rates of `model`, and the release's paired difference from them."""
    figures: dict[str, Any] = {}
    for k in (1, 3):
        baseline_hits = compute_hits(results, k, model)
        figures[f"hit{k}"] = float(np.mean(baseline_hits))
        figures[f"lead{k}"] = compute_difference_interval(
            compute_hits(results, k), baseline_hits, list_patients(results)
        )._asdict()
    return figures


def _compute_risk_coverage(results: Sequence[Result], uncertainty: list[float]) -> dict[str, Any]:
    risks = Outcomes(np.array(uncertainty), np.array(compute_hits(results, 1))).compute_risks()
    counts = np.unique(np.ceil(np.linspace(0, len(risks), CURVE_POINTS + 1)[1:]).astype(int))
    points = np.column_stack([counts / len(risks), risks[counts - 1]]).round(4)
    return {"area": float(risks.mean()), "points": points.tolist()}


def _compute_reliability(results: Sequence[Result]) -> dict[str, Any]:
    confidences, correct = (
        np.array([result.probability for result in results]),
        np.array(compute_hits(results, 1)),
    )
    bin_indices = np.minimum((confidences * 10).astype(int), 9)
    bins = [
        (
            float(confidences[bin_indices == index].mean()),
            float(correct[bin_indices == index].mean()),
            int(count),
        )
        for index, count in zip(*np.unique(bin_indices, return_counts=True), strict=True)
    ]
    return {
        "error": sum(abs(p - accuracy) * n for p, accuracy, n in bins) / len(results),
        "bins": bins,
    }


def _summarize_by(
    results: Sequence[Result], key: Callable[[Result], str | None], synonyms: Synonyms
) -> dict[str, Any]:
    groups = defaultdict(list)
    for result in results:
        if name := key(result):
            groups[name].append(result)
    return {name: compute_headline_metrics(groups[name], synonyms) for name in sorted(groups)}


def _compare_with_doctors(results: Sequence[Result], synonyms: Synonyms) -> dict[str, Any] | None:
    """Compare doctor and model accuracy: overall, on agreements and on disagreements."""
    if not results:
        return None
    table = {}
    triples = [
        (result.example.doctor or result.example.code, result.top[0], result.example.correct_codes)
        for result in results
    ]
    for match_mode, is_right in (("exact", _STRICT.agree), ("with_synonyms", synonyms.agree)):
        doctor, model, agree = np.array(
            [(is_right(d, truth), is_right(m, truth), is_right(m, [d])) for d, m, truth in triples],
            np.bool_,
        ).T
        subsets = {"all": np.ones_like(agree), "agree": agree, "differ": ~agree}
        table[match_mode] = {
            "accuracy": {
                name: {
                    "cases": int(mask.sum()),
                    "doctor": doctor[mask].mean(),
                    "model": model[mask].mean(),
                }
                for name, mask in subsets.items()
                if mask.any()
            },
            "right": {
                "both": (doctor & model).mean(),
                "doctor_only": (doctor & ~model).mean(),
                "model_only": (~doctor & model).mean(),
                "neither": (~doctor & ~model).mean(),
            },
        }
    return table
