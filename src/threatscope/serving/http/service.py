"""Decides on uploaded images, and keeps the metrics, the drift statistics and the shadow model up to date.

Ordinary images, large images and explanations each have their own queue and threads, so none waits behind another kind.
Before a thread decodes an image, it reserves the memory that the image's header calls for.
"""

import asyncio
import hashlib
import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from starlette.exceptions import HTTPException

from threatscope.core.parallel import split_into_chunks
from threatscope.core.results import Result
from threatscope.core.units import decide_unit
from threatscope.io.dicos.identity import Identity
from threatscope.runtime.detector import Detector
from threatscope.runtime.explanations import HeatMapMethod
from threatscope.runtime.view_marks import marks_of_file
from threatscope.serving.decision_log.entries import Origin
from threatscope.serving.http.answers import ImageAnswer, UnitAnswer
from threatscope.serving.http.explanations import Illustrator
from threatscope.serving.http.limits import MIB, Limits
from threatscope.serving.http.memory_estimates import ORDINARY_FILE_BYTES, Cost, Header, estimate_cost
from threatscope.serving.http.metrics import Metrics
from threatscope.serving.http.queues import Queue, share_network
from threatscope.serving.http.shadow import Shadow
from threatscope.serving.http.uploads import Upload, Uploads
from threatscope.serving.memory_budget import AbandonedError, MemoryBudget
from threatscope.serving.model_reloading import LoadedModel, ModelReloader

EXPLANATION_PLACES = 2


class _Decided(NamedTuple):
    """An image's result, with the model that gave it."""

    loaded: LoadedModel
    header: Header
    result: Result
    sha256: str  # Of the upload.


_FutureDecision = Future[_Decided | None]  # None for an image that turns out to belong in the queue of large ones.


class _Job(NamedTuple):
    """An ordinary image that a thread has taken, and the future on which its request waits."""

    upload: Upload
    header: Header
    cost: Cost
    sha256: str
    future: _FutureDecision


class Service:
    """Everything behind the routes: the served model, any shadow model, the queues and the memory budgets."""

    def __init__(self, model: str, shadow: str | None, limits: Limits, views: int | None = None) -> None:
        """`views` is how many views a unit has. By default the bundle says."""
        self.views = views
        self.served = ModelReloader(model)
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
        self._waiting: deque[tuple[Upload, _FutureDecision]] = deque()  # The uploads in the ordinary queue.
        self._illustrator = Illustrator()

        self.metrics = metrics = Metrics(self.served)
        metrics.queued.set_function(lambda: self.ordinary.length)
        metrics.queued_large.set_function(lambda: self.large.length)
        metrics.uploading.set_function(lambda: len(self.uploads.arriving))
        metrics.upload_bytes.set_function(lambda: self.uploads.held_bytes)
        metrics.pixel_bytes.set_function(lambda: self.ordinary_memory.reserved_bytes + self.large_memory.reserved_bytes)
        self.shadow = Shadow(ModelReloader(shadow), self.large_memory, metrics) if shadow else None

    @contextmanager
    def reload_models(self, poll_seconds: float) -> Iterator[None]:
        """During the block, keep the served model and the shadow at the versions that their names mean."""
        shadow = self.shadow.reloader.kept_current(poll_seconds) if self.shadow else nullcontext()
        with self.served.kept_current(poll_seconds), shadow:
            yield

    def why_not_ready(self) -> str | None:
        """Return why an ordinary image would be refused or slow at this moment, or None if it would not."""
        if not self.served.is_warm:
            return "the model is still being compiled"
        if self.ordinary.is_full:
            return "the queue is full"
        if not self.uploads.has_room():
            return "there is no room for uploads"
        return None

    async def scan(self, upload: Upload, source: str) -> ImageAnswer:
        """Decide on an upload. `source` names the lane or camera, for drift.

        Raises a 429 if the image's queue is full, and a 413 if it needs more memory than there is.
        """
        decided = await self._decide(upload)
        self._monitor(decided, upload, source)
        return ImageAnswer(decided.result, decided.loaded.detector, decided.sha256)

    async def scan_unit(
        self, uploads: list[Upload], name: str, source: str, identities: list[Identity | None]
    ) -> UnitAnswer:
        """Decide on the views of the unit `name`, all with one model. It raises what `scan` does.

        `identities` are the uploads' DICOS headers.
        """
        views = [await self._decide(upload) for upload in uploads]
        while any(view.loaded is not views[0].loaded for view in views):  # A new model came in between.
            views = [await self._decide(upload) for upload in uploads]
        for view, upload in zip(views, uploads, strict=True):
            self._monitor(view, upload, source)
        detector = views[0].loaded.detector
        files = [(view.sha256, identity) for view, identity in zip(views, identities, strict=True)]
        marks = [marks_of_file(*file) for file in files]
        result = decide_unit(name, [view.result for view in views], marks, detector.expected_views(self.views))
        self.metrics.unit_decisions.labels(detector.version, result.decision).inc()
        return UnitAnswer(result, detector, [Origin.of(sha256, detector, identity) for sha256, identity in files])

    async def explain(self, upload: Upload, method: HeatMapMethod) -> ImageAnswer:
        """Return the answer that `scan` would, with pictures. It counts in no decision metric, nor in drift."""
        with self.explanations.hold_place(upload):
            answer = await asyncio.wrap_future(self.explanations.threads.submit(self._explain, upload, method))
        assert answer is not None  # Only a request that has ended is abandoned.
        return answer

    async def _decide(self, upload: Upload) -> _Decided:
        """Give an upload to the queue in which it belongs, and wait for its result."""
        started = time.perf_counter()
        decided = None
        # Headers are read by the threads, because a long one would hold up the event loop.
        if len(upload.content) <= ORDINARY_FILE_BYTES:
            with self.ordinary.hold_place(upload):
                future = _FutureDecision()
                self._waiting.append((upload, future))
                self.ordinary.threads.submit(self._decide_on_waiting)
                decided = await asyncio.wrap_future(future)
        if decided is None:
            with self.large.hold_place(upload):
                decided = await asyncio.wrap_future(self.large.threads.submit(self._decide_on_large, upload))
            assert decided is not None  # Only a request that has ended is abandoned.

        self.metrics.seconds.observe(time.perf_counter() - started)
        return decided

    def _monitor(self, decided: _Decided, upload: Upload, source: str) -> None:
        """Count a decision in the metrics and the drift statistics, and offer its image to the shadow."""
        detector, drift = decided.loaded
        result = decided.result
        self.metrics.decisions.labels(detector.version, result.decision).inc()
        for reason in result.reasons:
            self.metrics.reasons.labels(detector.version, reason).inc()
        if not result.error:
            drift.add(source, result.statistics)
            if self.shadow:
                self.shadow.offer(upload.content, decided.header, result)

    def _decide_on_waiting(self) -> None:
        """Decide on this thread's share of the ordinary queue. Under load, batches are faster than single images."""
        loaded = self.served.current
        taken = self._take_share(loaded.detector.runner.worker_threads)
        try:
            jobs = self._keep_ordinary(loaded.detector, taken)
            for batch in split_into_chunks(jobs, lambda job: job.cost.scanning_bytes):
                self._decide_on_batch(loaded, batch)
        except Exception as error:
            for _, future in taken:
                if not future.done():
                    future.set_exception(error)

    def _take_share(self, threads: int) -> list[tuple[Upload, _FutureDecision]]:
        """Take one thread's share of the waiting uploads, and drop those whose requests were cancelled."""
        # One share is left over, for the thread that finishes next.
        share = math.ceil(self.ordinary.length / (threads + 1))
        taken = []
        with suppress(IndexError):  # Other threads have taken the rest.
            for _ in range(max(1, share)):
                taken.append(self._waiting.popleft())
        return [(upload, future) for upload, future in taken if future.set_running_or_notify_cancel()]

    def _keep_ordinary(self, detector: Detector, taken: list[tuple[Upload, _FutureDecision]]) -> list[_Job]:
        """Return jobs for the ordinary images. Send the large ones to their queue, and refuse those too large."""
        jobs = []
        for upload, future in taken:
            header = Header.read(upload.content)
            cost = estimate_cost(header, detector.manifest)
            if cost.is_ordinary and cost.peak_bytes <= self.ordinary_memory.capacity:
                jobs.append(_Job(upload, header, cost, _hash(upload), future))
            elif cost.peak_bytes <= self.large_memory.capacity:
                future.set_result(None)
            else:
                future.set_exception(self._too_large_error(header, cost.peak_bytes))
        return jobs

    def _decide_on_batch(self, loaded: LoadedModel, batch: list[_Job]) -> None:
        """Scan ordinary images together, or one by one if together they need more memory than there is."""
        needed = max(job.cost.preparing_bytes for job in batch) + sum(job.cost.scanning_bytes for job in batch)
        if needed > self.ordinary_memory.capacity:
            for job in batch:
                self._decide_on_batch(loaded, [job])
            return
        with (
            suppress(AbandonedError),
            self.ordinary_memory.reserve(needed, lambda: all(job.upload.is_closed for job in batch)),
        ):
            wanted = [job for job in batch if not job.upload.is_closed]
            alone = self.ordinary.length == 1 and not self.large.length and not self.explanations.length
            # A generator, so that an upload which is closed meanwhile is neither kept nor decoded.
            results = loaded.detector.scan_named(((job.upload.name, job.upload.content) for job in wanted), alone)
            for job, result in zip(wanted, results, strict=True):
                job.future.set_result(_Decided(loaded, job.header, result, job.sha256))

    def _decide_on_large(self, upload: Upload) -> _Decided | None:
        """Scan one large image, taking turns at the network. Return None if its request ended first."""
        loaded = self.served.current
        header = Header.read(upload.content)
        needed = estimate_cost(header, loaded.detector.manifest).peak_bytes
        if needed > self.large_memory.capacity:
            raise self._too_large_error(header, needed)
        # The inner `suppress` frees the traceback, and the pixels in it, before their memory goes to another.
        with (
            suppress(AbandonedError),
            self.large_memory.reserve(needed, lambda: upload.is_closed),
            suppress(AbandonedError),
        ):
            (result,) = share_network(loaded.detector, upload).scan_named([(upload.name, upload.content)])
            return _Decided(loaded, header, result, _hash(upload))
        return None

    def _explain(self, upload: Upload, method: HeatMapMethod) -> ImageAnswer | None:
        """Scan one image and draw its pictures. Return None if its request ended first."""
        detector = self.served.current.detector
        header = Header.read(upload.content)
        cost = estimate_cost(header, detector.manifest)
        if cost.explaining_bytes > self.large_memory.capacity:
            raise self._too_large_error(header, cost.explaining_bytes)
        is_small = cost.is_ordinary and cost.explaining_bytes <= self.ordinary_memory.capacity // 4
        memory = self.ordinary_memory if is_small else self.large_memory
        with (
            suppress(AbandonedError),
            memory.reserve(cost.explaining_bytes, lambda: upload.is_closed),
            suppress(AbandonedError),
        ):
            content = upload.content
            result = share_network(detector, upload).scan_named([(upload.name, content)])[0]
            answer = ImageAnswer(result, detector, _hash(upload))
            if result.error or upload.is_closed:
                return answer
            return answer._replace(pictures=self._illustrator.draw(detector, detector.decode(content), result, method))
        return None

    def _too_large_error(self, header: Header, needed: int) -> HTTPException:
        width, height = header.size_wh
        return HTTPException(
            413,
            f"the image is {width}x{height} and needs {math.ceil(needed / MIB):,} MiB, but one image may take "
            f"{self.large_memory.capacity // MIB:,}; send a smaller one, or serve with more --memory-mib",
        )


def _hash(upload: Upload) -> str:
    return hashlib.sha256(upload.content).hexdigest()
