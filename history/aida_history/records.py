"""The data types that converters produce from source records."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from enum import IntEnum
from functools import cached_property
from hashlib import blake2b, sha256
from typing import NamedTuple
from zoneinfo import ZoneInfo

import orjson

from aida_preprocess.schema.cases import Sex
from aida_preprocess.schema.events import Event, Kind
from aida_preprocess.schema.missing_values import is_filler_identifier


class Identifier(NamedTuple):
    issuer: str
    value: str


NO_SUBJECT = Identifier("", "")
"""The subject of a retraction that names only the record."""

UNKNOWN_TIME = datetime(9000, 1, 1, tzinfo=UTC)
"""Sentinel time of an undated event, which is stored but never passed to a model."""

MAX_CLOCK_SKEW = timedelta(days=1)
"""A source time further than this ahead of its receipt does not order versions."""

RESULT_DELAY = timedelta(days=1)
"""Assumed maximum delay until a lab or report with no known time becomes known."""

_NULL_CODE, _NULL_RANK = b',"original_code":null', b',"rank":null'  # Older digests lack them.
_RANK_FIELD = re.compile(rb',"rank":\d+')

UNNAMED_DRUG = "fhir:Medication"
"""The code system of an order whose `Drug` has not been received yet."""


@dataclass(frozen=True)
class Site:
    """Default `issuer` and time `zone` for records that specify none."""

    issuer: str
    zone: tzinfo
    issuer_chosen: bool = False  # The operator set `issuer` explicitly for this source.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Alternative name to issuer.
    record_number_systems: tuple[str, ...] = ()  # Issuers whose identifiers are record numbers.
    encoding: str | None = None  # Of text that declares none; None means UTF-8.

    def build_identifier(self, issuer: str | None, value: str) -> Identifier:
        issuer = issuer or self.issuer
        return Identifier(self.aliases.get(issuer, issuer), value)


@dataclass(frozen=True)
class SourceConfig:
    """A source's settings, in the JSON-serializable form that is stored with a dead letter."""

    issuer: str
    zone: str
    issuer_chosen: bool = False
    aliases: dict[str, str] = field(default_factory=dict)
    mapping: str | None = None  # If set, messages are parsed as tables.
    dictionaries: str | None = None
    record_number_systems: tuple[str, ...] = ()
    encoding: str | None = None

    @cached_property
    def site(self) -> Site:
        return Site(
            self.issuer,
            ZoneInfo(self.zone),
            self.issuer_chosen,
            self.aliases,
            tuple(self.record_number_systems),
            self.encoding,
        )


class RecordStatus(IntEnum):
    """Stored as numbers. Between otherwise unordered versions, the higher status wins."""

    PRELIMINARY = 0
    FINAL = 1
    CORRECTED = 2
    RETRACTED = 3


class Version(NamedTuple):
    sequence: int | None = None
    updated_at: datetime | None = None
    standing: RecordStatus = RecordStatus.FINAL


@dataclass(frozen=True)
class Person:
    sex: Sex | None = None
    birth_date: str | None = None
    aliases: tuple[Identifier, ...] = ()

    @property
    def links(self) -> list[Identifier]:
        """The aliases that may link records. Fillers stay in `aliases`, which is hashed."""
        return [
            alias
            for alias in self.aliases
            if alias.value == "0" or not is_filler_identifier(alias.value)
        ]


class Merge(NamedTuple):
    """A source's assertion that two identifiers refer to one patient."""

    retired: Identifier
    survivor: Identifier


class SequenceRole(IntEnum):
    """How `Version.sequence` orders the versions of a record. Stored as numbers."""

    BEFORE_TIME = 0  # The higher sequence wins; `updated_at` breaks ties.
    AFTER_TIME = 1  # The later `updated_at` wins; the sequence breaks ties.
    IGNORED = 2  # It was computed from an ambiguous or far-future time.


class Snapshot(NamedTuple):
    """A complete list of the records of one `kind` in a scope. It retracts older, unlisted ones."""

    kind: Kind | None  # None covers every kind.
    members: tuple[int, ...]  # The `shared_id` of each listed record.


class DiagnosisLink(NamedTuple):
    """A visit's reference to a diagnosis that is a record of its own."""

    key: bytes  # The diagnosis record's `key`.
    rank: int | None
    provisional: bool = False


class FhirServer(NamedTuple):
    """A FHIR server whose resource ids are stored under `issuer`."""

    issuer: str
    base_url: str
    is_declared: bool  # The operator assigned `issuer` to `base_url`; otherwise it is inferred.


@dataclass(slots=True)
class Record:
    """One version of one source record. A retracted one has no content.

    Databases hold `key` and `digest`. `key` is a hash of `name` and `lineage`; `digest` is a hash
    of `subject`, `version`, `events`, `person`, `merges`, `snapshot` and `diagnosis_links`.
    """

    name: tuple[str, ...]  # The same for every version; empty when the source gives it no id.
    subject: Identifier
    version: Version = field(default_factory=Version)
    events: list[Event] = field(default_factory=list)
    person: Person | None = None
    merges: tuple[Merge, ...] = ()
    sender: str | None = None  # The hospital, where a message names it.
    restates: bool = False  # It is a chart summary, whose events the next summary may repeat.
    lineage: tuple[str, ...] = ()  # A `shared_name` that is also hashed into `key`.
    # Its name without `subject`, by which it is matched across a merge. Default: `lineage`.
    shared_name: tuple[str, ...] = ()
    # The visit's start, or when the specimen was taken, if this version states it.
    clinical_time: datetime | None = None
    # Under one identifier, this version corrects a record of its name whose `clinical_time` is
    # at most this far from its own. None means any distance: the source never reuses the name.
    time_tolerance: timedelta | None = None
    scope: tuple[str, ...] = ()  # The visit or list that it belongs to, without `subject`.
    snapshot: Snapshot | None = None  # Set by `build_snapshot`.
    updated_until: datetime | None = None  # The latest instant that `updated_at` can mean.
    sequence_role: SequenceRole = SequenceRole.BEFORE_TIME
    estimate_known_at: bool = False  # The source gives no known time: the store derives one.
    visit_in_progress: bool | None = None  # None if the source does not say.
    diagnosis_links: tuple[DiagnosisLink, ...] = ()  # Of a visit.
    # Those of `person.aliases` that may not be record numbers: they never join two such patients.
    unverified_aliases: tuple[Identifier, ...] = ()
    skip_reason: str | None = None  # Of a version with no events: it is reported as skipped.
    former: "Record | None" = None  # The same input as 0.2.0 converted it, if `key` has changed.
    servers: tuple[FhirServer, ...] = ()  # Those of its Bundle.
    _hashes: tuple[bytes, int] | None = field(default=None, init=False, compare=False)

    @property
    def identifiers(self) -> tuple[Identifier, ...]:
        if not self.person and not self.merges:
            return (self.subject,)
        merged = (identifier for merge in self.merges for identifier in merge)
        return (self.subject, *(self.person.links if self.person else ()), *merged)

    @property
    def key(self) -> bytes:
        """The ledger key, as UUID bytes. It is cached: read it only after the last mutation."""
        return (self._hashes or self._compute_hashes())[0]

    @property
    def digest(self) -> int:
        return (self._hashes or self._compute_hashes())[1]

    @property
    def shared_id(self) -> int | None:
        """A 64-bit hash of `shared_name` or `lineage`; None if both are empty."""
        name = self.shared_name or self.lineage
        return int.from_bytes(_hash_name(name, 8), signed=True) if name else None

    @property
    def scope_id(self) -> int | None:
        """A 64-bit hash of `scope`, which migration 8 also computes; None if it is empty."""
        if not self.scope:
            return None
        return int.from_bytes(sha256("\x1f".join(self.scope).encode()).digest()[:8], signed=True)

    def _compute_hashes(self) -> tuple[bytes, int]:
        # These hashes are stored: if the encoding changed, a reload would duplicate everything.
        # orjson encodes a plain tuple itself, but calls back into Python for a named one.
        content: tuple[object, ...] = (
            self.subject[:],
            self.version[:],
            self.events,
            self.person,
            *self.merges,
        )
        if self.snapshot or self.diagnosis_links:
            links = [(link.key.hex(), *link[1:]) for link in self.diagnosis_links]
            content = (*content, *filter(None, (self.snapshot, links)))
        encoded = orjson.dumps(content, tuple).replace(_NULL_CODE + _NULL_RANK, b"")
        for event in self.events:
            if event.original_code is not None or event.rank is not None:
                encoded = encoded.replace(_NULL_CODE, b"").replace(_NULL_RANK, b"")
                break
        digest = blake2b(encoded, digest_size=16).digest()
        if self.name:
            key = _hash_name(self.name, 16)
        else:  # Without `rank`, which 0.2.0 did not read.
            key = blake2b(_RANK_FIELD.sub(b"", encoded), digest_size=16).digest()
        if self.lineage:
            key = _hash_name(self.lineage, 8) + key[8:]
        self._hashes = key, int.from_bytes(digest[:8], signed=True)
        return self._hashes


def _hash_name(name: tuple[str, ...], byte_count: int) -> bytes:
    return blake2b(orjson.dumps(name), digest_size=byte_count).digest()


def build_snapshot(template: Record, kind: Kind | None, members: Iterable[Record] = ()) -> Record:
    """Build a record stating that `members` are all the records of `kind` in `template.scope`.

    `template` is any record of the same message and scope; it supplies the subject and the times.
    With `kind` None and no `members`, the result cancels the whole scope.
    """
    member_ids = sorted({member.shared_id for member in members if member.shared_id is not None})
    return Record(
        ("snapshot", *template.subject, *template.scope),
        template.subject,
        Version(None, template.version.updated_at),
        clinical_time=template.clinical_time,
        time_tolerance=template.time_tolerance,
        scope=template.scope,
        snapshot=Snapshot(kind, tuple(member_ids)),
        updated_until=template.updated_until,
    )


def is_far_future(time: datetime, now: datetime | None = None) -> bool:
    """Return whether `time` is more than `MAX_CLOCK_SKEW` after `now` (default: the clock)."""
    return time > (now or datetime.now(UTC)) + MAX_CLOCK_SKEW


class Skipped(NamedTuple):
    """A valid record with no content for the history."""

    reason: str


class Rejected(NamedTuple):
    """An invalid record. `reason` starts with the field name and quotes no value."""

    reason: str
    subject: Identifier | None = None  # If known; erasure finds the dead letter by it.
    aliases: tuple[Identifier, ...] = ()

    @classmethod
    def from_identifiers(cls, reason: str, identifiers: Sequence[Identifier]) -> "Rejected":
        return cls(reason, identifiers[0] if identifiers else None, tuple(identifiers[1:]))


class Drug(NamedTuple):
    """An entry of a source's list of drugs, to which its orders refer."""

    reference: str
    system: str | None
    code: str | None
    title: str | None
    servers: tuple[FhirServer, ...] = ()  # Those of its Bundle.


Converted = Record | Drug | Skipped | Rejected
Part = tuple[str, Converted]
"""A record's location in its document, such as `OBX 3`, and its conversion result."""


class Document(NamedTuple):
    """A line, a row, a message or a whole file."""

    line: int  # Where it starts.
    parts: list[Part]


class InputChunk(NamedTuple):
    """Unparsed documents of one file, which are cheap to split off and send to a worker."""

    file: str
    convert: Callable[[], Iterable[Document]]  # Must be picklable.
    size: int  # Approximate, in bytes.
    # Each document states its patient, so an identity conflict rejects only that document.
    self_contained: bool = False


def build_merge_record(
    merge: Merge, updated_at: datetime | None, *, undone: bool = False
) -> Record:
    """Build a record keyed by the unordered pair, so the newest wins in either direction."""
    first, second = sorted(merge)
    version = Version(None, updated_at, RecordStatus.RETRACTED if undone else RecordStatus.FINAL)
    return Record(("merge", *first, *second), first, version, merges=() if undone else (merge,))
