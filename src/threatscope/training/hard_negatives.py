"""Each step's worst false alarm, found in the scores that the step computes anyway. Windows then return to it."""

import numpy as np

from threatscope.core.arrays import Floats
from threatscope.training.augmentation.training_image import Spot
from threatscope.training.batches import Batch

LEAST_SCORE = 0.05
NEAR_CELLS = 2  # A score this near to a threat is no false alarm.


def worst_false_alarm(batch: Batch, scores: Floats) -> Spot | None:
    """`scores` is (B, cells, cells): each cell's best, at the head's finest level."""
    scores, cells = scores.copy(), scores.shape[1]
    centres, sizes = np.hsplit(batch["bboxes"].numpy() * cells, 2)
    near = np.hstack([centres - sizes / 2 - NEAR_CELLS, centres + sizes / 2 + NEAR_CELLS + 1]).clip(0).astype(int)
    for picture, (x1, y1, x2, y2) in zip(batch["batch_idx"].int().tolist(), near, strict=True):
        scores[picture, y1:y2, x1:x2] = 0
    picture, row, column = np.unravel_index(scores.argmax(), scores.shape)
    if not scores[picture, row, column] >= LEAST_SCORE:
        return None
    x, y = (np.array([column, row]) + 0.5) * batch["img"].shape[2] / cells
    for own, image, x1, y1, x2, y2, *affine in batch["parts"].tolist():
        if own == picture and x1 <= x < x2 and y1 <= y < y2:
            linear, shift = np.hsplit(np.reshape(affine, (2, 3)), [2])
            source = np.linalg.solve(linear, (x, y) - shift[:, 0])
            return int(image), float(source[0]), float(source[1])
    return None
