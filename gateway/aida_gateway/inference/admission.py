"""Admission control for Triton, whose own FIFO queue is unbounded.

Short and long cases have separate queues, so a short one waits for at most one long one on each
server. A request that would miss its deadline is rejected immediately.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aida_core.errors import ResourceExhaustedError, UnavailableError
from aida_gateway.request_context import RequestContext

LONG_CASE_TOKENS = 1024
MIN_INFERENCE_TIMEOUT_SECONDS = 20.0
"""A case keeps its slot this long even if its client disconnects. Triton still runs a cancelled
case, so releasing the slot immediately would let Triton's queue grow."""

MIN_QUEUE_LIMIT = 128

_POLL_INTERVAL_SECONDS = 0.5
"""How often a queued call checks for cancellation and outages. A free slot wakes it at once."""


@dataclass
class _RequestQueue:
    slots_per_server: int  # For each Triton server.
    max_queued: int
    max_wait_seconds: float  # Seconds.
    running: dict[threading.Event, int] = field(default_factory=dict)  # Server count at start.
    mean_service_seconds: float = 0.0  # Moving average of the time that a slot is held.
    waiting: deque[threading.Event] = field(default_factory=deque)
    reserved: set[RequestContext] = field(
        default_factory=set
    )  # Admitted, and still reading the history.


class AdmissionController:
    def __init__(self, servers: Callable[[], int], slots: int) -> None:
        self._servers = servers
        queue_limit = max(MIN_QUEUE_LIMIT, 2 * slots)
        self._short = _RequestQueue(slots, max_queued=queue_limit, max_wait_seconds=2.0)
        self._long = _RequestQueue(
            max(slots // 3, 1), max_queued=queue_limit // 4, max_wait_seconds=20.0
        )
        self._lock = threading.Lock()
        self._long_ended = 0.0
        self.slot_count = slots

    def get_capacity(self) -> int:
        """Return how many calls can run or wait at once, with one Triton server."""
        return sum(queue.slots_per_server + queue.max_queued for queue in (self._short, self._long))

    def reject_if_full(self, call: RequestContext) -> None:
        """Raise ResourceExhaustedError if the queue has no capacity for `call`."""
        with self._lock:
            self._check_capacity(self._short, call)

    @contextmanager
    def reserve(self, call: RequestContext) -> Iterator[None]:
        """Count `call` as queued until it asks for a slot, so that it is not refused after its
        history has been read. Concurrent requests need distinct `Call` objects."""
        with self._lock:
            self._check_capacity(self._short, call)
            self._short.reserved.add(call)
        try:
            yield
        finally:
            self._short.reserved.discard(call)

    @contextmanager
    def acquire_slot(self, call: RequestContext, tokens: int) -> Iterator[None]:
        queue, granted = self._long if tokens > LONG_CASE_TOKENS else self._short, threading.Event()
        with self._lock:
            if call not in queue.reserved:
                self._check_capacity(queue, call)
            self._short.reserved.discard(call)
            queue.waiting.append(granted)
            self._assign_free_slots()
        start_time = None
        try:
            while not granted.wait(min(call.check_deadline(), _POLL_INTERVAL_SECONDS)):
                self._require_healthy_server()
                with self._lock:
                    self._assign_free_slots()
            start_time = time.monotonic()
            yield
        finally:
            with self._lock:
                if granted.is_set():
                    del queue.running[granted]
                else:
                    queue.waiting.remove(granted)
                if start_time:
                    # Cap outliers, such as a release's first request, which would block the queue.
                    service_seconds = min(
                        time.monotonic() - start_time, 4 * queue.mean_service_seconds + 0.1
                    )
                    queue.mean_service_seconds += (service_seconds - queue.mean_service_seconds) / 4
                    self._long_ended = time.monotonic() if queue is self._long else self._long_ended
                self._assign_free_slots()

    def _count_slots(self, queue: _RequestQueue) -> int:
        """Count a stalled server while it holds requests, or they would take the others' slots."""
        return queue.slots_per_server * max(self._servers(), 1, *queue.running.values())

    def _check_capacity(self, queue: _RequestQueue, call: RequestContext) -> None:
        slot_count = self._count_slots(queue)
        queued_count = len(queue.running) + len(queue.waiting) + len(queue.reserved) - slot_count
        if queued_count < 0:
            return
        self._require_healthy_server()
        wait_seconds = (queued_count + 1) / slot_count * queue.mean_service_seconds
        is_too_slow = (
            wait_seconds > queue.max_wait_seconds
            or wait_seconds + 1.5 * queue.mean_service_seconds > call.check_deadline()
        )
        if is_too_slow or queued_count >= queue.max_queued:
            raise ResourceExhaustedError(
                f"inference queue is full ({queued_count} queued, limit {queue.max_queued},"
                f" estimated wait {wait_seconds:.1f} s); retry with backoff"
            )

    def _require_healthy_server(self) -> None:
        """Check only queued requests: one with a free slot tries, as Triton may have recovered."""
        if not self._servers():
            raise UnavailableError("Triton does not answer")

    def _assign_free_slots(self) -> None:
        # While short cases queue, long ones get half of the time.
        has_cooled_down = time.monotonic() - self._long_ended > self._long.mean_service_seconds
        for queue in (
            (self._short, self._long)
            if has_cooled_down or not self._short.waiting
            else [self._short]
        ):
            while queue.waiting and len(queue.running) < self._count_slots(queue):
                queue.running[waiter := queue.waiting.popleft()] = self._servers()
                waiter.set()
