"""Which version of each record is valid when: a pure function of the stored versions and links.

1. Versions are grouped by patient and scope (a visit), or else by patient and shared name.
2. A group is partitioned into episodes by clinical time, since senders reuse numbers.
3. In an episode, the versions of one shared name are a chain: one record.
4. Each chain gets a sequence of validity intervals. The last one is open: the current version.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any, NamedTuple

from aida_history.records import RecordStatus, SequenceRole, is_far_future

MIN_TIME = datetime(1000, 1, 1, tzinfo=UTC)
"""Earlier than any event. As `valid_until`, it marks a version that was never valid."""

MAX_LIVE_DELAY = timedelta(days=7)
"""A version received within this time of its `known_at` is live data, not a backfill."""


@dataclass(slots=True, eq=False)
class StoredVersion:
    """A row of `record`. The migration and `Record` describe the fields."""

    key: bytes
    revision: int
    subject_id: int
    digest: int
    received_at: datetime
    batch_index: int
    sequence: int | None = None
    updated_at: datetime | None = None
    standing: int = RecordStatus.FINAL
    sequence_role: int = SequenceRole.BEFORE_TIME
    updated_until: datetime | None = None
    shared_id: int | None = None
    scope_id: int | None = None
    clinical_time: datetime | None = None
    time_tolerance: timedelta | None = None
    kind: str | None = None
    known_at: datetime | None = None
    content_hash: int | None = None
    details: dict[str, Any] | None = None
    is_deletion: bool = False
    is_migrated: bool = False
    is_reconverted: bool = False
    migrated_digests: list[int] | None = None
    valid_from: datetime | None = None
    valid_until: datetime | None = None

    @property
    def snapshot(self) -> dict[str, Any] | None:
        return self.details.get("snapshot") if self.details else None

    @property
    def is_future_dated(self) -> bool:
        return self.updated_at is not None and is_far_future(self.updated_at, self.received_at)

    @property
    def is_received_live(self) -> bool:
        return (
            self.known_at is not None
            and self.migrated_digests is None  # Otherwise `received_at` is the migration's time.
            and abs(self.received_at - self.known_at) <= MAX_LIVE_DELAY
        )


Validity = tuple[datetime | None, datetime | None]
"""A version answers reads with `valid_from < as_of <= valid_until`. None is unbounded."""

_NEVER_VALID: Validity = (None, MIN_TIME)
_get_arrival = attrgetter("received_at", "batch_index")


class _Candidate(NamedTuple):
    """A version with the values by which it is ordered within its chain."""

    version: StoredVersion
    sequence: int | None
    earliest: datetime | None  # The interval in which it was written.
    latest: datetime | None
    standing: int
    arrival: tuple[Any, ...]


def compute_validity(
    versions: Iterable[StoredVersion], patient_ids: Mapping[int, int]
) -> Iterator[tuple[StoredVersion, Validity]]:
    """Yield the validity of each version that is no snapshot.

    `versions` must hold whole groups. `patient_ids` maps each linked `subject_id` to one
    identifier of its patient.
    """
    for group in _group_versions(versions, patient_ids):
        if len(group) == 1 and not group[0].is_reconverted:
            yield group[0], (None, None)
            continue
        yield from ((version, _NEVER_VALID) for version in group if version.is_reconverted)
        active = [version for version in group if not version.is_reconverted]
        for episode in _partition_by_clinical_time(active):
            for chain in _build_chains(episode):
                yield from _compute_intervals(chain).items()


def select_newest(versions: Sequence[StoredVersion]) -> StoredVersion:
    """Return the version that supersedes the others, taking them all for one record's."""
    if len(versions) == 1 or (len(versions) == 2 and _is_unambiguously_newer(*versions)):
        return versions[-1]
    return _select_candidate(_rank_versions(versions)).version


def _is_unambiguously_newer(old: StoredVersion, new: StoredVersion) -> bool:
    """Return whether time and sequence agree that `new` is newer (a fast path)."""
    return (
        old.updated_at is not None
        and new.updated_at is not None
        and (old.updated_until or old.updated_at) < new.updated_at <= new.received_at
        and old.updated_at <= old.received_at
        and (old.sequence == new.sequence or (old.sequence or 0) < (new.sequence or 0))
    )


def _group_versions(
    versions: Iterable[StoredVersion], patient_ids: Mapping[int, int]
) -> Iterable[list[StoredVersion]]:
    by_name: dict[Hashable, list[StoredVersion]] = defaultdict(list)
    for version in versions:
        patient_id = patient_ids.get(version.subject_id, version.subject_id)
        name = version.key if version.shared_id is None else (patient_id, version.shared_id)
        by_name[name].append(version)
    groups: dict[Hashable, list[StoredVersion]] = defaultdict(list)
    for group_key, same_name_versions in by_name.items():
        # A migrated version may lack the scope that the others of its name have.
        if scope_ids := [v.scope_id for v in same_name_versions if v.scope_id is not None]:
            subject_id = same_name_versions[0].subject_id
            groups["scope", patient_ids.get(subject_id, subject_id), max(scope_ids)] += (
                same_name_versions
            )
        else:
            groups[group_key] = same_name_versions
    return groups.values()


def _partition_by_clinical_time(group: list[StoredVersion]) -> list[list[StoredVersion]]:
    """Split `group` into episodes. Those of two identifiers join only on an equal clinical time."""
    if all(version.shared_id is None and version.scope_id is None for version in group):
        return [group]
    by_subject: dict[int, list[StoredVersion]] = defaultdict(list)
    for version in sorted(group, key=lambda v: (v.updated_at or MIN_TIME, _get_arrival(v))):
        by_subject[version.subject_id].append(version)

    timed: dict[datetime, list[StoredVersion]] = {}
    untimed: list[list[StoredVersion]] = []
    for versions in by_subject.values():
        for episode in _partition_one_identifier(versions):
            if times := {version.clinical_time for version in episode if version.clinical_time}:
                matches = _deduplicate(timed[time] for time in times if time in timed)
                joined = [version for match in (episode, *matches) for version in match]
                timed |= {v.clinical_time: joined for v in joined if v.clinical_time}
            else:
                untimed.append(episode)

    episodes = _deduplicate(timed.values())
    only_timed = episodes[0] if len(episodes) == 1 else None
    unique_numbered: list[StoredVersion] = []  # Their name alone identifies them, as an allergy's.
    for episode in untimed:
        if only_timed and all(_is_untimed_retraction(version, only_timed) for version in episode):
            only_timed += episode
        elif all(version.time_tolerance is None for version in episode):
            unique_numbered += episode
        else:
            episodes.append(episode)
    return [*episodes, unique_numbered]


def _partition_one_identifier(versions: list[StoredVersion]) -> list[list[StoredVersion]]:
    """Split `versions`, which are in source order, by each one's `time_tolerance`."""
    by_time: dict[datetime, list[StoredVersion]] = {}
    for version in versions:
        if (time := version.clinical_time) is None:
            continue
        if time not in by_time:
            tolerance, episode = version.time_tolerance, []
            if by_time and tolerance != timedelta(0):
                distance, nearest = min((abs(other - time), other) for other in by_time)
                if tolerance is None or distance <= tolerance:
                    episode = by_time[nearest]
            by_time[time] = episode
        by_time[time].append(version)
    if not by_time:
        return [versions]
    # A version with no clinical time belongs to the episode that was last written before it.
    episode = next(iter(by_time.values()))
    for version in versions:
        if version.clinical_time:
            episode = by_time[version.clinical_time]
        else:
            episode.append(version)
    return _deduplicate(by_time.values())


def _deduplicate(episodes: Iterable[list[StoredVersion]]) -> list[list[StoredVersion]]:
    return list({id(episode): episode for episode in episodes}.values())


def _is_untimed_retraction(version: StoredVersion, episode: list[StoredVersion]) -> bool:
    """Return whether `version` is a retraction that was written within tolerance of `episode`."""
    if version.standing != RecordStatus.RETRACTED and not _is_cancellation(version):
        return False
    written_at = version.updated_at or version.received_at
    return version.time_tolerance is None or any(
        abs(written_at - other.clinical_time) <= version.time_tolerance
        for other in episode
        if other.clinical_time
    )


def _is_cancellation(version: StoredVersion) -> bool:
    return version.snapshot is not None and version.snapshot["kind"] is None


def _build_chains(episode: list[StoredVersion]) -> Iterator[list[StoredVersion]]:
    """Yield the versions of each record, with the snapshots that omit it."""
    chains: dict[int | None, list[StoredVersion]] = defaultdict(list)
    snapshots = []
    for version in episode:
        if snapshot := version.snapshot:
            snapshots.append((version, snapshot["kind"], set(snapshot["members"])))
        else:
            chains[version.shared_id].append(version)
    for shared_id, chain in chains.items():
        kinds = {None, *(version.kind for version in chain)}
        yield chain + [
            version
            for version, kind, members in snapshots
            if kind in kinds and shared_id not in members
        ]


def _compute_intervals(chain: list[StoredVersion]) -> dict[StoredVersion, Validity]:
    if len(chain) == 1:
        return {chain[0]: (None, None)}
    candidates = _rank_versions(chain)
    current = _select_candidate(candidates)
    original = min(
        (candidate for candidate in candidates if candidate.version.is_received_live),
        key=attrgetter("standing", "arrival"),
        default=None,
    )
    current_from = _compute_effective_time(current, original)
    earlier = [
        (_compute_effective_time(candidate, original), candidate.arrival, candidate)
        for candidate in candidates
        if not _is_time_only_correction(current.version, candidate.version)
    ]
    successions: list[tuple[datetime, _Candidate]] = []
    for effective_at, _, candidate in sorted(earlier, key=lambda entry: entry[:2]):
        if effective_at >= current_from:
            break
        if not successions:
            if not candidate.version.snapshot:
                successions.append((effective_at, candidate))
        elif _is_unambiguously_newer(successions[-1][1].version, candidate.version) or (
            _select_candidate([successions[-1][1], candidate]) is candidate
        ):
            if effective_at == successions[-1][0]:
                successions.pop()
            successions.append((effective_at, candidate))
    successions.append((current_from, current))

    # The first version has no lower bound: its events' `known_at` says when they are visible.
    bounds = [None, *(effective_at for effective_at, _ in successions[1:]), None]
    validity = dict.fromkeys(chain, _NEVER_VALID)
    for index, (_, candidate) in enumerate(successions):
        validity[candidate.version] = bounds[index], bounds[index + 1]
    return {version: interval for version, interval in validity.items() if not version.snapshot}


def _is_time_only_correction(new: StoredVersion, old: StoredVersion) -> bool:
    """Return whether `new` is undated and repeats `old`, whose `known_at` was therefore wrong."""
    if new.content_hash is None or old.updated_at is not None:
        return False
    is_repeated = old.content_hash == new.content_hash and old.known_at != new.known_at
    return is_repeated or old.migrated_digests is not None


def _compute_effective_time(candidate: _Candidate, original: _Candidate | None) -> datetime:
    """Return when `candidate` became known, at the latest on receipt; `MIN_TIME` if unknown.

    `original` is the chain's first version that was received live. Receipt dates an undated
    correction of it. In a backfill, receipt says nothing about when a version was written.
    """
    version = candidate.version
    if (
        version.updated_at is None
        and original is not None
        and original is not candidate
        and _select_candidate([original, candidate]) is candidate
    ):
        return version.received_at
    updated_at = None if version.is_future_dated else version.updated_at
    return min(version.received_at, max(updated_at or MIN_TIME, version.known_at or MIN_TIME))


def _rank_versions(chain: Sequence[StoredVersion]) -> list[_Candidate]:
    """Build the candidates. A far-future or undated deletion's time comes from arrival order."""
    has_plausible_time = any(v.updated_at and not v.is_future_dated for v in chain)
    candidates: list[_Candidate] = []
    deletions: list[_Candidate] = []
    newest_time = MIN_TIME
    for version in sorted(chain, key=_get_arrival):
        earliest, latest = version.updated_at, version.updated_until or version.updated_at
        if has_plausible_time and version.is_future_dated:
            earliest = latest = newest_time
        newest_time = max(newest_time, earliest or MIN_TIME)
        sequence = None if version.sequence_role == SequenceRole.IGNORED else version.sequence
        standing = RecordStatus.RETRACTED if _is_cancellation(version) else version.standing
        candidate = _Candidate(version, sequence, earliest, latest, standing, _get_arrival(version))
        is_unordered_deletion = version.is_deletion and earliest is None and sequence is None
        (deletions if is_unordered_deletion else candidates).append(candidate)
    return candidates + [_rank_deletion(deletion, candidates) for deletion in deletions]


def _rank_deletion(deletion: _Candidate, candidates: list[_Candidate]) -> _Candidate:
    """Rank `deletion` just above the newest version received before it, or else the first after."""
    targets = [candidate for candidate in candidates if candidate.arrival < deletion.arrival]
    if not (targets := targets or candidates[:1]):
        return deletion
    target = _select_candidate(targets)
    if target.arrival > deletion.arrival and target.earliest:
        target = target._replace(earliest=min(target.earliest, deletion.version.received_at))
        target = target._replace(latest=target.earliest)
    arrival = (*max(target.arrival, deletion.arrival), 1)
    return target._replace(version=deletion.version, arrival=arrival)


def _select_candidate(candidates: list[_Candidate]) -> _Candidate:
    """Drop the candidates that the source marks as older; then compare standing and arrival."""
    if any(c.version.sequence_role == SequenceRole.AFTER_TIME for c in candidates):
        candidates = _drop_lower_sequences(_drop_older(candidates, candidates))
    else:
        unsequenced = [candidate for candidate in candidates if candidate.sequence is None]
        candidates = _drop_lower_sequences(_drop_older(candidates, unsequenced))
        candidates = _drop_older(candidates, candidates)
    # A snapshot has no standing: between it and a version of the same time, arrival decides.
    snapshots = [
        c for c in candidates if c.version.snapshot and c.standing != RecordStatus.RETRACTED
    ]
    if snapshots:
        last = max(snapshots, key=attrgetter("arrival"))
        candidates = [c for c in candidates if c.arrival > last.arrival] or [last]
    return max(candidates, key=attrgetter("standing", "arrival"))


def _drop_older(candidates: list[_Candidate], references: list[_Candidate]) -> list[_Candidate]:
    cutoff = max((c.earliest for c in references if c.earliest), default=MIN_TIME)
    return [c for c in candidates if c.latest is None or c.latest >= cutoff]


def _drop_lower_sequences(candidates: list[_Candidate]) -> list[_Candidate]:
    highest = max((c.sequence for c in candidates if c.sequence is not None), default=None)
    return [c for c in candidates if c.sequence in (None, highest)]
