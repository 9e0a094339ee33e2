"""Scans a video frame by frame, and writes its copies on the way."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import IO, BinaryIO, cast

from threatscope.core.errors import ImageError
from threatscope.core.parallel import map_in_threads
from threatscope.core.results import Result
from threatscope.io.file_names import suffix
from threatscope.io.video import Frame, VideoWriter, read_frames
from threatscope.runtime.detector import Detector
from threatscope.serving.scanning.items import Item
from threatscope.serving.scanning.outputs import Writers
from threatscope.serving.scanning.pictures import annotated, new_file, redacted
from threatscope.serving.scanning.video_events import Timeline, VideoResult

HOLD_SECONDS = 0.5  # A redaction outlasts its box, so that a threat does not show in the frames that miss it.
FRAMES_PER_THREAD = 6  # Those that wait in `map_in_threads`, and a thread's working copies.


def scan_video(item: Item, writers: Writers, memory_bytes: int) -> VideoResult:
    """The frames that are in memory at one time take up to `memory_bytes`, unless a single one needs more."""
    detector = writers.detector
    timeline = Timeline()
    recent: deque[tuple[float, Result]] = deque()  # The frames of the last HOLD_SECONDS, by their start.
    still: tuple[Frame, Result] | None = None  # The latest event's worst frame.
    error = None
    try:
        with ExitStack() as files:
            file = files.enter_context(item.opened())
            marked = _writer(files, writers.outputs.annotate, item)
            covered = _writer(files, writers.outputs.redact, item)
            for frame, result in _scanned(detector, item, file, memory_bytes):
                events_before = len(timeline.events)
                timeline.add(frame.start, frame.end, result)
                if still and len(timeline.events) > events_before:
                    _write_still(writers, item, *still)
                if timeline.events and timeline.events[-1].worst is result:
                    still = frame, result
                recent.append((frame.start, result))
                while recent[0][0] < frame.start - HOLD_SECONDS:
                    recent.popleft()
                if marked:
                    marks = result.detections, result.reasons, result.opaque_boxes_xyxy
                    marked.write(frame._replace(rgb=annotated(detector, frame.rgb, *marks)))
                if covered:
                    covered.write(frame._replace(rgb=redacted(detector, frame.rgb, (seen for _, seen in recent))))
    except ImageError as problem:
        error = str(problem)
    if still:
        _write_still(writers, item, *still)
    return timeline.result(item.shown, error)


def _scanned(detector: Detector, item: Item, file: IO[bytes], memory_bytes: int) -> Iterable[tuple[Frame, Result]]:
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


def _writer(files: ExitStack, folder: Path | None, item: Item) -> VideoWriter | None:
    if folder is None:
        return None
    name = item.name if suffix(item.name) == ".mp4" else f"{item.name}.mp4"
    return files.enter_context(closing(VideoWriter(files.enter_context(new_file(folder, name)))))


def _write_still(writers: Writers, video: Item, frame: Frame, result: Result) -> None:
    writers.write_still(f"{video.name}-{frame.start:.3f}s.png", frame.rgb, result)
