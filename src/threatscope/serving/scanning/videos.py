"""Scans a video frame by frame, and writes its copies on the way."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import IO, BinaryIO, cast

from threatscope.core.errors import ImageError
from threatscope.core.parallel import map_in_threads
from threatscope.core.results import Result
from threatscope.io.annotation import annotate_image
from threatscope.io.file_names import suffix
from threatscope.io.video import Frame, VideoWriter, read_frames
from threatscope.runtime.detector import Detector
from threatscope.serving.scanning.items import Item
from threatscope.serving.scanning.outputs import Writers
from threatscope.serving.scanning.pictures import open_new_file, redact_image
from threatscope.serving.scanning.video_events import Timeline, VideoResult

HOLD_SECONDS = 0.5  # A redaction outlasts its box, so that a threat does not show in the frames that miss it.
FRAMES_PER_THREAD = 6  # Frames in memory: those that wait in `map_in_threads`, and a thread's working copies.


def scan_video(item: Item, writers: Writers, memory_bytes: int, with_hash: bool) -> tuple[VideoResult, str | None]:
    """Scan every frame. Return the video's result and, if it is asked for and the file is no pipe, its SHA-256.

    Its copies and its events' worst frames go to `writers`. The frames that are in memory at one time take up to
    `memory_bytes`, unless a single one needs more.
    """
    timeline = Timeline()
    worst: tuple[Frame, Result] | None = None  # The latest event's worst frame, which is written when the event ends.
    error = None
    sha256 = None
    try:
        with ExitStack() as files:
            file = files.enter_context(item.open())
            if with_hash and file.seekable():
                sha256 = hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
                file.seek(0)
            copies = _VideoCopies(files, writers, item)
            for frame, result in _scan_frames(writers.detector, item, file, memory_bytes):
                events_before = len(timeline.events)
                timeline.add(frame.start, frame.end, result)
                starts_event = len(timeline.events) > events_before
                if worst and starts_event:
                    _write_event_frame(writers, item, *worst)
                if timeline.events and timeline.events[-1].worst is result:
                    worst = frame, result
                copies.write(frame, result)
    except ImageError as problem:
        error = str(problem)
    if worst:
        _write_event_frame(writers, item, *worst)
    return timeline.result(item.shown, error), sha256


class _VideoCopies:
    """The annotated and the redacted copy of one video, as far as they are wanted. `files` closes them."""

    def __init__(self, files: ExitStack, writers: Writers, item: Item) -> None:
        self._detector = writers.detector
        self._annotated = _open_writer(files, writers.outputs.annotate, item)
        self._redacted = _open_writer(files, writers.outputs.redact, item)
        self._recent: deque[tuple[float, Result]] = deque()  # The results of the last HOLD_SECONDS, with their times.

    def write(self, frame: Frame, result: Result) -> None:
        """Add the next frame to each copy."""
        if self._annotated:
            rgb = annotate_image(
                self._detector.bundle.rule.alarm, frame.rgb, result.detections, result.reasons, result.opaque_boxes_xyxy
            )
            self._annotated.write(frame._replace(rgb=rgb))
        if self._redacted:
            self._recent.append((frame.start, result))
            while self._recent[0][0] < frame.start - HOLD_SECONDS:
                self._recent.popleft()
            rgb = redact_image(self._detector, frame.rgb, (recent for _, recent in self._recent))
            self._redacted.write(frame._replace(rgb=rgb))


def _scan_frames(detector: Detector, item: Item, file: IO[bytes], memory_bytes: int) -> Iterable[tuple[Frame, Result]]:
    """Return each frame with its result, in order. As many threads scan as `memory_bytes` has room for."""

    def scan_frame(frame: Frame) -> tuple[Frame, Result]:
        (result,) = detector.scan_named([(f"{item.shown}#t={frame.start:.3f}", frame.rgb)])
        if result.error:
            raise ImageError(result.error)
        return frame, result

    decoded: Iterator[Frame] = read_frames(cast(BinaryIO, file))
    first = next(decoded)  # A video without frames raises ImageError.
    threads = min(detector.runner.worker_threads, memory_bytes // (FRAMES_PER_THREAD * first.rgb.nbytes))
    decoded = chain([first], decoded)
    return map_in_threads(scan_frame, decoded, threads=threads) if threads else map(scan_frame, decoded)


def _open_writer(files: ExitStack, folder: Path | None, item: Item) -> VideoWriter | None:
    if folder is None:
        return None
    name = item.name if suffix(item.name) == ".mp4" else f"{item.name}.mp4"
    return files.enter_context(closing(VideoWriter(files.enter_context(open_new_file(folder, name)))))


def _write_event_frame(writers: Writers, video: Item, frame: Frame, result: Result) -> None:
    writers.write_event_frame(f"{video.name}-{frame.start:.3f}s.png", frame.rgb, result)
