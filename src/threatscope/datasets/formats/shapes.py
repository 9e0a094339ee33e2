"""The upright box around each shape that labelling tools draw. Angles are in degrees, clockwise on the screen."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from hotcoco import mask as rle
from numpy.typing import NDArray

from threatscope.datasets.coco_masks import to_rle
from threatscope.datasets.formats.labels import Box
from threatscope.datasets.formats.values import extent, is_model_score, is_true, parse_numbers
from threatscope.io.images import MAX_PIXELS


def from_xywh(values: Sequence[Any]) -> list[float]:
    """Return (x1, y1, x2, y2) from left, top, width and height. Raises ValueError unless these are four numbers."""
    if len(values) != 4:
        raise ValueError(f"bbox has {len(values)} numbers, but should be x, y, width and height")
    x, y, width, height = parse_numbers(values)
    return [x, y, x + width, y + height]


def from_centre(x: float, y: float, width: float, height: float) -> list[float]:
    """Return (x1, y1, x2, y2) from a box's centre and size."""
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def flat_points(pairs: Iterable[Sequence[Any]]) -> list[float]:
    """Return x, y, x, y, ... from pairs of x and y."""
    points = list(pairs)
    if not points or any(len(point) != 2 for point in points):
        raise ValueError("its points should be pairs of x and y")
    return parse_numbers(value for point in points for value in point)


def around_rotated(xyxy: Sequence[float], degrees: float, pivot_xy: Sequence[float] | None = None) -> list[float]:
    """Return the upright box around a rectangle that is rotated about `pivot_xy`, by default its centre."""
    x1, y1, x2, y2 = xyxy
    if degrees % 360 == 0:
        return [x1, y1, x2, y2]
    pivot = complex(*pivot_xy) if pivot_xy else complex(x1 + x2, y1 + y2) / 2
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    corners = [pivot + (complex(x, y) - pivot) * turn for x in (x1, x2) for y in (y1, y2)]
    return extent([value for corner in corners for value in (corner.real, corner.imag)])


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> list[float]:
    """Return the upright box around an ellipse that is rotated about its centre (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    height = 2 * math.hypot(radius_x * sin, radius_y * cos)
    return from_centre(x, y, width, height)


def around_mask(mask: Any) -> list[float]:
    """Return the box around a COCO `segmentation`, in polygons or run lengths. An empty mask's box has no area."""
    if isinstance(mask, list):
        return extent([value for part in mask for value in part])
    height, width = mask["size"]
    return from_xywh(rle.toBbox(to_rle(mask, (width, height))).tolist())


def polygon_box(name: str, points: list[float], file: str) -> Box:
    """Return the object that the polygon x, y, x, y, ... outlines. With fewer than 3 points it has no mask."""
    return Box(name, extent(points), file, mask=[points] if len(points) >= 6 else None)


def mask_box(name: str, patch: NDArray[Any], corner_xy: Sequence[int], size_wh: Sequence[float], file: str) -> Box:
    """Return the object painted in `patch`, an (H, W) array whose top left is at `corner_xy` in the image."""
    width, height = map(int, size_wh)
    check_mask_size(width, height)
    rows, columns = np.nonzero(patch)
    rows, columns = rows + corner_xy[1], columns + corner_xy[0]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    pixels = np.zeros((height, width), np.uint8, order="F")
    pixels[rows[inside], columns[inside]] = 1
    mask = {"size": [height, width], "counts": rle.encode(pixels)["counts"].decode()}
    return Box(name, around_mask(mask), file, mask=mask)


def check_mask_size(width: int, height: int) -> None:
    """Raise ValueError for a mask of no pixels, or of more than an image may have."""
    if min(width, height) <= 0 or width * height > MAX_PIXELS:
        raise ValueError(f"its mask has {width}x{height} pixels, but an image has from 1 to {MAX_PIXELS:,}")


def with_attributes(box: Box, attributes: Mapping[str, Any]) -> Box:
    """Return the box with the attributes that CVAT and Datumaro add applied: `rotation`, `difficult` and `score`.

    They write a rotated rectangle as it was before its rotation. A mask is written as it lies.
    """
    rotation = attributes.get("rotation")
    if rotation and not box.mask:
        box = box._replace(xyxy=around_rotated(box.xyxy, parse_numbers([rotation])[0]))
    if is_model_score(attributes.get("score")):
        box = box._replace(predicted=True)
    return box._replace(difficult=True) if is_true(attributes.get("difficult")) else box
