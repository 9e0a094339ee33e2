"""Makes annotated copies, redacted copies and heat maps. All are encoded from pixels, so no metadata comes along."""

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

# RGB colours.
ALARM = (220, 30, 30)
REVIEW = (235, 150, 0)
CONTEXT = (110, 120, 135)
REFERRED = (150, 50, 200)
LONGEST_STEM = 230  # In bytes, with room for a number and a suffix.
REDACTION_MARGIN = 0.15  # The share of its side by which a box is widened, because a box is seldom exact.


def open_new_file(folder: Path, name: str) -> BinaryIO:
    """Create and open a file at `name` below `folder`. A name that is taken gets a number, and `..` is ignored."""
    path = folder.joinpath(*(part for part in PurePosixPath(name).parts if part not in ("/", "..")))
    path = path.with_stem(path.stem.encode()[-LONGEST_STEM:].decode(errors="ignore"))
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        try:
            return (path.with_stem(f"{path.stem}-{number}") if number > 1 else path).open("xb")
        except FileExistsError:
            continue
    raise AssertionError


def save_image(folder: Path, name: str, rgb: Pixels) -> None:
    """Write an image to a new file below `folder`. A name that is not a JPEG's or a PNG's gets `.png` added."""
    name = name if suffix(name) in (".jpg", ".jpeg", ".png") else f"{name}.png"
    with open_new_file(folder, name) as file:
        file.write(encode_image(rgb, suffix(name)))


def annotate_image(
    detector: Detector,
    pixels: Pixels,
    detections: Sequence[Detection],
    reasons: Sequence[Reason] = (),
    opaque_boxes_xyxy: Sequence[Sequence[float]] = (),
) -> Pixels:
    """Return an RGB copy of `pixels` with the boxes drawn, and with the reasons named at its top left.

    The boxes must be in the coordinates of `pixels`.
    """
    picture = _rgb_copy(pixels)
    thresholds = detector.bundle.rule.alarm
    for box_xyxy in opaque_boxes_xyxy:
        _draw_box(picture, box_xyxy, "opaque", REFERRED)
    for detection in reversed(detections):  # The best is drawn last, so that it lies on top.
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


def redact_image(detector: Detector, pixels: Pixels, results: Iterable[Result]) -> Pixels:
    """Return an RGB copy of `pixels` that is black wherever any of `results` has a threat, or cannot rule one out.

    Black is used because a blur could be undone. The reason `opaque` blacks out its regions. Any other reason has no
    region, and blacks out the whole picture.
    """
    picture = _rgb_copy(pixels)
    for result in results:
        if any(reason != "opaque" for reason in result.reasons):
            return np.zeros_like(picture)
        threats = [
            detection.box_xyxy for detection in result.detections if detection.name not in detector.manifest.context
        ]
        for box_xyxy in threats + result.opaque_boxes_xyxy:
            low, high = np.reshape(box_xyxy, (2, 2))
            margin = REDACTION_MARGIN * (high - low) + 1
            x1, y1 = (low - margin).clip(0).astype(int)
            x2, y2 = (high + margin + 1).clip(0).astype(int)
            picture[y1:y2, x1:x2] = 0
    return picture


class HeatMaps:
    """Draws Grad-CAM++ heat maps for a detector's threats. Making one loads the network in PyTorch."""

    def __init__(self, detector: Detector) -> None:
        self._context_classes = detector.manifest.context
        self._heat_maps = HEAT_MAPS.load()
        self._explainer = self._heat_maps.Explainer(detector)
        self._lock = threading.Lock()

    def explain(self, pixels: Pixels, result: Result, most: int | None = None) -> list[tuple[Detection, Pixels]]:
        """Return each threat of `result`, or the best `most`, with its RGB heat map. Any thread may call this."""
        threats = [detection for detection in result.detections if detection.name not in self._context_classes]
        with self._lock:
            explanations = self._explainer.explain(pixels, threats[:most])
        return [
            (explanation.detection, self._heat_maps.heat_picture(pixels, explanation)) for explanation in explanations
        ]


def _rgb_copy(pixels: Pixels) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels.copy()


def _line_width(picture: Pixels) -> int:
    return max(1, round(max(picture.shape[:2]) / 400))


def _draw_box(picture: Pixels, box_xyxy: Sequence[float], label: str, colour: Colour) -> None:
    x1, y1, x2, y2 = map(round, box_xyxy)
    cv2.rectangle(picture, (x1, y1), (x2, y2), colour, _line_width(picture))
    _draw_label(picture, label, x1, y1, colour)


def _draw_label(picture: Pixels, label: str, left: int, bottom: int, colour: Colour) -> None:
    """Write white text on `colour`, moved into the picture if it would stick out."""
    line = _line_width(picture)
    font = cv2.FONT_HERSHEY_SIMPLEX
    (width, height), below = cv2.getTextSize(label, font, 0.4 * line, line)
    x = max(0, min(left, picture.shape[1] - width))
    y = max(bottom, height + below)
    cv2.rectangle(picture, (x, y - height - below), (x + width, y), colour, cv2.FILLED)
    cv2.putText(picture, label, (x, y - below // 2 - 1), font, 0.4 * line, (255, 255, 255), line, cv2.LINE_AA)
