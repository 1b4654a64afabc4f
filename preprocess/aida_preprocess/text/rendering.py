"""A case as text: the present visit, then its history, newest first.

Any change to what this module writes needs a new `PREPROCESSING_VERSION`, and the old wording
must stay for the releases that were trained on it.
"""

from collections.abc import Iterator
from datetime import timedelta

from aida_core.validation import clean_text
from aida_preprocess.labs.bins import LabBins
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Event, Kind

PREPROCESSING_VERSION = 1

MEASUREMENT_KINDS = (Kind.LAB, Kind.VITAL)
_NO_BINS = LabBins()


def render_present(case: Case, bins: LabBins) -> str:
    """Render the present visit, with all of its vitals and only its abnormal labs."""
    today = (event for event in case.list_present_events() if is_shown(event, bins))
    return _join_sentences(
        ", ".join(filter(None, [None if case.age is None else f"{case.age} years", case.sex])),
        case.specialty,
        case.visit_type,
        case.complaints,
        _add_label("Anamnesis", case.anamnesis),
        _add_label("Examination", case.examination),
        *(render_event(event, bins) for event in today),
    )


def render_history(case: Case, bins: LabBins) -> Iterator[str]:
    """Yield one passage per event, prefixed with its age where that differs from the last."""
    previous = ""
    for event in case.history:
        if not event.present and is_shown(event, bins):
            age, passage = (
                _format_elapsed(case.as_of - event.occurred_at),
                render_event(event, bins),
            )
            yield passage if age == previous else f"{age}: {passage}"
            previous = age


def is_shown(event: Event, bins: LabBins) -> bool:
    if event.kind not in MEASUREMENT_KINDS or (event.present and event.kind is Kind.VITAL):
        return True
    # A textual result has no reference range, so only a flag can exclude it.
    is_textual = event.flag is None and event.value is None and bool(event.text)
    return is_textual or bins.classify_abnormality(event) in ("low", "high", "abnormal")


def render_event(event: Event, bins: LabBins = _NO_BINS) -> str:
    name = event.title or event.code
    match event.kind:
        case Kind.LAB | Kind.VITAL:
            number = None if event.value is None else f"{event.comparator or ''}{event.value:.4g}"
            flag = bins.classify_abnormality(event)
            result = [number, event.unit] if number else [event.text]
            remark = event.text if number else None
            return _join_sentences(
                _join_words(name, *result, None if flag == "normal" else flag), remark
            )
        case Kind.VISIT:
            return _join_sentences(
                _join_words("Visit", event.specialty, event.title),
                event.text,
                _add_label("Anamnesis", event.anamnesis),
                _add_label("Examination", event.examination),
            )
        case Kind.DIAGNOSIS:
            label = "Suspected" if event.provisional else "Diagnosis"
            # Long numeric codes, as SNOMED's are, cost many tokens and say less than the title.
            code = None if event.title and (event.code or "").isdigit() else event.code
            return _join_sentences(_join_words(label, code, event.title), event.text)
        case Kind.REPORT:
            return _join_sentences(_join_words("Report", name), event.text or event.examination)
        case _:
            return _join_sentences(_join_words(event.kind.capitalize(), name), event.text)


def _format_elapsed(elapsed: timedelta) -> str:
    for days, unit in ((730, "years"), (60, "months"), (14, "weeks"), (2, "days")):
        if elapsed.days >= days:
            return f"{elapsed.days // (days // 2)} {unit} ago"
    return "Yesterday" if elapsed.days else "Today"


def _add_label(label: str, text: str | None) -> str | None:
    return f"{label}: {text}" if text else None


def _join_words(*words: str | None) -> str:
    return " ".join(filter(None, words))


def _join_sentences(*parts: str | None) -> str:
    texts = (" ".join(clean_text(part).split()) for part in parts if part)
    return " ".join(text if text[-1] in ".!?" else f"{text}." for text in texts if text)
