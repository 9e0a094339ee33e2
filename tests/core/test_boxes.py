import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.boxes import iou, mask_outlines
from threatscope.datasets.coco_masks import join_polygons

corners = st.tuples(*[st.integers(0, 15)] * 2, *[st.integers(1, 15)] * 2).map(
    lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3])
)


@given(corners, corners)
def test_iou_equals_counting_pixels(first, second):
    masks = np.zeros((2, 30, 30), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, (first, second), strict=True):
        mask[y1:y2, x1:x2] = True
    assert iou(np.array(first, float), np.array(second, float)) == pytest.approx(
        masks.all(0).sum() / masks.any(0).sum()
    )


def test_joined_outlines_enclose_only_their_parts():
    mask = np.zeros((60, 60), np.uint8)
    mask[0:20, 0:20] = mask[40:60, 30:50] = mask[5:25, 40:60] = 1
    assert cv2.contourArea(join_polygons(mask_outlines(mask)).astype(np.float32)) == pytest.approx(3 * 19.5**2)
