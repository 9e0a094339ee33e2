"""The images that the model is least sure of, with its boxes, as a COCO dataset in CVAT's layout."""

import hashlib
import heapq
import math
import posixpath
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from threatscope.config.names import fold
from threatscope.core.files import require_empty_folder
from threatscope.core.results import Detection, Result
from threatscope.io.file_names import stem, suffix
from threatscope.io.images import SUFFIXES
from threatscope.io.review_tags import add_tag, remove_tag
from threatscope.runtime.detector import Detector
from threatscope.serving.scanning.coco_file import CocoFile
from threatscope.serving.scanning.pictures import new_file

LABELS = Path("annotations", "instances_default.json")

_Candidate = tuple[float, int, str, bytes, Result]  # Its doubt, its place in the scan, its name, its file, its result.


class ReviewSet:
    """Referred images get half of the places, and those nearest to the alarm threshold the other half.

    Either kind takes the places that the other leaves. A blank image has nothing to label, and is left out.
    """

    def __init__(self, folder: Path, detector: Detector, size: int) -> None:
        require_empty_folder(folder)
        self._folder, self._detector, self._size = folder, detector, size
        self._threshold = min(detector.bundle.operating_points["alarm"].thresholds.values())
        self._judged: list[_Candidate] = []  # Heaps, with the surest on top.
        self._referred: list[_Candidate] = []
        self._arrivals = count()

    def add(self, name: str, content: bytes, result: Result) -> None:
        if result.score is not None and "blank" not in result.reasons:
            doubt = -abs(_log_odds(result.score) - _log_odds(self._threshold))
            name = posixpath.basename(name).lstrip(".~$") or "image"  # A dataset's hidden files are not read.
            entry = doubt, next(self._arrivals), name, content, result
            kept = self._referred if result.reasons else self._judged
            (heapq.heappush if len(kept) < self._size else heapq.heappushpop)(kept, entry)

    def _chosen(self) -> list[_Candidate]:
        referred = heapq.nlargest(max(math.ceil(self._size / 2), self._size - len(self._judged)), self._referred)
        return sorted(referred + heapq.nlargest(self._size - len(referred), self._judged), reverse=True)

    def close(self) -> None:
        about = f"Model-labelled by {self._detector.version}. Correct the boxes before training on them."
        labels, taken = self._folder / LABELS, set()
        with closing(CocoFile(labels, self._detector.manifest.classes, about, scores=False)) as coco:
            for _, arrival, name, content, result in self._chosen():
                # Tools know an image by its stem, and a file that was named may have no suffix.
                name = remove_tag(posixpath.basename(name if suffix(name) in SUFFIXES else f"{name}.png"))
                while fold(stem(name)) in taken:
                    name = f"{arrival}-{name}"
                taken.add(fold(stem(name)))
                detections = [_on_whole_pixels(detection) for detection in result.detections]
                detections = [detection for detection in detections if _has_area(detection)]
                boxes = [(detection.name, detection.box_xyxy) for detection in detections]
                name = add_tag(name, boxes, result.size_wh, hashlib.sha256(content).hexdigest())
                with new_file(self._folder / "images" / "default", name) as file:
                    file.write(content)
                coco.add(replace(result, source=name, detections=detections))


def _on_whole_pixels(detection: Detection) -> Detection:
    """So that no tool's rounding looks like a correction. CVAT exports a polygon with the box around it."""
    polygons = [[float(round(value)) for value in part] for part in detection.polygons or [] if len(part) >= 6]
    if polygons:
        points = np.concatenate(polygons).reshape(-1, 2)
        around = [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
        if _has_area(outlined := replace(detection, box_xyxy=around, polygons=polygons)):
            return outlined
    return replace(detection, box_xyxy=[float(round(corner)) for corner in detection.box_xyxy], polygons=None)


def _has_area(detection: Detection) -> bool:
    x1, y1, x2, y2 = detection.box_xyxy
    return x1 < x2 and y1 < y2


def _log_odds(score: float) -> float:
    score = min(max(score, 1e-6), 1 - 1e-6)
    return math.log(score / (1 - score))
