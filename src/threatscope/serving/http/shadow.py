"""A second model that sees images after their answers, with the time and the memory that are left over."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import orjson

from threatscope.core.results import Result
from threatscope.runtime.detector import Detector
from threatscope.serving.http.capacity import MemoryBudget
from threatscope.serving.http.memory_estimates import Header, cost_of
from threatscope.serving.http.metrics import Metrics
from threatscope.serving.http.model_reloading import Follower

logger = logging.getLogger(__name__)

BACKLOG = 4


class Shadow:
    def __init__(self, follower: Follower, memory: MemoryBudget, metrics: Metrics) -> None:
        self.follower = follower
        self._memory = memory
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1)
        self._places = threading.Semaphore(BACKLOG)

    def offer(self, content: bytes, header: Header, served: Result) -> None:
        """Returns at once. An image that finds no place or no memory is counted as `skipped`."""
        detector = self.follower.current.detector
        needed = cost_of(header, detector.manifest).peak_bytes
        if self._places.acquire(blocking=False):
            if self._memory.reserve_if_spare(needed):
                self._thread.submit(self._compare, detector, content, served, needed)
                return
            self._places.release()
        self._metrics.shadowed.labels(detector.version, served.decision, "skipped").inc()

    def _compare(self, detector: Detector, content: bytes, served: Result, reserved_bytes: int) -> None:
        try:
            decision = detector.scan_named([(served.source, content)])[0].decision
        except Exception as error:  # No one waits for this thread, so it would fail unseen.
            logger.info(f"The shadow {detector.version} failed: {error}")
            decision = "error"
        finally:
            self._memory.release(reserved_bytes)
            self._places.release()
        self._metrics.shadowed.labels(detector.version, served.decision, decision).inc()
        if decision != served.decision:
            said = {"source": served.source, "served": served.decision, detector.version: decision}
            logger.info(f"The shadow differs: {orjson.dumps(said).decode()}")
