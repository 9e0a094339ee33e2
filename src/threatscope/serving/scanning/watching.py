"""Watches folders and prefixes by listing them again and again, which works on network shares too.

Each source has a thread, so that neither a long scan nor a share that hangs keeps the others from being listed.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.io import s3
from threatscope.serving.scanning.change_tracking import MOST_HELD, ChangeTracker, close_held_file
from threatscope.serving.scanning.items import Item
from threatscope.serving.scanning.sources import list_source, log_skipped

logger = logging.getLogger(__name__)

FOLDER_PAUSE_SECONDS = 0.1
PREFIX_PAUSE_SECONDS = 1.0
SLOW_LISTING_SECONDS = 1.0
SILENT_SECONDS = 60.0  # A source that gives no listing for this long is an error.
STOP_SECONDS = 5.0  # How long `stop` waits for each thread.
NOT_SCANNED = "the watch ended before the file was scanned"


class Watch:
    """A queue of the files that are in the sources or arrive there. As a context manager, it starts on entry.

    Take items from `next_batch`, scan them in order, and call `finish_oldest` after each.
    """

    def __init__(self, sources: Sequence[str]) -> None:
        for source in sources:
            if not (s3.is_address(source) or Path(source).is_dir()):
                raise UsageError(f"{source} is no folder, so it cannot be watched.")
        self._ready: deque[Item] = deque()
        self._open_file_slots = threading.Semaphore(MOST_HELD)
        self._has_news = threading.Event()
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        self._trackers = [
            ChangeTracker(source, self._enqueue, self._open_file_slots) for source in dict.fromkeys(sources)
        ]
        self._deadlines: dict[str, float] = {}  # When each source's next listing is overdue.
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        for tracker in self._trackers:
            listing = list_source(tracker.source)
            for item in listing.items:
                if item.problem and item.source == tracker.source:  # More likely a wrong address than an outage.
                    raise ThreatscopeError(f"{item.shown} cannot be watched: {item.problem}")
            tracker.update(listing, time.monotonic())
        for tracker in self._trackers:
            self._threads.append(threading.Thread(target=self._keep_listing, args=[tracker], daemon=True))
        self._threads.append(threading.Thread(target=self._report_silent_sources, daemon=True))
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()

    def next_batch(self) -> list[Item]:
        """Return the items that wait: first what was there, then whatever is added or replaced.

        If none does, wait a moment for one, and return an empty list if none comes.
        """
        self._has_news.clear()
        if not self._ready and not self._failure:
            self._has_news.wait(FOLDER_PAUSE_SECONDS)
        if self._failure:
            raise self._failure
        return list(self._ready.copy())

    def is_idle(self) -> bool:
        """Return whether every file that has been seen has its result."""
        return not any(tracker.unsettled() for tracker in self._trackers) and not self._ready

    def finish_oldest(self) -> None:
        """Take the oldest item out of the queue, because it has its result, and close its file."""
        close_held_file(self._ready.popleft(), self._open_file_slots)

    def stop(self) -> list[Item]:
        """Stop watching. Return the items that were seen and have no result, each with a `problem` that says so."""
        self._stopping.set()
        for thread in self._threads:
            thread.join(STOP_SECONDS)
        unscanned = list(self._ready.copy())
        for tracker in self._trackers:
            unsettled = [item.classify() if item.held else item for item in tracker.unsettled()]
            log_skipped(tracker.source, [item.name for item in unsettled if item.kind == "other"])
            unscanned += [item for item in unsettled if item.kind != "other"]
        return [replace(item, problem=item.problem or NOT_SCANNED) for item in unscanned]

    def _enqueue(self, item: Item) -> None:
        self._ready.append(item)
        self._has_news.set()

    def _report_silent_sources(self) -> None:
        """Queue an error for each source whose listing is overdue.

        This has a thread of its own, because the scan may hang on the same share as the listing.
        """
        while not self._stopping.wait(1):
            for source, deadline in self._deadlines.copy().items():
                if time.monotonic() > deadline:
                    self._deadlines[source] = math.inf
                    logger.warning(f"{source} has stopped answering.")
                    self._enqueue(Item(source, "", problem="it has stopped answering, and is still waited for"))

    def _keep_listing(self, tracker: ChangeTracker) -> None:
        """List one source and update its tracker, again and again until the watch stops."""
        source = tracker.source
        shortest_pause = PREFIX_PAUSE_SECONDS if s3.is_address(source) else FOLDER_PAUSE_SECONDS
        seconds = 0.0  # How long the last listing took. A pause of twice that leaves time for the scan.
        is_known_slow = False
        try:
            while not self._stopping.wait(max(shortest_pause, 2 * seconds)):
                started = time.monotonic()
                self._deadlines[source] = started + max(SILENT_SECONDS, 10 * seconds)
                listing = list_source(source)
                seconds = time.monotonic() - started
                tracker.update(listing, time.monotonic())
                self._deadlines[source] = math.inf
                if seconds > SLOW_LISTING_SECONDS and not is_known_slow:
                    is_known_slow = True
                    logger.warning(
                        f"Listing {source} is slow. A file that lives under {3 * seconds:.0f} s may go unseen."
                    )
        except Exception as error:  # A thread that ended in silence would leave the watch blind.
            self._failure = error
            self._has_news.set()
