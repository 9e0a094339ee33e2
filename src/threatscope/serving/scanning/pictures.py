"""Annotated, redacted and explained copies. They are encoded afresh from pixels, so no metadata comes along."""

import threading
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import cv2
import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.core.decision import Reason
from threatscope.core.results import Detection, Result
from threatscope.io.drawing import encode_image
from threatscope.io.file_names import suffix
from threatscope.runtime.detector import Detector
from threatscope.runtime.full_install import HEAT_MAPS

Colour = tuple[int, int, int]

ALARM, REVIEW, CONTEXT, REFERRED = (220, 30, 30), (235, 150, 0), (110, 120, 135), (150, 50, 200)
LONGEST_STEM = 230  # In bytes, with room for a number and a suffix.
REDACTION_MARGIN = 0.15  # Of a box's sides. A box is seldom exact.


def new_file(folder: Path, name: str) -> BinaryIO:
    """A file inside `folder` that did not exist. A name that is taken gets a number."""
    path = folder.joinpath(*(part for part in PurePosixPath(name).parts if part not in ("/", "..")))
    path = path.with_stem(path.stem.encode()[-LONGEST_STEM:].decode(errors="ignore"))
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        try:
            return (path.with_stem(f"{path.stem}-{number}") if number > 1 else path).open("xb")
        except FileExistsError:
            continue
    raise AssertionError


def save(folder: Path, name: str, rgb: Pixels) -> None:
    name = name if suffix(name) in (".jpg", ".jpeg", ".png") else f"{name}.png"
    with new_file(folder, name) as file:
        file.write(encode_image(rgb, suffix(name)))


def annotated(
    scanner: Detector,
    pixels: Pixels,
    detections: Sequence[Detection],
    reasons: Sequence[Reason] = (),
    opaque_boxes_xyxy: Sequence[Sequence[float]] = (),
) -> Pixels:
    """An RGB copy of `pixels` with the boxes drawn, and the reasons named at its top left. Boxes are in its pixels."""
    picture = _rgb_copy(pixels)
    thresholds = scanner.bundle.rule.alarm
    for box_xyxy in opaque_boxes_xyxy:
        _draw_box(picture, box_xyxy, "opaque", REFERRED)
    for detection in reversed(detections):  # The best on top.
        if detection.name not in thresholds:
            colour = CONTEXT
        else:
            colour = ALARM if detection.score >= thresholds[detection.name] else REVIEW
        for part in detection.polygons or []:
            points = np.reshape(part, (-1, 2)).round().astype(np.int32)
            cv2.polylines(picture, [points], True, colour, _line_width(picture))
        _draw_box(picture, detection.box_xyxy, f"{detection.name} {detection.score:.2f}", colour)
    if reasons:
        _draw_label(picture, ", ".join(reasons), 0, 0, REFERRED)
    return picture


def redacted(scanner: Detector, pixels: Pixels, results: Iterable[Result]) -> Pixels:
    """An RGB copy of `pixels` that is black wherever any of `results` has a threat, or cannot rule one out.

    A blur could be undone. Of the reasons, only `opaque` has a place: any other blacks out the whole picture.
    """
    picture = _rgb_copy(pixels)
    for result in results:
        if any(reason != "opaque" for reason in result.reasons):
            return np.zeros_like(picture)
        threats = [found.box_xyxy for found in result.detections if found.name not in scanner.manifest.context]
        for box_xyxy in threats + result.opaque_boxes_xyxy:
            low, high = np.reshape(box_xyxy, (2, 2))
            margin = REDACTION_MARGIN * (high - low) + 1
            (x1, y1), (x2, y2) = (corner.clip(0).astype(int) for corner in (low - margin, high + margin + 1))
            picture[y1:y2, x1:x2] = 0
    return picture


class HeatMaps:
    def __init__(self, scanner: Detector) -> None:
        self._explainer, self._turn = HEAT_MAPS.load().Explainer(scanner), threading.Lock()

    def of(self, pixels: Pixels, result: Result, most: int | None = None) -> list[tuple[Detection, Pixels]]:
        """One for each threat. Any thread may ask."""
        threats = [one for one in result.detections if one.name not in self._explainer.detector.manifest.context]
        with self._turn:
            explanations = self._explainer.explain(pixels, threats[:most])
        return [(one.detection, HEAT_MAPS.load().heat_picture(pixels, one)) for one in explanations]


def _rgb_copy(pixels: Pixels) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels.copy()


def _line_width(picture: Pixels) -> int:
    return max(1, round(max(picture.shape[:2]) / 400))


def _draw_box(picture: Pixels, box_xyxy: Sequence[float], label: str, colour: Colour) -> None:
    x1, y1, x2, y2 = map(round, box_xyxy)
    cv2.rectangle(picture, (x1, y1), (x2, y2), colour, _line_width(picture))
    _draw_label(picture, label, x1, y1, colour)


def _draw_label(picture: Pixels, label: str, left: int, bottom: int, colour: Colour) -> None:
    """White on `colour`, moved into the picture if it would stick out."""
    line = _line_width(picture)
    font = cv2.FONT_HERSHEY_SIMPLEX
    (width, height), below = cv2.getTextSize(label, font, 0.4 * line, line)
    x = max(0, min(left, picture.shape[1] - width))
    y = max(bottom, height + below)
    cv2.rectangle(picture, (x, y - height - below), (x + width, y), colour, cv2.FILLED)
    cv2.putText(picture, label, (x, y - below // 2 - 1), font, 0.4 * line, (255, 255, 255), line, cv2.LINE_AA)
