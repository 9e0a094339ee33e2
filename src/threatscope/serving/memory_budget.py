"""Bounds the memory that threads use for images. A file's size says nothing of how large its picture is."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.05  # How often a waiting thread asks whether its work is still wanted.


class AbandonedError(Exception):
    """The work is not wanted any more, as when its request has ended."""


class MemoryBudget:
    """A number of bytes, `capacity`, of which threads reserve a part before they use it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reserved_bytes = 0
        self._changed = threading.Condition()
        self._next_in_line = threading.Lock()  # Without it, a stream of small needs would starve a large one.

    @contextmanager
    def reserve(self, size: int, is_abandoned: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Wait until `size` bytes are free, and hold them during the block. `size` must be within the capacity.

        Raises `AbandonedError` if `is_abandoned` returns true before the bytes are free.
        """
        with self._next_in_line, self._changed:
            while True:
                if is_abandoned():
                    raise AbandonedError
                if self._try_take(size):
                    break
                self._changed.wait(POLL_SECONDS)
        try:
            yield
        finally:
            self.release(size)

    def reserve_if_spare(self, size: int) -> bool:
        """Reserve `size` bytes if they are free and no thread is waiting. If true, the caller must `release` them."""
        with self._changed:
            return not self._next_in_line.locked() and self._try_take(size)

    def release(self, size: int) -> None:
        """Give back bytes that `reserve_if_spare` has reserved."""
        with self._changed:
            self.reserved_bytes -= size
            self._changed.notify()

    def _try_take(self, size: int) -> bool:
        if self.reserved_bytes + size > self.capacity:
            return False
        self.reserved_bytes += size
        return True
