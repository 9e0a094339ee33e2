"""Non-maximum suppression (NMS): of the boxes on one object, only the best is kept."""

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats

NMS_IOU = 0.6  # NMS drops a box whose IoU with a better box of its class is over this.


def non_maximum_suppression(boxes_xyxy: Floats, scores: Floats, class_ids: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return the indices, in rising order, of the (N, 4) boxes that survive NMS within their own class."""
    boxes_xywh = np.hstack([boxes_xyxy[:, :2], boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]])
    return np.sort(cv2.dnn.NMSBoxesBatched(boxes_xywh, scores, class_ids.astype(np.int32), 0, NMS_IOU))
