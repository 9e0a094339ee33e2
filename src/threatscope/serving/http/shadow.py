"""Tries a second model on live images without letting it decide, in the time and the memory that are left over."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import orjson

from threatscope.core.results import Result
from threatscope.runtime.detector import Detector
from threatscope.serving.http.memory_estimates import Header, estimate_cost
from threatscope.serving.http.metrics import Metrics
from threatscope.serving.memory_budget import MemoryBudget
from threatscope.serving.model_reloading import ModelReloader

logger = logging.getLogger(__name__)

BACKLOG = 4  # The most images that wait for the shadow or run on it.


class Shadow:
    """A model that scans each image after it has been answered. Its decisions are counted, and differences logged."""

    def __init__(self, reloader: ModelReloader, memory: MemoryBudget, metrics: Metrics) -> None:
        self.reloader = reloader
        self._memory = memory
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1)
        self._places = threading.Semaphore(BACKLOG)

    def offer(self, content: bytes, header: Header, served: Result) -> None:
        """Queue an image for the shadow, and return at once. `served` is the result that the caller was given.

        An image for which there is no place or no memory is counted as `skipped`.
        """
        detector = self.reloader.current.detector
        needed = estimate_cost(header, detector.manifest).peak_bytes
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
            logger.warning(f"The shadow {detector.version} failed: {error}")
            decision = "error"
        finally:
            self._memory.release(reserved_bytes)
            self._places.release()
        self._metrics.shadowed.labels(detector.version, served.decision, decision).inc()
        if decision != served.decision:
            difference = {"source": served.source, "served": served.decision, detector.version: decision}
            logger.info(f"The shadow differs: {orjson.dumps(difference).decode()}")
