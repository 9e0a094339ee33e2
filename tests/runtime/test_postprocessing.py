"""NMS and the way back to the original image, against a naive loop."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.boxes import iou
from threatscope.runtime.nms import NMS_IOU
from threatscope.runtime.postprocessing import Candidates, postprocess
from threatscope.runtime.tiling import Tile


@given(st.integers(0, 80), st.integers(0, 999))
def test_postprocessing_equals_a_naive_loop(count, seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-10, 45, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(15, 30, (count, 2))])
    candidates = Candidates(boxes, rng.random(count), rng.integers(2, size=count))
    tile = Tile(left=100, top=7, rgb=np.zeros((40, 60, 3), np.uint8), shape=(64, 64))

    clipped = boxes.clip(0, [60, 40, 60, 40])
    kept = []
    for index in np.argsort(-candidates.scores):
        x1, y1, x2, y2 = clipped[index]
        rivals = [other for other in kept if candidates.classes[other] == candidates.classes[index]]
        is_suppressed = any(iou(clipped[index], clipped[other]) > NMS_IOU for other in rivals)
        if candidates.scores[index] >= 0.2 and x2 > x1 and y2 > y1 and not is_suppressed:
            kept.append(index)

    detections = postprocess(candidates, tile, np.array([2.0, 3.0]), 0.2, True, [[0, 1]])
    np.testing.assert_allclose(detections.boxes_xyxy, (clipped[kept] + [100, 7, 100, 7]) * [2, 3, 2, 3])
    assert detections.scores.tolist() == candidates.scores[kept].tolist()


@pytest.mark.parametrize(("box", "score"), [([np.nan, 2, 9, 9], 0.9), ([2, 2, 9, 9], np.nan)])
def test_a_candidate_that_is_no_number_is_an_error_and_not_an_empty_result(box, score):
    candidates = Candidates(np.array([box]), np.array([score]), np.array([0]))
    tile = Tile(left=0, top=0, rgb=np.zeros((64, 64, 3), np.uint8), shape=(64, 64))
    with pytest.raises(FloatingPointError, match="not numbers"):
        postprocess(candidates, tile, np.ones(2), 0.2, True, [[0]])
