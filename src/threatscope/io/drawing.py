"""Draws and encodes small pictures for reports and explanations."""

import base64
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from threatscope.core.arrays import Floats, Pixels

LABELLED = (0, 200, 90)  # The RGB colour of a labelled box.
PREDICTED = (255, 40, 40)  # The RGB colour of a predicted box.
Outline = tuple[Sequence[float], tuple[int, int, int]]  # A box as (x1, y1, x2, y2), and an RGB colour.


def draw_boxes(pixels: Pixels, longer_side: int, outlines: Iterable[Outline] = ()) -> Pixels:
    """Return an RGB copy of a grey or RGB image, resized to `longer_side` pixels, with boxes drawn on it.

    The boxes are in the pixels of the original.
    """
    scale = longer_side / max(pixels.shape[:2])
    size_wh = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    picture = cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    picture = cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB) if picture.ndim == 2 else picture
    for box_xyxy, colour in outlines:
        x1, y1, x2, y2 = (np.asarray(box_xyxy) * scale).clip(-1, longer_side).round().astype(int).tolist()
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, 2)
    return picture


def rgb_copy(pixels: Pixels) -> Pixels:
    """Return an RGB copy of a grey or RGB image."""
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels.copy()


def apply_colour_map(values: Floats, colour_map: int) -> Pixels:
    """Turn (H, W) values from 0 to 1 into RGB, by one of OpenCV's colour maps."""
    return cv2.applyColorMap((255 * values.clip(0, 1)).astype(np.uint8), colour_map)[..., ::-1]


def encode_image(pixels: Pixels, suffix: str) -> bytes:
    """Return the bytes of an image file for a grey or RGB image. `suffix`, such as `.png`, chooses the format."""
    return cv2.imencode(suffix, pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def data_uri(rgb: Pixels) -> str:
    """Return the image as a JPEG `data:` address, which a page can show without a second file."""
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(rgb, ".jpg")).decode()
