"""`aida.v1.ReleaseService` over the rollout."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO, cast

from google.protobuf.json_format import ParseDict

from aida_client.v1 import release_pb2 as pb
from aida_core.errors import InvalidInputError, ResourceExhaustedError
from aida_gateway.request_context import RequestContext
from aida_history.database.release_states import read_release_events
from aida_registry.rollout import Rollout, Summary
from aida_release.archive import MAX_BYTES
from aida_release.names import ReleaseName

MAX_CONCURRENT_CALLS = 8
"""Each call opens a connection, and Postgres must have some left for predictions."""


class ReleaseService:
    def __init__(self, open_rollout: Callable[[str], AbstractContextManager[Rollout]]) -> None:
        """`open_rollout` takes the actor."""
        self._open_rollout = open_rollout
        self._semaphore = threading.Semaphore(MAX_CONCURRENT_CALLS)

    def ListReleases(self, request: Any, call: RequestContext) -> pb.ListReleasesResponse:
        with self._acquire_rollout(call.caller) as rollout:
            return pb.ListReleasesResponse(
                releases=map(_build_release_message, rollout.list_summaries())
            )

    def ListReleaseEvents(self, request: Any, call: RequestContext) -> pb.ListReleaseEventsResponse:
        with self._acquire_rollout(call.caller) as rollout:
            events = read_release_events(rollout.connection)
        return pb.ListReleaseEventsResponse(
            events=[pb.ReleaseEvent(**event._asdict()) for event in events]
        )

    def AddRelease(
        self, parts: Iterator[pb.AddReleaseRequest], call: RequestContext
    ) -> pb.AddReleaseResponse:
        with tempfile.TemporaryFile() as pack:
            for part in parts:
                if pack.tell() + pack.write(part.chunk) > MAX_BYTES:
                    raise InvalidInputError("the pack is larger than 16 GiB")
            pack.seek(0)
            with self._acquire_rollout(call.caller) as rollout:
                added = rollout.summarize_release(rollout.add(cast(BinaryIO, pack)))
        return pb.AddReleaseResponse(release=_build_release_message(added))

    def VerifyRelease(self, request: Any, call: RequestContext) -> pb.VerifyReleaseResponse:
        return pb.VerifyReleaseResponse(release=self._apply_action(Rollout.verify, request, call))

    def ShadowRelease(self, request: Any, call: RequestContext) -> pb.ShadowReleaseResponse:
        return pb.ShadowReleaseResponse(
            release=self._apply_action(Rollout.start_shadow, request, call)
        )

    def CanaryRelease(
        self, request: pb.CanaryReleaseRequest, call: RequestContext
    ) -> pb.CanaryReleaseResponse:
        release = self._apply_action(Rollout.start_canary, request, call, share=request.share)
        return pb.CanaryReleaseResponse(release=release)

    def PromoteRelease(
        self, request: pb.PromoteReleaseRequest, call: RequestContext
    ) -> pb.PromoteReleaseResponse:
        release = self._apply_action(Rollout.promote, request, call, force=request.force)
        return pb.PromoteReleaseResponse(release=release)

    def StopRelease(self, request: Any, call: RequestContext) -> pb.StopReleaseResponse:
        return pb.StopReleaseResponse(release=self._apply_action(Rollout.stop, request, call))

    def RetireRelease(
        self, request: pb.RetireReleaseRequest, call: RequestContext
    ) -> pb.RetireReleaseResponse:
        release = self._apply_action(
            Rollout.retire, request, call, even_if_live=request.even_if_live
        )
        return pb.RetireReleaseResponse(release=release)

    def RollBackRelease(
        self, request: pb.RollBackReleaseRequest, call: RequestContext
    ) -> pb.RollBackReleaseResponse:
        with self._acquire_rollout(call.caller) as rollout:
            release = rollout.roll_back(request.kind)
            return pb.RollBackReleaseResponse(
                release=_build_release_message(rollout.summarize_release(release))
            )

    @contextmanager
    def _acquire_rollout(self, actor: str) -> Iterator[Rollout]:
        if not self._semaphore.acquire(blocking=False):
            raise ResourceExhaustedError(
                f"too many release calls in flight (limit {MAX_CONCURRENT_CALLS});"
                " retry with backoff"
            )
        try:
            with self._open_rollout(actor) as rollout:
                yield rollout
        finally:
            self._semaphore.release()

    def _apply_action(
        self, action: Callable[..., object], request: Any, call: RequestContext, **options: Any
    ) -> pb.Release:
        release = ReleaseName.parse(request.release)
        with self._acquire_rollout(call.caller) as rollout:
            action(rollout, release, **options)
            return _build_release_message(rollout.summarize_release(release))


def _build_release_message(summary: Summary) -> pb.Release:
    return ParseDict(summary, pb.Release(), ignore_unknown_fields=True)
