"""Chooses the images that the model is least sure of, for a person to label (active learning).

They are written with the model's boxes, as a COCO dataset in CVAT's layout.
"""

import hashlib
import heapq
import math
import posixpath
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from threatscope.config.names import fold
from threatscope.core.files import require_empty_folder
from threatscope.core.results import Detection, Result
from threatscope.io.file_names import stem, suffix
from threatscope.io.images import SUFFIXES
from threatscope.io.review_tags import add_tag, remove_tag
from threatscope.runtime.detector import Detector
from threatscope.serving.scanning.coco_file import LEAST_POLYGON_VALUES, CocoFile
from threatscope.serving.scanning.pictures import open_new_file

LABELS = Path("annotations", "instances_default.json")


class _Candidate(NamedTuple):
    """An image that may go into the review set. Candidates sort by their uncertainty."""

    uncertainty: float  # Minus the distance, in log odds, from its score to the alarm threshold.
    position: int  # Its place in the scan, which breaks ties.
    name: str
    content: bytes
    result: Result


class ReviewSet:
    """Keeps the `size` most uncertain images of a scan, and writes them to `folder` when it is closed.

    Referred images get half of the places, and the images nearest to the alarm threshold the other half. Either kind
    takes the places that the other leaves. A blank image has nothing to label, and is left out.
    """

    def __init__(self, folder: Path, detector: Detector, size: int) -> None:
        require_empty_folder(folder)
        self._folder = folder
        self._detector = detector
        self._size = size
        self._threshold = min(detector.bundle.operating_points["alarm"].thresholds.values())
        # Two heaps, each with its least uncertain image on top, to be dropped first.
        self._judged: list[_Candidate] = []
        self._referred: list[_Candidate] = []
        self._positions = count()

    def add(self, name: str, content: bytes, result: Result) -> None:
        """Consider an image for the set. `content` is its file, which stays in memory while it is a candidate."""
        if result.score is None or "blank" in result.reasons:
            return
        uncertainty = -abs(_log_odds(result.score) - _log_odds(self._threshold))
        name = posixpath.basename(name).lstrip(".~$") or "image"  # A dataset's hidden files are not read.
        candidate = _Candidate(uncertainty, next(self._positions), name, content, result)
        heap = self._referred if result.reasons else self._judged
        if len(heap) < self._size:
            heapq.heappush(heap, candidate)
        else:
            heapq.heappushpop(heap, candidate)

    def close(self) -> None:
        """Write the chosen images and their labels."""
        about = f"Model-labelled by {self._detector.version}. Correct the boxes before training on them."
        taken_stems: set[str] = set()
        with closing(CocoFile(self._folder / LABELS, self._detector.manifest.classes, about, scores=False)) as coco:
            for candidate in self._choose():
                name = _unique_name(candidate, taken_stems)
                taken_stems.add(fold(stem(name)))
                self._write_image(candidate, name, coco)

    def _choose(self) -> list[_Candidate]:
        """Return the images that get the places, the most uncertain first."""
        referred_places = max(math.ceil(self._size / 2), self._size - len(self._judged))
        referred = heapq.nlargest(referred_places, self._referred)
        judged = heapq.nlargest(self._size - len(referred), self._judged)
        return sorted(referred + judged, reverse=True)

    def _write_image(self, candidate: _Candidate, name: str, coco: CocoFile) -> None:
        """Write the image under `name` with its review tag, and the model's boxes as its labels."""
        result = candidate.result
        # Two detections of one object may have the same outline, and so the same box. Only the better is a label.
        by_box: dict[tuple[object, ...], Detection] = {}
        for detection in filter(_has_area, map(_round_to_pixels, result.detections)):
            by_box.setdefault((detection.name, *detection.box_xyxy), detection)
        detections = list(by_box.values())
        boxes = [(detection.name, detection.box_xyxy) for detection in detections]
        tagged_name = add_tag(name, boxes, result.size_wh, hashlib.sha256(candidate.content).hexdigest())
        with open_new_file(self._folder / "images" / "default", tagged_name) as file:
            file.write(candidate.content)
        coco.add(replace(result, source=tagged_name, detections=detections))


def _unique_name(candidate: _Candidate, taken_stems: set[str]) -> str:
    """Return a file name with an image's suffix and an unused stem, because labelling tools know images by stem."""
    name = remove_tag(candidate.name if suffix(candidate.name) in SUFFIXES else f"{candidate.name}.png")
    while fold(stem(name)) in taken_stems:
        name = f"{candidate.position}-{name}"
    return name


def _round_to_pixels(detection: Detection) -> Detection:
    """Round a detection to whole pixels, so that no labelling tool's rounding looks like a correction.

    One with polygons gets the box around them, which is the box that CVAT will export.
    """
    polygons = [_round(part) for part in detection.polygons or [] if len(part) >= LEAST_POLYGON_VALUES]
    if polygons:
        points = np.concatenate(polygons).reshape(-1, 2)
        box_xyxy = [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
        outlined = replace(detection, box_xyxy=box_xyxy, polygons=polygons)
        if _has_area(outlined):
            return outlined
    return replace(detection, box_xyxy=_round(detection.box_xyxy), polygons=None)


def _round(coordinates: list[float]) -> list[float]:
    return [float(round(coordinate)) for coordinate in coordinates]


def _has_area(detection: Detection) -> bool:
    x1, y1, x2, y2 = detection.box_xyxy
    return x1 < x2 and y1 < y2


def _log_odds(score: float) -> float:
    score = min(max(score, 1e-6), 1 - 1e-6)
    return math.log(score / (1 - score))
