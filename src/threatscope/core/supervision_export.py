"""Converts a result to the `Detections` of Roboflow's supervision, which is an optional dependency."""

from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.errors import ThreatscopeError

if TYPE_CHECKING:
    from threatscope.core.results import Result


def to_supervision(result: "Result") -> Any:
    """Return the result's boxes, scores, classes and any masks as `supervision.Detections`."""
    boxes_xyxy = result.boxes_xyxy
    try:
        import supervision
    except ModuleNotFoundError as error:
        raise ThreatscopeError(
            f"to_supervision needs {error.name}, which is not installed. Run: pip install 'threatscope[supervision]'"
        ) from None
    return supervision.Detections(
        xyxy=boxes_xyxy,
        mask=_masks(result),
        confidence=result.scores,
        class_id=result.class_ids,
        data={"class_name": result.class_names},
    )


def _masks(result: "Result") -> NDArray[np.bool_] | None:
    """Return (N, H, W) masks in the original image's pixels, or None if no detection has one."""
    if all(detection.polygons is None for detection in result.detections):
        return None
    width, height = result.size_wh
    masks = np.zeros((len(result.detections), height, width), np.uint8)
    for mask, detection in zip(masks, result.detections, strict=True):
        for part in detection.polygons or []:
            # Our polygons have a pixel's centre at 0.5, and OpenCV's at 0.
            points = (np.reshape(part, (-1, 2)) - 0.5).round().astype(np.int32)
            cv2.fillPoly(mask, [points], 1)
    return masks.view(np.bool_)
