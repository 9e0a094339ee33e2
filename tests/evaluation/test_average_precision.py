"""Weighted average precision, against a dataset in which the images are really repeated."""

import numpy as np

from threatscope.evaluation.average_precision import match_coco

from builders import in_memory, predicted
from simulation import detect, scene


def test_a_weight_counts_as_that_many_copies_of_the_image():
    rng = np.random.default_rng(0)
    truth, eases = scene(rng, 60, 1)
    predictions, weights = detect(rng, truth, eases, skill=0), rng.integers(0, 4, 60)
    copies = {
        name: [f"{name}/{copy}" for copy in range(count)]
        for name, count in zip(truth.images["name"], weights, strict=True)
    }
    boxes = [
        (copy, *rest)
        for image, *rest in truth.boxes.select("image", "class", "x1", "y1", "x2", "y2").rows()
        for copy in copies[image]
    ]
    repeated = in_memory([{"name": copy} for names in copies.values() for copy in names], boxes, truth.info.classes)
    repeated_predictions = predicted((copy, *rest) for image, *rest, _ in predictions.rows() for copy in copies[image])
    np.testing.assert_allclose(
        match_coco(truth, predictions).average_precisions(weights[None]),
        match_coco(repeated, repeated_predictions).average_precisions(),
    )
