"""Saves pictures, and makes redacted copies and heat maps. All are encoded from pixels, so no metadata comes along."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.core.results import Detection, Result
from threatscope.io.drawing import encode_image, rgb_copy
from threatscope.io.file_names import suffix
from threatscope.runtime.detector import Detector
from threatscope.runtime.explanations import DEFAULT_METHOD, HeatMapMethod, HeatMapSource
from threatscope.runtime.full_install import HEAT_MAPS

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


def redact_image(detector: Detector, pixels: Pixels, results: Iterable[Result]) -> Pixels:
    """Return an RGB copy of `pixels` that is black wherever any of `results` has a threat, or cannot rule one out.

    Black is used because a blur could be undone. The reason `opaque` blacks out its regions. Any other reason has no
    region, and blacks out the whole picture.
    """
    picture = rgb_copy(pixels)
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
    """Draws heat maps for a detector's threats. Making one loads the network in PyTorch."""

    def __init__(self, detector: Detector) -> None:
        self._context_classes = detector.manifest.context
        self._explainer: HeatMapSource = HEAT_MAPS.load().Explainer(detector)

    def explain(
        self, pixels: Pixels, result: Result, most: int | None = None, method: HeatMapMethod = DEFAULT_METHOD
    ) -> list[tuple[Detection, Pixels]]:
        """Return each threat of `result`, or the best `most`, with its RGB heat map. Any thread may call this."""
        threats = [detection for detection in result.detections if detection.name not in self._context_classes]
        explanations = self._explainer.explain(pixels, threats[:most], method)
        return [(explanation.detection, explanation.plot()) for explanation in explanations]
