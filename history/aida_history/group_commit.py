"""Group commit for the prediction log: concurrent calls share one INSERT and one WAL flush."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from aida_core.errors import AidaError
from aida_history.audit.prediction_log import Entry, append_entries
from aida_history.database.connections import Connection, Pool

MAX_GROUP_SIZE = 64
STALL_TIMEOUT_SECONDS = 0.05
"""How long an entry waits for a possibly blocked commit in flight before starting another."""


@dataclass(slots=True, eq=False)
class _Write:
    entry: Entry
    is_abandoned: Callable[[], bool]
    is_queued: bool = True
    result: bool | Exception | None = None


class LogWriter:
    """Thread-safe. A caller commits the queued entries itself, so a single call never waits."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._condition = threading.Condition()
        self._queue: list[_Write] = []
        self._active_commit_count = 0

    def append(self, entry: Entry, is_abandoned: Callable[[], bool]) -> bool:
        """Return True once `entry` is committed, or False if its `request_id` is already logged.

        The query is cancelled once `is_abandoned` is true for every entry in its group.
        """
        write = _Write(entry, is_abandoned)
        if group := self._wait_for_group(write):
            self._commit_group(group)
        if isinstance(write.result, Exception):
            raise write.result
        return bool(write.result)

    def _wait_for_group(self, write: _Write) -> list[_Write]:
        """Return the group that this thread must commit: empty if another has finished `write`."""
        with self._condition:
            self._queue.append(write)
            self._condition.wait_for(
                lambda: not (write.is_queued and self._active_commit_count), STALL_TIMEOUT_SECONDS
            )
            if not write.is_queued:
                self._condition.wait_for(lambda: write.result is not None)
                return []
            self._queue.remove(write)
            group = [write, *self._queue[: MAX_GROUP_SIZE - 1]]
            del self._queue[: MAX_GROUP_SIZE - 1]
            for member in group:
                member.is_queued = False
            self._active_commit_count += 1
            return group

    def _commit_group(self, group: list[_Write]) -> None:
        try:
            with self._pool.connection(lambda: all(w.is_abandoned() for w in group)) as connection:
                _insert_group(connection, group)
        except Exception as error:
            for write in group:
                write.result = error if write.result is None else write.result
        finally:
            with self._condition:
                self._active_commit_count -= 1
                self._condition.notify_all()


def _insert_group(connection: Connection, group: list[_Write]) -> None:
    """Set the result of each write. An entry that Postgres rejects fails only its own call."""
    try:
        inserted_ids = append_entries(connection, [write.entry for write in group])
    except AidaError as error:
        if connection.closed:
            raise
        if len(group) == 1:
            group[0].result = error
            return
        for write in group:
            _insert_group(connection, [write])
    else:
        for write in group:
            write.result = write.entry.id in inserted_ids
