"""Decides on uploads: a bounded queue in front of the model, with drift and a shadow behind it."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import orjson
from starlette.exceptions import HTTPException

from threatscope.api import Detector
from threatscope.core.results import Result
from threatscope.data.pictures import data_uri, drawn
from threatscope.progress import say
from threatscope.scanning.pictures import HeatMaps, annotated
from threatscope.serving.following import Follower, Loaded
from threatscope.serving.metrics import Metrics

SHADOW_BACKLOG = 4
MOST_HEAT_MAPS = 6
PICTURE_SIDE = 900

Answer = dict[str, Any]


class Line:
    """Counts the requests that wait or run. Only the event loop touches it."""

    def __init__(self, most: int, threads: int) -> None:
        self.most, self.length, self.pool = most, 0, ThreadPoolExecutor(threads)

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.length >= self.most:
            raise HTTPException(429, "the queue is full; send the image again", {"Retry-After": "1"})
        self.length += 1
        try:
            yield
        finally:
            self.length -= 1


class Service:
    def __init__(self, model: str, shadow: str | None = None, queue: int = 64) -> None:
        self.served, self.shadow = Follower(model), Follower(shadow) if shadow else None
        self.metrics = Metrics(self.served)
        self.scans = Line(queue, self.served.current.detector.runtime.lanes)
        self.explanations = Line(2, 1)  # Apart, so that the page never holds up a lane.
        self.metrics.queued.set_function(lambda: self.scans.length)
        self._shadows, self._shadow_room = ThreadPoolExecutor(1), threading.Semaphore(SHADOW_BACKLOG)
        self._waiting: deque[tuple[tuple[str, bytes], Future[tuple[Loaded, Result]]]] = deque()
        self._heat_maps: tuple[Detector, HeatMaps] | None = None

    @contextmanager
    def following(self, seconds: float) -> Iterator[None]:
        stopped = threading.Event()
        for follower in filter(None, (self.served, self.shadow)):
            threading.Thread(target=follower.follow, args=(seconds, stopped), daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def answer(self, result: Result, detector: Detector | None = None) -> Answer:
        detector = detector or self.served.current.detector
        named = {"model": detector.version, "bundle": detector.bundle.sha256, "synthetic": detector.manifest.synthetic}
        return result.as_json() | named

    async def scan(self, content: bytes, name: str, source: str) -> Answer:
        started, answer = time.perf_counter(), Future[tuple[Loaded, Result]]()
        self._waiting.append(((name, content), answer))
        self.scans.pool.submit(self._decide_on_waiting)
        (detector, drift), result = await asyncio.wrap_future(answer)
        self.metrics.seconds.observe(time.perf_counter() - started)
        self.metrics.decisions.labels(detector.version, result.decision).inc()
        if not result.error:
            drift.add(source, result.statistics)
            if self.shadow:
                self._follow_with(self.shadow.current.detector, content, result)
        return self.answer(result, detector)

    def _decide_on_waiting(self) -> None:
        """Under load a thread takes its share of the queue at once, which is faster than one by one."""
        loaded, taken = self.served.current, []
        with suppress(IndexError):  # Another thread has taken them.
            # One share is left over, for the thread that finishes next.
            for _ in range(math.ceil(self.scans.length / (loaded.detector.runtime.lanes + 1))):
                taken.append(self._waiting.popleft())
        taken = [(upload, answer) for upload, answer in taken if answer.set_running_or_notify_cancel()]
        try:
            results = loaded.detector.several([upload for upload, _ in taken], self.scans.length == 1) if taken else []
        except Exception as error:
            for _, answer in taken:
                answer.set_exception(error)
        else:
            for (_, answer), result in zip(taken, results, strict=True):
                answer.set_result((loaded, result))

    def _follow_with(self, shadow: Detector, content: bytes, served: Result) -> None:
        def compare() -> None:
            try:
                decision = shadow.several([(served.source, content)])[0].decision
            finally:
                self._shadow_room.release()
            self.metrics.shadowed.labels(shadow.version, served.decision, decision).inc()
            if decision != served.decision:
                said = {"source": served.source, "served": served.decision, shadow.version: decision}
                say(f"The shadow differs: {orjson.dumps(said).decode()}")

        if self._shadow_room.acquire(blocking=False):
            self._shadows.submit(compare)
        else:
            self.metrics.shadowed.labels(shadow.version, served.decision, "skipped").inc()

    async def explain(self, content: bytes, name: str) -> Answer:
        return await asyncio.get_running_loop().run_in_executor(self.explanations.pool, self._explained, content, name)

    def _explained(self, content: bytes, name: str) -> Answer:
        detector = self.served.current.detector
        answer = self.answer(result := detector.several([(name, content)])[0], detector)
        if result.error:
            return answer
        pixels, heat = detector.decoded(content), []
        if result.decision != "clear" and detector.manifest.network.needs_nms:
            if self._heat_maps is None or self._heat_maps[0] is not detector:
                self._heat_maps = detector, HeatMaps(detector)
            heat = self._heat_maps[1].of(pixels, result, MOST_HEAT_MAPS)
        scale = PICTURE_SIDE / max(result.size_wh)
        picture = annotated(detector, drawn(pixels, PICTURE_SIDE), [one.scaled(scale) for one in result.detections])
        maps = [one.as_json() | {"picture": data_uri(own)} for one, own in heat]
        return answer | {"picture": data_uri(picture), "heat_maps": maps}
