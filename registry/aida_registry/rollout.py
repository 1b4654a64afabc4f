"""Release state transitions. A failed check changes no state, and is recorded in the audit log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from aida_core.errors import (
    AidaError,
    DamagedReleaseError,
    FailedPreconditionError,
    InvalidInputError,
    NotFoundError,
    RolloutStateError,
)
from aida_history.database import release_states as stored
from aida_history.database.connections import Connection
from aida_history.database.release_states import ReleaseRow, State
from aida_model_repository import layout
from aida_registry.compatibility import find_breaking_change, find_promotion_breaking_change
from aida_registry.states import LOADED_STATES, get_rpc_kinds, get_serving_name
from aida_release.archive import unpack
from aida_release.kinds import get_kind, list_kinds
from aida_release.manifest import (
    BaseManifest,
    Manifest,
    parse_manifest,
    read_manifest,
    verify_files,
)
from aida_release.names import ReleaseName, ShadowName, list_repository_releases
from aida_release.triton.pool import TritonPool

Summary = dict[str, Any]

DRAIN_SECONDS = 2.0
"""A release stays loaded this long after losing its state, for the requests in flight."""


@dataclass
class Rollout:
    connection: Connection
    fleet: TritonPool
    repository: Path
    actor: str

    def list_summaries(self) -> list[Summary]:
        """Summarize every release that is registered or present in the repository."""
        known = (ReleaseName(*row[:2]) for row in stored.read_serving_states(self.connection))
        return [
            self.summarize_release(release)
            for release in sorted({*known, *list_repository_releases(self.repository)})
        ]

    def summarize_release(self, release: ReleaseName) -> Summary:
        row = self._find_row(release)
        try:
            directory = release.get_directory(self.repository)
            manifest = parse_manifest(row.manifest) if row else read_manifest(directory)
        except DamagedReleaseError:
            return {"release": str(release), "state": "damaged"}
        state: str = row.state if row else "found"
        if manifest.shortfall is not None and state in ("found", "ready"):
            state = "uncertified"
        calibrated = manifest if isinstance(manifest, Manifest) else None
        guarantee = calibrated.guarantee if calibrated else None
        return {
            "release": str(release),
            "state": state,
            "share": row.share if row else None,
            "ensemble": release.ensemble,
            "created_at": manifest.created_at.isoformat(),
            "synthetic": manifest.synthetic,
            "precision": manifest.precision,
            "classes": len(manifest.classes),
            "certified": bool(calibrated and calibrated.certified),
            "target_accuracy": guarantee and guarantee.target_accuracy,
            "coverage": guarantee and guarantee.coverage,
            "shortlist_coverage": calibrated
            and calibrated.guarantee.coverage + calibrated.shortlist_coverage,
        }

    def register(self, release: ReleaseName) -> BaseManifest:
        """Verify the files of `release`, write its Triton models and record it in the database."""
        if not release.get_directory(self.repository).parent.is_dir():
            raise NotFoundError(f"there is no release {release}: see `aida release list`")
        with _translate_os_errors():
            manifest = verify_files(release.get_directory(self.repository))
            if manifest.kind != release.kind:
                raise DamagedReleaseError(
                    f"the directory of {release} holds a {manifest.kind} release"
                )
            layout.write_models(self.repository, release)
        with self.connection.transaction():
            if stored.add_release(self.connection, *release, manifest.model_dump_json()):
                self._record_event(release, "register")
        if parse_manifest(stored.read_stored_manifest(self.connection, *release) or "") != manifest:
            raise DamagedReleaseError(
                f"the directory of {release} is not what was registered under that name;"
                " a changed release needs a new version"
            )
        return manifest

    def pin_release(self, release: ReleaseName) -> None:
        """Prevent other processes from unloading `release` while this connection is open."""
        stored.lock_release_in_use(self.connection, *release)

    def build(self, write: Callable[[Path], BaseManifest], run_id: str = "") -> ReleaseName:
        """Register the release that `write` creates, as a new version unless it is a duplicate."""
        with layout.create_staging_directory(self.repository, run_id or uuid4().hex) as directory:
            manifest = write(directory)
            rows = [
                entry
                for entry in stored.list_release_rows(self.connection)
                if entry.kind == manifest.kind
            ]
            for row in rows:
                duplicate = ReleaseName(row.kind, row.version)
                with suppress(DamagedReleaseError):  # This copy supersedes a damaged one.
                    if parse_manifest(row.manifest) == manifest:
                        verify_files(duplicate.get_directory(self.repository))
                        return duplicate
            last_version = max((row.version for row in rows), default=0)
            release = layout.publish(directory, self.repository, last_version)
        self.register(release)
        return release

    def add(self, pack: BinaryIO) -> ReleaseName:
        with _translate_os_errors():
            return self.build(lambda directory: unpack(pack, directory))

    def verify(self, release: ReleaseName) -> None:
        with self._run_transition(release, "verify"):
            self._verify_release(release)
            self._record_event(release, "verify")

    def start_shadow(self, release: ReleaseName) -> None:
        with self._run_transition(release, "shadow"):
            self._require_not_live(release)
            self._verify_release(ShadowName(*release))
            self._set_state(release, "shadow")

    def start_canary(self, release: ReleaseName, share: float) -> None:
        if not 0 < share < 1:
            raise InvalidInputError("share: must be above 0% and below 100%")
        with self._run_transition(release, "canary"):
            self._require_not_live(release)
            if not (live := self._find_by_state(release.kind, "live")):
                raise RolloutStateError(f"no {release.kind} release is live: promote this one")
            live_name = ReleaseName(*live[:2])
            manifests = {live_name: parse_manifest(live.manifest), release: self.register(release)}
            if change := find_breaking_change(live_name, release, manifests):
                raise RolloutStateError(f"{change}, so calls would fail for some patients only")
            self._verify_release(release, require_certified=True)
            self._set_state(release, "canary", share, f"{share:.2%} of patients")

    def promote(self, release: ReleaseName, *, force: bool = False) -> None:
        """Make `release` live. Without `force`, refuse if calls that succeed now would fail."""
        with self._run_transition(release, "promote"):
            live_manifests = self._read_live_manifests(release.kind)
            change = find_promotion_breaking_change(release, self.register(release), live_manifests)
            if change and not force:
                raise RolloutStateError(
                    f"{change}, so some calls that succeed now would fail; to promote it"
                    " regardless, use --force (`force` in PromoteRelease)"
                )
            self._make_live(release, f"forced: {change}" if change else "")

    def promote_if_unserved(self, release: ReleaseName) -> None:
        """Make `release` live unless a release of any kind already answers its RPC."""
        with self._run_transition(release, "promote"):
            if not any(self._find_by_state(kind, "live") for kind in get_rpc_kinds(release.kind)):
                self._make_live(release)

    def roll_back(self, kind: str | None) -> ReleaseName:
        """Roll back `kind`, and return the live release. Unavailable servers are skipped."""
        candidate_kinds = [get_kind(kind).name] if kind else list_kinds()
        with stored.acquire_rollout_lock(self.connection):
            targets = {name: self._find_rollback_target(name) for name in candidate_kinds}
            if not (rows := [row for row in targets.values() if row]):
                raise RolloutStateError("there is no canary or previous release to roll back to")
            if len(rows) > 1:
                kinds = ", ".join(target.kind for target in rows)
                raise InvalidInputError(f"kind: several could be rolled back; name one of {kinds}")
            row, live = rows[0], self._find_by_state(rows[0].kind, "live")
            with self._run_transition(release := ReleaseName(*row[:2]), "rollback"):
                if live and row.state == "canary":
                    self._stop_trial(row, "rollback")
                    return ReleaseName(*live[:2])
                self._verify_release(release, require_all=False)
                with self.connection.transaction():
                    if live:
                        stored.clear_rollback_target(self.connection, *live[:2])
                    self._set_state(release, "live", action="rollback")
            return release

    def stop(self, release: ReleaseName) -> None:
        with self._run_transition(release, "stop"):
            if not (row := self._find_row(release)) or row.state not in ("shadow", "canary"):
                raise RolloutStateError(f"{release} is neither a shadow nor a canary")
            self._stop_trial(row, "stop")

    def retire(self, release: ReleaseName, *, even_if_live: bool = False) -> None:
        with self._run_transition(release, "retire"):
            if not (row := self._find_row(release)):
                raise NotFoundError(
                    f"{release} is not registered; to remove it, delete its directory"
                )
            if row.state == "live" and not even_if_live:
                raise RolloutStateError(
                    f"{release} is live: promote another first, or say --even-if-live"
                )
            with self.connection.transaction():
                if row.state == "live" and (canary := self._find_by_state(release.kind, "canary")):
                    self._stop_trial(canary, "stop")
                self._set_state(release, "retired", None, f"was {row.state}", "retire")

    def unload_idle(self) -> None:
        """Unload every release that is neither in a loaded state nor pinned."""
        with stored.acquire_rollout_lock(self.connection):
            held = {
                ReleaseName(*entry).ensemble
                for entry in stored.list_releases_in_use(self.connection)
            }
            self.fleet.unload(self._get_active_ensembles() | held, invert=True)

    def _read_live_manifests(self, kind: str) -> dict[ReleaseName, BaseManifest]:
        """Return the manifest of each live release that answers the same RPC as `kind`."""
        manifests = {}
        for rpc_kind in get_rpc_kinds(kind):
            if row := self._find_by_state(rpc_kind, "live"):
                # An unreadable release answers no call, and this promotion may be its replacement.
                with suppress(DamagedReleaseError):
                    manifests[ReleaseName(*row[:2])] = parse_manifest(row.manifest)
        return manifests

    def _make_live(self, release: ReleaseName, detail: str = "") -> None:
        self._verify_release(release, require_certified=True)
        live = self._find_by_state(release.kind, "live")
        if live and live[:2] == release:
            return
        with self.connection.transaction():
            if (canary := self._find_by_state(release.kind, "canary")) and canary[:2] != release:
                self._stop_trial(canary, "stop")  # Or a rollback would end it, and not undo this.
            stored.set_succession(self.connection, *release, live and live.version)
            self._set_state(release, "live", detail=detail)

    def _get_active_ensembles(self) -> set[str]:
        return {
            get_serving_name(entry).ensemble
            for entry in stored.read_serving_states(self.connection)
            if entry.state in LOADED_STATES
        }

    def _find_rollback_target(self, kind: str) -> ReleaseRow | None:
        """Return the canary, or else the previously live release, even if it is the shadow."""
        row = self._find_by_state(kind, "canary") or self._find_by_state(kind, "previous")
        return row or stored.find_predecessor(self.connection, kind)

    def _verify_release(
        self, release: ReleaseName, *, require_certified: bool = False, require_all: bool = True
    ) -> BaseManifest:
        manifest = self.register(release)
        if require_certified and manifest.shortfall is not None:
            raise RolloutStateError(
                f"{release} is not certified and would answer nothing. {manifest.shortfall}"
            )
        self.fleet.verify(release, manifest, require_all=require_all)
        return manifest

    @contextmanager
    def _run_transition(self, release: ReleaseName, action: str) -> Iterator[None]:
        with stored.acquire_rollout_lock(self.connection):
            before = self._get_active_ensembles()
            try:
                yield
            except AidaError as error:
                self._record_event(release, f"{action} failed", str(error))
                self.unload_idle()
                raise
            if before - self._get_active_ensembles():
                time.sleep(DRAIN_SECONDS)
            self.unload_idle()

    def _stop_trial(self, trial: ReleaseRow, action: str) -> None:
        self._set_state(ReleaseName(*trial[:2]), "ready", None, f"ends its {trial.state}", action)

    def _set_state(
        self,
        release: ReleaseName,
        state: State,
        share: float | None = None,
        detail: str = "",
        action: str = "",
    ) -> None:
        """Set `state`, and mark the live release's predecessor `previous` if it is `ready`."""
        with self.connection.transaction():
            replaced = (
                None if state in ("ready", "retired") else self._find_by_state(release.kind, state)
            )
            if replaced and replaced.version != release.version:
                detail = ", ".join(filter(None, [detail, f"replaces {ReleaseName(*replaced[:2])}"]))
            stored.set_state(self.connection, *release, state, share)
            self._record_event(release, action or {"live": "promote"}.get(state, state), detail)
            predecessor = stored.find_predecessor(self.connection, release.kind)
            if predecessor and predecessor.state == "ready":
                stored.set_state(self.connection, *predecessor[:2], "previous")

    def _require_not_live(self, release: ReleaseName) -> None:
        if (row := self._find_row(release)) and row.state == "live":
            raise RolloutStateError(f"{release} is live")

    def _find_row(self, release: ReleaseName) -> ReleaseRow | None:
        return stored.find_release(self.connection, release.kind, version=release.version)

    def _find_by_state(self, kind: str, state: str) -> ReleaseRow | None:
        return stored.find_release(self.connection, kind, state=state)

    def _record_event(self, release: ReleaseName, action: str, detail: str = "") -> None:
        stored.log_release_event(self.connection, str(release), action, self.actor, detail)


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # For example, a read-only or full file system.
        raise FailedPreconditionError(f"the model repository can't be used: {error}") from None
