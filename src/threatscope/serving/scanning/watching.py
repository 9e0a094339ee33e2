"""Watches folders and prefixes by listing them again and again, which works on network shares too.

Each source has a thread, so that neither a long scan nor a share that hangs keeps the others from being looked at.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.io import s3
from threatscope.serving.scanning.change_tracking import MOST_HELD, Arrivals, release
from threatscope.serving.scanning.items import Item
from threatscope.serving.scanning.sources import list_source, pass_over

logger = logging.getLogger(__name__)

FOLDER_PAUSE_SECONDS = 0.1
PREFIX_PAUSE_SECONDS = 1.0
SLOW_LOOK_SECONDS = 1.0
SILENT_SECONDS = 60.0  # A source that gives no listing for this long is an error.
STOP_SECONDS = 5.0
NOT_SCANNED = "the watch ended before the file was scanned"


class Watch:
    """Looks from the moment that it is entered. Its items must be scanned in order, and each then `finish`ed."""

    def __init__(self, sources: Sequence[str]) -> None:
        for source in sources:
            if not (s3.is_address(source) or Path(source).is_dir()):
                raise UsageError(f"{source} is no folder, so it cannot be watched.")
        self._ready: deque[Item] = deque()
        self._slots = threading.Semaphore(MOST_HELD)
        self._news = threading.Event()
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        self._arrivals = [Arrivals(source, self._hand_over, self._slots) for source in dict.fromkeys(sources)]
        self._deadlines: dict[str, float] = {}  # When each source's next listing is overdue.
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        for arrivals in self._arrivals:
            listing = list_source(arrivals.source)
            for item in listing.items:
                if item.problem and item.source == arrivals.source:  # More likely a wrong address than an outage.
                    raise ThreatscopeError(f"{item.shown} cannot be watched: {item.problem}")
            arrivals.update(listing, time.monotonic())
        for arrivals in self._arrivals:
            self._threads.append(threading.Thread(target=self._keep_looking, args=[arrivals], daemon=True))
        self._threads.append(threading.Thread(target=self._notice_silence, daemon=True))
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()

    def batches(self) -> Iterator[list[Item]]:
        """Without end: what is there, then whatever is added or replaced."""
        while True:
            self._news.clear()
            if self._failure:
                raise self._failure
            if self._ready:
                yield list(self._ready.copy())
            else:
                self._news.wait(1)

    def finish(self) -> None:
        """The oldest item has its result."""
        release(self._ready.popleft(), self._slots)

    def stop(self) -> list[Item]:
        """Stops looking. Returns what was seen and has no result, each with its problem."""
        self._stopping.set()
        for thread in self._threads:
            thread.join(STOP_SECONDS)
        left = list(self._ready.copy())
        for arrivals in self._arrivals:
            unsettled = [item.classified() if item.held else item for item in arrivals.unsettled()]
            pass_over(arrivals.source, [item.name for item in unsettled if item.kind == "other"])
            left += [item for item in unsettled if item.kind != "other"]
        return [replace(item, problem=item.problem or NOT_SCANNED) for item in left]

    def _hand_over(self, item: Item) -> None:
        self._ready.append(item)
        self._news.set()

    def _notice_silence(self) -> None:
        """The scan may hang on the same share as the listing, so this has a thread of its own."""
        while not self._stopping.wait(1):
            for source, deadline in self._deadlines.copy().items():
                if time.monotonic() > deadline:
                    self._deadlines[source] = math.inf
                    logger.info(f"{source} has stopped answering.")
                    self._hand_over(Item(source, "", problem="it has stopped answering, and is still waited for"))

    def _keep_looking(self, arrivals: Arrivals) -> None:
        source = arrivals.source
        shortest_pause = PREFIX_PAUSE_SECONDS if s3.is_address(source) else FOLDER_PAUSE_SECONDS
        seconds = 0.0  # That the last listing took. A pause of twice that leaves time for the scan.
        is_known_slow = False
        try:
            while not self._stopping.wait(max(shortest_pause, 2 * seconds)):
                started = time.monotonic()
                self._deadlines[source] = started + max(SILENT_SECONDS, 10 * seconds)
                listing = list_source(source)
                seconds = time.monotonic() - started
                arrivals.update(listing, time.monotonic())
                self._deadlines[source] = math.inf
                if seconds > SLOW_LOOK_SECONDS and not is_known_slow:
                    is_known_slow = True
                    logger.info(f"Listing {source} is slow. A file that lives under {3 * seconds:.0f} s may go unseen.")
        except Exception as error:  # A thread that ended in silence would leave the watch blind.
            self._failure = error
            self._news.set()
