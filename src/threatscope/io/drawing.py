"""Small pictures for reports and explanations."""

import base64
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from threatscope.core.arrays import Pixels

LABELLED, PREDICTED = (0, 200, 90), (255, 40, 40)
Outline = tuple[Sequence[float], tuple[int, int, int]]  # Corners, and an RGB colour.


def draw_boxes(pixels: Pixels, longer_side: int, outlines: Iterable[Outline] = ()) -> Pixels:
    """RGB, scaled, with boxes."""
    scale = longer_side / max(pixels.shape[:2])
    size_wh = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    picture = cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    picture = cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB) if picture.ndim == 2 else picture
    for box_xyxy, colour in outlines:
        x1, y1, x2, y2 = (np.asarray(box_xyxy) * scale).clip(-1, longer_side).round().astype(int).tolist()
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, 2)
    return picture


def encode_image(pixels: Pixels, suffix: str) -> bytes:
    return cv2.imencode(suffix, pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def data_uri(rgb: Pixels) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(rgb, ".jpg")).decode()
