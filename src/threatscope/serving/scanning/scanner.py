"""Reads and scans files in threads, within a budget of memory."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from threatscope.core.errors import ImageError
from threatscope.core.extras import describe_missing_library
from threatscope.core.parallel import map_in_threads, split_into_chunks
from threatscope.core.results import Result
from threatscope.io import s3
from threatscope.io.file_types import sniff
from threatscope.io.images import memory_needed
from threatscope.runtime.view_marks import identify
from threatscope.serving.decision_log.entries import Origin
from threatscope.serving.memory_budget import MemoryBudget
from threatscope.serving.scanning.items import Item
from threatscope.serving.scanning.outputs import Writers
from threatscope.serving.scanning.units import View

LEAST_MEMORY_BYTES = 1 << 30  # For the images that are being decoded at one time.
MEMORY_BYTES_PER_THREAD = 256 << 20  # A photo of 16 megapixels need not wait.


class ScannedItem(NamedTuple):
    """An item's result."""

    view: View
    content: bytes = b""  # An image's file, if a review set may want it.


class Scanner:
    """Scans items with the detector of `writers`. The files' hashes and DICOS headers are read only on request."""

    def __init__(self, writers: Writers, with_hashes: bool = False, with_identities: bool = False) -> None:
        self._writers = writers
        self._detector = writers.detector
        self._with_hashes = with_hashes
        self._with_identities = with_identities
        threads = self._detector.runner.worker_threads
        self._memory = MemoryBudget(max(LEAST_MEMORY_BYTES, threads * MEMORY_BYTES_PER_THREAD))

    def scan(self, items: Iterable[Item]) -> Iterator[ScannedItem]:
        """Yield exactly one result for each item, in order. This writes the copies, and leaves the tables alone."""
        for is_video, group in groupby(items, lambda item: item.kind == "video" and not item.problem):
            if is_video:
                yield from map(self._scan_video, group)
            else:
                yield from self._scan_images(list(group))

    def _scan_video(self, item: Item) -> ScannedItem:
        try:
            from threatscope.serving.scanning.videos import scan_video  # A scan of images need not load FFmpeg.
        except ImportError as error:
            message = f"reading a video needs {describe_missing_library(error)}"
            return ScannedItem(self._view(item, None, Result(item.shown, "error", [], message)))
        with self._memory.reserve(self._memory.capacity):
            result, sha256 = scan_video(item, self._writers, self._memory.capacity, self._with_hashes)
        return ScannedItem(View(item.name, result, Origin.of(sha256, self._detector)))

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
                scanned[index] = ScannedItem(self._view(item, None, Result(item.shown, "error", [], str(error))))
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
                view = self._view(chunk[index], content, result)
                scanned[index] = ScannedItem(view, content if self._writers.outputs.review else b"")
        return scanned

    def _view(self, item: Item, content: bytes | None, result: Result) -> View:
        sha256 = hashlib.sha256(content).hexdigest() if content is not None and self._with_hashes else None
        identity = identify(content) if content and self._with_identities else None
        return View(item.name, result, Origin.of(sha256, self._detector, identity), identity)
