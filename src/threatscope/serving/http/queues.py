"""Keeps heavy requests from holding up the others: queues of limited length, and turns at the network."""

import copy
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from threatscope.core.arrays import Pixels
from threatscope.runtime.backends.protocol import Runner
from threatscope.runtime.detector import Detector
from threatscope.runtime.postprocessing import Candidates
from threatscope.serving.http.limits import busy_error
from threatscope.serving.http.uploads import Upload
from threatscope.serving.memory_budget import AbandonedError

TILES_PER_TURN = 8
YIELD_SECONDS = 0.001  # Without this pause, a thread would take its next turn before a waiting one has woken.


class Queue:
    """A pool of threads that admits at most `places` requests, whose uploads take at most `capacity_bytes`.

    `length` counts the requests that wait or run. Only the event loop may use a queue.
    """

    def __init__(self, name: str, places: int, threads: int, capacity_bytes: int) -> None:
        self.name = name
        self.places = places
        self.capacity_bytes = capacity_bytes
        self.threads = ThreadPoolExecutor(threads)
        self.length = 0
        self._held_bytes = 0

    @property
    def is_full(self) -> bool:
        """Whether all places are taken."""
        return self.length >= self.places

    @contextmanager
    def hold_place(self, upload: Upload) -> Iterator[None]:
        """Hold a place for the upload during the block. Raises a 429 if there is none."""
        size = len(upload.content)
        if self.is_full or self._held_bytes + size > self.capacity_bytes:
            raise busy_error(f"{self.name} is full")
        self.length += 1
        self._held_bytes += size
        try:
            yield
        finally:
            self.length -= 1
            self._held_bytes -= size


def share_network(detector: Detector, upload: Upload) -> Detector:
    """Return a copy of the detector that lets other requests use the network after every few tiles.

    It raises `AbandonedError` at its next turn once `upload` is closed.
    """
    sharing = copy.copy(detector)
    sharing.runner = _RunnerInTurns(detector.runner, upload)
    return sharing


class _RunnerInTurns:
    """A `Runner` that gives its tiles to another runner a few at a time."""

    def __init__(self, runner: Runner, upload: Upload) -> None:
        self.worker_threads = runner.worker_threads
        self._runner = runner
        self._upload = upload

    def __call__(self, inputs: Sequence[Pixels], min_score: float = 0.0, alone: bool = False) -> list[Candidates]:
        candidates = []
        for start in range(0, len(inputs), TILES_PER_TURN):
            if self._upload.is_closed:
                raise AbandonedError
            # `alone` uses the one infer request that has all cores. The others stay free for ordinary images.
            candidates += self._runner(inputs[start : start + TILES_PER_TURN], min_score, alone=True)
            time.sleep(YIELD_SECONDS)
        return candidates

    def warm_up(self, network_input: Pixels) -> None:
        self._runner.warm_up(network_input)
