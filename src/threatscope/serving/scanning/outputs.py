"""The files and folders that a scan is asked to write, and the writing of each result to all of them."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from threatscope.core.arrays import Pixels
from threatscope.core.errors import UsageError
from threatscope.core.files import require_empty_folder
from threatscope.core.results import Result
from threatscope.io.annotation import annotate_image
from threatscope.io.drawing import encode_image
from threatscope.runtime.detector import Detector
from threatscope.serving.scanning.coco_file import CocoFile
from threatscope.serving.scanning.csv_file import CsvTable
from threatscope.serving.scanning.file_locks import unused_name
from threatscope.serving.scanning.pictures import HeatMaps, redact_image, save_image
from threatscope.serving.scanning.review_set import LABELS, ReviewSet
from threatscope.serving.scanning.video_events import VideoResult

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outputs:
    """Where a scan writes. Each path is that of the `scan` option of the same name, and None if it is not wanted."""

    csv: Path | None = None
    coco: Path | None = None
    annotate: Path | None = None
    redact: Path | None = None
    explain: Path | None = None
    review: Path | None = None
    review_size: int = 100
    tdr: Path | None = None
    log: Path | None = None
    resume: bool = False  # Whether to keep what an earlier scan wrote to the same places.

    @property
    def wants_faint_boxes(self) -> bool:
        """Whether the COCO file gets the boxes under the thresholds. They would swell one that grows without end."""
        return self.coco is not None and not self.resume

    def check_paths(self, sources: Sequence[str]) -> None:
        """Raise `UsageError` if an output lies inside a source, or would be mixed with another output."""
        folders = self.annotate, self.redact, self.explain, self.review, self.tdr, self.log
        for out in filter(None, (self.csv, self.coco, *folders)):
            for source in sources:
                if Path(os.path.realpath(out)).is_relative_to(os.path.realpath(source)):
                    raise UsageError(f"{out} is inside {source}, which is never written to. Give a place elsewhere.")
        for out in filter(None, (self.annotate, self.explain, self.review)):
            if self.redact and out.resolve().is_relative_to(self.redact.resolve()):
                raise UsageError(f"{self.redact} would also get pictures that are not redacted. Put {out} elsewhere.")
        if self.csv and self.coco and self.csv.resolve() == self.coco.resolve():
            raise UsageError(f"{self.csv} cannot be both the CSV and the COCO file.")


class Writers(ExitStack):
    """The open outputs of one scan, as a context manager.

    The CSV and COCO files are complete after each result. The review set is written on closing.
    """

    def __init__(self, detector: Detector, outputs: Outputs) -> None:
        super().__init__()
        self.detector = detector
        self.outputs = outputs
        self._heat_maps = HeatMaps(detector) if outputs.explain else None
        self._review: ReviewSet | None = None
        self._csv: CsvTable | None = None
        self._coco: CocoFile | None = None
        # Every output is checked before the first is opened, so that a refusal leaves the earlier files as they were.
        if outputs.coco:
            CocoFile.check(outputs.coco)
        review_folder = _choose_review_folder(outputs)
        if outputs.csv:
            self._csv = self.enter_context(closing(CsvTable(outputs.csv, detector.version, outputs.resume)))
        if outputs.coco:
            about = f"Model-labelled by {detector.version}."
            coco = CocoFile(
                outputs.coco, detector.manifest.classes, about, resume=outputs.resume, context=detector.manifest.context
            )
            self._coco = self.enter_context(closing(coco))
        if review_folder:
            self._review = self.enter_context(closing(ReviewSet(review_folder, detector, outputs.review_size)))

    def record(self, name: str, content: bytes, result: Result) -> None:
        """Enter an image's or a video's result in the CSV file, the COCO file and the review set.

        `name` is its path below the source. `content` is an image's file, which only a review set needs.
        """
        if self._csv:
            self._csv.add(result)
        # A video's events have been entered already, each by its worst frame.
        if result.error or not isinstance(result, VideoResult):
            self._add_to_coco_and_review(name, content, result)

    def write_copies(self, name: str, content: bytes, result: Result) -> None:
        """Write an image's annotated copy, redacted copy and heat maps, as far as asked. Any thread may call this."""
        outputs = self.outputs
        if result.error or not (outputs.annotate or outputs.redact or outputs.explain):
            return
        pixels = self.detector.decode(content)
        if outputs.annotate:
            annotated = annotate_image(
                self.detector.bundle.rule.alarm, pixels, result.detections, result.reasons, result.opaque_boxes_xyxy
            )
            save_image(outputs.annotate, name, annotated)
        if outputs.redact:
            save_image(outputs.redact, name, redact_image(self.detector, pixels, [result]))
        self._write_heat_maps(name, pixels, result)

    def write_event_frame(self, name: str, pixels: Pixels, result: Result) -> None:
        """Give the worst frame of a video's event to the outputs that take only images: heat maps, COCO and review."""
        self._write_heat_maps(name, pixels, result)
        self._add_to_coco_and_review(name, encode_image(pixels, ".png") if self._review else b"", result)

    def _write_heat_maps(self, name: str, pixels: Pixels, result: Result) -> None:
        if self._heat_maps and self.outputs.explain:
            for number, (_, picture) in enumerate(self._heat_maps.explain(pixels, result), 1):
                save_image(self.outputs.explain, f"{name}-detection-{number}.png", picture)

    def _add_to_coco_and_review(self, name: str, content: bytes, result: Result) -> None:
        if self._coco:
            self._coco.add(result, self.detector.manifest.context)
        if self._review:
            self._review.add(name, content, result)


def _choose_review_folder(outputs: Outputs) -> Path | None:
    """Return the folder for the review set, which must be empty. A restarted watch gets a numbered one."""
    folder = outputs.review
    if folder and outputs.resume and (folder / LABELS).is_file():
        folder = unused_name(folder.resolve())
        logger.info(f"{outputs.review} holds a review set already. This one goes to {folder}.")
    if folder:
        require_empty_folder(folder)
    return folder
