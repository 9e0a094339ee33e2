"""Converts between the forms in which COCO stores a mask: polygons and run-length encoding (RLE)."""

from typing import Any

import numpy as np
import orjson
from hotcoco import mask as rle

from threatscope.core.arrays import Floats
from threatscope.core.boxes import mask_outlines


def to_rle(segmentation: Any, size_wh: tuple[int, int]) -> dict[str, Any]:
    """Return a COCO `segmentation` as compressed RLE. It may be polygons, plain RLE or compressed RLE.

    An empty segmentation gives an empty mask of the image's size.
    """
    width, height = size_wh
    if not segmentation:
        segmentation = {"size": [height, width], "counts": [width * height]}
    if isinstance(segmentation, list):
        return rle.merge(rle.frPyObjects(segmentation, height, width))
    return rle.frPyObjects(segmentation, height, width) if isinstance(segmentation["counts"], list) else segmentation


def mask_to_polygons(mask_json: str, size_wh: tuple[int, int]) -> list[Floats]:
    """Return the outlines of a stored mask, each an (N, 2) array of x and y in pixels."""
    segmentation = orjson.loads(mask_json)
    if isinstance(segmentation, list):
        return [np.array(part, float).reshape(-1, 2) for part in segmentation]
    return mask_outlines(np.ascontiguousarray(rle.decode(to_rle(segmentation, size_wh))))


def join_polygons(parts: list[Floats]) -> Floats:
    """Join (N, 2) outlines into one by lines of no width, because YOLO has one polygon an object."""
    if len(parts) == 1:
        return parts[0]
    origin = parts[0][:1]
    pieces = []
    for part in parts:
        pieces += [part, part[:1], origin]  # Go round the outline, close it, and return to the first one.
    return np.concatenate(pieces)


def mask_area(mask_json: str, size_wh: tuple[int, int]) -> float:
    """Return the area of a stored mask, in pixels."""
    return float(rle.area(to_rle(orjson.loads(mask_json), size_wh)))
