"""Annotated, redacted and explained copies. They are encoded afresh from pixels, so no metadata comes along."""

import threading
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import cv2
import numpy as np

from threatscope.core.results import Detection, Result
from threatscope.data.formats.tree import suffix
from threatscope.data.pictures import encoded
from threatscope.inference.scanner import Scanner
from threatscope.io.images import Pixels

ALARM, REVIEW, CONTEXT = (220, 30, 30), (235, 150, 0), (110, 120, 135)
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
        file.write(encoded(rgb, suffix(name)))


def annotated(scanner: Scanner, pixels: Pixels, detections: Sequence[Detection]) -> Pixels:
    picture, thresholds = _rgb_copy(pixels), scanner.bundle.points["alarm"].thresholds
    line, font = max(1, round(max(picture.shape[:2]) / 400)), cv2.FONT_HERSHEY_SIMPLEX
    for one in reversed(detections):  # The best on top.
        colour = CONTEXT if one.name not in thresholds else ALARM if one.score >= thresholds[one.name] else REVIEW
        x1, y1, x2, y2 = map(round, one.box_xyxy)
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, line)
        for part in one.polygons or []:
            cv2.polylines(picture, [np.reshape(part, (-1, 2)).round().astype(np.int32)], True, colour, line)
        label = f"{one.name} {one.score:.2f}"
        (width, height), below = cv2.getTextSize(label, font, 0.4 * line, line)
        x, y = max(0, min(x1, picture.shape[1] - width)), max(y1, height + below)
        cv2.rectangle(picture, (x, y - height - below), (x + width, y), colour, cv2.FILLED)
        cv2.putText(picture, label, (x, y - below // 2 - 1), font, 0.4 * line, (255, 255, 255), line, cv2.LINE_AA)
    return picture


def redacted(scanner: Scanner, pixels: Pixels, detections: Iterable[Detection]) -> Pixels:
    """Threats are filled with black. A blur can be undone."""
    picture = _rgb_copy(pixels)
    for one in detections:
        if one.name not in scanner.manifest.context:
            low, high = np.reshape(one.box_xyxy, (2, 2))
            margin = REDACTION_MARGIN * (high - low) + 1
            (x1, y1), (x2, y2) = (corner.clip(0).astype(int) for corner in (low - margin, high + margin + 1))
            picture[y1:y2, x1:x2] = 0
    return picture


class HeatMaps:
    def __init__(self, scanner: Scanner) -> None:
        from threatscope.inference.explain import Explainer

        self._explainer, self._turn = Explainer(scanner), threading.Lock()

    def of(self, pixels: Pixels, result: Result, most: int | None = None) -> list[tuple[Detection, Pixels]]:
        """One for each threat. Any thread may ask."""
        from threatscope.inference.explain import heat_picture

        threats = [one for one in result.detections if one.name not in self._explainer.scanner.manifest.context]
        with self._turn:
            explanations = self._explainer.explain(pixels, threats[:most])
        return [(one.detection, heat_picture(pixels, one)) for one in explanations]


def _rgb_copy(pixels: Pixels) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels.copy()
