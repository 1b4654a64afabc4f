"""Detection of an id that one file gives to different events, such as an order's number.

The store would take each such event for a correction of the one before it.
"""

from array import array
from collections.abc import Hashable

from aida_history.formats.native import MEASUREMENTS
from aida_history.records import Document, Record, Rejected

REPEATED_ID = (
    "id: other rows give it to a different test, code or time; make it unique for each event,"
    " or set updated_at on a correction"
)


class RepeatedIdFinder:
    """Holds 24 bytes for each call of `add`."""

    def __init__(self) -> None:
        self._entries = array("q")

    def add(self, line: int, key: Hashable, identity: Hashable) -> None:
        """Record that `line` uses `key` for the event that `identity` describes."""
        self._entries.extend((hash(key), hash(identity), line))

    def find_conflicting_lines(self) -> set[int]:
        """Return every line whose key is used with more than one identity."""
        if not self._entries:
            return set()
        import numpy as np  # Slow to import, and most loads have no need of it.

        keys, identities, lines = np.frombuffer(self._entries, np.int64).reshape(-1, 3).T
        order = np.argsort(keys)
        sorted_keys = keys[order]
        differs = (np.diff(sorted_keys) == 0) & (np.diff(identities[order]) != 0)
        return set(lines[np.isin(keys, sorted_keys[1:][differs])].tolist())


def reject_repeated_test_ids(documents: list[Document]) -> list[Document]:
    """Reject the native-format lines that use one id for different labs or vitals.

    Unlike a table, JSON Lines is a log, whose later lines may correct any other field.
    """
    tests: dict[Hashable, set[str]] = {}
    measurements = []
    for index, document in enumerate(documents):
        record = document.parts[0][1] if len(document.parts) == 1 else None
        if isinstance(record, Record) and record.shared_name[:1] == ("event",) and record.events:
            event, key = record.events[0], (record.name, record.version.updated_at)
            if event.kind in MEASUREMENTS:
                tests.setdefault(key, set()).add((event.code or event.title or "").casefold())
                measurements.append((index, key, record.subject))
    for index, key, subject in measurements:
        if len(tests[key]) > 1:
            documents[index] = Document(
                documents[index].line, [("", Rejected(REPEATED_ID, subject))]
            )
    return documents
