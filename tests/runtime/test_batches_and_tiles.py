"""A result depends on its image alone, however the image is batched or tiled."""

import numpy as np
import pytest
from PIL import Image

from threatscope import Detector
from threatscope.core.boxes import iou
from threatscope.runtime.variant import Variant


@pytest.fixture(scope="module")
def served(trained):
    return Detector.load(trained.model("gema").bundle)


@pytest.fixture(scope="module")
def bags(trained):
    return sorted((trained.raw("xray") / "images").iterdir())[:30]


def boxes_of(result):
    return np.array([detection.box_xyxy for detection in result.detections]).reshape(-1, 4)


def test_a_result_depends_on_no_neighbour_in_either_backend(served, bags):
    for detector in (served, Detector(served.bundle.with_changes({}, variant=Variant()))):
        together = detector.scan([image for bag in bags[:12] for image in (bag, np.zeros((40, 900), np.uint8), b"bad")])
        for bag, result in zip(bags[:12], together[::3], strict=True):
            (alone,) = detector.scan(bag)
            assert alone.decision == result.decision
            np.testing.assert_allclose(boxes_of(alone), boxes_of(result), atol=0.02)


def test_a_long_scan_is_tiled_so_that_its_threats_are_found_once(served, bags):
    (long,) = served.scan(np.hstack([np.asarray(Image.open(bag)) for bag in bags]))
    names = np.array([detection.name for detection in long.detections])
    boxes = boxes_of(long)
    is_matched = [
        (iou(np.add(detection.box_xyxy, [160 * place, 0] * 2), boxes) > 0.5).any()
        for place, bag in enumerate(served.scan(bags))
        for detection in bag.detections
        if detection.score > 0.5
    ]
    assert (long.decision, len(is_matched) > 5) == ("alarm", True)
    assert np.mean(is_matched) >= 0.8
    assert all((iou(box, boxes[names == name]) > 0.75).sum() == 1 for name, box in zip(names, boxes, strict=True))
