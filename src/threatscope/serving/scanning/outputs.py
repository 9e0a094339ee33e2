"""The files and folders that a scan is asked to write, and the writing of them."""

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
from threatscope.io.drawing import encode_image
from threatscope.runtime.detector import Detector
from threatscope.serving.scanning.coco_file import CocoFile
from threatscope.serving.scanning.csv_file import CsvTable
from threatscope.serving.scanning.file_locks import unused_name
from threatscope.serving.scanning.pictures import HeatMaps, annotated, redacted, save
from threatscope.serving.scanning.review_set import LABELS, ReviewSet
from threatscope.serving.scanning.video_events import VideoResult

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outputs:
    csv: Path | None = None
    coco: Path | None = None
    annotate: Path | None = None
    redact: Path | None = None
    explain: Path | None = None
    review: Path | None = None
    review_size: int = 100
    resume: bool = False  # Whether to keep what an earlier scan wrote to the same places.

    @property
    def wants_faint_boxes(self) -> bool:
        """Whether the COCO file gets the boxes under the thresholds. They would swell one that grows without end."""
        return self.coco is not None and not self.resume

    def keep_out_of(self, sources: Sequence[str]) -> None:
        for out in filter(None, (self.csv, self.coco, self.annotate, self.redact, self.explain, self.review)):
            for source in sources:
                if Path(os.path.realpath(out)).is_relative_to(os.path.realpath(source)):
                    raise UsageError(f"{out} is inside {source}, which is never written to. Give a place elsewhere.")
        for out in filter(None, (self.annotate, self.explain, self.review)):
            if self.redact and out.resolve().is_relative_to(self.redact.resolve()):
                raise UsageError(f"{self.redact} would also get pictures that are not redacted. Put {out} elsewhere.")
        if self.csv and self.coco and self.csv.resolve() == self.coco.resolve():
            raise UsageError(f"{self.csv} cannot be both the CSV and the COCO file.")


class Writers(ExitStack):
    """The tables are whole after each result. The review set is written when this is closed."""

    def __init__(self, detector: Detector, outputs: Outputs) -> None:
        super().__init__()
        self.detector = detector
        self.outputs = outputs
        self._heat_maps = HeatMaps(detector) if outputs.explain else None
        self._review: ReviewSet | None = None
        self._csv: CsvTable | None = None
        self._coco: CocoFile | None = None
        # A refusal of one must come before another is replaced.
        if outputs.coco:
            CocoFile.check(outputs.coco)
        review_folder = _review_folder(outputs)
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
        """Enters an image's or a video's result in the tables. Only a review set needs `content`, an image's file."""
        if self._csv:
            self._csv.add(result)
        if result.error or not isinstance(result, VideoResult):
            self._collect(name, content, result)

    def write_copies(self, name: str, content: bytes, result: Result) -> None:
        """The pictures of one image. Any thread may call it."""
        outputs = self.outputs
        if result.error or not (outputs.annotate or outputs.redact or outputs.explain):
            return
        pixels = self.detector.decode(content)
        if outputs.annotate:
            marks = result.detections, result.reasons, result.opaque_boxes_xyxy
            save(outputs.annotate, name, annotated(self.detector, pixels, *marks))
        if outputs.redact:
            save(outputs.redact, name, redacted(self.detector, pixels, [result]))
        self._explain(name, pixels, result)

    def write_still(self, name: str, pixels: Pixels, result: Result) -> None:
        """An event's worst frame stands for it wherever only images can go."""
        self._explain(name, pixels, result)
        self._collect(name, encode_image(pixels, ".png") if self._review else b"", result)

    def _explain(self, name: str, pixels: Pixels, result: Result) -> None:
        if self._heat_maps and self.outputs.explain:
            for number, (_, picture) in enumerate(self._heat_maps.of(pixels, result), 1):
                save(self.outputs.explain, f"{name}-detection-{number}.png", picture)

    def _collect(self, name: str, content: bytes, result: Result) -> None:
        if self._coco:
            self._coco.add(result, self.detector.manifest.context)
        if self._review:
            self._review.add(name, content, result)


def _review_folder(outputs: Outputs) -> Path | None:
    folder = outputs.review
    if folder and outputs.resume and (folder / LABELS).is_file():
        folder = unused_name(folder.resolve())
        logger.info(f"{outputs.review} holds a review set already. This one goes to {folder}.")
    if folder:
        require_empty_folder(folder)
    return folder
