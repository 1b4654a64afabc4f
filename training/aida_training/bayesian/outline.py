"""Selection of a learned base's diseases and findings, and of their initial parameters."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aida_core.errors import InvalidInputError
from aida_preprocess.knowledge.labelled_cases import LabelledCase
from aida_preprocess.knowledge.names import build_name_key, make_slug
from aida_preprocess.knowledge.query import Answer
from aida_preprocess.knowledge.schema import (
    Disease,
    Finding,
    KnowledgeBase,
    Measurement,
    Region,
    Settings,
)
from aida_preprocess.schema.codes import ICD10, Code, lookup_icd10_title, normalize_icd10_code

MIN_CASES = 5
"""The minimum number of cases for learning a disease, finding, region or threshold."""

TAIL_FRACTIONS = (1 / 3, 1 / 7, 1 / 20)
"""A measurement gets thresholds at these lower and upper tail fractions."""

DEFAULT_PROBABILITY = 0.2
QUARTERS = {f"quarter_{n + 1}": [3 * n + 1, 3 * n + 2, 3 * n + 3] for n in range(4)}
_UNLINKED: dict[str, Any] = dict.fromkeys(["implies", "from_days", "from_severity"])


def build_initial_base(
    base: KnowledgeBase, cases: Sequence[LabelledCase], *, alone: bool
) -> tuple[KnowledgeBase, set[str]]:
    """Return the initial base, and the names of its findings that are learnable from `cases`."""
    answers = defaultdict(list)
    for case in cases:
        for answer in case.query.findings:
            if answer.state != "unknown":
                answers[base.finding_names.get(answer.name) or answer.name].append(answer)
    recorded = {
        name: finding_answers
        for name, finding_answers in answers.items()
        if len(finding_answers) >= MIN_CASES
    }
    learnable = {name for name in base.findings if _is_recorded(name, base, recorded)}
    findings, measurements = dict(base.findings), dict(base.measurements)
    if alone:
        findings = _reset_findings(base, learnable)
        rules = (*findings.values(), *base.alarms.values())
        needed = recorded.keys() | {rule.measurement for rule in rules}
        measurements = {name: entry for name, entry in measurements.items() if name in needed}
    for name in learnable & findings.keys():
        if findings[name].implies not in learnable:
            findings[name] = _remove_parent_link(name, base, findings[name], alone)
    for name, observations in recorded.items():
        if observations[0].value is None:
            new_findings = {} if name in findings else {name: _build_binary_finding(name, base)}
        elif alone or name not in measurements:
            values = [answer.value for answer in observations if answer.value is not None]
            measurement = measurements.setdefault(
                name, _infer_measurement(values, observations[0].unit)
            )
            kinds = [
                finding.kind for finding in base.findings.values() if finding.measurement == name
            ]
            kind = kinds[0] if kinds else "sign"
            cuts = _generate_threshold_rules(name, values, measurement.unit)
            new_findings = {
                cut: Finding(kind=kind, usual=DEFAULT_PROBABILITY, **rule) for cut, rule in cuts
            }
        else:
            continue
        findings |= new_findings
        learnable |= new_findings.keys()
    if not learnable & findings.keys():
        raise InvalidInputError(f"no finding is recorded in {MIN_CASES} cases")
    diseases = _select_diseases(base, [case.label for case in cases], alone)
    regions = {} if alone else dict(base.regions)
    for key, count in Counter(make_slug(case.query.region) for case in cases).items():
        known = {build_name_key(region) for region in regions}
        is_new = build_name_key(key) not in known and (alone or not base.region_names.get(key))
        regions |= {key: Region()} if key and count >= MIN_CASES and is_new else {}
    fields = {name: getattr(base, name) for name in KnowledgeBase.model_fields}
    if alone:
        settings = Settings(tempering=1.0, correlation=0.0)
        fields |= {"settings": settings, "seasons": QUARTERS, "groups": {}}
    unlinked = _UNLINKED | {"before_age": None}
    fields["alarms"] = {
        name: alarm if alarm.implies in (None, *findings) else alarm.model_copy(update=unlinked)
        for name, alarm in base.alarms.items()
    }
    parts = {"diseases": diseases, "findings": findings, "measurements": measurements}
    return KnowledgeBase.model_validate(
        fields | parts | {"regions": regions}
    ), learnable & findings.keys()


def _is_recorded(name: str, base: KnowledgeBase, recorded: dict[str, list[Answer]]) -> bool:
    finding = base.findings[name]
    subject = next(
        ancestor for ancestor in base.lineages[name] if not base.findings[ancestor].qualifies
    )
    qualified = sum(
        bool(finding.from_days and answer.duration_days is not None)
        or bool(finding.from_severity and answer.severity)
        for answer in recorded.get(subject, ())
    )
    return name in recorded or finding.measurement in recorded or qualified >= MIN_CASES


def _reset_findings(base: KnowledgeBase, learnable: set[str]) -> dict[str, Finding]:
    """Reset the findings' parameters. Unobserved danger signs stay, with weight 0."""
    kept = {
        name
        for name, finding in base.findings.items()
        if finding.danger or (name in learnable and not finding.measurement)
    }
    kept |= {base.findings[name].implies or "" for name in kept if base.findings[name].qualifies}
    blank: dict[str, Any] = {
        "usual": DEFAULT_PROBABILITY,
        "outside": None,
        "chance": {},
        "group": None,
    }
    return {
        name: finding.model_copy(
            update=blank
            | {
                "weight": float(name in learnable),
                "implies": finding.implies if finding.implies in kept else None,
                "excludes": [other for other in finding.excludes if other in kept],
            }
        )
        for name, finding in base.findings.items()
        if name in kept
    }


def _build_binary_finding(name: str, base: KnowledgeBase) -> Finding:
    if known := base.findings.get(name):
        return Finding(
            usual=DEFAULT_PROBABILITY, **known.model_dump(include={"question", "kind", "synonyms"})
        )
    return Finding(question=f"{_format_name(name).capitalize()}?", usual=DEFAULT_PROBABILITY)


def _remove_parent_link(name: str, base: KnowledgeBase, finding: Finding, alone: bool) -> Finding:
    """Unlink `finding` from a parent that no case records, making its probabilities marginal."""
    if not finding.implies:
        return finding
    lineage = [] if alone else [base.findings[ancestor] for ancestor in base.lineages[name]]
    probabilities = {
        disease: math.prod(entry.chance.get(disease, entry.usual) for entry in lineage)
        for disease in base.diseases
    }
    parameters = {
        "chance": probabilities,
        "usual": float(np.mean([*probabilities.values()])),
        "outside": None,
    }
    # Black stools are no longer reported as bleeding, so they must be reported themselves.
    unlinked = _UNLINKED | {
        "danger": any(base.findings[ancestor].danger for ancestor in base.lineages[name])
    }
    return finding.model_copy(update=unlinked | ({} if alone else parameters))


def _infer_measurement(values: list[float], unit: str) -> Measurement:
    """Bound the plausible range by a power of ten well beyond any of `values`."""
    bound = 10.0 ** math.ceil(math.log10(2 * max(*map(abs, values), 1)))
    return Measurement(unit=unit, plausible=(-bound if min(values) < 0 else 0, bound))


def _generate_threshold_rules(
    name: str, values: list[float], unit: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield nested low and high threshold rules at the `TAIL_FRACTIONS` of `values`."""
    array, low = np.array(values), None
    for side, template in (("below", "under {}"), ("at_least", "{} or more")):
        parent, size = None, len(array)
        for tail in TAIL_FRACTIONS:
            quantile = np.quantile(array, tail if side == "below" else 1 - tail)
            # If many cases tie, as at a score's maximum, the threshold is the next value.
            next_value = array[array > quantile].min(initial=array.max())
            limit = float(f"{quantile if side == 'below' else next_value:.3g}")
            count = int(((array < limit) == (side == "below")).sum())
            if min(count, size - count) < MIN_CASES:
                continue
            cut = f"{name}_{side}_{limit:g}".replace(".", "p").replace("-", "minus")
            question = (
                f"Is the {_format_name(name)} {template.format(f'{limit:g} {unit}'.strip())}?"
            )
            rule = {"question": question, "measurement": name, side: limit, "implies": parent}
            yield (
                cut,
                rule | {"excludes": [low] if low and side == "at_least" and not parent else []},
            )
            parent, size, low = cut, count, low or (cut if side == "below" else None)


def _select_diseases(base: KnowledgeBase, labels: list[str], alone: bool) -> dict[str, Disease]:
    diseases = {} if alone else dict(base.diseases)
    labels_by_key = defaultdict(list)
    for label in labels:
        # With `alone`, a code keeps the site's level of detail.
        known = base.disease_names.get(label) if alone else base.find_disease(label)
        labels_by_key[known or build_name_key(normalize_icd10_code(label) or label)].append(label)
    prior = min(disease.prior for disease in base.diseases.values())
    for key, variants in labels_by_key.items():
        if len(variants) < MIN_CASES or key in diseases:
            continue
        if named := base.diseases.get(key):
            names = named.model_dump(include={"title", "code", "synonyms", "also_codes"})
            diseases[key] = Disease(prior=prior, **names)
            continue
        label = Counter(variants).most_common(1)[0][0]
        code = normalize_icd10_code(label) or ""
        title = f"{lookup_icd10_title(Code(ICD10, code))} ({code})".strip() if code else label
        diseases[make_slug(code or label) or key] = Disease(title=title, code=code, prior=prior)
    if len(diseases) < 2:
        raise InvalidInputError(f"learning needs two diseases with {MIN_CASES} cases each")
    return diseases


def _format_name(name: str) -> str:
    return name.replace("_", " ")
