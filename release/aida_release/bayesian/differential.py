"""The `bayesian` kind's one step: from a query to `aida.v1.DifferentialResponse` in JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from aida_preprocess.knowledge.evidence import Evidence, EvidenceReader
from aida_preprocess.knowledge.files import read_knowledge_base
from aida_preprocess.knowledge.inference import Floats, Posterior, Reasoner
from aida_preprocess.knowledge.query import Query, read_query
from aida_preprocess.knowledge.schema import NONE_OF_THESE, KnowledgeBase
from aida_preprocess.schema.codes import ICD10
from aida_release.abstention import Reason
from aida_release.steps.runtimes import Step, Tensors

KNOWLEDGE_FILE = "knowledge.toml"
OBSERVATIONS = "observations"  # The one key of the result that is not a field of the response.
MIN_CAUSE_RATIO = 2  # Of a danger sign's probability in a disease to its `usual` one.
MAX_REASONS = 5
MIN_RATIO = 1.1
"""A finding that moves the odds less than this is neither for nor against."""

Json = dict[str, Any]

_ALL = slice(None)
_TOO_FEW_FINDINGS = Reason.TOO_LITTLE_INFORMATION, "too few findings are known"
_POOR_FIT = (
    Reason.UNLIKE_TRAINING_DATA,
    "the findings fit none of the diseases that this model knows",
)


class Differential:
    def __init__(self, base: KnowledgeBase) -> None:
        self.base, self.reader, self.reasoner = base, EvidenceReader(base), Reasoner(base)

    def __call__(self, query: Query) -> tuple[Floats, Json]:
        """Return the diseases' probabilities in the base's order, and the response.

        An abstention has probabilities too. A stored release's probes are checked against them, so
        a rule that is added later may change the response, but not the probabilities.
        """
        evidence = self.reader.read(query)
        posterior = self.reasoner.compute_posterior(evidence)
        danger_questions = [
            self._build_question(name) for name in self.reader.list_open_danger_signs(evidence)
        ]
        result: Json = {
            "danger_signs": evidence.dangers,
            "danger_questions": danger_questions,
            "outside_probability": posterior.outside,
            "none_of_these": self._build_none_of_these(posterior),
            "ignored_inputs": evidence.unused,
            "notice": self.base.notice,
            OBSERVATIONS: self._list_observations(evidence),
        }
        if abstention := self._check_abstention_rules(evidence, posterior):
            reason, message = abstention
            result["abstention"] = {
                "reason": f"ABSTENTION_REASON_{reason.name}",
                "message": message,
            }
        else:
            result["diseases"] = self._rank_diseases(posterior)
        if question := next(iter(danger_questions), None) or self._choose_question(
            evidence, posterior
        ):
            result["next_question"] = question
        return posterior.probabilities, result

    def _list_observations(self, evidence: Evidence) -> Json:
        """Return what the query asserts, for the gateway's safety rules."""
        base, terms = self.base, list[str]()
        for name, is_present in evidence.states.items():
            if is_present and (finding := base.findings[name]).kind != "family_history":
                if finding.measurement in evidence.values and finding.danger:
                    continue  # The rules apply their own limit to the value.
                # The emergency rules may know a danger sign only by one of its synonyms.
                is_danger = any(base.findings[wider].danger for wider in base.lineages[name])
                terms += [name, *(finding.synonyms if is_danger else ())]
        for name in base.alarms.keys() & evidence.dangers:
            terms += [name, *base.alarms[name].synonyms]
        measurements = self.base.measurements
        return {
            "present": sorted(set(terms)),
            "danger_causes": self._list_danger_causes(evidence),
            "values": [
                {
                    "title": name,
                    "code": measurements[name].loinc or None,
                    "value": value,
                    "unit": measurements[name].unit,
                }
                for name, value in evidence.values.items()
            ],
        }

    def _list_danger_causes(self, evidence: Evidence) -> list[str]:
        """Return the diseases in which one of the present danger signs is unusually frequent."""
        base = self.base
        names = (
            base.alarms[sign].implies if sign in base.alarms else sign for sign in evidence.dangers
        )
        findings = [base.findings[name] for name in names if name]
        return [
            disease
            for disease in base.diseases
            if any(
                finding.chance.get(disease, 0) >= MIN_CAUSE_RATIO * finding.usual
                for finding in findings
            )
        ]

    def _check_abstention_rules(
        self, evidence: Evidence, posterior: Posterior
    ) -> tuple[Reason, str] | None:
        base, precondition = self.base, self.base.settings.only_with
        if precondition and evidence.states.get(precondition) is False:
            return _POOR_FIT
        if precondition and precondition not in evidence.states:
            return Reason.TOO_LITTLE_INFORMATION, (
                f"this model knows only causes of {precondition.replace('_', ' ')},"
                " which is not among the findings that are present"
            )
        # A fever, its length and its height are one finding, and so are one number's limits.
        # Denying the danger signs, which are asked about first, describes no illness.
        known = [
            (finding.measurement or name, is_present)
            for name, is_present in evidence.states.items()
            if not (finding := base.findings[name]).qualifies
            and finding.weight
            and (is_present or not finding.danger)
        ]
        present = {name for name, is_present in known if is_present}
        # Risk factors alone, such as smoking and diabetes, do not indicate an illness.
        has_current_finding = any(
            is_present and not base.findings[name].kind.endswith("history")
            for name, is_present in evidence.states.items()
        )
        if (
            len(dict(known)) < base.settings.min_findings
            or len(present) < base.settings.min_present
            or (base.settings.min_present and not has_current_finding)
        ):
            return _TOO_FEW_FINDINGS
        return None if posterior.outside <= base.settings.max_outside else _POOR_FIT

    def _rank_diseases(self, posterior: Posterior) -> list[Json]:
        reasons = self._explain(posterior, posterior.probabilities, posterior.terms)
        ranking = [
            {
                "name": name,
                "candidate": {
                    "code": disease.code,
                    "system": ICD10 if disease.code else "",
                    "title": disease.title,
                    "probability": probability,
                },
                "overall_probability": probability * (1 - posterior.outside),
                **disease_reasons,
            }
            for (name, disease), probability, disease_reasons in zip(
                self.base.diseases.items(), posterior.probabilities.tolist(), reasons, strict=True
            )
        ]
        return [ranking[index] for index in np.argsort(-posterior.probabilities, kind="stable")]

    def _build_none_of_these(self, posterior: Posterior) -> Json:
        probabilities = np.append(
            posterior.probabilities * (1 - posterior.outside), posterior.outside
        )
        terms = np.column_stack([posterior.terms, posterior.outside_terms])
        return {
            "name": NONE_OF_THESE,
            "candidate": {"title": "None of these", "probability": posterior.outside},
            "overall_probability": posterior.outside,
            **self._explain(posterior, probabilities, terms, slice(-1, None))[0],
        }

    def _explain(
        self, posterior: Posterior, probabilities: Floats, terms: Floats, selected: slice = _ALL
    ) -> list[Json]:
        """List the findings for and against each `selected` hypothesis, a column of `terms`."""
        rows = np.flatnonzero(posterior.signs)
        likelihoods = np.exp(terms[rows])
        # Against the other hypotheses, each as likely as it would be without this finding.
        others = 1 - np.eye(len(probabilities))
        without = probabilities / likelihoods + 1e-300
        ratios = (likelihoods * (without @ others) / ((without * likelihoods) @ others)).T[selected]
        names = [self.reasoner.names[row] for row in rows]
        states = [
            f"FINDING_STATE_{'PRESENT' if sign > 0 else 'ABSENT'}" for sign in posterior.signs[rows]
        ]

        def list_findings(order: list[int], ratio: list[float], sign: int) -> list[Json]:
            return [
                {"name": names[index], "state": states[index], "likelihood_ratio": ratio[index]}
                for index in order[:MAX_REASONS]
                if ratio[index] ** sign >= MIN_RATIO
            ]

        return [
            {
                "findings_for": list_findings(order[::-1], ratio, 1),
                "findings_against": list_findings(order, ratio, -1),
            }
            for order, ratio in zip(
                ratios.argsort().tolist(), np.maximum(ratios.round(3), 0.001).tolist(), strict=True
            )
        ]

    def _choose_question(self, evidence: Evidence, posterior: Posterior) -> Json | None:
        """Ask for the `only_with` finding if it is open, else for the most informative one."""
        if (precondition := self.base.settings.only_with) and precondition not in evidence.closed:
            return self._build_question(precondition)
        best = self.reasoner.select_best_question(posterior, evidence.closed)
        return best and self._build_question(best[0]) | {"information_bits": best[1]}

    def _build_question(self, name: str) -> Json:
        rule = self.base.findings.get(name) or self.base.alarms[name]
        text = rule.question or f"{name.replace('_', ' ').capitalize()}?"
        question = {"name": name, "text": text}
        if rule.measurement:
            unit = self.base.measurements[rule.measurement].unit
            question |= {"measurement": rule.measurement, "unit": unit}
        return question


def open_differential(directory: Path) -> Step:
    differential = Differential(read_knowledge_base(directory / KNOWLEDGE_FILE))

    def run_step(tensors: Mapping[str, NDArray[Any]]) -> Tensors:
        probabilities, result = differential(read_query(tensors["case"].item()))
        return {"probabilities": probabilities, "result": np.array([orjson.dumps(result)], object)}

    return run_step


def build_probe_queries(base: KnowledgeBase, count: int = 5) -> list[str]:
    """Return synthetic JSON queries: an empty one, then typical cases of the first diseases."""
    reasoner = Reasoner(base)
    excluded = {other for finding in base.findings.values() for other in finding.excludes}
    queries: list[Json] = [{}]
    for likelihoods in reasoner.table.T[:-1][: count - 1]:
        ranked_names = [
            reasoner.names[row] for row in np.argsort(reasoner.table.mean(1) - likelihoods)
        ]
        names = [name for name in ranked_names if excluded.isdisjoint(base.lineages[name])][:4]
        findings = [{"name": name, "state": "present"} for name in names]
        queries.append({"demographics": {"age_years": 30}, "findings": findings})
    return [orjson.dumps(query).decode() for query in queries]
