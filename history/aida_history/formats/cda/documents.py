"""CDA R2 and C-CDA documents as records."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import orjson

from aida_core.errors import InvalidInputError
from aida_history.formats.cda import header
from aida_history.formats.cda.entries import (
    NO_INFORMATION,
    OTHER_SUBJECT,
    WITHDRAWN,
    Context,
    read_entry,
)
from aida_history.formats.cda.narrative import Narrative, read_plain_body, render
from aida_history.formats.cda.sections import VISIT_FIELDS, Role, classify_section
from aida_history.formats.cda.values import Period, read_author_time, read_concept
from aida_history.formats.cda.xml import (
    ABSENT,
    Element,
    find_child,
    find_children,
    format_location,
    get_attribute,
    get_code,
    get_template_ids,
    parse,
)
from aida_history.formats.times import Span
from aida_history.formats.values import normalize_title, split_text
from aida_history.records import RESULT_DELAY, Identifier, Part, Record, Rejected, Site, Skipped
from aida_preprocess.schema.events import Event, Kind

_REPORT_FIELDS = {Role.FINDINGS: "examination", Role.IMPRESSION: "text"}


def convert(document: bytes, site: Site) -> list[Part]:
    """Return the patient, one record with all events, and the skipped or rejected parts.

    It never raises on invalid input. A document-level error gives a single `Rejected`.
    """
    identifiers: list[Identifier] = []
    try:
        root = parse(document)
        identifiers = header.read_patient_identifiers(root, site)
        subject = identifiers[0]
        written = header.read_document_time(root, site.zone)
        record = header.build_document_record(root, subject, written)
        replaced = [
            (format_location(element), retraction)
            for element, retraction in header.build_retractions(root, record)
        ]
        try:
            visit = header.read_visit(root, record, written, site.zone)
        except InvalidInputError as error:
            # Without the visit, nothing would keep its diagnoses from being seen during it.
            raise InvalidInputError(f"encompassingEncounter/{error}") from None
        if find_child(root, "component/*") is ABSENT:
            raise InvalidInputError("component: the document has no body")
    except InvalidInputError as error:
        return [("line 1", Rejected.from_identifiers(str(error), identifiers))]

    body = _Body(subject, imaging="22.1.5" in get_template_ids(root) or get_code(root) == "18748-4")
    patient = format_location(find_child(root, "recordTarget"))
    try:
        body.parts.append((patient, header.build_person_record(root, identifiers, written, site)))
    except InvalidInputError as error:
        body.parts.append((patient, Rejected.from_identifiers(str(error), identifiers)))
    context = Context(site.zone, Narrative(root, len(document)), written, visit)
    body.read(root, context)
    record.events = _deduplicate(body.events)
    _estimate_known_times(record, context.labs_without_author, written)
    return [*body.parts, *replaced, (format_location(root), record)]


def _estimate_known_times(record: Record, labs: list[Event], written: Span) -> None:
    """Apply the store's rule for results with no known time, with `written` as their receipt.

    `Record.estimate_known_at` would also delay the document's other labs and its diagnoses.
    """
    record.digest  # noqa: B018  # Computed and cached first: like the store's, it omits estimates.
    for lab in labs:
        lab.known_at = max(lab.known_at, min(written.last, lab.known_at + RESULT_DELAY))


def _deduplicate(events: list[Event]) -> list[Event]:
    """A document may list one fact in two sections, and rank it in only one of them."""
    unique: dict[bytes, Event] = {}
    for event in events:
        first = unique.setdefault(orjson.dumps(replace(event, rank=None)), event)
        first.rank = min(filter(None, (first.rank, event.rank)), default=None)
    return list(unique.values())


@dataclass
class _Body:
    """Collects a document's events and its skipped or rejected parts."""

    subject: Identifier
    imaging: bool
    events: list[Event] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    visit_texts: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @contextmanager
    def catch_invalid_input(self, element: Element) -> Iterator[None]:
        try:
            yield
        except InvalidInputError as error:
            self.parts.append((format_location(element), Rejected(str(error), self.subject)))

    def read(self, root: Element, context: Context) -> None:
        for section in find_children(root, "component/structuredBody/component/section"):
            self._read_section(section, context)
        for unstructured in find_children(root, "component/nonXMLBody"):
            with self.catch_invalid_input(unstructured):
                if text := read_plain_body(find_child(unstructured, "text")):
                    self._add_text(root, text, context)
                else:
                    self._skip(unstructured, "body that is not plain text")
        if context.visit:
            self._add_visit(context.visit, context)

    def _skip(self, element: Element, reason: str) -> None:
        self.parts.append((format_location(element), Skipped(reason)))

    def _read_section(self, section: Element, context: Context) -> None:
        role = classify_section(section, context.role)
        if role is Role.PAYERS:
            return self._skip(section, "insurance section")
        if find_child(section, "subject") is not ABSENT and role is not Role.FAMILY:
            return self._skip(section, OTHER_SUBJECT.reason)
        narrative = find_child(section, "text")
        full_text = render(narrative)
        written = read_author_time(section, context.zone) or context.authored
        context = replace(context, role=role, narrated=bool(full_text), authored=written)
        start_index = len(self.events)
        covered_rows, derived = self._read_entries(section, context)
        titles = {event.title for event in self.events[start_index:] if role not in VISIT_FIELDS}
        lines = (render(narrative, covered_rows) if covered_rows else full_text).split("\n")
        text = "" if derived else "\n".join(line for line in lines if line not in titles)
        # A section with a `nullFlavor` must still have a text, such as "No information".
        if not full_text or (section.get("nullFlavor") and len(full_text) < 80):
            self._skip(section, "section with no text of its own")
        elif text:
            with self.catch_invalid_input(section):
                self._add_text(section, text, context)
        else:
            self._skip(section, "section text that its entries repeat")
        for subsection in find_children(section, "component/section"):
            self._read_section(subsection, context)
        return None

    def _read_entries(self, section: Element, context: Context) -> tuple[set[Element], bool]:
        """Convert the entries. Return the narrative rows they cover, and whether that is all."""
        covered_rows: set[Element] = set()
        derived = []
        for entry in find_children(section, "entry"):
            if section.get("nullFlavor") or entry.get("nullFlavor"):
                self.parts.append((format_location(entry), NO_INFORMATION))
                continue
            is_covered = True
            for act, outcome in read_entry(entry, context):
                if isinstance(outcome, list):
                    self.events += outcome
                elif isinstance(outcome, Rejected):
                    self.parts.append(
                        (format_location(act), outcome._replace(subject=self.subject))
                    )
                else:
                    self.parts.append((format_location(act), outcome))
                is_covered &= isinstance(outcome, list) or outcome == WITHDRAWN
                if outcome == WITHDRAWN:
                    covered_rows.update(context.narrative.find_referenced_rows(act))
            # A visit's own text stays whole.
            if is_covered := is_covered and context.role not in VISIT_FIELDS:
                covered_rows.update(context.narrative.find_referenced_rows(entry))
            derived.append(is_covered and get_attribute(entry, "typeCode") == "DRIV")
        return covered_rows, bool(derived) and all(derived)

    def _add_text(self, element: Element, text: str, context: Context) -> None:
        role = context.role
        if context.visit and role in VISIT_FIELDS:
            self.visit_texts[VISIT_FIELDS[role]].append(text)
            return
        fields = read_concept(find_child(element, "code"), context.narrative)
        heading = normalize_title(render(find_child(element, "title"))) or fields["title"]
        # Under a heading such as "Father", or none, the text would read as the patient's own.
        fields["title"] = "Family history" if role is Role.FAMILY else heading
        if role is Role.FAMILY and heading and "family" not in heading.lower():
            text = f"{heading}\n{text}"
        report = self.imaging and role in _REPORT_FIELDS
        kind, name = (Kind.REPORT, _REPORT_FIELDS[role]) if report else (Kind.NOTE, "text")
        # The text is as new as the document, whenever its section was begun.
        known = max(context.written.last, context.authored or context.written.last)
        context = replace(context, authored=known)
        for chunk in split_text(text):
            self.events.append(
                context.build_event(
                    kind, _get_visit_start(context), True, **fields, **{name: chunk}
                )
            )

    def _add_visit(self, visit: header.Visit, context: Context) -> None:
        name = None
        with self.catch_invalid_input(visit.element):
            name = read_concept(find_child(visit.element, "code"), context.narrative)["title"]
        event = context.build_event(Kind.VISIT, Period(visit.span, None), True, title=name)
        event.other_ids = visit.names[1:] or None
        self.events.append(event)
        for attribute_name, texts in self.visit_texts.items():
            first, *rest = split_text("\n".join(texts))
            setattr(event, attribute_name, first)
            self.events += (
                context.build_event(Kind.NOTE, _get_visit_start(context), True, text=chunk)
                for chunk in rest
            )


def _get_visit_start(context: Context) -> Period | None:
    """Return the visit's start, which is the time of its notes."""
    start = context.visit.span.first if context.visit else None
    return Period(Span(start, start), None) if start else None
