"""Progress on standard error: a bar on a terminal, and a line now and then in a log file."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

LOG_DELAY_SECONDS = 3.0
LOG_INTERVAL_SECONDS = 15.0

Item = TypeVar("Item")


def track_progress(
    items: Iterable[Item],
    title: str,
    total: int | None = None,
    *,
    initial: int = 0,
    get_status: Callable[[], str] | None = None,
) -> Iterator[Item]:
    """Yield `items`, showing under `title` how many are done, counted from `initial`.

    `get_status` is called after each item, for text to show beside the count.
    """
    with _open_bar(items, desc=title, total=total, initial=initial) as bar:
        for item in items:
            yield item
            if get_status:
                bar.set_postfix_str(get_status(), refresh=False)
            bar.update()


@contextmanager
def track_stage(title: str) -> Iterator[None]:
    """Show `title` and the elapsed time while a step that has no count runs."""
    finished = threading.Event()
    with _open_bar(None, desc=title, bar_format="{desc}: {elapsed}") as bar:

        def refresh() -> None:
            while not finished.wait(0.5):
                bar.update()

        thread = threading.Thread(target=refresh, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


class _LogBar(tqdm):  # type: ignore[type-arg]
    """Writes whole lines: the first after a short delay, and the rest at a longer interval."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            print(self, file=sys.stderr, flush=True)
            self.mininterval = LOG_INTERVAL_SECONDS
        return False


def _open_bar(items: Iterable[Any] | None, **options: Any) -> "tqdm[Any]":
    if sys.stderr.isatty():
        return tqdm(items, leave=False, miniters=1, **options)
    return _LogBar(items, leave=False, miniters=1, delay=LOG_DELAY_SECONDS, **options)
