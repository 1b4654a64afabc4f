"""Route requests to releases, and keep those releases loaded on the Triton servers.

States are read from Postgres on every request, so a change reaches all gateways at once. Only
manifests, which are immutable, are cached.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from aida_core.errors import (
    AidaError,
    DamagedReleaseError,
    InvalidInputError,
    NotFoundError,
    ReleaseVerificationError,
    RolloutStateError,
)
from aida_history.database.connections import Connection, Pool
from aida_history.database.release_states import (
    ServingState,
    read_serving_states,
    read_stored_manifest,
    try_acquire_rollout_lock,
)
from aida_history.patients.demo import is_site_patient
from aida_history.patients.lookup import Patient
from aida_preprocess.examples import hash_to_unit_interval
from aida_registry.states import LOADED_STATES, get_serving_name, sort_by_precedence
from aida_release.manifest import BaseManifest, parse_manifest
from aida_release.names import ReleaseName, ShadowName
from aida_release.triton.pool import RecentLoadFailureError, TritonPool

_NAME_TYPES = (ReleaseName, ShadowName)
_LOG = logging.getLogger("aida.gateway")


class ReleaseSelection(NamedTuple):
    release: ReleaseName
    manifest: BaseManifest
    shadows: list[ShadowName]


def can_serve_patient(
    connection: Connection, manifest: BaseManifest, patient: Patient | None
) -> bool:
    """Return False if `manifest` is synthetic and `patient` is stored and not the demo's."""
    return not (manifest.synthetic and patient and is_site_patient(connection, patient.subject_ids))


class ReleaseRouter:
    def __init__(self) -> None:
        self._manifests: dict[tuple[str, int], BaseManifest] = {}
        self._logged_states: str | None = None

    def get_live_manifests(
        self, connection: Connection, rows: Sequence[ServingState] | None = None
    ) -> dict[ReleaseName, BaseManifest]:
        """Return the live releases' manifests in order of precedence: synthetic ones last."""
        releases = (
            ReleaseName(*row[:2])
            for row in rows or read_serving_states(connection)
            if row.state == "live"
        )
        manifests = {release: self.get_manifest(connection, release) for release in releases}
        return {release: manifests[release] for release in sort_by_precedence(manifests)}

    def select_release(
        self,
        connection: Connection,
        model: str,
        kinds: Sequence[str],
        routing_key: str | None = None,
        releases: Sequence[ServingState] | None = None,
    ) -> ReleaseSelection:
        """Resolve `model`: a release, a kind, or empty. `routing_key` decides a canary's split.

        `releases` are the release states, if the caller has just read them.
        """
        if model and model.partition(":")[0] not in kinds:
            raise InvalidInputError(f"model: must be a kind, or a release, of {', '.join(kinds)}")
        rows = [row for row in releases or read_serving_states(connection) if row.kind in kinds]
        if ":" in model:
            release = ReleaseName.parse(model, "model")
            if (*release, "retired", None) in rows:
                raise RolloutStateError(f"model: {release} is retired")
            return ReleaseSelection(release, self.get_manifest(connection, release), [])
        live = (
            entry
            for entry in self.get_live_manifests(connection, rows)
            if entry.kind in kinds and model in ("", entry.kind)
        )
        if (selected := next(live, None)) is None:
            kind = model or (kinds[0] if len(kinds) == 1 else "")
            raise RolloutStateError(
                f"no {kind} release is live: run `aida train {kind}` or `aida release promote`"
                if kind
                else "no release is live: run `aida train` or `aida release promote`"
            )
        shadows = []
        for row in rows:
            canary = row.state == "canary" and row.kind == selected.kind and routing_key
            if canary and hash_to_unit_interval(f"{row.kind} {routing_key}", row.version) < (
                row.share or 0
            ):
                selected = get_serving_name(row)
            elif row.state == "shadow" and model in ("", row.kind):
                shadows.append(ShadowName(row.kind, row.version))
        return ReleaseSelection(selected, self.get_manifest(connection, selected), shadows)

    def list_shadows(self, connection: Connection) -> list[ReleaseName]:
        return [
            get_serving_name(row)
            for row in read_serving_states(connection)
            if row.state == "shadow"
        ]

    def get_manifest(self, connection: Connection, release: ReleaseName) -> BaseManifest:
        if release not in self._manifests:
            document = read_stored_manifest(connection, *release)
            if document is None:
                raise NotFoundError(f"model: there is no release {release}")
            self._manifests[release] = parse_manifest(document)
        return self._manifests[release]

    def sync_loaded_models(
        self, pool: Pool, fleet: TritonPool, target_states: Sequence[str] = LOADED_STATES
    ) -> None:
        """Load the releases in `target_states` on every healthy server, and unload retired ones."""
        with pool.connection() as connection:
            rows = read_serving_states(connection)
            self._log_state_change(rows)
            required = {}
            for release in (
                get_serving_name(entry)
                for state in target_states
                for entry in rows
                if entry.state == state
            ):
                with suppress(DamagedReleaseError):  # An unreadable manifest blocks no other.
                    required[release] = self.get_manifest(connection, release)
        for release, manifest in required.items():
            for server in fleet.healthy_servers:
                try:
                    server.ensure_ready(release, manifest)
                except RecentLoadFailureError:
                    pass
                except ReleaseVerificationError as error:
                    _LOG.error("%s (on %s)", error, server.triton.address)
                except AidaError:
                    pass  # The server is down; it is synced when it recovers.
        # A request in flight, or this loop, may have reloaded a retired release.
        retired = [row for row in rows if row.state == "retired"]
        if loaded := fleet.filter_loaded(
            {name(*entry[:2]).ensemble for entry in retired for name in _NAME_TYPES}
        ):
            with pool.connection() as connection, try_acquire_rollout_lock(connection) as is_idle:
                if is_idle and rows == read_serving_states(connection):
                    fleet.unload(loaded)

    def _log_state_change(self, rows: Sequence[ServingState]) -> None:
        """Log the releases in use whenever they change, whichever process changed them."""
        in_use = (row for row in rows if row.state in LOADED_STATES)
        summary = ", ".join(sorted(f"{row.kind}:{row.version} {row.state}" for row in in_use))
        if summary != self._logged_states:
            _LOG.info("release states: %s", summary or "no live release")
            self._logged_states = summary
