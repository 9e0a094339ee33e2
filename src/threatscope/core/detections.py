"""The detections of one image, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats
from threatscope.core.decision import Reason

SCORE_FLOOR = 0.001  # The lowest score that evaluation counts.
MAX_DETECTIONS = 100  # For each image and group of classes. This is COCO's limit.


class Detections(NamedTuple):
    """One image's boxes, best first."""

    boxes_xyxy: Floats  # (N, 4), in pixels of the upright original image.
    scores: Floats  # (N,)
    class_ids: NDArray[np.int64]  # (N,)
    polygons: list[list[list[float]]] | None = None  # For each box, its mask's parts as x, y, x, y, ...
    reasons: Sequence[Reason] = ()  # Why the image is referred, whatever its boxes.


NO_DETECTIONS = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, np.int64))
