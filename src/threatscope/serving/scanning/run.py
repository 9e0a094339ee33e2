"""Runs a scan: gives each image and video to the detector, and its result to the outputs and the caller."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple

from threatscope.core.errors import ImageError
from threatscope.core.files import defer_ctrl_c
from threatscope.core.parallel import map_in_threads, split_into_chunks
from threatscope.core.results import Result
from threatscope.io import s3
from threatscope.io.file_types import sniff
from threatscope.io.images import memory_needed
from threatscope.runtime.detector import Detector
from threatscope.serving.memory_budget import MemoryBudget
from threatscope.serving.scanning.items import Item
from threatscope.serving.scanning.outputs import Outputs, Writers
from threatscope.serving.scanning.sources import list_items
from threatscope.serving.scanning.watching import Watch

logger = logging.getLogger(__name__)

LEAST_MEMORY_BYTES = 1 << 30  # For the images that are being decoded at one time.
MEMORY_BYTES_PER_THREAD = 256 << 20  # A photo of 16 megapixels need not wait.

Report = Callable[[Result], None]


def scan_sources(model: str, sources: Sequence[str], outputs: Outputs, report: Report, watch: bool = False) -> None:
    """Scan all images and videos in `sources`, write `outputs`, and call `report` with each result, in order.

    `model` is what `Detector.load` takes. With `watch`, the scan goes on with the files that arrive, until Ctrl-C.
    Only the main thread may call this.
    """
    outputs.check_paths(sources)
    with ExitStack() as stack:
        # A watch begins before the model is loaded, because files do not wait for that.
        watcher = stack.enter_context(Watch(sources)) if watch else None
        items = [] if watch else list_items(sources)
        detector = Detector.load(model)
        if detector.manifest.synthetic:
            logger.warning(f"{model} was trained on synthetic images. Its decisions on real ones mean nothing.")
        scan = Scan(stack.enter_context(Writers(detector, outputs)))
        if watcher:
            scan.run_until_stopped(watcher, report)
        else:
            scan.run(items, report)


class ScannedItem(NamedTuple):
    """An item with its result."""

    item: Item
    result: Result
    content: bytes = b""  # An image's file, if a review set may want it.


class Scan:
    """Scans items with the detector of `writers`. Each item gets exactly one result, in the items' order."""

    def __init__(self, writers: Writers) -> None:
        self._writers = writers
        self._detector = writers.detector
        threads = self._detector.runner.worker_threads
        self._memory = MemoryBudget(max(LEAST_MEMORY_BYTES, threads * MEMORY_BYTES_PER_THREAD))

    def run(self, items: Iterable[Item], report: Report) -> None:
        """Scan the items. Each result is written to the tables, then reported. Only the main thread may call this."""
        for item, result, content in self.scan_items(items):
            with defer_ctrl_c():
                self._writers.record(item.name, content, result)
                report(result)

    def run_until_stopped(self, watch: Watch, report: Report) -> None:
        """Scan what arrives until Ctrl-C. Then report each file that was seen and not scanned as an error."""

        def report_and_finish(result: Result) -> None:
            report(result)
            watch.finish_oldest()

        try:
            for batch in watch.batches():
                self.run(batch, report_and_finish)
        except KeyboardInterrupt:
            self.run(watch.stop(), report)

    def scan_items(self, items: Iterable[Item]) -> Iterator[ScannedItem]:
        """Yield each item with its result. This writes the copies, and leaves the tables to `run`."""
        for is_video, group in groupby(items, lambda item: item.kind == "video" and not item.problem):
            if is_video:
                yield from map(self._scan_video, group)
            else:
                yield from self._scan_images(list(group))

    def _scan_video(self, item: Item) -> ScannedItem:
        from threatscope.serving.scanning.videos import scan_video  # A scan of images need not load FFmpeg.

        with self._memory.reserve(self._memory.capacity):
            return ScannedItem(item, scan_video(item, self._writers, self._memory.capacity))

    def _scan_images(self, items: list[Item]) -> Iterator[ScannedItem]:
        threads = self._detector.runner.worker_threads
        if s3.is_address(items[0].source):  # Further threads download while the others scan.
            threads += s3.CONNECTIONS // 2
        chunks = split_into_chunks(items, lambda item: item.size, threads)
        for chunk in map_in_threads(self._scan_chunk, chunks, threads=threads):
            for entry in chunk:
                yield self._scan_video(entry) if isinstance(entry, Item) else entry

    def _scan_chunk(self, chunk: list[Item]) -> list[ScannedItem | Item]:
        """Read and scan a few images on one worker thread. A video under an image's name is returned unscanned."""
        scanned: list[ScannedItem | Item] = list(chunk)
        images = {}
        for index, item in enumerate(chunk):
            try:
                content = item.read()
            except ImageError as error:
                scanned[index] = ScannedItem(item, Result(item.shown, "error", [], str(error)))
                continue
            if item.version is None or sniff(content) != "video":  # A pipe cannot be read again.
                images[index] = content
        # One image is decoded at a time, and only a small copy of it is kept.
        needed_bytes = max(map(memory_needed, images.values()), default=0)
        with self._memory.reserve(min(needed_bytes, self._memory.capacity)):  # A larger image is decoded alone.
            named = [(chunk[index].shown, content) for index, content in images.items()]
            results = self._detector.scan_named(named, faint=self._writers.outputs.wants_faint_boxes)
            for (index, content), result in zip(images.items(), results, strict=True):
                self._writers.write_copies(chunk[index].name, content, result)
                scanned[index] = ScannedItem(chunk[index], result, content if self._writers.outputs.review else b"")
        return scanned
