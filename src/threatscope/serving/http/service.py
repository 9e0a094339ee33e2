"""Decides on uploads, with drift and a shadow behind the model.

Ordinary images, large ones and explanations each have their own queue and threads, so none waits behind another kind.
A thread reserves the memory that an image's header calls for before it decodes it.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from threatscope.core.parallel import split_into_chunks
from threatscope.core.results import Result
from threatscope.runtime.detector import Detector
from threatscope.serving.http.capacity import AbandonedError, MemoryBudget, Queue, taking_turns
from threatscope.serving.http.explanations import Illustrator
from threatscope.serving.http.limits import MIB, Limits
from threatscope.serving.http.memory_estimates import ORDINARY_FILE_BYTES, Cost, Header, cost_of
from threatscope.serving.http.metrics import Metrics
from threatscope.serving.http.model_reloading import Follower, Loaded
from threatscope.serving.http.shadow import Shadow
from threatscope.serving.http.uploads import Upload, Uploads

EXPLANATION_PLACES = 2

Answer = dict[str, Any]


class _Outcome(NamedTuple):
    loaded: Loaded
    header: Header
    result: Result


_Promise = Future[_Outcome | None]  # None for an image that turns out to belong in the queue of large ones.


class _Job(NamedTuple):
    upload: Upload
    header: Header
    cost: Cost
    outcome: _Promise


class Service:
    def __init__(self, model: str, shadow: str | None, limits: Limits) -> None:
        self.served = Follower(model)
        self.limits = limits
        threads = self.served.current.detector.runner.worker_threads
        room = limits.all_uploads_bytes
        self.uploads = Uploads(limits.upload_bytes, room)
        # A quarter of the room for uploads is left to ordinary images, whatever else is waiting.
        self.ordinary = Queue("the queue", limits.queue, threads, room)
        self.large = Queue("the queue of large images", limits.queue, threads, room // 2)
        self.explanations = Queue("the queue of explanations", EXPLANATION_PLACES, 1, room // 4)
        self.ordinary_memory = MemoryBudget(limits.ordinary_memory_bytes)
        self.large_memory = MemoryBudget(limits.large_memory_bytes)
        self._waiting: deque[tuple[Upload, _Promise]] = deque()
        self._illustrator = Illustrator()

        self.metrics = metrics = Metrics(self.served)
        metrics.queued.set_function(lambda: self.ordinary.length)
        metrics.queued_large.set_function(lambda: self.large.length)
        metrics.uploading.set_function(lambda: len(self.uploads.arriving))
        metrics.upload_bytes.set_function(lambda: self.uploads.held_bytes)
        metrics.pixel_bytes.set_function(lambda: self.ordinary_memory.reserved_bytes + self.large_memory.reserved_bytes)
        self.shadow = Shadow(Follower(shadow), self.large_memory, metrics) if shadow else None

    @contextmanager
    def following(self, seconds: float) -> Iterator[None]:
        stopped = threading.Event()
        for follower in [self.served, self.shadow.follower] if self.shadow else [self.served]:
            threading.Thread(target=follower.follow, args=(seconds, stopped), daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def why_not_ready(self) -> str | None:
        """None if an ordinary image that came now would be taken, and decided at full speed."""
        if not self.served.warm:
            return "the model is still being compiled"
        if self.ordinary.is_full:
            return "the queue is full"
        if not self.uploads.has_room():
            return "there is no room for uploads"
        return None

    def answer(self, result: Result, detector: Detector | None = None) -> Answer:
        detector = detector or self.served.current.detector
        named = {"model": detector.version, "bundle": detector.bundle.sha256, "synthetic": detector.manifest.synthetic}
        return result.as_json() | named

    async def scan(self, upload: Upload, source: str) -> Answer:
        """Raises a 429 if its queue is full, and a 413 if it needs more memory than there is."""
        started = time.perf_counter()
        outcome = None
        # Headers are read by the threads, because a long one would hold up the event loop.
        if len(upload.content) <= ORDINARY_FILE_BYTES:
            with self.ordinary.place(upload):
                promised = _Promise()
                self._waiting.append((upload, promised))
                self.ordinary.threads.submit(self._decide_on_waiting)
                outcome = await asyncio.wrap_future(promised)
        if outcome is None:
            with self.large.place(upload):
                outcome = await asyncio.wrap_future(self.large.threads.submit(self._decide_on_large, upload))
            assert outcome is not None  # Only a request that has ended is abandoned.

        (detector, drift), header, result = outcome
        self.metrics.seconds.observe(time.perf_counter() - started)
        self.metrics.decisions.labels(detector.version, result.decision).inc()
        for reason in result.reasons:
            self.metrics.reasons.labels(detector.version, reason).inc()
        if not result.error:
            drift.add(source, result.statistics)
            if self.shadow:
                self.shadow.offer(upload.content, header, result)
        return self.answer(result, detector)

    async def explain(self, upload: Upload) -> Answer:
        """As `scan`, with pictures."""
        with self.explanations.place(upload):
            answer = await asyncio.wrap_future(self.explanations.threads.submit(self._explain, upload))
        assert answer is not None  # Only a request that has ended is abandoned.
        return answer

    def _decide_on_waiting(self) -> None:
        """Under load a thread takes its share of the queue at once, which is faster than one by one."""
        loaded = self.served.current
        taken = []
        with suppress(IndexError):  # Another thread has taken them.
            # One share is left over, for the thread that finishes next.
            share = math.ceil(self.ordinary.length / (loaded.detector.runner.worker_threads + 1))
            for _ in range(max(1, share)):
                taken.append(self._waiting.popleft())
        taken = [(upload, outcome) for upload, outcome in taken if outcome.set_running_or_notify_cancel()]
        try:
            jobs = []
            for upload, outcome in taken:
                header = Header.read(upload.content)
                cost = cost_of(header, loaded.detector.manifest)
                if cost.is_ordinary and cost.peak_bytes <= self.ordinary_memory.capacity:
                    jobs.append(_Job(upload, header, cost, outcome))
                elif cost.peak_bytes <= self.large_memory.capacity:
                    outcome.set_result(None)
                else:
                    outcome.set_exception(self._too_large(header, cost.peak_bytes))
            for batch in split_into_chunks(jobs, lambda job: job.cost.scanning_bytes):
                self._decide_on_batch(loaded, batch)
        except Exception as error:
            for _, outcome in taken:
                if not outcome.done():
                    outcome.set_exception(error)

    def _decide_on_batch(self, loaded: Loaded, batch: list[_Job]) -> None:
        needed = max(job.cost.preparing_bytes for job in batch) + sum(job.cost.scanning_bytes for job in batch)
        if needed > self.ordinary_memory.capacity:
            for job in batch:
                self._decide_on_batch(loaded, [job])
            return
        with (
            suppress(AbandonedError),
            self.ordinary_memory.reserved(needed, lambda: all(job.upload.is_closed for job in batch)),
        ):
            wanted = [job for job in batch if not job.upload.is_closed]
            alone = self.ordinary.length == 1 and not self.large.length and not self.explanations.length
            # A generator, so that an upload which is closed meanwhile is neither kept nor decoded.
            results = loaded.detector.scan_named(((job.upload.name, job.upload.content) for job in wanted), alone)
            for job, result in zip(wanted, results, strict=True):
                job.outcome.set_result(_Outcome(loaded, job.header, result))

    def _decide_on_large(self, upload: Upload) -> _Outcome | None:
        """None if the request ended first."""
        loaded = self.served.current
        header = Header.read(upload.content)
        needed = cost_of(header, loaded.detector.manifest).peak_bytes
        if needed > self.large_memory.capacity:
            raise self._too_large(header, needed)
        # The inner `suppress` frees the traceback, and the pixels in it, before their memory goes to another.
        with (
            suppress(AbandonedError),
            self.large_memory.reserved(needed, lambda: upload.is_closed),
            suppress(AbandonedError),
        ):
            (result,) = taking_turns(loaded.detector, upload).scan_named([(upload.name, upload.content)])
            return _Outcome(loaded, header, result)
        return None

    def _explain(self, upload: Upload) -> Answer | None:
        """None if the request ended first."""
        detector = self.served.current.detector
        header = Header.read(upload.content)
        cost = cost_of(header, detector.manifest)
        if cost.explaining_bytes > self.large_memory.capacity:
            raise self._too_large(header, cost.explaining_bytes)
        is_small = cost.is_ordinary and cost.explaining_bytes <= self.ordinary_memory.capacity // 4
        memory = self.ordinary_memory if is_small else self.large_memory
        with (
            suppress(AbandonedError),
            memory.reserved(cost.explaining_bytes, lambda: upload.is_closed),
            suppress(AbandonedError),
        ):
            content = upload.content
            result = taking_turns(detector, upload).scan_named([(upload.name, content)])[0]
            answer = self.answer(result, detector)
            if result.error or upload.is_closed:
                return answer
            return answer | self._illustrator.pictures(detector, detector.decode(content), result)
        return None

    def _too_large(self, header: Header, needed: int) -> HTTPException:
        width, height = header.size_wh
        return HTTPException(
            413,
            f"the image is {width}x{height} and needs {math.ceil(needed / MIB):,} MiB, but one image may take "
            f"{self.large_memory.capacity // MIB:,}; send a smaller one, or serve with more --memory-mib",
        )
