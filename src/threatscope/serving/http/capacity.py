"""What requests share: places in a queue, memory, and turns at the network."""

import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from threatscope.core.arrays import Pixels
from threatscope.runtime.backends.protocol import Runner
from threatscope.runtime.detector import Detector
from threatscope.runtime.postprocessing import Candidates
from threatscope.serving.http.limits import busy
from threatscope.serving.http.uploads import Upload

TILES_A_TURN = 8
YIELD_SECONDS = 0.001  # After a turn, or this thread would take the next before a waiting one has woken.
POLL_SECONDS = 0.05


class AbandonedError(Exception):
    """The request has ended, so its work stops."""


class Queue:
    """Counts the requests that wait for its threads or run on them. Only the event loop calls it."""

    def __init__(self, name: str, places: int, threads: int, capacity_bytes: int) -> None:
        self.name = name
        self.places = places
        self.capacity_bytes = capacity_bytes
        self.threads = ThreadPoolExecutor(threads)
        self.length = 0
        self._held_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.length >= self.places

    @contextmanager
    def place(self, upload: Upload) -> Iterator[None]:
        """Raises a 429 if there is none."""
        size = len(upload.content)
        if self.is_full or self._held_bytes + size > self.capacity_bytes:
            raise busy(f"{self.name} is full")
        self.length += 1
        self._held_bytes += size
        try:
            yield
        finally:
            self.length -= 1
            self._held_bytes -= size


class MemoryBudget:
    """Bytes that threads reserve before they use them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reserved_bytes = 0
        self._changed = threading.Condition()
        self._next_in_line = threading.Lock()  # Or a stream of small needs would starve a large one.

    @contextmanager
    def reserved(self, size: int, is_abandoned: Callable[[], bool]) -> Iterator[None]:
        """Waits until `size` bytes are free, which must be within the capacity. Raises AbandonedError meanwhile."""
        with self._next_in_line, self._changed:
            while not is_abandoned():
                if self._take(size):
                    break
                self._changed.wait(POLL_SECONDS)
            else:
                raise AbandonedError
        try:
            yield
        finally:
            self.release(size)

    def reserve_if_spare(self, size: int) -> bool:
        """Never waits, and never goes ahead of a thread that does. If true, the caller must `release` it."""
        with self._changed:
            return not self._next_in_line.locked() and self._take(size)

    def release(self, size: int) -> None:
        with self._changed:
            self.reserved_bytes -= size
            self._changed.notify()

    def _take(self, size: int) -> bool:
        if self.reserved_bytes + size > self.capacity:
            return False
        self.reserved_bytes += size
        return True


def taking_turns(detector: Detector, upload: Upload) -> Detector:
    """The same model, but it gives up the network after every few tiles, and stops once `upload` is closed."""
    polite = copy.copy(detector)
    polite.runner = _RuntimeInTurns(detector.runner, upload)
    return polite


class _RuntimeInTurns:
    def __init__(self, runtime: Runner, upload: Upload) -> None:
        self.worker_threads = runtime.worker_threads
        self._runtime = runtime
        self._upload = upload

    def __call__(self, canvases: Sequence[Pixels], floor: float = 0.0, alone: bool = False) -> list[Candidates]:
        proposals = []
        for start in range(0, len(canvases), TILES_A_TURN):
            if self._upload.is_closed:
                raise AbandonedError
            # The graph that is kept for a caller who is alone. The others stay free for ordinary images.
            proposals += self._runtime(canvases[start : start + TILES_A_TURN], floor, alone=True)
            time.sleep(YIELD_SECONDS)
        return proposals

    def warm_up(self, canvas: Pixels) -> None:
        self._runtime.warm_up(canvas)
