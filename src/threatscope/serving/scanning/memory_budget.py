"""Bounds the memory that decoding takes across threads. A file's size says nothing of its picture's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

LEAST_BYTES = 1 << 30
BYTES_PER_THREAD = 256 << 20  # A photo of 16 megapixels need not wait.


class MemoryBudget:
    def __init__(self, threads: int) -> None:
        self.total_bytes = max(LEAST_BYTES, threads * BYTES_PER_THREAD)
        self._free_bytes = self.total_bytes
        self._returned = threading.Condition()

    @contextmanager
    def taking(self, needed_bytes: int) -> Iterator[None]:
        """Waits until so much is free. Work that needs more than the total is done alone."""
        taken = min(needed_bytes, self.total_bytes)
        with self._returned:
            self._returned.wait_for(lambda: self._free_bytes >= taken)
            self._free_bytes -= taken
        try:
            yield
        finally:
            with self._returned:
                self._free_bytes += taken
                self._returned.notify_all()
