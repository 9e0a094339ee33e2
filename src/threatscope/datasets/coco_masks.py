"""Masks as COCO stores them: polygons or run lengths."""

from typing import Any

import numpy as np
import orjson
from hotcoco import mask as rle

from threatscope.core.arrays import Floats
from threatscope.core.boxes import mask_outlines


def to_rle(segmentation: Any, size_wh: tuple[int, int]) -> dict[str, Any]:
    """COCO's compressed run lengths, from any of its three forms of `segmentation`."""
    width, height = size_wh
    if not segmentation:
        segmentation = {"size": [height, width], "counts": [width * height]}
    if isinstance(segmentation, list):
        return rle.merge(rle.frPyObjects(segmentation, height, width))
    return rle.frPyObjects(segmentation, height, width) if isinstance(segmentation["counts"], list) else segmentation


def mask_to_polygons(mask_json: str, size_wh: tuple[int, int]) -> list[Floats]:
    """A stored mask as outlines, each (N, 2)."""
    segmentation = orjson.loads(mask_json)
    if isinstance(segmentation, list):
        return [np.array(part, float).reshape(-1, 2) for part in segmentation]
    return mask_outlines(np.ascontiguousarray(rle.decode(to_rle(segmentation, size_wh))))


def join_polygons(parts: list[Floats]) -> Floats:
    """Join outlines by lines of no width, for YOLO, which has one polygon an object."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([piece for part in parts for piece in (part, part[:1], parts[0][:1])])


def mask_area(mask_json: str, size_wh: tuple[int, int]) -> float:
    return float(rle.area(to_rle(orjson.loads(mask_json), size_wh)))
