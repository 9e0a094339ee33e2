"""Scans images and videos as a stream, and writes what was asked for about each."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from threatscope.api import Detector
from threatscope.core.results import Result
from threatscope.data import s3
from threatscope.data.formats.tree import suffix
from threatscope.data.pictures import encoded
from threatscope.errors import ImageError, UsageError
from threatscope.inference.drift import WINDOW, Drift
from threatscope.io.images import Pixels
from threatscope.progress import in_chunks, in_threads
from threatscope.scanning.events import Event, VideoResult, extend, gravity
from threatscope.scanning.pictures import HeatMaps, annotated, new_file, redacted, save
from threatscope.scanning.review import ReviewSet
from threatscope.scanning.sources import Item, items
from threatscope.scanning.tables import CocoFile, CsvTable

HOLD_SECONDS = 0.5  # A redaction outlasts its box, so that a threat does not show in the frames that miss it.


@dataclass(frozen=True)
class Outputs:
    csv: Path | None = None
    coco: Path | None = None
    annotate: Path | None = None
    redact: Path | None = None
    explain: Path | None = None
    review: Path | None = None
    review_size: int = 100

    def keep_out_of(self, sources: Sequence[str]) -> None:
        for out in (self.csv, self.coco, self.annotate, self.redact, self.explain, self.review):
            if inside := out and [own for own in sources if out.resolve().is_relative_to(Path(own).resolve())]:
                raise UsageError(f"{out} is inside {inside[0]}, which is never written to. Give a place elsewhere.")
        for out in filter(None, (self.annotate, self.explain, self.review)):
            if self.redact and out.resolve().is_relative_to(self.redact.resolve()):
                raise UsageError(f"{self.redact} would also get pictures that are not redacted. Put {out} elsewhere.")
        if self.csv and self.coco and self.csv.resolve() == self.coco.resolve():
            raise UsageError(f"{self.csv} cannot be both the CSV and the COCO file.")


class Scan(ExitStack):
    """Its files are complete once it is closed."""

    def __init__(self, detector: Detector, outputs: Outputs) -> None:
        super().__init__()
        self.detector, self.outputs = detector, outputs
        self.heat_maps = HeatMaps(detector) if outputs.explain else None
        about = f"Model-labelled by {detector.version}."
        self.review = outputs.review and self._closed(ReviewSet(outputs.review, detector, outputs.review_size))
        self.csv = outputs.csv and self._closed(CsvTable(outputs.csv))
        self.coco = outputs.coco and self._closed(CocoFile(outputs.coco, detector.manifest.classes, about))

    def _closed(self, writer: Any) -> Any:
        return self.enter_context(closing(writer))

    def results(self, given: Iterable[Item]) -> Iterator[Result]:
        for is_video, run in groupby(given, lambda item: item.is_video):
            for result in map(self._video, run) if is_video else self._images(list(run)):
                if self.csv:
                    self.csv.add(result)
                yield result

    def _images(self, run: list[Item]) -> Iterator[Result]:
        lanes = self.detector.runtime.lanes + s3.CONNECTIONS // 2 * s3.is_address(run[0].source)
        for scanned in in_threads(self._scanned, in_chunks(run, lambda item: item.size, lanes), threads=lanes):
            for item, content, result in scanned:
                self._collect(item.name, content, result)
                yield result

    def _scanned(self, chunk: list[Item]) -> list[tuple[Item, bytes, Result]]:
        contents, results = {}, {}
        for place, item in enumerate(chunk):
            try:
                contents[place] = item.read()
            except ImageError as error:
                results[place] = Result(item.shown, "error", [], str(error))
        named = [(chunk[place].shown, content) for place, content in contents.items()]
        results |= zip(contents, self.detector.several(named), strict=True)
        for place, content in contents.items():
            self._paint(chunk[place].name, content, results[place])
        return [(item, contents.get(place, b""), results[place]) for place, item in enumerate(chunk)]

    def _paint(self, name: str, content: bytes, result: Result) -> None:
        outputs = self.outputs
        if not result.error and (outputs.annotate or outputs.redact or outputs.explain):
            pixels = self.detector.decoded(content)
            if outputs.annotate:
                marks = result.detections, result.reasons, result.opaque_boxes_xyxy
                save(outputs.annotate, name, annotated(self.detector, pixels, *marks))
            if outputs.redact:
                save(outputs.redact, name, redacted(self.detector, pixels, [result]))
            self._explain(name, pixels, result)

    def _video(self, item: Item) -> VideoResult:
        from threatscope.io.video import Frame, frames

        def scanned(frame: Frame) -> tuple[Frame, Result]:
            (result,) = self.detector.several([(f"{item.shown}#t={frame.start:.3f}", frame.rgb)])
            if result.error:
                raise ImageError(result.error)
            return frame, result

        events: list[Event] = []
        held: deque[tuple[float, Result]] = deque()
        count, error, still = 0, None, None  # `still` is the latest event's worst frame.
        with ExitStack() as files:
            marked, covered = (self._writer(files, out, item) for out in (self.outputs.annotate, self.outputs.redact))
            try:
                file = files.enter_context(item.opened())
                for frame, result in in_threads(scanned, frames(file), threads=self.detector.runtime.lanes):
                    count += 1
                    if result.decision != "clear":
                        begun = len(events)
                        extend(events, frame.start, frame.end, result)
                        if still and len(events) > begun:
                            self._still(item, *still)
                        still = (frame.start, frame.rgb, result) if events[-1].worst is result else still
                    held.append((frame.start, result))
                    while held[0][0] < frame.start - HOLD_SECONDS:
                        held.popleft()
                    if marked:
                        marked.write(frame._replace(rgb=annotated(self.detector, frame.rgb, result.detections)))
                    if covered:
                        recent = (earlier for _, earlier in held)
                        covered.write(frame._replace(rgb=redacted(self.detector, frame.rgb, recent)))
            except (ImageError, FileNotFoundError, PermissionError) as problem:
                error = str(problem)
        if still:
            self._still(item, *still)
        worst = max((event.worst for event in events), key=gravity, default=Result("", "clear", []))
        decision, detections = ("error", []) if error else (worst.decision, worst.detections)
        return VideoResult(item.shown, decision, detections, error, events=events, frames=count)

    @staticmethod
    def _writer(files: ExitStack, folder: Path | None, item: Item) -> Any:
        from threatscope.io.video import VideoWriter

        name = item.name + ".mp4" * (suffix(item.name) != ".mp4")
        return folder and files.enter_context(closing(VideoWriter(files.enter_context(new_file(folder, name)))))

    def _still(self, video: Item, seconds: float, pixels: Pixels, result: Result) -> None:
        """An event's worst frame stands for it wherever only images can go."""
        name = f"{video.name}-{seconds:.3f}s.png"
        self._explain(name, pixels, result)
        self._collect(name, encoded(pixels, ".png") if self.review else b"", result)

    def _explain(self, name: str, pixels: Pixels, result: Result) -> None:
        if self.heat_maps and self.outputs.explain:
            for number, (_, picture) in enumerate(self.heat_maps.of(pixels, result), 1):
                save(self.outputs.explain, f"{name}-detection-{number}.png", picture)

    def _collect(self, name: str, content: bytes, result: Result) -> None:
        if self.coco:
            self.coco.add(result)
        if self.review:
            self.review.add(name, content, result)


def drift_in(detector: Detector, sources: Sequence[str]) -> dict[str, Any]:
    """Each source is judged by itself, on its newest images."""
    drift, unreadable = Drift(detector.bundle), []
    with Scan(detector, Outputs()) as scan:
        for source in sources:
            images = sorted((item for item in items([source]) if not item.is_video), key=lambda item: item.modified)
            if not images:
                raise UsageError(f"{source} holds no images, and drift is not judged on videos.")
            for result in scan.results(images[-WINDOW:]):
                if result.error:
                    unreadable.append(result.source)
                else:
                    drift.add(source, result.statistics)
    return {"model": detector.version, **drift.report(), "unreadable": unreadable}
