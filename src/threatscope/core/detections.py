"""The detections of one image, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats
from threatscope.core.decision import Reason

SCORE_FLOOR = 0.001
MAX_DETECTIONS = 100  # COCO's limit


class Detections(NamedTuple):
    """One image's boxes, best first."""

    boxes_xyxy: Floats
    scores: Floats
    class_ids: NDArray[np.int64]
    polygons: list[list[list[float]]] | None = None
    reasons: Sequence[Reason] = ()  # Why the image is referred, whatever its boxes.


NO_DETECTIONS = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, np.int64))
