"""`aida differential`. It needs only the client's dependencies."""

import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from uuid import uuid4

from aida_cli.gateway_client import (
    SEXES,
    connect_gateway,
    convert_response_to_dict,
    get_request_fields,
    require_utf8,
)
from aida_cli.output import format_probability, print_result
from aida_cli.stated_findings import (
    parse_checklist_answer,
    parse_days,
    parse_finding_list,
    parse_finding_options,
    parse_question_answer,
)
from aida_client import (
    Client,
    DifferentialRequest,
    DifferentialResponse,
    Finding,
    FindingState,
    InvalidArgumentError,
)
from aida_client.v1.differential_pb2 import NextQuestion, RankedDisease, WeighedFinding
from aida_core import settings
from aida_core.errors import InvalidInputError
from aida_core.terminal import print_stderr

_FIELD = re.compile(r"findings[\[.](\d+)]?(?:\.(?:name|severity|duration_days|value))?")

LocatedFindings = list[tuple[str, Finding]]
"""Pairs of an input location and the finding given there."""


def run_differential(arguments: Namespace) -> None:
    if arguments.ask and arguments.request_id:
        raise InvalidInputError("--request-id: names one call, and --ask makes several")
    is_interactive = sys.stdin.isatty() and not (arguments.json or arguments.request_id)
    should_interview = is_interactive if arguments.ask is None else arguments.ask
    today = datetime.now(settings.get_time_zone()).date().isoformat()
    with require_utf8():
        request = DifferentialRequest(
            date=today if arguments.date is None else arguments.date,
            region=arguments.region,
            **get_request_fields(arguments),
        )
        findings = list(parse_finding_options(arguments))
    if should_interview:  # Or `aida monitor` would count each step as a visit.
        request.encounter_id = request.encounter_id or f"interview-{uuid4()}"
    with connect_gateway() as client:
        consultation = Consultation(client, request, findings)
        if should_interview:
            with suppress(EOFError):
                consultation.run_interview()
    response = consultation.response
    print_result(
        arguments,
        convert_response_to_dict(response),
        describe_differential(response, consultation.locations, arguments.top),
    )


class Consultation:
    """What the gateway has accepted so far, and its latest response."""

    def __init__(
        self, client: Client, request: DifferentialRequest, findings: LocatedFindings
    ) -> None:
        self._client, self._request, self.locations = client, request, list[str]()
        self._earlier: list[tuple[DifferentialRequest, list[str]]] = []  # Before each answer.
        self._submit_findings(findings)

    def run_interview(self) -> None:
        """Prompt until no question remains. Raise `EOFError` if the user quits."""
        demographics = self._request.demographics
        needs_age, needs_sex = not demographics.HasField("age_years"), not demographics.sex
        print_stderr("Answer y, n, or ? if you don't know; back undoes an answer, and q ends.")
        print_stderr("Add findings at any time after a +, as in +stiff neck, SpO2 88.")
        if not self._request.HasField("patient") or self._request.first_visit:
            if needs_age:
                self._prompt_until_valid("Age in years?", self._add_age)
            if needs_sex:
                self._prompt_until_valid("Sex? [f/m/other]", self._add_sex)
        if not self.locations:
            example = "fever for 5 days, headache, no cough, temp 102 F"
            self._prompt_until_valid(
                f"What does the patient have? (such as: {example})", self._add_list
            )
        while self.response.HasField("next_question"):
            ranking = ", ".join(
                f"{hypothesis.candidate.title} {format_probability(hypothesis.overall_probability)}"
                for hypothesis in _rank_hypotheses(self.response, 3)
            )
            for line in filter(None, (*_describe_dangers(self.response), ranking)):
                print_stderr(f"  {line}")
            if checklist := list(self.response.danger_questions):
                lines = (f"{number:4}. {item.text}" for number, item in enumerate(checklist, 1))
                prompt = "Which apply? [their numbers, such as 2 5; n for none; ? if not checked]"
                self._prompt_until_valid(
                    "\n".join(["Danger signs:", *lines, prompt]),
                    partial(self._add_answer, partial(parse_checklist_answer, checklist)),
                )
                continue
            question = self.response.next_question
            value = f", or the value in {question.unit or 'points'}" if question.measurement else ""
            self._prompt_until_valid(
                f"{question.text} [y/n/?{value}]",
                partial(self._add_answer, partial(_parse_answer, question)),
            )

    def _prompt_until_valid(self, question: str, handle_answer: Callable[[str], None]) -> None:
        """Prompt with `question` until `handle_answer` accepts the input."""
        while True:
            print_stderr(question)
            if (answer := input().strip()).lower() in ("q", "quit"):
                raise EOFError
            try:
                with require_utf8():
                    return handle_answer(answer)
            except InvalidInputError as error:
                print_stderr(f"  Not taken: {error}")

    def _add_age(self, answer: str) -> None:
        if answer not in ("", "?"):
            days = parse_days(answer) or parse_days(f"{answer} years")
            if days is None or days > 1000 * 365:
                raise InvalidInputError("give years, or such as 6 months")
            self._submit_findings([], demographics={"age_years": int(days / 365)})

    def _add_sex(self, answer: str) -> None:
        if answer not in ("", "?"):
            if answer.lower() not in ("female", "male", "other", *SEXES):
                raise InvalidInputError("answer f, m, other or ?")
            self._submit_findings([], demographics={"sex": SEXES[answer[0].lower()]})

    def _add_list(self, answer: str) -> None:
        self._submit_findings(list(parse_finding_list(answer)))

    def _add_answer(self, parse: Callable[[str], LocatedFindings], answer: str) -> None:
        if answer.lower() == "back":
            if not self._earlier:
                raise InvalidInputError("there is no answer to undo")
            self._request, self.locations = self._earlier.pop()
            self._submit_findings([])
            return
        previous_state = self._request, self.locations
        if answer.startswith("+"):
            self._add_list(answer)
        else:
            self._submit_findings(parse(answer))
        self._earlier.append(previous_state)

    def _submit_findings(
        self, findings: LocatedFindings, demographics: dict[str, int] | None = None
    ) -> None:
        """Resend the request with `findings` added. The state is unchanged if it is rejected."""
        request = DifferentialRequest()
        request.MergeFrom(self._request)
        request.findings.extend(finding for _, finding in findings)
        for name, value in (demographics or {}).items():
            setattr(request.demographics, name, value)
        locations = self.locations + [location for location, _ in findings]
        try:
            self.response = self._client.differential(request)
        except InvalidArgumentError as error:
            raise InvalidInputError(_replace_field_paths(str(error), locations)) from None
        self._request, self.locations = request, locations


def _parse_answer(question: NextQuestion, answer: str) -> LocatedFindings:
    return [(f"the answer on {question.name}", parse_question_answer(question, answer))]


def _rank_hypotheses(response: DifferentialResponse, disease_count: int) -> list[RankedDisease]:
    """Return the first `disease_count` diseases with "none of these" at its rank among them."""
    if not response.diseases:
        return []
    hypotheses = [*response.diseases[:disease_count], response.none_of_these]
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.overall_probability)


def describe_differential(response: DifferentialResponse, locations: list[str], top: int) -> str:
    lines = _describe_dangers(response)
    if response.HasField("abstention"):
        lines.append(f"No ranking: {response.abstention.message}.")
    for disease in _rank_hypotheses(response, top):
        label = f"{disease.candidate.code} {disease.candidate.title}".strip()
        lines.append(f"{format_probability(disease.overall_probability):>4}  {label}")
        evidence = {"for": disease.findings_for, "against": disease.findings_against}
        lines += [
            f"        {side}: {_format_findings(findings)}"
            for side, findings in evidence.items()
            if findings
        ]
    if response.HasField("agrees_with_doctor"):
        verb = "agrees" if response.agrees_with_doctor else "disagrees"
        lines.append(f"It {verb} with the doctor.")
    if unchecked := ", ".join(question.name for question in response.danger_questions):
        lines.append(f"Danger signs not checked: {unchecked.replace('_', ' ')}.")
    if response.HasField("next_question"):
        lines.append(f"Ask next: {response.next_question.text} ({response.next_question.name})")
    if response.ignored_inputs:
        lines.append(
            f"Not used: {_replace_field_paths(', '.join(response.ignored_inputs), locations)}"
        )
    synthetic = ", learned from synthetic patients" if response.synthetic else ""
    return "\n".join([*filter(None, lines), f"[{response.release}{synthetic}. {response.notice}]"])


def _replace_field_paths(text: str, locations: list[str]) -> str:
    """Replace the request's finding indexes in `text` with the user's input `locations`."""
    return _FIELD.sub(
        lambda field: locations[int(field[1])], text.removeprefix("INVALID_ARGUMENT: ")
    )


def _describe_dangers(response: DifferentialResponse) -> list[str]:
    signs = ", ".join(response.danger_signs).replace("_", " ")
    lines = [f"DANGER SIGNS: {signs}. See to these first, whatever the ranking."] if signs else []
    emergencies = (alert for alert in response.alerts if alert.rule != "danger_sign")
    return lines + [f"ALERT: {alert.message}" for alert in emergencies]


def _format_findings(findings: Iterable[WeighedFinding]) -> str:
    absent = FindingState.FINDING_STATE_ABSENT
    return ", ".join(
        f"{'no ' * (finding.state == absent)}{finding.name.replace('_', ' ')}"
        for finding in findings
    )
