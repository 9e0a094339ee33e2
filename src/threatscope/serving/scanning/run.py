"""Scans images and videos as a stream: once, as they arrive, or to judge drift."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from threatscope.core.errors import ImageError, UsageError
from threatscope.core.files import defer_ctrl_c
from threatscope.core.parallel import map_in_threads, split_into_chunks
from threatscope.core.results import Result
from threatscope.io import s3
from threatscope.io.file_types import sniff
from threatscope.io.images import memory_needed
from threatscope.runtime.detector import Detector
from threatscope.runtime.drift import WINDOW, Drift
from threatscope.serving.scanning.items import Item, as_text
from threatscope.serving.scanning.memory_budget import MemoryBudget
from threatscope.serving.scanning.outputs import Outputs, Writers
from threatscope.serving.scanning.sources import items
from threatscope.serving.scanning.video_events import VideoResult
from threatscope.serving.scanning.watching import Watch

logger = logging.getLogger(__name__)

Report = Callable[[Result], None]


class Scanned(NamedTuple):
    item: Item
    result: Result
    content: bytes = b""  # An image's file, if a review set may want it.


class Scan:
    """Each item gets one result, in order. It is in the tables before it is reported."""

    def __init__(self, writers: Writers) -> None:
        self._writers = writers
        self._detector = writers.detector
        self._memory = MemoryBudget(self._detector.runner.worker_threads)

    def run(self, listed: Iterable[Item], report: Report) -> None:
        """Only the main thread may call it."""
        for item, result, content in self.scanned(listed):
            with defer_ctrl_c():
                self._writers.record(item.name, content, result)
                report(result)

    def follow(self, watch: Watch, report: Report) -> None:
        """Scans what arrives until Ctrl-C. Then each file that was seen and not scanned is reported as an error."""

        def report_and_finish(result: Result) -> None:
            report(result)
            watch.finish()

        try:
            for batch in watch.batches():
                self.run(batch, report_and_finish)
        except KeyboardInterrupt:
            self.run(watch.stop(), report)

    def scanned(self, listed: Iterable[Item]) -> Iterator[Scanned]:
        """Writes the copies, but not the tables."""
        for is_video, run in groupby(listed, lambda item: item.kind == "video" and not item.problem):
            if is_video:
                yield from map(self._video, run)
            else:
                yield from self._images(list(run))

    def _video(self, item: Item) -> Scanned:
        from threatscope.serving.scanning.videos import scan_video

        with self._memory.taking(self._memory.total_bytes):
            return Scanned(item, scan_video(item, self._writers, self._memory.total_bytes))

    def _images(self, run: list[Item]) -> Iterator[Scanned]:
        threads = self._detector.runner.worker_threads
        if s3.is_address(run[0].source):
            threads += s3.CONNECTIONS // 2
        for chunk in map_in_threads(
            self._chunk, split_into_chunks(run, lambda item: item.size, threads), threads=threads
        ):
            for outcome in chunk:
                yield self._video(outcome) if isinstance(outcome, Item) else outcome

    def _chunk(self, chunk: list[Item]) -> list[Scanned | Item]:
        """An item that turns out to be a video is returned as it is."""
        outcomes: list[Scanned | Item] = list(chunk)
        images = {}
        for place, item in enumerate(chunk):
            try:
                content = item.read()
            except ImageError as error:
                outcomes[place] = Scanned(item, Result(item.shown, "error", [], str(error)))
                continue
            if item.version is None or sniff(content) != "video":  # A pipe cannot be read again.
                images[place] = content
        # One image is decoded at a time, and only a small copy of it is kept.
        with self._memory.taking(max(map(memory_needed, images.values()), default=0)):
            named = [(chunk[place].shown, content) for place, content in images.items()]
            results = self._detector.scan_named(named, faint=self._writers.outputs.wants_faint_boxes)
            for (place, content), result in zip(images.items(), results, strict=True):
                self._writers.write_copies(chunk[place].name, content, result)
                outcomes[place] = Scanned(chunk[place], result, content if self._writers.outputs.review else b"")
        return outcomes


def measure_drift(detector: Detector, sources: Sequence[str]) -> dict[str, Any]:
    """Each source is judged by itself, on its newest images. Its `reasons` count the images that have each."""
    drift = Drift(detector.bundle)
    scan = Scan(Writers(detector, Outputs()))
    reasons: dict[str, Counter[str]] = {}
    unreadable = []
    for source in dict.fromkeys(sources):
        listed = items([source])
        unreadable += [item.shown for item in listed if item.problem]
        images = sorted((item for item in listed if item.kind == "image"), key=lambda item: item.modified)
        videos = sum(item.kind == "video" for item in listed)
        if videos == len(listed):
            raise UsageError(f"{source} holds no images, and drift is not judged on videos.")
        name = as_text(source)
        reasons[name] = Counter()
        for _, result, _ in scan.scanned(images[-WINDOW:]):
            if isinstance(result, VideoResult):
                videos += 1
            elif result.error:
                unreadable.append(result.source)
            else:
                drift.add(name, result.statistics)
                reasons[name].update(result.reasons)
        if videos:
            logger.info(f"{name}: passed over videos ({videos:,}), on which drift is not judged.")
    report = drift.report()
    for name, judged in report["sources"].items():
        judged["reasons"] = dict(sorted(reasons.get(name, {}).items()))
    return {"model": detector.version, **report, "unreadable": unreadable}
